"""The top of a sharded tree, as linear maps between the parts. Values on parts are float64 [parts, rows]."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ..tables.shard import ShardTables, cut_nodes
from ..tables.tree import TreeTables

# Up to so many parts, each map is one product with a matrix. Only a very deep tree has more.
DENSE_PARTS = 2048


class _Map:
    """A sweep up the top, a factor for each node, and a sweep down. The parts are the last nodes.

    A sweep goes by pointer jumping: each step reaches twice as far up, so a deep tree takes few of them.
    """

    def __init__(self, parent: Tensor, parts: int, up: Tensor, own: Tensor, down: Tensor) -> None:
        self.num_cut, self.own, self.steps = len(parent) - parts, own, []
        while up.any() or down.any():
            self.steps.append((parent, up, down))
            parent, up, down = parent[parent], up * up[parent], down * down[parent]
        self.matrix: Tensor | None = None
        if parts <= DENSE_PARTS:
            self.matrix = self(torch.eye(parts, dtype=own.dtype, device=own.device))

    def __call__(self, of_parts: Tensor) -> Tensor:
        if self.matrix is not None:
            return self.matrix.mm(of_parts)
        values = torch.nn.functional.pad(of_parts, (0, 0, self.num_cut, 0))
        for jump, up, _ in self.steps:
            values = values.index_put((jump,), up * values, accumulate=True)
        values = self.own * values
        for jump, _, down in self.steps:
            values = values + down * values[jump]
        return values[self.num_cut :]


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
        self.sizes = torch.tensor(np.concatenate(sizes), dtype=torch.float64, device=device)
        parts = len(self.sizes)

        def on_nodes(of_cut: np.ndarray, of_parts: float) -> Tensor:
            return torch.tensor(np.append(of_cut, np.full(parts, of_parts))[:, None], device=device)

        parent = torch.tensor(
            np.searchsorted(cut, np.concatenate([tables.nodes.parent[cut], *above])), device=device
        )
        below_root = cut > 0  # the root is its own parent, with factors of 0
        ones, rho = on_nodes(below_root, 1.0), on_nodes(below_root * tables.rho[cut], 1.0)
        theta, weight = on_nodes(tables.theta[cut], 0.0), on_nodes(tables.weight[cut], 0.0)
        self.logit_offsets = _Map(parent, parts, rho, theta, ones)  # from `upward` to what the top adds to z
        self.downward = _Map(parent, parts, ones, theta, rho)  # its transpose, from the sums of g
        self.similarities = _Map(parent, parts, ones, weight, ones)  # from `mass` to what the top adds to s
