"""Device functions that apply a tree frame to a pack of rows; tree_layout.py explains the tables.

A value for each row has the shape [ROWS, 1], and one for each row and thread [ROWS, threads]. A thread
holds its vector as a tuple of eight such values, so a scan along it is plain arithmetic in registers.

Values at the pieces and the top lie in scratch memory, the pack's rows side by side, which a program
writes and reads back through the cache. Any thread may read what any other wrote, so a barrier stands
between a write and its reads, and between those reads and the next write.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from . import tree_layout
from .rows import store_rounded
from .steps import JOIN, Launch
from .tree_layout import Tables

VECTOR = tl.constexpr(tree_layout.VECTOR)
LOGITS = tl.constexpr(tree_layout.LOGITS)
TRANSPOSE = tl.constexpr(tree_layout.TRANSPOSE)
SIMILARITY = tl.constexpr(tree_layout.SIMILARITY)


class Tile(NamedTuple):
    """One program's positions `begin` to `end`, and its pieces `first` to `stop`."""

    tables: Tables
    lanes: tl.tensor  # [1, threads]
    begin: tl.tensor
    end: tl.tensor
    first: tl.tensor
    stop: tl.tensor


@triton.jit
def own_tile(tables: Tables, COLUMNS: tl.constexpr) -> Tile:
    begin = tl.program_id(1) * tables.tile_size
    end = tl.minimum(begin + tables.tile_size, tables.classes)
    first, stop = tl.load(tables.piece + begin), tl.load(tables.piece + end - 1) + 1
    return Tile(tables, tl.arange(0, COLUMNS // VECTOR)[None, :], begin, end, first, stop)


@triton.jit
def entry(scratch: tl.tensor, index: tl.tensor, STRIDE: tl.constexpr = 1) -> tl.tensor:
    """Pointers to entry ``index * STRIDE``. In 64 bits, that is one instruction for all rows."""
    return scratch + tl.cast(index, tl.int64) * (STRIDE * scratch.shape[0])


@triton.jit
def _accesses(
    rows: tl.tensor, tile: Tile, start: tl.tensor, half: tl.constexpr, ALIGNED: tl.constexpr
) -> tuple:
    """Pointers and mask for 16 bytes of each vector: all of it, or one `half` of it for a 4-byte type."""
    # `start` and an aligned row's length are multiples of 8. Rounding them lets the compiler know.
    if rows.dtype.element_ty.primitive_bitwidth == 16:
        offset = tl.arange(0, 8 * tile.lanes.shape[1])
    else:
        offset = tl.arange(0, 4 * tile.lanes.shape[1])
        offset = offset // 4 * 8 + offset % 4 + half * 4
    position, end = (start // 8 * 8 + offset)[None, :], tile.end
    pointers = rows + position
    if ALIGNED:
        pointers, end = tl.multiple_of(pointers, (1, 16)), (end + 7) // 8 * 8
    return pointers, position < end


@triton.jit
def _quarters(values: tl.tensor) -> tuple:
    """Every fourth column, four times over."""
    even, odd = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 4, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def load_vectors(
    rows: tl.tensor, tile: Tile, start: tl.tensor, wanted: tl.tensor, ALIGNED: tl.constexpr
) -> tuple:
    """Each thread's vector of features from `start` on, with zeros past the end and in rows not wanted."""
    pointers, mask = _accesses(rows, tile, start, 0, ALIGNED)
    values = tl.load(pointers, mask & wanted, 0)
    if rows.dtype.element_ty.primitive_bitwidth == 16:
        pairs = tl.reshape(values.to(tl.float32), (values.shape[0], values.shape[1] // 2, 2))
        even, odd = tl.split(pairs)
        even, odd = _quarters(even), _quarters(odd)
        vector = even[0], odd[0], even[1], odd[1], even[2], odd[2], even[3], odd[3]
    else:
        pointers, mask = _accesses(rows, tile, start, 1, ALIGNED)
        vector = _quarters(values) + _quarters(tl.load(pointers, mask & wanted, 0))
    return vector


@triton.jit
def store_vectors(
    rows: tl.tensor, tile: Tile, start: tl.tensor, v: tl.tuple, exists: tl.tensor, ALIGNED: tl.constexpr
) -> None:
    if rows.dtype.element_ty.primitive_bitwidth == 16:
        even = tl.join(tl.join(v[0], v[4]), tl.join(v[2], v[6]))
        odd = tl.join(tl.join(v[1], v[5]), tl.join(v[3], v[7]))
        pointers, mask = _accesses(rows, tile, start, 0, ALIGNED)
        store_rounded(pointers, tl.reshape(tl.join(even, odd), pointers.shape), mask & exists)
    else:
        for half in tl.static_range(2):
            four = tl.join(tl.join(v[half * 4], v[half * 4 + 2]), tl.join(v[half * 4 + 1], v[half * 4 + 3]))
            pointers, mask = _accesses(rows, tile, start, half, ALIGNED)
            tl.store(pointers, tl.reshape(four, pointers.shape), mask & exists)


@triton.jit
def load_table(table: tl.tensor, tile: Tile, start: tl.tensor) -> tuple:
    """Each thread's eight entries of a table by position."""
    offset = tl.arange(0, 4 * tile.lanes.shape[1])[None, :]
    pointers = table + start // 8 * 8 + (offset // 4 * 8 + offset % 4)
    return _quarters(tl.load(pointers)) + _quarters(tl.load(pointers + 4))


@triton.jit
def products(left: tl.tuple, right: tl.tuple) -> tuple:
    result: tl.tuple = ()
    for j in tl.static_range(VECTOR):
        result += (left[j] * right[j],)
    return result


@triton.jit
def store_sums(slots: tl.tensor, closes: tl.tuple, values: tl.tuple, STRIDE: tl.constexpr) -> None:
    """Store the sum of `values` over each piece p of a vector in entry ``p * STRIDE``."""
    total = values[0]
    for j in tl.static_range(VECTOR):
        if j > 0:
            total = tl.fma(total, tl.where(closes[j - 1] < 0, 1.0, 0.0), values[j])
        tl.store(slots + closes[j].to(tl.int64) * (STRIDE * slots.shape[0]), total, closes[j] >= 0)


@triton.jit
def run_circuit(tile: Tile, slots: tl.tensor, which: tl.tensor, launch: Launch) -> None:
    """Run the launch's gates of the map `which`: those before, across or after the tiles.

    Where a row has one tile, all gates are of the first kind.
    """
    THREADS: tl.constexpr = tile.lanes.shape[1]
    tables, phase = tile.tables, launch.first_step % 3
    own_segment = tl.program_id(1) + tl.where(phase > JOIN, tables.tiles + 1, 0)
    segment = tl.where(phase == JOIN, tables.tiles, own_segment)
    factors, results = tables.factors + which * tables.gates * 4, entry(slots, tables.pieces)
    stage, last = tl.load(tables.segments + segment), tl.load(tables.segments + segment + 1)
    start = tl.load(tables.stages + stage)
    tl.debug_barrier()
    while stage < last:
        stop = tl.load(tables.stages + stage + 1)
        while start < stop:
            gate, term = start + tile.lanes, start * 4 + tl.arange(0, 4 * THREADS)[None, :]
            source = _quarters(tl.load(tables.sources + term, term < stop * 4))
            factor = _quarters(tl.load(factors + term, term < stop * 4))
            total = tl.load(entry(slots, source[0]), gate < stop) * factor[0]
            for j in tl.static_range(1, 4):
                total = tl.fma(tl.load(entry(slots, source[j]), gate < stop), factor[j], total)
            tl.store(entry(results, gate), total, gate < stop)
            start += THREADS
        tl.debug_barrier()
        start = stop
        stage += 1


@triton.jit
def at_parent(tile: Tile, slots: tl.tensor, piece: tl.tensor, live: tl.tensor) -> tl.tensor:
    """What the circuit left at the parent of each piece's leaves, or 0 where `live` is not set."""
    return tl.load(entry(slots, tl.load(tile.tables.output + piece, live, 0)), live, 0.0)
