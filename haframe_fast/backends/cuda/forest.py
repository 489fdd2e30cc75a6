"""Cuts a tree into the groups, nodes and pieces of its tiles, and the top above them."""

from __future__ import annotations

import numpy as np

from ...tables.shard import ShardTables, cut_nodes
from ...tables.tree import TreeTables
from ...taxonomy.tree import Ints, node_depths

GROUP_LEAVES = 24
MOST_CHILDREN = 12  # a wider node gets helper nodes below it, which add nothing
FLOAT_LEVELS = 20  # of branching in a tile, whose float32 sums would drift along a longer path

GROUP, NODE, PIECE, TOP = range(4)
ITEM = np.dtype(
    [(name, np.int64) for name in ("kind", "parent", "begin", "end", "part")]
    + [(name, np.float64) for name in ("theta", "rho", "weight", "leaf_weight")]
)


def heights(parent: Ints) -> Ints:
    """The longest way down from each node of a forest, where -1 marks a root's parent."""
    inner = np.unique(parent[parent >= 0])
    inner = inner[np.argsort(-node_depths(parent)[inner])]
    found = np.zeros(len(parent) + 1, int)  # the last takes what the roots hand up
    found[inner] = 1
    values = found.tolist()
    for node, above in zip(inner.tolist(), parent[inner].tolist()):
        values[above] = max(values[above], values[node] + 1)
    return np.array(values[:-1])


def fixed_top(tables: TreeTables | ShardTables) -> np.ndarray:
    """Which nodes belong to the top wherever the tiles are cut."""
    top = heights(tables.nodes.parent) > FLOAT_LEVELS
    top[0] = True
    if isinstance(tables, ShardTables):
        top[tables.parts] = True
    return top


def slots_by_position(tables: TreeTables | ShardTables) -> tuple[Ints, Ints]:
    """About how many groups, and how many nodes, start at each position."""
    nodes, size = tables.nodes, tables.num_classes
    is_inner = nodes.end - nodes.begin > nodes.leaves.clip(max=GROUP_LEAVES)
    starts_group = (np.arange(size) - nodes.begin[tables.leaf_parent]) % GROUP_LEAVES == 0
    return starts_group.astype(int), np.bincount(nodes.begin[is_inner], minlength=size)


def cut(tables: TreeTables | ShardTables, bounds: Ints) -> np.ndarray:
    """The tree as records of `ITEM`, where tile i has the positions ``bounds[i]:bounds[i + 1]``."""
    nodes, top = tables.nodes, fixed_top(tables)
    top[cut_nodes(nodes, bounds.tolist())] = True
    is_group = ~top & (nodes.end - nodes.begin == nodes.leaves) & (nodes.leaves <= GROUP_LEAVES)
    items = _blank(np.where(top, TOP, np.where(is_group, GROUP, NODE)), nodes.parent, nodes.begin, nodes.end)
    items["theta"], items["rho"], items["weight"] = tables.theta, tables.rho, tables.weight
    items["leaf_weight"] = np.where(is_group, tables.leaf_weight, 0)
    if isinstance(tables, ShardTables):
        items["part"][tables.parts] = np.arange(len(tables.parts))

    # The leaves of every other node, in even groups that stay within a tile.
    runs = np.union1d(nodes.begin, bounds[:-1])
    sizes = np.diff(runs, append=bounds[-1])
    loose = ~is_group[tables.leaf_parent[runs]]
    begin, end = _split(runs[loose], sizes[loose], GROUP_LEAVES)
    groups = _blank(GROUP, tables.leaf_parent[begin], begin, end)
    groups["leaf_weight"] = tables.leaf_weight[groups["parent"]]
    items = np.append(items, groups)

    # A piece for each run of siblings that hangs from the top.
    loose = np.flatnonzero((items["kind"] != TOP) & (items["kind"][items["parent"]] == TOP))
    loose = loose[np.argsort(items["begin"][loose])]
    new_parent = np.diff(items["parent"][loose], prepend=-1) != 0
    starts = np.flatnonzero(new_parent | np.isin(items["begin"][loose], bounds))
    items = _gather(items, loose, starts, PIECE)

    while (wide := np.bincount(items["parent"][1:], minlength=len(items)) > MOST_CHILDREN).any():
        children = 1 + np.flatnonzero(wide[items["parent"][1:]])
        children = children[np.lexsort((items["begin"][children], items["parent"][children]))]
        _, first, sizes = np.unique(items["parent"][children], return_index=True, return_counts=True)
        starts, _ = _split(first, sizes, MOST_CHILDREN)
        above = items["kind"][items["parent"][children[starts]]]
        items = _gather(items, children, starts, np.where(above == TOP, TOP, NODE))
    return items


def _blank(kind: Ints | int, parent: Ints, begin: Ints, end: Ints) -> np.ndarray:
    """Items that add nothing to their leaves."""
    items = np.zeros(len(parent), ITEM)
    items["kind"], items["parent"], items["begin"], items["end"] = kind, parent, begin, end
    items["part"], items["rho"] = -1, 1
    return items


def _split(begin: Ints, size: Ints, most: int) -> tuple[Ints, Ints]:
    """Cut runs into the fewest even ones of at most `most`."""
    counts = -(-size // most)
    index = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    begin, size, counts = (np.repeat(values, counts) for values in (begin, size, counts))
    return begin + index * size // counts, begin + (index + 1) * size // counts


def _gather(items: np.ndarray, children: Ints, starts: Ints, kind: Ints | int) -> np.ndarray:
    """Put a new item between each run of `children`, which are siblings, and their parent."""
    ends = np.append(starts[1:], len(children))
    first, last = items[children[starts]], items[children[ends - 1]]
    items["parent"][children] = len(items) + np.repeat(np.arange(len(starts)), ends - starts)
    return np.append(items, _blank(kind, first["parent"], first["begin"], last["end"]))
