"""A class tree as flat arrays in canonical order. Nothing here recurses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.names import Name as Name
from ..errors import TaxonomyError
from .ontology import Ontology

Item = TypeVar("Item")
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

ADDED_ROOT = "(root)"


@dataclass(frozen=True, eq=False)
class Tree:
    """Nodes in depth-first order, the root first. The leaves are exactly the classes.

    Among siblings, those above a single class come first, and each kind is ordered by the least
    label below it. So the order depends on the tree and the labels alone. A class's *position*
    is its place among the leaves in this order; a tree frame's features lie by position, which
    makes the order part of the stored format.
    """

    parents: Ints  # [nodes], -1 for the root
    heights: Floats  # [nodes], 0 for a leaf, growing towards the root
    names: tuple[Name, ...]  # [nodes]
    class_nodes: Ints  # [classes], the leaf of each label
    ranks: tuple[str, ...] = ()  # the source's rank names, from the root down
    node_ranks: Ints | None = None  # [nodes], an index into `ranks` or -1; None without ranks
    extra: Ontology | None = None  # where this is the spanning tree of nodes that have several parents
    aliases: tuple[Name, ...] = ()  # none, or for each of `all_names` its other name, such as an id, or ""

    @property
    def num_nodes(self) -> int:
        return len(self.parents)

    @cached_property
    def all_names(self) -> tuple[Name, ...]:
        """The names of the tree's nodes, and then those of an ontology's groups outside the tree."""
        return self.names if self.extra is None else self.names + self.extra.names

    @cached_property
    def label_nodes(self) -> Ints:
        """The node of each label that `Taxonomy.encode` gives: the classes, and then the groups."""
        outside = np.arange(self.num_nodes, len(self.all_names))
        return np.concatenate([self.class_nodes, np.flatnonzero(self.heights > 0), outside])

    def parent_lists(self) -> list[list[int]]:
        """The parents of each of `all_names`. The one in the tree comes first."""
        if self.extra is not None:
            return self.extra.parent_lists
        return [[] if parent < 0 else [parent] for parent in self.parents.tolist()]

    def all_edges(self) -> tuple[Ints, Ints]:
        """The parent and the child of every edge, those outside the tree too."""
        above, below = self.parents[1:], np.arange(1, self.num_nodes)
        if self.extra is None:
            return above, below
        return np.append(above, self.extra.edges[:, 0]), np.append(below, self.extra.edges[:, 1])

    @cached_property
    def runs(self) -> Ints:
        """Sorted rows of (node, begin, end): each of `all_names` is above the positions ``begin:end``.

        A node of a plain tree has one row. The rows of one node do not overlap.
        """
        owners = parts = np.arange(self.num_nodes)
        if self.extra is not None:
            more = self.extra.parts[self.extra.parts[:, 1] < self.num_nodes]
            owners, parts = np.append(owners, more[:, 0]), np.append(parts, more[:, 1])
        return np.stack([owners, self.begins[parts], self.ends[parts]], 1)[np.lexsort((parts, owners))]

    @cached_property
    def depths(self) -> Ints:
        """Edges between each node and the root."""
        return node_depths(self.parents)

    @cached_property
    def labels(self) -> Ints:
        """The label at each position."""
        return np.argsort(self.class_nodes)

    @cached_property
    def positions(self) -> Ints:
        """The position of each label."""
        return self.begins[self.class_nodes]

    @cached_property
    def begins(self) -> Ints:
        """The classes below node v are at positions ``begins[v]:ends[v]``."""
        is_leaf = np.zeros(self.num_nodes, dtype=np.int64)
        is_leaf[self.class_nodes] = 1
        return np.cumsum(is_leaf) - is_leaf

    @cached_property
    def ends(self) -> Ints:
        """One past the last position below each node."""
        last = subtree_totals(self.parents, np.arange(self.num_nodes), np.maximum)
        return self.begins[last] + 1

    @cached_property
    def gaps(self) -> Floats:
        """The distance between the classes at positions p and p + 1."""
        # The node that follows a leaf is a child of that leaf's common ancestor with the next one.
        return self.heights[self.parents[np.sort(self.class_nodes)[:-1] + 1]]


def path_sums(parents: Ints, values: NDArray) -> NDArray:
    """Sum `values` over each node and its ancestors, in log(depth) vector steps."""
    total, jump = values.copy(), parents.copy()
    for _ in range(len(parents).bit_length()):  # enough for any tree, and an end for a cycle
        if not len(climbing := np.flatnonzero(jump >= 0)):
            break
        total[climbing] += total[jump[climbing]]
        jump[climbing] = jump[jump[climbing]]
    return total


def node_depths(parents: Ints) -> Ints:
    """Edges between each node and its root. On or below a cycle, more than there are nodes."""
    return path_sums(parents, (parents >= 0).astype(np.int64))


def subtree_totals(parents: Ints, values: Ints, combine: np.ufunc) -> Ints:
    """Combine `values` over each node and its descendants, in log(depth) vector steps."""
    total, jump = values.copy(), parents.copy()
    while len(climbing := np.flatnonzero(jump >= 0)):
        above = jump[climbing]
        combine.at(total, above, total[climbing])
        jump[climbing] = jump[above]
    return total


def pick(items: Sequence[Item], indices: Ints) -> list[Item]:
    """``items[i]`` for each index. NumPy's loop overlaps the cache misses that a comprehension waits for."""
    return np.fromiter(items, object, len(items))[indices].tolist()


def arrange_tree(
    parents: ArrayLike,
    names: Sequence[Name],
    class_nodes: ArrayLike,
    heights: Floats | None = None,
    classes: Sequence[Name] | None = None,
    ranks: Sequence[str] = (),
    node_ranks: Ints | None = None,
) -> tuple[Tree, Ints]:
    """The canonical tree of a forest whose nodes come in any order, and the source of each node, or -1.

    `parents` has -1 for a root and no cycle, and `class_nodes` gives the node of each label. Nodes above no
    class are dropped, several roots get one above them, and the lowest node above all classes becomes the
    root. Heights are taken after that, unless they are given (for one root). A class with classes below it,
    or with a height, becomes a leaf under its own node. So do all classes if any two share a node. `classes`
    gives the leaves other names, in label order. Nodes past the end of `node_ranks` have no rank.
    """
    parent, leaves = np.asarray(parents, dtype=np.int64), np.array(class_nodes, dtype=np.int64)
    if len(leaves) < 2:
        found = f"only {names[leaves[0]]!r}" if len(leaves) else "none"
        raise TaxonomyError(f"a taxonomy needs at least two classes, found {found}")
    top = len(parent)
    parent = np.append(np.where(parent < 0, top, parent), -1)
    own = np.bincount(leaves, minlength=len(parent))
    count = subtree_totals(parent, own, np.add)

    needs_leaf = (count[leaves] > 1) | (own.max() > 1)
    if heights is not None:
        needs_leaf |= heights[leaves] > 0
    hosts = leaves[needs_leaf]
    leaves[needs_leaf] = len(parent) + np.arange(len(hosts))
    parent, count = np.append(parent, hosts), np.append(count, np.ones_like(hosts))
    depth = node_depths(parent)

    above_all = np.flatnonzero(count == len(leaves))
    root = above_all[np.argmax(depth[above_all])]
    below = np.flatnonzero((count > 0) & (count < len(leaves)))
    kept = np.append(root, below)
    parent, leaves = _renumber(parent, leaves, kept)

    order, height = _canonical_order(parent, leaves, count[kept], depth[kept])
    source = kept[order]
    parent, leaves = _renumber(parent, leaves, order)
    height = height[order] if heights is None else np.append(heights, 0.0)[np.minimum(source, top)]
    if node_ranks is not None:
        node_ranks = np.append(node_ranks, -1)[np.minimum(source, len(node_ranks))]
    given = np.where(source < top, source, -1)
    source[leaves] = class_nodes if classes is None else top + 1 + np.arange(len(leaves))
    names = tuple(pick([*names, ADDED_ROOT, *(classes or ())], source))
    return Tree(parent, height, names, leaves, tuple(ranks), node_ranks), given


def _renumber(parent: Ints, leaves: Ints, order: Ints) -> tuple[Ints, Ints]:
    """Keep the nodes in `order`, whose first is the root."""
    index = np.full(len(parent), -1, dtype=np.int64)
    index[order] = np.arange(len(order))
    return np.append(-1, index[parent[order[1:]]]), index[leaves]


def _canonical_order(parent: Ints, leaves: Ints, count: Ints, depth: Ints) -> tuple[Ints, Floats]:
    """The depth-first order and the heights of a tree whose root is node 0."""
    nodes = len(parent)
    labels = np.full(nodes, len(leaves))
    labels[leaves] = np.arange(len(leaves))
    least = subtree_totals(parent, labels, np.minimum)
    height = subtree_totals(parent, depth, np.maximum) - depth

    children = np.argsort((2 * parent + (count > 1)) * len(leaves) + least)[1:]
    sizes = subtree_totals(parent, np.ones_like(parent), np.add)[children]
    before = np.cumsum(sizes) - sizes
    is_first = np.diff(parent[children], prepend=-1) != 0
    step = np.zeros(nodes, dtype=np.int64)  # from the parent's place to the node's
    step[children] = 1 + before - np.maximum.accumulate(np.where(is_first, before, 0))
    return np.argsort(path_sums(parent, step)), height.astype(np.float64)
