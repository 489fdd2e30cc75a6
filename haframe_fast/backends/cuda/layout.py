"""The kernels' tables, as csrc/cuda/arguments.cuh defines them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...tables.shard import ShardTables
from ...tables.tree import TreeTables
from ...taxonomy.tree import Ints
from . import banks, forest
from .banks import WARP
from .forest import GROUP, PIECE, TOP

MAX_COLUMNS = 2**16 - 1  # columns and slots are counted in 16 bits
LOG2_E = np.log2(np.e)


class Arrays(NamedTuple):
    """The pointers of the struct `Tables`, in its order."""

    tiles: np.ndarray
    groups: np.ndarray
    rising_groups: np.ndarray
    rising: np.ndarray
    falling: np.ndarray
    edges: np.ndarray
    group_weights: np.ndarray
    node_weights: np.ndarray
    levels: np.ndarray
    pieces: np.ndarray
    top_nodes: np.ndarray
    top_levels: np.ndarray
    top_children: np.ndarray
    signs: np.ndarray
    labels: np.ndarray
    sorted_labels: np.ndarray
    sorted_columns: np.ndarray
    spans: np.ndarray
    similarity_norms: np.ndarray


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


def arrange(tables: TreeTables | ShardTables, bounds: Ints) -> tuple[Arrays, Shape]:
    """For tiles that have the positions ``bounds[i]:bounds[i + 1]``."""
    items = forest.cut(tables, bounds)
    kind, parent, theta, rho = (items[name] for name in ("kind", "parent", "theta", "rho"))
    count, tile = items["end"] - items["begin"], np.searchsorted(bounds, items["begin"], side="right") - 1
    begin, tiles = items["begin"] - bounds[tile], len(bounds) - 1
    ranges = begin | (begin + count) << 16
    inner_parent = np.where(kind >= PIECE, -1, parent)
    height, fan = forest.heights(inner_parent), np.bincount(parent[1:], minlength=len(items))

    # A tile's nodes lie by height, and so that the threads of a warp loop equally long.
    nodes, groups = np.flatnonzero((kind != GROUP) & (kind != TOP)), np.flatnonzero(kind == GROUP)
    nodes = nodes[np.lexsort((-fan[nodes], height[nodes], tile[nodes]))]
    node_counts, group_counts = (np.bincount(tile[some], minlength=tiles) for some in (nodes, groups))
    slot = np.full(len(items) + 1, -1)
    index = _ranks(tile[nodes])
    slot[nodes], group_slots = _slots(index, 4), 4 * WARP * -(-node_counts // WARP)
    groups = groups[banks.order_groups(tile[groups], begin[groups], count[groups], slot[parent[groups]])]
    slot[groups] = group_slots[tile[groups]] + _slots(_ranks(tile[groups]), 2)

    level_key = tile[nodes] * len(items) + height[nodes]
    starts_level = _ranks(level_key) == 0
    level_counts = np.bincount(tile[nodes[starts_level]])
    levels = np.insert(index[starts_level], np.cumsum(level_counts), node_counts)

    # The edges of neighbouring nodes are interleaved. A node's largest child comes first.
    lane = _ranks(level_key) % WARP
    room = WARP * fan[nodes[lane == 0]]
    first_edge = np.zeros(len(items), int)
    first_edge[nodes] = _starts(room)[np.cumsum(lane == 0) - 1] + lane
    children = np.flatnonzero(kind < PIECE)
    children = children[np.lexsort((-count[children], parent[children]))]
    places = first_edge[parent[children]] + WARP * _ranks(parent[children])
    leaf_theta = np.sqrt(items["leaf_weight"][groups])
    kappa, slope = theta[groups] / leaf_theta, (LOG2_E * leaf_theta).astype(np.float32)
    omega = leaf_theta + kappa * count[groups]
    to_mean, factor = (omega / slope).astype(np.float32), rho.copy()
    factor[groups] = count[groups] / omega / to_mean / slope
    edges = np.zeros((room.sum(), 2), np.uint32)
    edges[places] = _records(slot[children] << 16 | count[children], factor[children])
    for of_warp in np.split(edges, np.cumsum(room)[:-1]) if tiles == 1 else ():
        banks.spread_edges(of_warp.reshape(-1, WARP, 2))

    # The top's nodes lie by height too, and the pieces follow them.
    pieces, top = nodes[kind[nodes] == PIECE], np.flatnonzero(kind == TOP)
    top_height = forest.heights(np.where(kind >= PIECE, parent, -1))
    top = top[np.argsort(top_height[top], kind="stable")]
    top_slot = np.full(len(items) + 1, -1)
    top_slot[np.append(top, pieces)] = np.arange(len(top) + len(pieces))
    below_top = np.append(top[:-1], pieces)
    top_levels = np.append(0, np.cumsum(np.bincount(top_height[top] - 1)))
    top_links = (_starts(fan[top]), fan[top], top_slot[parent[top]], items["part"][top])

    piece_counts, columns = np.bincount(tile[pieces]), np.diff(bounds)
    tile_of_position = np.repeat(np.arange(tiles), columns)
    by_label = np.lexsort((tables.labels, tile_of_position))
    spans, norms, parts = np.stack([tables.positions, tables.positions + 1], 1), np.zeros(0), 0
    if isinstance(tables, ShardTables):
        parts = len(tables.parts)
    else:
        spans, norms = np.vstack([spans, tables.ancestor_spans]), tables.similarity_norms[tables.positions]
    arrays = Arrays(
        tiles=_records(
            *(bounds[:-1], columns, _starts(group_counts), group_counts, _starts(node_counts), node_counts),
            *(_starts(level_counts + 1), level_counts, _starts(piece_counts), piece_counts, group_slots),
        ),
        groups=_records(ranges[groups], slot[parent[groups]], leaf_theta, kappa),
        rising_groups=_records(ranges[groups], slope, to_mean, LOG2_E * kappa * count[groups] / omega),
        rising=_records(ranges[nodes], first_edge[nodes] << 5 | fan[nodes], theta[nodes], 1 / count[nodes]),
        falling=_records(ranges[nodes], slot[inner_parent[nodes]], theta[nodes], rho[nodes]),
        edges=edges,
        group_weights=np.stack([items["weight"][groups], items["leaf_weight"][groups]], 1),
        node_weights=items["weight"][nodes],
        levels=levels.astype(np.int32),
        pieces=_records(slot[pieces], top_slot[parent[pieces]]),
        top_nodes=_records(
            *top_links, 1.0 * count[top], items["weight"][top], theta[top], rho[top], real=float
        ),
        top_levels=top_levels.astype(np.int32),
        top_children=top_slot[below_top[np.argsort(top_slot[parent[below_top]], kind="stable")]].astype(
            np.int32
        ),
        signs=np.where(tables.signs < 0, 0x8000, 0).astype(np.uint16),
        labels=tables.labels.astype(np.int32),
        sorted_labels=tables.labels[by_label].astype(np.int32),
        sorted_columns=(by_label - bounds[tile_of_position]).astype(np.uint16),
        spans=spans.astype(np.int32),
        similarity_norms=norms,
    )
    ends = group_slots + 2 * WARP * -(-group_counts // WARP)
    largest = (columns, group_counts, node_counts + group_counts, ends, level_counts)
    sizes = (tables.num_classes, parts, len(top), len(top_levels) - 1, len(top) + len(pieces))
    return arrays, Shape(
        *sizes, int(np.diff(top_levels).max()), tiles, *(int(counts.max()) for counts in largest)
    )
