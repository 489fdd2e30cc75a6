"""Checks on the arrays of a stored frame.

A right checksum rules out damage, but not a faulty writer, and the kernels trust these arrays.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..taxonomy import Name, Tree
from ..taxonomy.tree import build_tree


def require(holds: bool | np.bool_, what: str) -> None:
    if not holds:
        raise ValueError(f"expected {what}")


def checked_tree(arrays: dict[str, np.ndarray], names: Sequence[Name]) -> Tree:
    parents, heights, leaves = arrays["parents"], arrays["heights"], arrays["class_nodes"]
    count = len(names)
    require(
        parents.shape == heights.shape == (count,) and leaves.ndim == 1, "one parent, height and name a node"
    )
    require(
        parents.dtype == leaves.dtype == np.int64 and heights.dtype == np.float64,
        "int64 nodes and float64 heights",
    )
    require(((parents >= -1) & (parents < np.arange(count))).all(), "every parent before its children")
    require(((leaves >= 0) & (leaves < count)).all(), "classes that are nodes")
    require(
        (parents[1:] >= 0).all() and not np.isin(leaves, parents).any(),
        "one root, and classes that are leaves",
    )
    tree = build_tree(parents, names, leaves, heights)
    require(
        np.array_equal(tree.parents, parents) and np.array_equal(tree.class_nodes, leaves),
        "nodes in canonical order",
    )
    grows = (heights[parents[1:]] > heights[1:]).all()
    require(
        grows and np.isfinite(heights[0]) and not heights[leaves].any(),
        "heights that grow from 0 to the root",
    )
    return tree


def check_signs(signs: np.ndarray, num_classes: int) -> None:
    holds = signs.dtype == np.int8 and signs.shape == (num_classes,) and (np.abs(signs) == 1).all()
    require(holds, f"{num_classes} signs of +1 or -1")


def check_vectors(vectors: np.ndarray, num_classes: int | None) -> None:
    require(
        vectors.dtype in (np.float32, np.float64) and vectors.ndim == 2 and vectors.size > 0,
        "a matrix of vectors",
    )
    require(num_classes in (None, len(vectors)), f"{num_classes} vectors")
    require(np.isfinite(vectors).all(), "finite vectors")
