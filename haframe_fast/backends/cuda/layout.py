"""The kernels' tables, as csrc/cuda/arguments.cuh defines them. docs/internals/passes.md has the notation.

`forest.cut` gives the tree as *items*: groups, nodes, pieces and the nodes of the top. Here each item gets
a slot, and the records that the kernels read are packed in the order of the slots.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...tables.shard import ShardTables
from ...tables.tree import TreeTables
from ...taxonomy.tree import Ints
from . import forest
from .forest import GROUP, PIECE, TOP

WARP = 32
BANKS = 16  # of shared memory, counted in columns of four 16-bit rows
MAX_COLUMNS = 2**16 - 1  # columns and slots are counted in 16 bits
NODE_ARRAYS, GROUP_ARRAYS = 4, 2  # how many values of a row each keeps, as in csrc/cuda/tile.cuh
LOG2_E = np.log2(np.e)

Arrays = dict[str, np.ndarray]  # the pointers of the struct `Tables`, in its order


class Shape(NamedTuple):
    """What a plan depends on. The counts from `columns` on are the largest of any tile."""

    classes: int
    parts: int
    top_nodes: int
    top_levels: int
    top_slots: int
    top_width: int  # the most nodes on one level
    tiles: int
    columns: int
    groups: int
    items: int  # nodes and groups
    slots: int  # with their gaps
    levels: int

    @property
    def resident(self) -> bool:
        return self.top_slots == 2  # the root and one piece


def arrange(tables: TreeTables | ShardTables, bounds: Ints) -> tuple[Arrays, Shape]:
    """For tiles that have the positions ``bounds[i]:bounds[i + 1]``."""
    items = forest.cut(tables, bounds)
    tiles = _Tiles(items, bounds)
    nodes, groups = tiles.nodes, tiles.groups
    pieces = nodes[items["kind"][nodes] == PIECE]
    top = _Top(items, pieces)
    parent, theta, rho = items["parent"], items["theta"], items["rho"]
    ranges, count, slot = tiles.ranges, tiles.count, tiles.slot

    # In a group of n leaves under a node of their own, w = leaf_theta * sign * x + kappa * sum(sign * x).
    # So mean(w) = omega * mean(sign * x). The read pass takes sign * x times `slope`, for powers of two.
    leaf_theta = np.sqrt(items["leaf_weight"][groups])
    kappa = theta[groups] / leaf_theta
    omega = leaf_theta + kappa * count[groups]
    slope = (LOG2_E * leaf_theta).astype(np.float32)
    to_mean = (omega / slope).astype(np.float32)
    of_mean = LOG2_E * kappa * count[groups] / omega
    # A node hands its parent rho * t. A group keeps mean(w) in place of t, made with the rounded constants.
    to_parent = rho.copy()
    to_parent[groups] = count[groups] / omega / to_mean / slope
    first_edge, edges = tiles.edges(to_parent)

    tile_of_position = np.repeat(np.arange(len(tiles.columns)), tiles.columns)
    by_label = np.lexsort((tables.labels, tile_of_position))
    spans = np.stack([tables.positions, tables.positions + 1], 1)
    if isinstance(tables, ShardTables):
        parts, norms = len(tables.parts), np.zeros(0)
    else:
        parts, norms = 0, tables.similarity_norms[tables.positions]
        spans = np.vstack([spans, tables.ancestor_spans])

    arrays = {
        "tiles": tiles.records(pieces),
        "groups": _records(ranges[groups], slot[parent[groups]], leaf_theta, kappa),
        "rising_groups": _records(ranges[groups], slope, to_mean, of_mean),
        "rising": _records(
            ranges[nodes], first_edge[nodes] << 5 | tiles.children[nodes], theta[nodes], 1 / count[nodes]
        ),
        "falling": _records(ranges[nodes], slot[tiles.parent[nodes]], theta[nodes], rho[nodes]),
        "edges": edges,
        "group_weights": np.stack([items["weight"][groups], items["leaf_weight"][groups]], 1),
        "node_weights": items["weight"][nodes],
        "levels": tiles.levels.astype(np.int32),
        "pieces": _records(slot[pieces], top.slot[parent[pieces]]),
        "top_nodes": top.records(tiles.children),
        "top_levels": top.levels.astype(np.int32),
        "top_children": top.children.astype(np.int32),
        "signs": np.where(tables.signs < 0, 0x8000, 0).astype(np.uint16),
        "labels": tables.labels.astype(np.int32),
        "sorted_labels": tables.labels[by_label].astype(np.int32),
        "sorted_columns": (by_label - bounds[tile_of_position]).astype(np.uint16),
        "spans": spans.astype(np.int32),
        "similarity_norms": norms,
    }
    shape = Shape(
        classes=tables.num_classes,
        parts=parts,
        top_nodes=len(top.nodes),
        top_levels=len(top.levels) - 1,
        top_slots=len(top.nodes) + len(pieces),
        top_width=int(np.diff(top.levels).max()),
        tiles=len(tiles.columns),
        columns=int(tiles.columns.max()),
        groups=int(tiles.group_counts.max()),
        items=int((tiles.node_counts + tiles.group_counts).max()),
        slots=int((tiles.group_slots + _room(tiles.group_counts, GROUP_ARRAYS)).max()),
        levels=int(tiles.level_counts.max()),
    )
    return arrays, shape


class _Tiles:
    """The order and the slots of the items below the top. Arrays go by item, or by tile where they count."""

    def __init__(self, items: np.ndarray, bounds: Ints) -> None:
        self.kind, self.bounds, self.columns = items["kind"], bounds, np.diff(bounds)
        self.tile = tile = np.searchsorted(bounds, items["begin"], side="right") - 1
        self.count = items["end"] - items["begin"]
        begin = items["begin"] - bounds[tile]
        self.ranges = begin | (begin + self.count) << 16
        self.parent = np.where(self.kind >= PIECE, -1, items["parent"])  # a piece has none in its tile
        self.children = np.bincount(items["parent"][1:], minlength=len(items))
        height = forest.heights(self.parent)

        # Nodes lie by height. The largest come first, so that the threads of a warp loop equally long.
        nodes = np.flatnonzero((self.kind != GROUP) & (self.kind != TOP))
        self.nodes = nodes = nodes[np.lexsort((-self.children[nodes], height[nodes], tile[nodes]))]
        groups = np.flatnonzero(self.kind == GROUP)
        self.groups = groups = groups[_order_groups(tile[groups], begin[groups], self.count[groups])]
        self.node_counts = np.bincount(tile[nodes], minlength=len(self.columns))
        self.group_counts = np.bincount(tile[groups], minlength=len(self.columns))

        self.slot = np.full(len(items) + 1, -1)  # the last serves a parent of -1
        self.slot[nodes] = _slots(_ranks(tile[nodes]), NODE_ARRAYS)
        self.group_slots = _room(self.node_counts, NODE_ARRAYS)
        self.slot[groups] = self.group_slots[tile[groups]] + _slots(_ranks(tile[groups]), GROUP_ARRAYS)

        self.place_in_level = _ranks(tile[nodes] * len(items) + height[nodes])
        starts_level = self.place_in_level == 0
        self.level_counts = np.bincount(tile[nodes[starts_level]])
        first_nodes = _ranks(tile[nodes])[starts_level]
        self.levels = np.insert(first_nodes, np.cumsum(self.level_counts), self.node_counts)

    def edges(self, to_parent: np.ndarray) -> tuple[Ints, np.ndarray]:
        """Each node's first edge, and the `Edge` records. A warp's are interleaved, largest child first."""
        lane = self.place_in_level % WARP
        room = WARP * self.children[self.nodes[lane == 0]]  # of each warp, whose first node is its widest
        first_edge = np.zeros(len(self.kind), int)
        first_edge[self.nodes] = _starts(room)[np.cumsum(lane == 0) - 1] + lane

        below = np.flatnonzero(self.kind < PIECE)
        below = below[np.lexsort((-self.count[below], self.parent[below]))]
        places = first_edge[self.parent[below]] + WARP * _ranks(self.parent[below])
        edges = np.zeros((room.sum(), 2), np.uint32)
        edges[places] = _records(self.slot[below] << 16 | self.count[below], to_parent[below])
        return first_edge, edges

    def records(self, pieces: Ints) -> np.ndarray:
        """The struct `Tile` of each."""
        piece_counts = np.bincount(self.tile[pieces])
        return _records(
            self.bounds[:-1],
            self.columns,
            _starts(self.group_counts),
            self.group_counts,
            _starts(self.node_counts),
            self.node_counts,
            _starts(self.level_counts + 1),
            self.level_counts,
            _starts(piece_counts),
            piece_counts,
            self.group_slots,
        )


class _Top:
    """The top's nodes lie by height, so the root is last. The slots of the pieces follow theirs."""

    def __init__(self, items: np.ndarray, pieces: Ints) -> None:
        self.items, parent = items, items["parent"]
        height = forest.heights(np.where(items["kind"] >= PIECE, parent, -1))
        nodes = np.flatnonzero(items["kind"] == TOP)
        self.nodes = nodes = nodes[np.argsort(height[nodes], kind="stable")]
        self.levels = np.append(0, np.cumsum(np.bincount(height[nodes] - 1)))
        self.slot = np.full(len(items) + 1, -1)
        self.slot[np.append(nodes, pieces)] = np.arange(len(nodes) + len(pieces))
        below = np.append(nodes[:-1], pieces)
        self.children = self.slot[below[np.argsort(self.slot[parent[below]], kind="stable")]]

    def records(self, child_counts: Ints) -> np.ndarray:
        """The struct `TopNode` of each."""
        nodes, child_counts = self.items[self.nodes], child_counts[self.nodes]
        return _records(
            _starts(child_counts),
            child_counts,
            self.slot[nodes["parent"]],
            nodes["part"],
            (nodes["end"] - nodes["begin"]).astype(np.float64),
            nodes["weight"],
            nodes["theta"],
            nodes["rho"],
            real=np.float64,
        )


def _order_groups(tile: Ints, begin: Ints, size: Ints) -> Ints:
    """By tile and falling size. Equals take turns by the bank of shared memory in which they begin."""
    kind = (tile * (size.max() + 1) - size) * BANKS + begin % BANKS
    by_kind = np.argsort(kind, kind="stable")
    turn = np.empty_like(kind)
    turn[by_kind] = _ranks(kind[by_kind])
    return np.lexsort((kind, turn, -size, tile))


def _records(*fields: np.ndarray, real: type = np.float32) -> np.ndarray:
    """One row of 32-bit words for each record. Integer fields take one word."""
    typed: list[np.ndarray] = [each.astype(real if each.dtype.kind == "f" else np.uint32) for each in fields]
    return np.hstack([field[:, None].view(np.uint32) for field in typed])


def _starts(counts: Ints) -> Ints:
    return np.cumsum(counts) - counts


def _ranks(keys: Ints) -> Ints:
    """The place of each entry among its equals, which lie side by side in ascending order."""
    return np.arange(len(keys)) - np.searchsorted(keys, keys)


def _slots(index: Ints, arrays: int) -> Ints:
    """The slots of a tile's nodes, or of its groups, where so many arrays take turns."""
    return index // WARP * WARP * arrays + index % WARP


def _room(count: Ints, arrays: int) -> Ints:
    """The slots that so many nodes or groups take, with their gaps."""
    return arrays * WARP * -(-count // WARP)
