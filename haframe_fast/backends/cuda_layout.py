"""A tree frame's tables as the CUDA kernels read them. csrc/cuda/arguments.cuh describes each record."""

from __future__ import annotations

import heapq
import itertools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..taxonomy.tree import Floats, Ints, path_sums

if TYPE_CHECKING:
    from ..frame.tables import TreeTables

WARP = 32
GROUP_LEAVES = 16  # the most that one thread loops over
FAN_IN = 16  # likewise for a node's children; wider nodes get a tree of helper nodes
MAX_COLUMNS = 2**16 - 1  # columns and slots of a tile are 16-bit numbers

GROUP = np.dtype([("begin", "u2"), ("end", "u2"), ("parent", "i4"), ("theta", "f4"), ("kappa", "f4")])
NODE = np.dtype([("quads", "u4"), ("parent", "i4"), ("theta", "f4"), ("rho", "f4")])


class Tile(NamedTuple):
    begin: int
    columns: int
    first_group: int
    groups: int
    first_node: int
    nodes: int
    first_level: int
    levels: int
    wide_levels: int
    first_port: int
    ports: int


class Arrays(NamedTuple):
    """The pointers of `Tables`, in its order."""

    tiles: np.ndarray
    groups: np.ndarray
    nodes: np.ndarray
    levels: np.ndarray
    quads: np.ndarray
    top_quads: np.ndarray
    ports: np.ndarray
    signs: np.ndarray
    labels: np.ndarray
    sorted_labels: np.ndarray
    sorted_columns: np.ndarray
    places: np.ndarray
    energy: np.ndarray


class Shape(NamedTuple):
    """What planning needs of an arrangement. The first four are maxima over the tiles."""

    columns: int
    groups: int
    nodes: int
    slots: int
    classes: int
    tiles: int
    top_nodes: int
    top_slots: int


@dataclass
class _Forest:
    """Inner nodes, each listed after its parent, above items: groups, or for the top tree ports."""

    parent: list[int]  # -1 for a root
    theta: list[float]
    rho: list[float]
    item_parent: list[int]


@dataclass
class _Sweeps:
    """The schedules of several forests, end to end."""

    nodes: list[np.ndarray] = field(default_factory=list)
    levels: list[int] = field(default_factory=list)
    node_count: int = 0

    def add(self, forest: _Forest, ports: int, quads: list[int]) -> tuple[Ints, tuple[int, ...]]:
        """Schedule `forest`, whose first `ports` nodes are ports, and append to `quads`.

        Returns each node's slot, and the fields of `Tile` from `first_node` to `wide_levels`.
        """
        children, heights = _limit_fan_in(forest)
        count, helpers = len(children), len(children) - len(forest.parent)
        sizes = np.array([-(-len(below) // 4) for below in children], dtype=np.int64)
        order = np.lexsort((-sizes, heights))
        slot = np.argsort(order) + 1
        slot_of = [*slot.tolist(), *range(count + len(forest.item_parent), count, -1)]  # item i is at ~i

        nodes = np.zeros(count + 1, dtype=NODE)
        nodes["quads"][1:] = (len(quads) // 4 + np.cumsum(sizes[order]) - sizes[order]) * 8 + sizes[order]
        # Nothing hangs below a helper on the way down, so its own parent does not matter.
        nodes["parent"][slot] = np.append(slot, 0)[forest.parent + [-1] * helpers]
        nodes["parent"][slot[:ports]] = slot[:ports]
        nodes["theta"][slot] = forest.theta + [0.0] * helpers
        nodes["rho"][slot] = forest.rho + [1.0] * helpers
        for node in order.tolist():
            quads.extend(sorted(slot_of[child] for child in children[node]))
            quads.extend([0] * (-len(quads) % 4))

        widths = np.bincount(heights).tolist() if count else []  # they never grow towards the root
        fields = (self.node_count, count + 1, len(self.levels), len(widths), sum(w > WARP for w in widths))
        self.nodes.append(nodes)
        self.node_count += count + 1
        self.levels.extend(itertools.accumulate(widths, initial=1))
        return slot, fields


def _limit_fan_in(forest: _Forest) -> tuple[list[list[int]], list[int]]:
    """Each node's children (~i for item i) and height, with helper nodes appended."""
    below: list[list[tuple[int, int]]] = [[] for _ in forest.parent]
    heights = [0] * len(below)
    for item, node in enumerate(forest.item_parent):
        below[node].append((-1, ~item))
    for node in reversed(range(len(forest.parent))):
        waiting = below[node]
        heapq.heapify(waiting)
        while len(waiting) > FAN_IN:  # the lowest children go under helpers, which so rarely add a level
            below.append([heapq.heappop(waiting) for _ in range(min(FAN_IN, len(waiting) - FAN_IN + 1))])
            heights.append(below[-1][-1][0] + 1)
            heapq.heappush(waiting, (heights[-1], len(below) - 1))
        heights[node] = max(waiting)[0] + 1
        if forest.parent[node] >= 0:
            below[forest.parent[node]].append((heights[node], node))
    return [[child for _, child in pairs] for pairs in below], heights


def _is_small(tables: TreeTables) -> np.ndarray:
    """The nodes that one group can stand for. The root's weight may be negative, so it never is."""
    nodes = tables.nodes
    return (nodes.leaves == nodes.end - nodes.begin) & (nodes.leaves <= GROUP_LEAVES) & (nodes.parent >= 0)


def count_slots(tables: TreeTables) -> tuple[Floats, Floats]:
    """About how many groups and nodes begin at each position."""
    nodes, classes = tables.nodes, tables.num_classes
    groups_of_node = -(-nodes.leaves // GROUP_LEAVES)
    groups = (groups_of_node / nodes.leaves.clip(1))[tables.leaf_parent]
    return groups, np.bincount(nodes.begin[~_is_small(tables)], minlength=classes).astype(np.float64)


def _cut_groups(tables: TreeTables, cuts: Ints) -> tuple[Ints, Ints]:
    """Where each group begins and ends. A long run of siblings is shared out evenly."""
    runs = np.union1d(tables.nodes.begin[tables.nodes.leaves > 0], cuts)
    lengths = np.diff(runs)
    parts = -(-lengths // GROUP_LEAVES)
    run = np.repeat(np.arange(len(parts)), parts)
    part = np.arange(len(run)) - (np.cumsum(parts) - parts)[run]
    begin = runs[run] + part * lengths[run] // parts[run]
    return begin, np.append(begin[1:], cuts[-1])


def _order_groups(begin: Ints, size: Ints, threads: int) -> Ints:
    """The order in which a block's threads take a tile's groups."""
    # Equal sizes side by side keep a warp's lanes in step. Among those, deal out the 32 banks of
    # shared memory in turn, so that the lanes' columns seldom collide.
    kind = size * WARP + begin % WARP
    by_kind = np.argsort(kind, kind="stable")
    turn = np.empty_like(kind)
    turn[by_kind] = np.arange(len(kind)) - np.searchsorted(kind[by_kind], kind[by_kind])
    order = np.lexsort((begin % WARP, turn, -size))
    # Every other round goes to the warps in reverse, which evens out their work.
    rounds = order[: len(order) // threads * threads].reshape(-1, threads // WARP, WARP)
    rounds[1::2] = rounds[1::2, ::-1].copy()
    return order


def _energy(tables: TreeTables) -> Floats:
    """|S[k]|^2 at each position: the classes that a node adds to its child's all have its level."""
    nodes, squares = tables.nodes, tables.level**2
    rise = squares - np.append(0, squares[nodes.parent[1:]])
    return (path_sums(nodes.parent, (nodes.end - nodes.begin) * rise) + 1 - squares)[tables.leaf_parent]


def arrange(tables: TreeTables, cuts: Ints, threads: int) -> tuple[Arrays, Shape]:
    """The tables for tiles between `cuts`, which run from 0 to the number of classes."""
    nodes, classes, tile_count = tables.nodes, tables.num_classes, len(cuts) - 1
    node_tile = np.searchsorted(cuts, nodes.begin, side="right") - 1
    is_top = nodes.end > cuts[node_tile + 1]
    is_group = _is_small(tables) & ~is_top
    inner = np.flatnonzero(~is_top & ~is_group)
    inner_cuts = np.searchsorted(node_tile[inner], np.arange(tile_count + 1))

    begin, end = _cut_groups(tables, cuts)
    owner = tables.leaf_parent[begin]
    hangs_from = np.where(is_group[owner], nodes.parent[owner], owner)
    theta = np.sqrt(tables.leaf_weight[owner])
    kappa = np.where(is_group[owner], tables.theta[owner] / theta, 0)
    group_cuts = np.searchsorted(begin, cuts)

    sweeps, tiles = _Sweeps(), []
    quads: list[int] = []
    ports: list[tuple[int, int, int]] = []
    groups = np.zeros(len(begin), dtype=GROUP)
    group_index, group_port = np.empty(len(begin), np.int64), np.full(len(begin), -1)
    local = np.full(len(nodes.parent) + 1, -1)  # a node's number in the current tile's forest
    for tile, (start, stop) in enumerate(itertools.pairwise(cuts.tolist())):
        first, last = group_cuts[tile : tile + 2].tolist()
        mine = first + _order_groups(begin[first:last] - start, (end - begin)[first:last], threads)
        own = inner[inner_cuts[tile] : inner_cuts[tile + 1]]
        outside = np.union1d(nodes.parent[own], hangs_from[mine])
        outside = outside[(outside >= 0) & is_top[outside]]
        local[np.append(outside, own)] = np.arange(len(outside) + len(own))
        forest = _Forest(
            parent=[-1] * len(outside) + local[nodes.parent[own]].tolist(),
            theta=[0.0] * len(outside) + tables.theta[own].tolist(),
            rho=[1.0] * len(outside) + tables.rho[own].tolist(),
            item_parent=local[hangs_from[mine]].tolist(),
        )
        slot, sweep_fields = sweeps.add(forest, len(outside), quads)

        records = groups[first:last]
        records["begin"], records["end"] = begin[mine] - start, end[mine] - start
        records["parent"], records["theta"], records["kappa"] = (
            slot[forest.item_parent],
            theta[mine],
            kappa[mine],
        )
        group_index[mine] = np.arange(first, last)
        group_port[mine] = len(ports) + _roots(forest.parent)[forest.item_parent]
        tiles.append(Tile(start, stop - start, first, last - first, *sweep_fields, len(ports), len(outside)))  # type: ignore[call-arg]
        ports.extend(zip(slot.tolist(), outside.tolist(), itertools.repeat(tile)))

    top = np.flatnonzero(is_top)
    local[top] = np.arange(len(top))
    port_records = np.array(ports, dtype=np.int32).reshape(-1, 3)
    above_ports = local[port_records[:, 1]].tolist()
    top_quads: list[int] = []
    forest = _Forest(
        local[nodes.parent[top]].tolist(), tables.theta[top].tolist(), tables.rho[top].tolist(), above_ports
    )
    slot, sweep_fields = sweeps.add(forest, 0, top_quads)
    port_records[:, 1] = slot[above_ports]
    top_tile = Tile(0, 0, 0, 0, *sweep_fields, 0, len(ports))  # type: ignore[call-arg]

    tile_of = np.repeat(np.arange(tile_count), np.diff(cuts))
    by_label = np.lexsort((tables.labels, tile_of))
    group_of = np.repeat(np.arange(len(begin)), end - begin)[tables.positions]
    minus = np.packbits(tables.signs < 0, bitorder="little").astype(np.uint16)
    arrays = Arrays(
        tiles=np.array([*tiles, top_tile], dtype=np.int32),
        groups=groups,
        nodes=np.concatenate(sweeps.nodes),
        levels=np.array(sweeps.levels, dtype=np.int32),
        quads=np.array(quads).astype(np.uint16),
        top_quads=np.array(top_quads, dtype=np.int32),
        ports=port_records,
        signs=minus | np.append(minus[1:], np.uint16(0)) << 8,
        labels=tables.labels.astype(np.int32),
        sorted_labels=tables.labels[by_label if tile_count > 1 else by_label[:0]].astype(np.int32),
        sorted_columns=(by_label - cuts[tile_of]).astype(np.uint16),
        places=np.stack([tables.positions, group_index[group_of], group_port[group_of]], 1).astype(np.int32),
        energy=_energy(tables)[tables.positions].astype(np.float32),
    )
    shape = Shape(
        columns=max(tile.columns for tile in tiles),
        groups=max(tile.groups for tile in tiles),
        nodes=max(tile.nodes for tile in tiles),
        slots=max(tile.nodes + tile.groups for tile in tiles),
        classes=classes,
        tiles=tile_count,
        top_nodes=top_tile.nodes,
        top_slots=top_tile.nodes + len(ports),
    )
    return arrays, shape


def _roots(parent: list[int]) -> Ints:
    """The root above each node."""
    roots = list(range(len(parent)))
    for node, above in enumerate(parent):
        if above >= 0:
            roots[node] = roots[above]
    return np.array(roots)
