"""The parents that a spanning tree leaves out, and what follows from them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from .tree import Ints, Name


@dataclass(frozen=True, eq=False)
class Ontology:
    """All parents of a tree's nodes.

    A group whose classes all hang elsewhere in the tree is no node of it. Such *outside groups* are
    numbered on from the tree's nodes. The root is above every node.
    """

    tree_parents: Ints  # [tree nodes]
    names: tuple[Name, ...]  # of the outside groups
    edges: Ints  # [n, 2] of (parent, child) that the tree lacks, sorted by child and then by parent

    @property
    def num_nodes(self) -> int:
        return len(self.tree_parents) + len(self.names)

    @cached_property
    def parent_lists(self) -> list[list[int]]:
        """The parents of each node. The one in the tree comes first."""
        lists = [[] if parent < 0 else [parent] for parent in self.tree_parents.tolist()]
        lists += [[] for _ in self.names]
        for parent, child in self.edges.tolist():
            lists[child].append(parent)
        return lists

    def ancestors(self, node: int) -> set[int]:
        """The node and all that are above it."""
        parent_lists, found, waiting = self.parent_lists, {node}, [node]
        while waiting:
            for parent in parent_lists[waiting.pop()]:
                if parent not in found:
                    found.add(parent)
                    waiting.append(parent)
        return found

    @cached_property
    def levels(self) -> Ints:
        """The edges on the longest way from the root to each node; -1 on a cycle."""
        above = np.append(self.tree_parents[1:], self.edges[:, 0])
        below = np.append(np.arange(1, len(self.tree_parents)), self.edges[:, 1])
        return longest_paths(above, below, self.num_nodes)

    def shared_levels(self, pairs: Ints) -> Ints:
        """For [n, 2] nodes, the level of the deepest node that is at or above both."""
        distinct, places = np.unique(pairs, axis=0, return_inverse=True)
        ancestors = cache(self.ancestors)
        levels = [self.levels[list(ancestors(a) & ancestors(b))].max() for a, b in distinct.tolist()]
        return np.array(levels, dtype=np.int64)[places.reshape(-1)]

    def path_overlap(self, nodes: Ints, others: Ints) -> Ints:
        """As `NodeTables.path_overlap`."""
        rows, counts = np.unique(np.column_stack([others, nodes]), axis=0, return_counts=True)
        ancestors = cache(self.ancestors)
        sizes = np.empty((len(rows), 3), dtype=np.int64)
        for place, (other, *row) in enumerate(rows.tolist()):
            first, second = set().union(*map(ancestors, row)), ancestors(other)
            sizes[place] = len(first & second), len(first), len(second)
        return counts @ (sizes - 1)

    @cached_property
    def parts(self) -> Ints:
        """Sorted rows of (node, part), which give all that is below a node but not in its own subtree.

        A part is a whole subtree of the tree, or one outside group. A node's parts do not overlap, so
        a class that it reaches by two routes counts once. There are fewer rows than (node, ancestor) pairs.
        """
        owners: list[int] = []
        parts: list[int] = []
        for part in np.unique(self.edges[:, 1]).tolist():
            above = self.ancestors(part) - {part}
            if part < len(self.tree_parents):  # what is above its parent has it within a greater part
                above -= self.ancestors(int(self.tree_parents[part]))
            owners += above
            parts += [part] * len(above)
        rows = np.array([owners, parts], dtype=np.int64).T
        return rows[np.argsort(rows[:, 0], kind="stable")]


def longest_paths(above: Ints, below: Ints, count: int) -> Ints:
    """The most edges from a root to each of `count` nodes; -1 for a node on a cycle or below one."""
    children = below[np.argsort(above, kind="stable")].tolist()
    starts = [0, *np.cumsum(np.bincount(above, minlength=count)).tolist()]
    waiting = np.bincount(below, minlength=count).tolist()
    depth = [0] * count
    ready = [node for node in range(count) if not waiting[node]]
    for node in ready:
        for child in children[starts[node] : starts[node + 1]]:
            depth[child] = max(depth[child], depth[node] + 1)
            waiting[child] -= 1
            if not waiting[child]:
                ready.append(child)
    return np.where(np.array(waiting) > 0, -1, depth)
