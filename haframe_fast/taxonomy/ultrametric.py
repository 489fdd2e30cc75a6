"""From a distance matrix back to the tree that gives it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..errors import TaxonomyError
from .tree import Floats, Name, Tree, arrange_tree

ROUNDING = 1e-12  # distances this close, relative to their size, are one height


def as_square(matrix: Any) -> Floats:
    if isinstance(matrix, torch.Tensor):
        matrix = matrix.detach().cpu().double().numpy()
    try:
        if np.iscomplexobj(matrix):
            raise TypeError("they must be real")
        values = np.asarray(matrix, dtype=np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise TaxonomyError(f"a distance matrix must hold numbers in rows of one length: {error}") from None
    if values.ndim != 2 or values.shape[0] != values.shape[1]:
        raise TaxonomyError(f"expected a square distance matrix, got shape {values.shape}")
    if len(values) < 2:
        raise TaxonomyError(f"a taxonomy needs at least two classes, found {len(values)}")
    return values


def check_distances(matrix: Floats, classes: Sequence[Name]) -> None:
    def refuse(wrong: np.ndarray, rule: str) -> None:
        if wrong.any():
            i, j = divmod(int(np.argmax(wrong)), len(wrong))
            raise TaxonomyError(f"{rule}, but d({classes[i]!r}, {classes[j]!r}) = {matrix[i, j]:g}")

    diagonal = np.eye(len(matrix), dtype=bool)
    refuse(~np.isfinite(matrix), "distances must be finite")
    refuse(diagonal & (matrix != 0), "the diagonal of a distance matrix must be 0")
    refuse(~diagonal & (matrix <= 0), "the distance between two classes must be positive")
    refuse(np.abs(matrix - matrix.T) > ROUNDING * matrix, "a distance matrix must be symmetric")


def recover_tree(matrix: Floats, classes: Sequence[Name]) -> Tree | None:
    """The tree whose common ancestors have these heights, or None where there is none."""
    from scipy.cluster.hierarchy import cophenet, linkage
    from scipy.spatial.distance import squareform

    condensed = squareform(matrix, checks=False)
    merges = linkage(condensed, method="single")
    if (condensed - cophenet(merges) > ROUNDING * condensed).any():
        return None

    count = len(classes)
    heights = np.append(np.zeros(count), merges[:, 2])
    parents = np.full(2 * count - 1, -1)
    parents[merges[:, :2].astype(np.int64)] = np.arange(count, 2 * count - 1)[:, None]
    # Linkage joins two at a time. Joins at one height are one node; the emptied ones get pruned.
    stands_for = np.arange(len(parents))
    for node in range(len(parents) - 2, count - 1, -1):
        above = stands_for[parents[node]]
        if heights[above] - heights[node] <= ROUNDING * heights[above]:
            stands_for[node] = above
    parents[:-1] = stands_for[parents[:-1]]
    names = [*classes, *(f"(node {index})" for index in range(count - 1))]
    return arrange_tree(parents, names, np.arange(count), heights)[0]


def why_no_tree(matrix: Floats, classes: Sequence[Name]) -> str:
    """Name three classes whose two greatest distances differ, which no tree allows."""
    # In a tree, a class is as far from each earlier class as the nearest of them implies.
    worst, triple = -1.0, (0, 0, 0)
    for i in range(2, len(matrix)):
        near = int(np.argmin(matrix[i, :i]))
        excess = np.abs(matrix[i, :i] - np.maximum(matrix[i, near], matrix[near, :i]))
        if excess.max() > worst:
            worst, triple = excess.max(), (i, near, int(np.argmax(excess)))
    a, b, c = triple
    sides = ", ".join(
        f"d({classes[i]!r}, {classes[j]!r}) = {matrix[i, j]:.12g}" for i, j in ((a, b), (b, c), (a, c))
    )
    return f"no tree gives these distances (they are not an ultrametric: {sides})"
