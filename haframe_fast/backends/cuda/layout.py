"""A tree frame's tables as the CUDA kernels read them. csrc/cuda/arguments.cuh describes each record."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from ...tables.tree import TreeTables
from ...taxonomy.tree import Floats, Ints, path_sums
from . import banks as cuda_banks
from .sweeps import NODE, Schedule

GROUP_LEAVES = 16  # the most that one thread loops over
FLOAT_LEVELS = 64  # float32 sums drift over more, so higher nodes belong to the top tree
MAX_COLUMNS = 2**16 - 1  # columns and slots of a tile are 16-bit numbers

GROUP = np.dtype([("begin", "u2"), ("parent", "u2"), ("count", "u4"), ("theta", "f4"), ("kappa", "f4")])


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
    top_tree: np.ndarray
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


def _is_small(tables: TreeTables) -> np.ndarray:
    """The nodes that one group can stand for. The root's weight may be negative, so it never is."""
    nodes = tables.nodes
    return (nodes.leaves == nodes.end - nodes.begin) & (nodes.leaves <= GROUP_LEAVES) & (nodes.parent >= 0)


def is_high(tables: TreeTables) -> np.ndarray:
    """The nodes with more than FLOAT_LEVELS levels below them."""
    parent = tables.nodes.parent
    high = np.arange(1, len(parent))
    for _ in range(FLOAT_LEVELS - 1):
        high = np.unique(parent[high])
        high = high[high > 0]
    return np.isin(np.arange(len(parent)), parent[high])


def count_slots(tables: TreeTables) -> tuple[Floats, Floats]:
    """About how many groups and nodes begin at each position."""
    nodes, classes = tables.nodes, tables.num_classes
    groups_of_node = -(-nodes.leaves // GROUP_LEAVES)
    groups = (groups_of_node / nodes.leaves.clip(1))[tables.leaf_parent]
    return groups, np.bincount(nodes.begin[~_is_small(tables)], minlength=classes).astype(np.float64)


def _cut_groups(tables: TreeTables, cuts: Ints) -> tuple[Ints, Ints]:
    """Where each group begins, and its size. A long run of siblings is shared out evenly."""
    runs = np.union1d(tables.nodes.begin[tables.nodes.leaves > 0], cuts)
    lengths = np.diff(runs)
    parts = -(-lengths // GROUP_LEAVES)
    run = np.repeat(np.arange(len(parts)), parts)
    part = np.arange(len(run)) - (np.cumsum(parts) - parts)[run]
    begin = runs[run] + part * lengths[run] // parts[run]
    return begin, np.diff(begin, append=cuts[-1])


def _energy(tables: TreeTables) -> Floats:
    """|S[k]|^2 at each position: the classes that a node adds to its child's all have its level."""
    nodes, squares = tables.nodes, tables.similarity**2
    rise = squares - np.append(0, squares[nodes.parent[1:]])
    return (path_sums(nodes.parent, (nodes.end - nodes.begin) * rise) + 1 - squares)[tables.leaf_parent]


class _Builder:
    """Collects the records of one tile after another, and last those of the top tree."""

    def __init__(self, tables: TreeTables, cuts: Ints, threads: int) -> None:
        nodes = tables.nodes
        self.tables, self.threads, self.resident = tables, threads, len(cuts) == 2
        self.is_top = nodes.end > cuts[np.searchsorted(cuts, nodes.begin, side="right")]
        self.is_top |= is_high(tables)
        is_group = _is_small(tables) & ~self.is_top
        self.inner = np.flatnonzero(~self.is_top & ~is_group)
        self.inner_begin = nodes.begin[self.inner]
        self.number = np.full(len(nodes.parent) + 1, -1)  # of each node in the forest at hand; -1 stays -1

        # One value for each group, in the order of their positions.
        self.begin, self.size = _cut_groups(tables, cuts)
        owner = tables.leaf_parent[self.begin]
        self.hangs_from = np.where(is_group[owner], nodes.parent[owner], owner)
        self.theta = np.sqrt(tables.leaf_weight[owner])
        self.kappa = np.where(is_group[owner], tables.theta[owner] / self.theta, 0)
        self.group_index, self.group_port = np.empty_like(owner), np.empty_like(owner)

        self.tiles: list[Tile] = []
        self.groups = np.zeros(len(owner), dtype=GROUP)
        self.nodes: list[np.ndarray] = []
        self.levels: list[int] = []
        self.quads: list[Ints] = []
        self.ports: list[tuple[int, int, int]] = []
        self.node_count = self.quad_count = 0

    def add_tile(self, start: int, stop: int) -> None:
        parent = self.tables.nodes.parent
        first, last = np.searchsorted(self.begin, [start, stop]).tolist()
        own = self.inner[slice(*np.searchsorted(self.inner_begin, [start, stop]))]
        outside = np.union1d(parent[own], self.hangs_from[first:last])
        outside = outside[(outside >= 0) & self.is_top[outside]]  # each gets a port
        self.number[np.append(outside, own)] = np.arange(len(outside) + len(own))
        above = self.number[self.hangs_from[first:last]]
        schedule = Schedule(np.append(np.full(len(outside), -1), self.number[parent[own]]), above)

        begin, size, above_slot = self.begin[first:last] - start, self.size[first:last], schedule.slots[above]
        # Searching a million classes would take seconds.
        if self.resident:
            order = cuda_banks.search_groups(begin, size, above_slot)
        else:
            order = cuda_banks.sort_groups(begin, size)
        places = np.argsort(cuda_banks.even_out(order, self.threads))
        values = (begin, above_slot, size, self.theta[first:last], self.kappa[first:last])
        for name, value in zip(GROUP.names or (), values):
            self.groups[name][first + places] = value
        self.group_index[first:last] = first + places
        self.group_port[first:last] = len(self.ports) + schedule.roots()[above]

        leaves = (start, stop - start, first, last - first)
        self.quads.append(self._add(schedule, own, places, self.quad_count, leaves, len(outside)))
        self.quad_count += len(self.quads[-1])
        self.ports += zip(schedule.slots.tolist(), outside.tolist(), itertools.repeat(len(self.tiles) - 1))

    def add_top(self) -> tuple[Ints, Ints]:
        """Returns its quads, and the `Port` records."""
        top, ports = np.flatnonzero(self.is_top), np.array(self.ports, dtype=np.int64).reshape(-1, 3)
        self.number[top] = np.arange(len(top))
        above = self.number[ports[:, 1]]
        schedule = Schedule(self.number[self.tables.nodes.parent[top]], above)
        ports[:, 1] = schedule.slots[above]
        self.node_count = 0  # its nodes have a table of their own
        return self._add(schedule, top, np.arange(len(ports)), 0, (0, 0, 0, 0), 0), ports

    def _add(
        self,
        schedule: Schedule,
        own: Ints,
        places: Ints,
        first_quad: int,
        leaves: tuple[int, ...],
        ports: int,
    ) -> Ints:
        theta, rho = self.tables.theta[own], self.tables.rho[own]
        nodes, quads = schedule.records(theta, rho, places, first_quad, ports=ports, spread=self.resident)
        sweeps = (self.node_count, schedule.nodes, len(self.levels), schedule.levels, schedule.wide_levels)
        self.tiles.append(Tile._make((*leaves, *sweeps, len(self.ports), ports)))
        self.nodes.append(nodes)
        self.node_count += schedule.nodes
        self.levels += schedule.bounds
        return quads


def arrange(tables: TreeTables, cuts: Ints, threads: int) -> tuple[Arrays, Shape]:
    """The tables for tiles between `cuts`, which run from 0 to the number of classes.

    They serve blocks of any size, and those of `threads` best.
    """
    built = _Builder(tables, cuts, threads)
    for start, stop in itertools.pairwise(cuts.tolist()):
        built.add_tile(start, stop)
    top_quads, ports = built.add_top()
    *tiles, top = built.tiles

    tile_of = np.repeat(np.arange(len(tiles)), np.diff(cuts))
    by_label = np.lexsort((tables.labels, tile_of))
    group_of = np.repeat(np.arange(len(built.size)), built.size)[tables.positions]
    places = np.stack([tables.positions, built.group_index[group_of], built.group_port[group_of]], 1)
    minus = np.packbits(tables.signs < 0, bitorder="little").astype(np.uint16)
    arrays = Arrays(
        tiles=np.array(built.tiles, dtype=np.int32),
        groups=built.groups,
        nodes=np.concatenate(built.nodes[:-1]).astype(NODE),
        top_tree=built.nodes[-1],
        levels=np.array(built.levels, dtype=np.int32),
        quads=np.concatenate(built.quads).astype(np.uint16),
        top_quads=top_quads.astype(np.int32),
        ports=ports.astype(np.int32),
        signs=minus | np.append(minus[1:], np.uint16(0)) << 8,
        labels=tables.labels.astype(np.int32),
        sorted_labels=tables.labels[by_label[:0] if built.resident else by_label].astype(np.int32),
        sorted_columns=(by_label - cuts[tile_of]).astype(np.uint16),
        places=places.astype(np.int32),
        energy=_energy(tables)[tables.positions].astype(np.float32),
    )
    shape = Shape(
        columns=max(tile.columns for tile in tiles),
        groups=max(tile.groups for tile in tiles),
        nodes=max(tile.nodes for tile in tiles),
        slots=max(tile.nodes + tile.groups for tile in tiles),
        classes=tables.num_classes,
        tiles=len(tiles),
        top_nodes=top.nodes,
        top_slots=top.nodes + len(ports),
    )
    return arrays, shape
