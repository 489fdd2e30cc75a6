"""The top of a sharded tree, as linear maps between the parts. Values on parts are float64 [parts, rows]."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..tables.shard import ShardTables, cut_nodes
from ..tables.tree import TreeTables

# Up to so many parts, each map is one product with a matrix. Only a very deep tree has more.
DENSE_PARTS = 2048


class _Matrices(NamedTuple):
    logit_offsets: Tensor
    downward: Tensor
    similarities: Tensor


class Top:
    """The cut nodes, and below them the parts of all the runs between `bounds`, in order."""

    def __init__(self, tables: TreeTables, bounds: Sequence[int], device: torch.device) -> None:
        cut = cut_nodes(tables.nodes, bounds)
        above, sizes = [], []
        for begin, end in pairwise(bounds):
            shard = ShardTables(tables, begin, end)
            above.append(shard.part_above)
            sizes.append((shard.nodes.end - shard.nodes.begin)[shard.parts])
        self.part_counts = [len(each) for each in above]  # for each run
        self.num_cut, parts = len(cut), sum(self.part_counts)

        def tensor(values: np.ndarray) -> Tensor:
            return torch.tensor(values, device=device)

        self.sizes = tensor(np.concatenate(sizes).astype(np.float64))
        self.theta, self.weight = (
            tensor(np.append(values[cut], np.zeros(parts))[:, None])
            for values in (tables.theta, tables.weight)
        )

        # Pointer jumping: each step reaches twice as far up, so a deep tree takes few of them.
        jump = np.searchsorted(cut, np.concatenate([tables.nodes.parent[cut], *above]))
        ones, rho = np.ones(len(jump)), np.append(tables.rho[cut], np.ones(parts))
        ones[0] = rho[0] = 0  # nothing lies above the root
        self._steps: list[tuple[Tensor, Tensor, Tensor]] = []
        while ones.any():
            self._steps.append((tensor(jump), tensor(ones[:, None]), tensor(rho[:, None])))
            jump, ones, rho = jump[jump], ones * ones[jump], rho * rho[jump]

        self._matrices: _Matrices | None = None
        if parts <= DENSE_PARTS:
            eye = torch.eye(parts, dtype=torch.float64, device=device)
            self._matrices = _Matrices(self.logit_offsets(eye), self.downward(eye), self.similarities(eye))

    def _up(self, of_parts: Tensor, with_rho: bool) -> Tensor:
        values = torch.nn.functional.pad(of_parts, (0, 0, self.num_cut, 0))
        for jump, ones, rho in self._steps:
            values = values.index_put((jump,), (rho if with_rho else ones) * values, accumulate=True)
        return values

    def _down(self, values: Tensor, with_rho: bool) -> Tensor:
        for jump, ones, rho in self._steps:
            values = values + (rho if with_rho else ones) * values[jump]
        return values[self.num_cut :]

    def logit_offsets(self, upward: Tensor) -> Tensor:
        """What the top adds to the logits of each part."""
        if self._matrices is not None:
            return self._matrices.logit_offsets.mm(upward)
        return self._down(self.theta * self._up(upward, True), False)

    def downward(self, gradient_sums: Tensor) -> Tensor:
        """The transpose of `logit_offsets`."""
        if self._matrices is not None:
            return self._matrices.downward.mm(gradient_sums)
        return self._down(self.theta * self._up(gradient_sums, False), True)

    def similarities(self, masses: Tensor) -> Tensor:
        """What the top adds to ``S @ (w * q)`` in each part."""
        if self._matrices is not None:
            return self._matrices.similarities.mm(masses)
        return self._down(self.weight * self._up(masses, False), False)
