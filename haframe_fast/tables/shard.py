"""A tree frame cut into runs of positions, one for each rank."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..taxonomy.tree import Ints
from .tree import Branches, TreeTables


def cut_nodes(nodes: Branches, bounds: Sequence[int]) -> Ints:
    """The root and the nodes whose positions lie in more than one of the runs between `bounds`."""
    first, last = (np.searchsorted(bounds, ends, side="right") for ends in (nodes.begin, nodes.end - 1))
    return np.flatnonzero((first != last) | (nodes.parent < 0))


class ShardTables:
    """The positions ``begin:end`` of a tree frame, as a tree of its own with the arrays of `TreeTables`.

    The children that a cut node has wholly inside the run lie side by side, and form a *part*. Node 0
    is a root without leaves, whose children are one node for each part, in the order of their
    positions. The root and these nodes add nothing: their weight and theta are 0, and their rho is 1.
    So this tree's product gives each part's logits with nothing above it. A part's node may have a
    single child, and the root too. Positions count from `begin`, and each is its own label.
    """

    def __init__(self, tables: TreeTables, begin: int, end: int) -> None:
        whole, size = tables.nodes, end - begin
        inside = (whole.begin >= begin) & (whole.end <= end) & (whole.parent >= 0)
        kept, leaf_parent = np.flatnonzero(inside), tables.leaf_parent[begin:end]
        subtrees, loose = kept[~inside[whole.parent[kept]]], np.flatnonzero(~inside[leaf_parent])

        # The cut node above each subtree and loose leaf. A part starts wherever that changes.
        starts = np.append(whole.begin[subtrees] - begin, loose)
        above = np.append(whole.parent[subtrees], leaf_parent[loose])[np.argsort(starts)]
        changes = np.diff(above, prepend=-1) != 0
        part_begin = np.sort(starts)[changes]
        self.part_above = above[changes]  # the cut node of each part, among the whole tree's nodes

        # Node 0, the parts and the kept nodes, in depth-first order.
        count = len(part_begin)
        source = np.concatenate([[0], self.part_above, kept])
        begins = np.concatenate([[0], part_begin, whole.begin[kept] - begin])
        ends = np.concatenate([[size], part_begin[1:], [size], whole.end[kept] - begin])
        order = np.argsort(begins, kind="stable")
        place, added = np.argsort(order), order <= count
        self.parts = place[1 : count + 1]  # the node of each part

        def renumber(parents: Ints, positions: Ints) -> Ints:
            part = np.searchsorted(part_begin, positions, side="right")
            return place[np.where(inside[parents], 1 + count + np.searchsorted(kept, parents), part)]

        parent = np.concatenate(
            [[-1], np.zeros(count, int), renumber(whole.parent[kept], begins[count + 1 :])]
        )
        source = source[order]
        self.leaf_parent = renumber(leaf_parent, np.arange(size))
        leaves = np.bincount(self.leaf_parent, minlength=len(order))
        self.nodes = Branches(parent[order], begins[order], ends[order], leaves, whole.height[source])
        self.weight = np.where(added, 0, tables.weight[source])
        self.theta = np.where(added, 0, tables.theta[source])
        self.rho = np.where(added, 1, tables.rho[source])
        self.leaf_weight = tables.leaf_weight[source]
        self.leaf_parts = np.repeat(np.arange(count), np.diff(part_begin, append=size))
        self.signs = tables.signs[begin:end]
        self.labels = self.positions = np.arange(size)
        self.begin, self.end, self.num_classes, self.total_classes = begin, end, size, tables.num_classes
