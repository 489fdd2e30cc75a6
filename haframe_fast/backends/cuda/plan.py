"""Chooses tiles, kernels and launch sizes from the tree's shape and the device's limits."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from ...tables.shard import ShardTables
from ...tables.tree import TreeTables
from . import forest
from .layout import MAX_COLUMNS, WARP, Arrays, Shape, arrange

HEADER_BYTES = 1664  # kHeaderBytes
VECTOR_BYTES = 16
TILE_BLOCKS = 3  # blocks that share a multiprocessor when rows are streamed, at least
HELPER_THREADS = 256  # of the top, likeliest and scale kernels
SCRATCH_BYTES = 2**27  # a batch that would need more is taken in chunks
MAX_GRID_Y = 2**16 - 1

# The rows that each kind of kernel can hold at once, as in csrc/cuda/catalog.cuh.
PACK_ROWS = {"labels": (4, 2, 1), "soft": (1,), "product": (2, 1)}


class Limits(NamedTuple):
    """Of a device. The last two are for one multiprocessor."""

    multiprocessors: int
    block_shared: int
    multiprocessor_shared: int
    reserved_shared: int  # what each block takes beyond its dynamic shared memory
    blocks: int
    threads: int

    def shared_for(self, blocks: int) -> int:
        """The most shared memory that each of so many blocks on one multiprocessor can have."""
        return min(self.block_shared, self.multiprocessor_shared // blocks - self.reserved_shared)


class Plan(NamedTuple):
    pack_rows: int
    threads: int
    offsets: tuple[int, ...]  # the struct `Offsets`
    shared: int
    blocks: int  # that the device holds at once

    def grid(self, rows: int, tiles: int) -> tuple[int, int]:
        """Resident blocks stay and take further rows. Tiles differ, so they are left to the scheduler."""
        wanted = self.blocks if tiles == 1 else -(-8 * self.blocks // tiles)
        return tiles, min(-(-rows // self.pack_rows), wanted, MAX_GRID_Y)


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def most_threads(kind: str, pack_rows: int) -> int:
    """Of a block, by the kernels' __launch_bounds__. So many have all a multiprocessor's registers."""
    return 512 if pack_rows > 2 or kind == "soft" else 768


def shared_memory(shape: Shape, kind: str, element_bytes: int, pack_rows: int) -> list[int]:
    """The fields of the struct `Offsets`, and then the end of the last array."""
    levels = shape.levels + 1
    sizes = (
        HEADER_BYTES + 4 * pack_rows * shape.slots,
        4 * levels,
        16 * pack_rows * levels if kind == "labels" else 0,  # PathStep
        pack_rows * element_bytes * shape.columns,
        24 * shape.items if kind == "soft" else 0,  # Target
        4 * shape.columns if kind == "soft" else 0,
    )
    return list(itertools.accumulate(_round_up(size, VECTOR_BYTES) for size in sizes))


def least_need(shape: Shape, kind: str, element_bytes: int) -> int:
    return shared_memory(shape, kind, element_bytes, PACK_ROWS[kind][-1])[-1]


def _largest_need(shape: Shape) -> int:
    """Shared memory with which every kind of kernel can run at all."""
    return max(least_need(shape, kind, 4) for kind in PACK_ROWS)


def arrangements(tables: TreeTables | ShardTables, limits: Limits) -> list[tuple[Arrays, Shape]]:
    """The whole row if any kernel can hold it, then tiles if some kernel cannot."""
    classes, (groups, nodes) = tables.num_classes, forest.slots_by_position(tables)
    found, fixed = [], np.array([0, classes])
    least = HEADER_BYTES + 2 * classes + 8 * groups.sum() + 16 * nodes.sum()
    if isinstance(tables, ShardTables):
        fixed = np.union1d(fixed, tables.nodes.begin[tables.parts])  # a tile's totals go to one part
    elif classes <= MAX_COLUMNS and least <= limits.block_shared and forest.fixed_top(tables).sum() == 1:
        arrays, shape = arrange(tables, fixed)
        found = [(arrays, shape)] if shape.slots <= MAX_COLUMNS else []
        if found and _largest_need(shape) <= limits.block_shared:
            return found

    # Tiles are sized for the largest kernel, which takes soft targets in float32.
    room = limits.shared_for(TILE_BLOCKS)
    costs = np.cumsum(8 + 32 * groups + 40 * nodes)
    count = math.ceil(max(1.3 * costs[-1] / (room - HEADER_BYTES), classes / MAX_COLUMNS))
    while True:
        cuts = np.searchsorted(costs, costs[-1] * np.arange(1, count) / count) // 2 * 2  # whole words
        arrays, shape = arrange(tables, np.union1d(cuts, fixed))
        if (need := _largest_need(shape)) <= room or count >= classes:
            return [*found, (arrays, shape)]
        count = math.ceil(count * max(1.2, need / room))


def top_threads(shape: Shape) -> int:
    return min(HELPER_THREADS, _round_up(shape.top_width, WARP))


@functools.lru_cache(maxsize=1024)
def plan(shape: Shape, limits: Limits, kind: str, element_bytes: int, rows: int) -> Plan:
    """A block takes as many rows as fit, while enough packs remain to fill the device."""

    def suits(pack_rows: int) -> bool:
        need = shared_memory(shape, kind, element_bytes, pack_rows)[-1]
        return need <= limits.block_shared and rows * shape.tiles >= pack_rows * limits.multiprocessors

    pack_rows = next(filter(suits, PACK_ROWS[kind]), PACK_ROWS[kind][-1])
    *offsets, shared = shared_memory(shape, kind, element_bytes, pack_rows)
    # A multiprocessor's threads are shared out among the blocks that it has room and rows for.
    capacity = min(limits.threads, most_threads(kind, pack_rows))
    room = limits.multiprocessor_shared // (_round_up(shared, 128) + limits.reserved_shared)
    wanted = -(-rows * shape.tiles // (pack_rows * limits.multiprocessors))
    blocks = max(1, min(room, wanted, limits.blocks, capacity // WARP))
    # Of those it takes no more than the same number of rounds over its groups needs.
    rounds = -(-shape.groups // (capacity // blocks // WARP * WARP))
    threads = _round_up(-(-shape.groups // rounds), WARP)
    return Plan(pack_rows, threads, tuple(offsets), shared, blocks * limits.multiprocessors)
