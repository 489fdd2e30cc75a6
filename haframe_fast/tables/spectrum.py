"""The least and greatest eigenvalue of a tree's S, with no K x K matrix."""

from __future__ import annotations

import math

import numpy as np

from .tree import Branches


def eigenvalue_bounds(nodes: Branches, weight: np.ndarray, leaf_weight: np.ndarray) -> tuple[float, float]:
    """Bisect on the inertia of ``S - shift * I``, which is the same tree with lighter leaves."""
    num_classes = int(nodes.end[0])

    def count_below(shift: float) -> int:
        shifted = leaf_weight - shift
        shifted[shifted == 0] = np.spacing(shift)
        # A node adds a rank-one term, which moves one eigenvalue across zero where 1 + c q < 0.
        crosses = 1 + weight * nodes.masses(weight, shifted) < 0
        return int(nodes.leaves[shifted < 0].sum() - np.sign(weight[crosses]).sum())

    def bisect(low: float, high: float, count: int) -> float:
        while high - low > 1e-13 * high:
            middle = math.sqrt(low * high)
            low, high = (low, middle) if count_below(middle) >= count else (middle, high)
        return (low + high) / 2

    # The difference of two sibling leaves is an eigenvector. Only a negative root can go lower.
    least = float(leaf_weight.min())
    if weight[0] < 0 and count_below(least * (1 - 1e-13)):
        least = bisect(1e-30, least, 1)
    return least, bisect(1 - 1e-9, num_classes + 1.0, num_classes)
