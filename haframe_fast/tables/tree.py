"""The coefficients of the tree frame, in float64 on the host. docs/mathematics.md derives them."""

from __future__ import annotations

import hashlib
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np

from .._core.table_cache import TableCache
from ..errors import FrameError
from ..taxonomy.tree import Floats, Ints, Tree, path_sums
from .mapping import Mapping, check_floor, floor_range, lowest_grid_floor

Layout = TypeVar("Layout")

SMALLEST_LEAF_WEIGHT = 1e-12  # a leaf's weight is an eigenvalue of S


@dataclass(frozen=True, eq=False)
class Branches:
    """The nodes with two or more children, in depth-first order; chains of single children are merged.

    Node v lies above positions ``begin[v]:end[v]``, of which the first ``leaves[v]`` are its own
    leaf children. A node may have none.
    """

    parent: Ints  # -1 for the root, which is node 0
    begin: Ints
    end: Ints
    leaves: Ints
    height: Floats  # as a share of the root's

    @classmethod
    def of(cls, tree: Tree) -> Branches:
        is_branch = np.bincount(tree.parents[1:], minlength=tree.num_nodes) > 1
        nodes = np.flatnonzero(is_branch)
        # An only child follows its parent directly, so each chain is a run of consecutive nodes.
        starts_chain = np.append(True, is_branch[tree.parents[1:]])
        chain_top = np.maximum.accumulate(np.where(starts_chain, np.arange(tree.num_nodes), 0))
        branch_above = (np.cumsum(is_branch) - 1)[tree.parents[chain_top]]
        return cls(
            parent=np.append(-1, branch_above[nodes[1:]]),
            begin=tree.begins[nodes],
            end=tree.ends[nodes],
            leaves=np.bincount(branch_above[tree.class_nodes], minlength=len(nodes)),
            height=tree.heights[nodes] / tree.heights[0],
        )

    def weights(self, mapping: Mapping, s_min: float) -> tuple[Floats, Floats]:
        """The weight c of each node, and of its leaf children."""
        weight = mapping.drop(self.height, self.height[self.parent.clip(0)], s_min)
        weight[0] = mapping.similarity(self.height[:1], s_min)[0]
        return weight, mapping.drop(np.zeros_like(self.height), self.height, s_min)

    def masses(self, weight: Floats, leaf_weight: Floats) -> Floats:
        """The upward pass: q of each node, the sum of its children's ``m = q / (1 + c q)``."""
        mass, weights, parents = (self.leaves / leaf_weight).tolist(), weight.tolist(), self.parent.tolist()
        for node in range(len(mass) - 1, 0, -1):
            q = mass[node]
            mass[parents[node]] += q / ((1 + weights[node] * q) or 1e-16)
        return np.array(mass)

    def total_mass(self, mapping: Mapping) -> float:
        """The sum of the entries of the inverse of S at s = 0, which decides the valid floors."""
        weight, leaf_weight = self.weights(mapping, 0.0)
        if leaf_weight.min() < SMALLEST_LEAF_WEIGHT:
            least = SMALLEST_LEAF_WEIGHT / self.height.min()
            remedy = f"the valid range is gamma > {least:.3g}" if mapping.gamma else "merge them"
            raise FrameError(
                f"the nearest classes would get the same vector (gamma={mapping.gamma}): {remedy}"
            )
        q = self.masses(weight, leaf_weight)[0]
        return float(q / (1 + weight[0] * q))

    def floor(self, mapping: Mapping, s_min: float | None) -> float:
        """`s_min` if it gives a frame, or the paper's choice for None."""
        mass, num_classes = self.total_mass(mapping), int(self.end[0])
        if s_min is not None:
            return check_floor(s_min, mass)
        if (lowest := lowest_grid_floor(mass, num_classes)) is not None:
            return lowest
        remedy = f"pass an s_min in the valid range {floor_range(mass)}"
        if mapping.gamma is None:
            raise FrameError(f"the linear mapping is singular at every default s_min here: {remedy}")
        low, high = 0.0, min(mapping.gamma, 50 / self.height.min())
        while high - low > 0.01 * high:
            middle = (low + high) / 2
            works = lowest_grid_floor(self.total_mass(Mapping(middle)), num_classes) is not None
            low, high = (middle, high) if works else (low, middle)
        raise FrameError(
            f"gamma={mapping.gamma:g} gives no frame, since S is singular at every default s_min: "
            f"the valid range is 0 < gamma < {low:.3g}, or {remedy}"
        )


class TreeTables:
    """All that a back end needs of a tree frame. Nothing in it changes after construction.

    Leaves are indexed by position, which is also the index of their feature. For a leaf, theta is
    ``sqrt(leaf_weight[parent])`` and rho is its reciprocal.
    """

    _by_key: ClassVar[weakref.WeakValueDictionary[str, TreeTables]] = weakref.WeakValueDictionary()

    def __init__(self, tree: Tree, mapping: Mapping, s_min: float | None, signs: np.ndarray) -> None:
        self.nodes = nodes = Branches.of(tree)
        self.s_min = nodes.floor(mapping, s_min)
        self.num_classes = len(tree.class_nodes)

        # One value for each node.
        self.weight, self.leaf_weight = nodes.weights(mapping, self.s_min)
        self.similarity = mapping.similarity(nodes.height, self.s_min)  # S of two classes that meet here
        root = np.sqrt(1 + self.weight * nodes.masses(self.weight, self.leaf_weight))
        self.rho = 1 / root
        self.theta = self.weight / (1 + root)

        # One value for each leaf.
        self.leaf_parent = np.repeat(np.arange(len(nodes.parent)), nodes.leaves)
        self.signs = signs  # int8, +1 or -1
        self.labels = tree.labels  # the label at each position
        self.positions = tree.positions  # the position of each label

        self.ancestor_spans = ancestor_spans(tree)
        self.ancestor_runs = ancestor_runs(tree)

        # Operators in a compiled graph take no Python object, so they name the tables by this key.
        # It depends on the content alone, which lets equal frames share graphs and the compiler's cache.
        digest = hashlib.sha256(repr((mapping.gamma, self.s_min, self.num_classes)).encode())
        for array in (nodes.parent, nodes.leaves, nodes.height, signs, self.labels, self.ancestor_spans):
            digest.update(np.ascontiguousarray(array).data)
        if self.ancestor_runs is not None:
            digest.update(self.ancestor_runs.tobytes())
        self.key = digest.hexdigest()
        self._layouts = TableCache()

    @classmethod
    def shared(cls, tree: Tree, mapping: Mapping, s_min: float | None, signs: np.ndarray) -> TreeTables:
        """One object for all equal frames, which so share their layouts."""
        tables = cls(tree, mapping, s_min, signs)
        return cls._by_key.setdefault(tables.key, tables)

    @classmethod
    def find(cls, key: str) -> TreeTables:
        try:
            return cls._by_key[key]
        except KeyError:
            raise FrameError(
                "this graph names a frame that does not exist in this process: build it first"
            ) from None

    @cached_property
    def similarity_norms(self) -> Floats:
        """``|S[k]|^2`` for the class at each position."""
        # S[k, j]^2 is the sum, over the common ancestors of k and j, of each one's rise in S^2.
        nodes, squares = self.nodes, self.similarity**2
        rises = squares - np.append(0, squares[nodes.parent[1:]])
        return (path_sums(nodes.parent, (nodes.end - nodes.begin) * rises) + 1 - squares)[self.leaf_parent]

    @property
    def label_spans(self) -> Ints:
        """The positions ``begin:end`` that each label names: the classes, and then the ancestor labels."""
        return np.concatenate([self.positions[:, None] + [0, 1], self.ancestor_spans])

    def layout(self, make: Callable[..., Layout], *args: Any) -> Layout:
        """``make(self, *args)``, computed once: a back end's own arrangement of these tables."""
        return self._layouts.get(make, self, *args)


def ancestor_spans(tree: Tree) -> Ints:
    """One row for each ancestor label: the positions below the taxonomy's inner nodes, in their order."""
    inner = np.flatnonzero(tree.heights > 0)
    return np.stack([tree.begins[inner], tree.ends[inner]], 1)


def ancestor_runs(tree: Tree) -> Ints | None:
    """Sorted rows of (label, begin, end) for an ontology's groups whose positions their spans do not give.

    Those are the groups that have classes outside their subtree, or lie outside the tree. None if none does.
    """
    if tree.extra is None:
        return None
    nodes = tree.runs[:, 0]
    runs = tree.runs[(np.bincount(nodes)[nodes] > 1) | (nodes >= tree.num_nodes)]
    runs[:, 0] = np.argsort(tree.label_nodes)[runs[:, 0]]
    return runs if len(runs) else None


def draw_signs(seed: int, count: int) -> np.ndarray:
    """+1 or -1 for each position. SHAKE-128 is a standard, so a seed's signs never change."""
    stream = hashlib.shake_128(f"haframe_fast signs {seed}".encode()).digest(math.ceil(count / 8))
    bits = np.unpackbits(np.frombuffer(stream, dtype=np.uint8), count=count)
    return 1 - 2 * bits.astype(np.int8)
