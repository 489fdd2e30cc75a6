"""Chooses tiles, kernels and launch sizes from the tree's shape and the device's limits."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from ...tables.tree import TreeTables
from .banks import WARP
from .layout import MAX_COLUMNS, Arrays, Shape, arrange, count_slots, is_high

HEADER_BYTES = 2560  # kHeaderBytes
VECTOR_BYTES = 16
SLOT_BYTES = 8  # for each row
REGISTERS = 2**16  # of a multiprocessor, on every supported device
TILE_BLOCKS = 3  # blocks that share a multiprocessor when rows are streamed, at least
TILE_THREADS = 256
USUAL_THREADS = 512  # of a block that holds long rows
HELPER_THREADS = 256  # of the top, summary and scale kernels
SCRATCH_BYTES = 2**26  # a batch that would need more is taken in parts
MAX_GRID_Y = 2**16 - 1

# The rows that each kind of kernel can hold at once, as in csrc/cuda/catalog.cuh.
PACK_ROWS = {"labels": (4, 2, 1), "soft": (1,), "product": (2, 1)}
STREAMED_PACK_ROWS = {"labels": (2,), "soft": (1,), "product": (2,)}


class Limits(NamedTuple):
    """Of a device. The last two are for one multiprocessor."""

    multiprocessors: int
    block_shared: int
    multiprocessor_shared: int
    reserved_shared: int  # what the system takes for each block
    blocks: int
    threads: int

    def shared_for(self, blocks: int) -> int:
        """The most shared memory that each of so many blocks on one multiprocessor can have."""
        return min(self.block_shared, self.multiprocessor_shared // blocks - self.reserved_shared)


class SharedMemory(NamedTuple):
    slots_offset: int
    columns_offset: int
    shares_offset: int  # 0 for a kernel that has none
    total: int


class Plan(NamedTuple):
    pack_rows: int
    period: int
    threads: int
    shared: SharedMemory
    blocks: int  # that the device holds at once

    def grid(self, rows: int, tiles: int) -> tuple[int, int]:
        """Resident blocks stay and take further rows. Tiles differ, so they are left to the scheduler."""
        whole, rest = divmod(rows, self.period * self.pack_rows)
        packs = whole * self.period + min(rest, self.period)
        return min(packs, self.blocks if tiles == 1 else -(-8 * self.blocks // tiles)), tiles


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def registers(pack_rows: int) -> int:
    """The most that a thread has, by the kernels' __launch_bounds__."""
    return 128 if pack_rows > 2 else 64


def shared_memory(shape: Shape, kind: str, element_bytes: int, pack_rows: int) -> SharedMemory:
    # The columns may be skewed by up to a vector.
    row_bytes = _round_up(shape.columns * element_bytes, VECTOR_BYTES) + VECTOR_BYTES
    slots = HEADER_BYTES + pack_rows * SLOT_BYTES * shape.nodes
    columns = _round_up(slots + pack_rows * SLOT_BYTES * shape.slots, VECTOR_BYTES)
    end = columns + pack_rows * row_bytes
    return SharedMemory(slots, columns, *((end, end + 4 * shape.columns) if kind == "soft" else (0, end)))


def _largest_need(shape: Shape) -> int:
    """Shared memory with which every kind of kernel can run at all."""
    return shared_memory(shape, "soft", 4, 1).total


def fits(shape: Shape, limits: Limits, kind: str, element_bytes: int) -> bool:
    return shared_memory(shape, kind, element_bytes, 1).total <= limits.block_shared


def arrangements(tables: TreeTables, limits: Limits) -> list[tuple[Arrays, Shape]]:
    """The whole row if any kernel can hold it, then tiles if some kernel cannot."""
    classes, (groups, nodes) = tables.num_classes, count_slots(tables)
    found = []
    least = HEADER_BYTES + 2 * classes + SLOT_BYTES * (groups.sum() + 2 * nodes.sum())
    if classes <= MAX_COLUMNS and least <= limits.block_shared and not is_high(tables).any():
        found.append(arrange(tables, np.array([0, classes]), USUAL_THREADS))
        if _largest_need(found[0][1]) <= limits.block_shared:
            return found

    # Tiles are sized for the largest streaming kernel: two rows of float32.
    room = limits.shared_for(TILE_BLOCKS)
    costs = np.cumsum(2 * (4 + SLOT_BYTES * (groups + 2 * nodes)))
    count = max(2, math.ceil(1.3 * costs[-1] / (room - HEADER_BYTES)))
    while True:
        cuts = np.searchsorted(costs, costs[-1] * np.arange(1, count) / count)
        arrays, shape = arrange(tables, np.union1d(cuts.clip(1, classes - 1), [0, classes]), TILE_THREADS)
        need = shared_memory(shape, "labels", 4, 2).total
        if need <= room or count >= classes:
            break
        count = math.ceil(count * max(1.2, need / room))
    if shape.tiles > MAX_GRID_Y:
        raise ValueError(f"{classes} classes are too many for the CUDA kernels: pass backend='triton'")
    return [*found, (arrays, shape)]


@functools.lru_cache(maxsize=1024)
def plan(shape: Shape, limits: Limits, kind: str, element_bytes: int, rows: int) -> Plan:
    """Several rows in a block share its table reads, index arithmetic and barriers."""
    per_vector = VECTOR_BYTES // element_bytes
    period = per_vector // math.gcd(shape.classes, per_vector)

    def suits(pack_rows: int) -> bool:
        # Another block must fill the time in which one waits for its sweeps. Four rows take twice
        # the registers, and so want still more blocks.
        blocks = pack_rows
        has_room = shared_memory(shape, kind, element_bytes, pack_rows).total <= limits.shared_for(blocks)
        return has_room and rows >= pack_rows * max(period, blocks * limits.multiprocessors)

    choices = STREAMED_PACK_ROWS[kind] if shape.tiles > 1 else PACK_ROWS[kind]
    pack_rows = next(filter(suits, choices), choices[-1])
    shared = shared_memory(shape, kind, element_bytes, pack_rows)
    # A multiprocessor's threads are shared out among the blocks that it has room and rows for.
    capacity = min(limits.threads, REGISTERS // registers(pack_rows))
    room = limits.multiprocessor_shared // (_round_up(shared.total, 128) + limits.reserved_shared)
    wanted = -(-rows * shape.tiles // (pack_rows * limits.multiprocessors))
    blocks = max(1, min(room, wanted, limits.blocks, capacity // WARP))
    threads = min(capacity // blocks // WARP * WARP, _round_up(shape.groups, WARP))
    return Plan(pack_rows, period, threads, shared, blocks * limits.multiprocessors)
