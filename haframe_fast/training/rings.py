"""The classes as a row's label sees them, which is all that HXE and soft labels need of the tree.

Ring 0 is the label, and ring j holds the classes that its j-th ancestor adds. All classes of a ring are
equally far from the label. Everything here takes O(K) a row, however deep the tree is.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.tensors import widest_float
from ..taxonomy.tree import Tree


class Rings(NamedTuple):
    """Each row has as many rings as the deepest label. Those past its root are empty."""

    of_positions: Tensor  # int64 [rows, K]
    depths: Tensor  # int64 [rows, rings], of the node that closes the ring; 0 from the root on
    distances: Tensor  # [rows, rings], as a share of the tree's height


class Lineages:
    """The ancestors of every class, in memory linear in the nodes."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        # A position's ancestor at some depth has the last key that is not above the position's own.
        keys = tree.depths * len(tree.labels) + tree.begins
        order = np.argsort(keys)
        self.keys, self.begins, self.ends = (
            torch.tensor(values[order], device=device) for values in (keys, tree.begins, tree.ends)
        )
        self.distances = torch.tensor(
            tree.heights[order] / tree.heights[0], dtype=widest_float(device), device=device
        )
        self.labels, self.positions, self.class_depths = (
            torch.tensor(values, device=device)
            for values in (tree.labels, tree.positions, tree.depths[tree.class_nodes])
        )
        self.steps = torch.arange(tree.depths.max() + 1, device=device)

    def rings(self, labels: Tensor) -> Rings:
        count, own = len(self.labels), self.positions[labels, None]
        depths = (self.class_depths[labels, None] - self.steps).clamp_min(0)
        nodes = torch.searchsorted(self.keys, depths[:, 1:] * count + own, right=True) - 1
        begins, ends = torch.cat([own, self.begins[nodes]], 1), torch.cat([own + 1, self.ends[nodes]], 1)
        # A position's ring is the number of these spans that do not hold it.
        changes = torch.zeros(len(labels), count + 1, dtype=torch.int32, device=labels.device)
        ones = torch.ones_like(begins, dtype=torch.int32)
        changes[:, 0] = len(self.steps)
        changes.scatter_add_(1, begins, -ones).scatter_add_(1, ends, ones)
        return Rings(changes.cumsum_(1)[:, :-1].long(), depths, F.pad(self.distances[nodes], (1, 0)))


class RingSums:
    """The log-sum-exp of each ring's logits, and the way back from a gradient in those."""

    def __init__(self, lineages: Lineages, rings: Rings, logits: Tensor) -> None:
        self.positions, self.index = lineages.positions, rings.of_positions
        values = logits.index_select(1, lineages.labels)
        peaks = values.new_full(rings.depths.shape, -torch.inf).scatter_reduce_(1, self.index, values, "amax")
        self.exponentials = values.sub_(peaks.gather(1, self.index)).exp_()
        sums = torch.zeros_like(peaks, dtype=rings.distances.dtype)
        sums.scatter_add_(1, self.index, self.exponentials.to(sums.dtype))
        self.sums = sums.clamp_min(1)  # which only an empty ring is below
        self.logs = self.sums.log() + peaks

    def logits_grad(self, logs_grad: Tensor) -> Tensor:
        factors = (logs_grad / self.sums).to(self.exponentials.dtype)
        return factors.gather(1, self.index).mul_(self.exponentials).index_select(1, self.positions)


def path_cross_entropy(logs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """``-sum(weights[j] * log P(rings 0 to j))`` for each row, and its gradient in `RingSums.logs`."""
    within = logs.logcumsumexp(1)
    whole = within[:, -1:]
    pulls = (weights.log() - within).flip(1).logcumsumexp(1).flip(1)
    grad = weights.sum(1, keepdim=True) * (logs - whole).exp() - (logs + pulls).exp()
    return (weights * (whole - within)).sum(1), grad
