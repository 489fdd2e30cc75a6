"""Sums over the nodes of a tree, as tensors on a device.

Both sums only ever add, so a small probability beside a large one keeps its digits, and both take
O(nodes) work in O(log nodes) vector steps however deep the tree is.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from .._core.tensors import widest_float
from . import Tree
from .contraction import contract
from .distances import TreeDistances

_cache: WeakKeyDictionary[Tree, dict[torch.device, NodeTables]] = WeakKeyDictionary()


def node_tables(tree: Tree, device: torch.device) -> NodeTables:
    tables = _cache.setdefault(tree, {})
    if device not in tables:
        tables[device] = NodeTables(replace(tree), device)  # a copy, or it would keep its own key alive
    return tables[device]


class NodeTables:
    """Values for the sums lie as [nodes, rows], so that each step moves whole lines of memory."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self.tree, self.device, self.dtype = tree, device, widest_float(device)
        self.class_nodes, self.depths = self._tensor(tree.class_nodes), self._tensor(tree.depths)
        self.depth = int(tree.depths.max())
        label_nodes = np.append(tree.class_nodes, np.flatnonzero(tree.heights > 0))
        self.label_nodes = self._tensor(label_nodes)  # of each label that `Taxonomy.encode` gives
        self.labels = self._tensor(np.argsort(label_nodes))  # of each node: K and upwards for a group
        self.rises = self._tensor(np.append(0, tree.heights[tree.parents[1:]] - tree.heights[1:]))

    def _tensor(self, values: np.ndarray) -> Tensor:
        with torch.inference_mode(False):
            return torch.tensor(
                values, dtype=self.dtype if values.dtype.kind == "f" else None, device=self.device
            )

    @cached_property
    def _steps(self) -> list[tuple[Tensor, Tensor]]:
        """Steps ``values[to] += values[source]`` that turn each node's value into its subtree's sum.

        A node that leaves the tree hands up what it has so far. One that was cut out of a chain gets
        its child's finished sum at the end.
        """
        removals = contract(self.tree.parents)
        steps = [(each.parents, each.nodes) for each in removals]
        steps += [(each.nodes, each.children) for each in reversed(removals) if each.children is not None]
        return [(self._tensor(to), self._tensor(source)) for to, source in steps]

    def subtree_sums(self, values: Tensor) -> Tensor:
        """From one value a class, [rows, classes], to the sum below each node, [nodes, rows]."""
        sums = values.new_zeros(self.tree.num_nodes, len(values)).index_copy_(0, self.class_nodes, values.T)
        for to, source in self._steps:
            sums.scatter_add_(0, to[:, None].expand(-1, sums.shape[1]), sums[source])
        return sums

    def probabilities(self, logits: Tensor) -> Tensor:
        """From [rows, classes] to the probability of each node, [nodes, rows]."""
        sums = self.subtree_sums(logits.softmax(1, dtype=self.dtype))
        return (sums / sums[0]).clamp(max=1)  # so that a node which holds everything has exactly 1

    def best_of_levels(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """From [nodes, rows] to each level's greatest value and its first node with that, [levels, rows]."""
        levels, count = self.depths[:, None].expand_as(values), len(values)
        best = values.new_zeros(self.depth + 1, values.shape[1]).scatter_reduce_(0, levels, values, "amax")
        nodes = torch.arange(count, device=self.device)[:, None].where(values == best[self.depths], count)
        return best, torch.full_like(best, count, dtype=torch.int64).scatter_reduce_(0, levels, nodes, "amin")

    def path_sums(self, values: Tensor) -> Tensor:
        """From [nodes, rows], which it overwrites, to the sum along each class's path, [rows, classes]."""
        for to, source in reversed(self._steps):
            values.scatter_add_(0, source[:, None].expand(-1, values.shape[1]), values[to])
        return values[self.class_nodes].T

    @cached_property
    def spans(self) -> tuple[Tensor, Tensor, Tensor]:
        """The label at each position, and the positions at which each node begins and ends."""
        return self._tensor(self.tree.labels), self._tensor(self.tree.begins), self._tensor(self.tree.ends)

    def outside_sums(self, values: Tensor) -> Tensor:
        """From [rows, classes] to the sum over the classes that are not below each node, [nodes, rows]."""
        order, begins, ends = self.spans
        padded = torch.nn.functional.pad(values.T[order], (0, 0, 1, 1))
        before, after = padded.cumsum(0), padded.flip(0).cumsum(0)
        return before[begins] + after[len(order) - ends]

    def level_nodes(self, level: int) -> Tensor:
        """The nodes at depth `level`, and the classes that lie higher up. They cover each class once."""
        is_class = self.labels < len(self.class_nodes)
        return ((self.depths == level) | ((self.depths < level) & is_class)).nonzero()[:, 0]

    @cached_property
    def _depth_gaps(self) -> TreeDistances:
        heights = (self.depth - self.tree.depths).astype(np.float64)
        return TreeDistances(replace(self.tree, heights=heights), self.device, self.dtype)

    def shared_levels(self, a: Tensor, b: Tensor) -> Tensor:
        """The number of levels at which labels `a` and `b` fall in the same node."""
        return self.depth - self._depth_gaps.pairs(a, b).long()

    def shared_depths(self, a: Tensor, b: Tensor) -> Tensor:
        """The depth of the lowest node that is at or above both node `a` and node `b`."""
        order, begins, _ = self.spans
        below = self.shared_levels(order[begins[a]], order[begins[b]])  # of a class under each
        return below.minimum(self.depths[a]).minimum(self.depths[b])
