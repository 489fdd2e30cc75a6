"""Which classes of an old frame each class of a new one starts from."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.blocks import row_chunks
from .._core.tensors import widest_float
from ..frame import Frame
from ..taxonomy import Name
from ..taxonomy.tree import Ints, Tree
from .folding import map_columns


class ClassChanges(NamedTuple):
    """The names of the classes that `with_frame` kept, added and dropped."""

    kept: list[Name]
    added: list[Name]
    dropped: list[Name]

    def __repr__(self) -> str:
        def listed(names: list[Name]) -> str:
            shown = ", ".join(map(repr, names[:3])) + (", ..." if len(names) > 3 else "")
            return f"{len(names)} ({shown})" if names else "0"

        return f"kept {len(self.kept)}, added {listed(self.added)}, dropped {listed(self.dropped)}"


class Relatives:
    """Kept classes are matched by name. An added class takes the mean over a span of `members`."""

    def __init__(self, old: Frame, new: Frame) -> None:
        old_names, new_names = old.classes, new.classes
        old_labels = {name: label for label, name in enumerate(old_names)}
        self.sources = np.array([old_labels.get(name, -1) for name in new_names])
        self.added = np.flatnonzero(self.sources < 0)
        dropped = np.setdiff1d(np.arange(len(old_names)), self.sources)
        self.changes = ClassChanges(
            [name for name in new_names if name in old_labels],
            [new_names[label] for label in self.added],
            [old_names[label] for label in dropped],
        )
        if (tree := _tree_of(new)) is None:
            self.members, self.spans = self._most_similar(new)
        else:
            self.members, self.spans = self._nearest_in_tree(tree, _tree_of(old), dropped)
        if (self.spans[:, 0] == self.spans[:, 1]).any():
            raise ValueError(
                f"the frames share no class name, so nothing can be carried over: the old one has "
                f"{old_names[:3]} and the new one {new_names[:3]}. Name both alike, with classes="
            )

    def carry(self, values: Tensor) -> Tensor:
        """From one row for each old class, one for each new class."""
        members, spans = (
            torch.as_tensor(array, device=values.device) for array in (self.members, self.spans)
        )

        def means(rows: Tensor) -> Tensor:
            sums = F.pad(rows[:, members].cumsum(1, dtype=widest_float(rows.device)), (1, 0))
            return (sums[:, spans[:, 1]] - sums[:, spans[:, 0]]) / (spans[:, 1] - spans[:, 0])

        result = values.detach()[self.sources.clip(0)]
        if len(self.added):
            result[self.added] = map_columns(means, values, len(self.added))
        return result

    def carry_linear(self, linear: nn.Linear) -> tuple[Tensor, Tensor | None]:
        """Its weight and bias for the new classes."""
        if linear.bias is None:
            return self.carry(linear.weight), None
        bias = self.carry(linear.bias)
        bias[self.added] -= math.log(2)  # so that none ties with a class that it starts from
        return self.carry(linear.weight), bias

    def _most_similar(self, new: Frame) -> tuple[Ints, Ints]:
        kept = np.flatnonzero(self.sources >= 0)
        nearest = np.zeros(len(self.added), dtype=np.int64)
        if not len(kept):
            return kept, np.stack([nearest, nearest], 1)
        for chunk in row_chunks(len(self.added), new.num_classes):
            nearest[chunk] = new.similarity(self.added[chunk])[:, kept].argmax(1).cpu().numpy()
        return self.sources[kept], np.stack([nearest, nearest + 1], 1)

    def _nearest_in_tree(self, tree: Tree, old: Tree | None, dropped: Ints) -> tuple[Ints, Ints]:
        members = self.sources[tree.labels]
        before = np.append(0, np.cumsum(members >= 0))
        members, spans = members[members >= 0], np.stack([before[tree.begins], before[tree.ends]], 1)
        leaves = tree.class_nodes[self.added]
        if old is not None:
            # A class that was split is now an inner node, and one that was merged was an inner node.
            counts = Counter(old.names)
            namesakes = {name: node for node, name in enumerate(old.names) if counts[name] == 1}
            was_dropped = np.zeros(old.num_nodes, dtype=bool)
            was_dropped[old.class_nodes[dropped]] = True
            inner = np.flatnonzero(tree.heights > 0)
            for node in np.append(leaves, inner).tolist():
                namesake = namesakes.get(tree.names[node])
                if namesake is not None and (was_dropped[namesake] or not tree.heights[node]):
                    spans[node] = len(members) + old.begins[namesake], len(members) + old.ends[namesake]
            members = np.append(members, old.labels)
        # Each node points at itself if it has members, and else at its parent; doubling finds the lowest.
        lowest = np.where(spans[:, 0] < spans[:, 1], np.arange(tree.num_nodes), tree.parents.clip(0))
        for _ in range(int(tree.depths.max()).bit_length()):
            lowest = lowest[lowest]
        return members, spans[lowest[leaves]]


def _tree_of(frame: Frame) -> Tree | None:
    return frame.taxonomy.tree if frame.taxonomy is not None and frame.taxonomy.is_tree else None
