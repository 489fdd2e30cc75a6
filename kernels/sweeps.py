"""Device functions that apply a tree frame to a block of rows; tree_layout.py explains the tables.

A value for each row has the shape [ROWS, 1], and one for each row and thread [ROWS, threads]. A thread
holds its vector as a tuple of eight such values, so a scan along it is plain arithmetic in registers.

Values at the pieces and the top lie in scratch memory, the block's rows side by side, which a program
writes and reads back through the cache. Any thread may read what any other wrote, so a barrier stands
between a write and its reads, and between those reads and the next write.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import tree_layout
from .launch import Block, resident_programs
from .rows import store_rounded
from .tree_layout import Layout, Tables

VECTOR = tl.constexpr(tree_layout.VECTOR)
LOGITS = tl.constexpr(tree_layout.LOGITS)
TRANSPOSE = tl.constexpr(tree_layout.TRANSPOSE)
SIMILARITY = tl.constexpr(tree_layout.SIMILARITY)

SCRATCH_ELEMENTS = 2**25  # rows that take several launches go in groups, to stay within this


class Section(NamedTuple):
    """One program's positions `begin` to `end`, and its pieces `first` to `stop`."""

    tables: Tables
    lanes: tl.tensor  # [1, threads]
    begin: tl.tensor
    end: tl.tensor
    first: tl.tensor
    stop: tl.tensor
    sections: tl.tensor  # of the whole row, like the next two
    pieces: tl.tensor
    gates: tl.tensor


@triton.jit
def own_section(
    tables: Tables, size: tl.tensor, pieces: tl.tensor, gates: tl.tensor, classes: tl.tensor,
    COLUMNS: tl.constexpr,
) -> Section:  # fmt: skip
    begin = tl.program_id(1) * size
    end = tl.minimum(begin + size, classes)
    first, stop = tl.load(tables.piece + begin), tl.load(tables.piece + end - 1) + 1
    lanes = tl.arange(0, COLUMNS // VECTOR)[None, :]
    return Section(tables, lanes, begin, end, first, stop, (classes + size - 1) // size, pieces, gates)


@triton.jit
def own_scratch(scratch: tl.tensor, width: tl.tensor, turn: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The program's rows of scratch, given its block's place in the launch.

    The remainder is the program's own number. But if the compiler knew that, it would compute every
    address ahead of the loop over blocks, and run out of registers.
    """
    return scratch + (turn % tl.num_programs(0)) * width * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def entry(scratch: tl.tensor, index: tl.tensor, STRIDE: tl.constexpr = 1) -> tl.tensor:
    """Pointers to entry ``index * STRIDE``. In 64 bits, that is one instruction for all rows."""
    return scratch + tl.cast(index, tl.int64) * (STRIDE * scratch.shape[0])


@triton.jit
def _accesses(
    rows: tl.tensor, section: Section, start: tl.tensor, half: tl.constexpr, ALIGNED: tl.constexpr
) -> tuple:
    """Pointers and mask for 16 bytes of each vector: all of it, or one `half` of it for a 4-byte type."""
    # `start` and an aligned row's length are multiples of 8. Rounding them lets the compiler know.
    if rows.dtype.element_ty.primitive_bitwidth == 16:
        offset = tl.arange(0, 8 * section.lanes.shape[1])
    else:
        offset = tl.arange(0, 4 * section.lanes.shape[1])
        offset = offset // 4 * 8 + offset % 4 + half * 4
    position, end = (start // 8 * 8 + offset)[None, :], section.end
    pointers = rows + position
    if ALIGNED:
        pointers, end = tl.multiple_of(pointers, (1, 16)), (end + 7) // 8 * 8
    return pointers, position < end


@triton.jit
def _quarters(tile: tl.tensor) -> tuple:
    """Every fourth column, four times over."""
    even, odd = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 4, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def load_vectors(rows: tl.tensor, section: Section, start: tl.tensor, ALIGNED: tl.constexpr) -> tuple:
    """Each thread's vector of features from position `start` on, with zeros past the end."""
    pointers, mask = _accesses(rows, section, start, 0, ALIGNED)
    tile = tl.load(pointers, mask, 0)
    if rows.dtype.element_ty.primitive_bitwidth == 16:
        pairs = tl.reshape(tile.to(tl.float32), (tile.shape[0], tile.shape[1] // 2, 2))
        even, odd = tl.split(pairs)
        even, odd = _quarters(even), _quarters(odd)
        vector = even[0], odd[0], even[1], odd[1], even[2], odd[2], even[3], odd[3]
    else:
        pointers, mask = _accesses(rows, section, start, 1, ALIGNED)
        vector = _quarters(tile) + _quarters(tl.load(pointers, mask, 0))
    return vector


@triton.jit
def store_vectors(
    rows: tl.tensor, section: Section, start: tl.tensor, v: tl.tuple, exists: tl.tensor, ALIGNED: tl.constexpr
) -> None:
    if rows.dtype.element_ty.primitive_bitwidth == 16:
        even = tl.join(tl.join(v[0], v[4]), tl.join(v[2], v[6]))
        odd = tl.join(tl.join(v[1], v[5]), tl.join(v[3], v[7]))
        pointers, mask = _accesses(rows, section, start, 0, ALIGNED)
        store_rounded(pointers, tl.reshape(tl.join(even, odd), pointers.shape), mask & exists)
    else:
        for half in tl.static_range(2):
            tile = tl.join(tl.join(v[half * 4], v[half * 4 + 2]), tl.join(v[half * 4 + 1], v[half * 4 + 3]))
            pointers, mask = _accesses(rows, section, start, half, ALIGNED)
            tl.store(pointers, tl.reshape(tile, pointers.shape), mask & exists)


@triton.jit
def load_table(table: tl.tensor, section: Section, start: tl.tensor) -> tuple:
    offset = tl.arange(0, 4 * section.lanes.shape[1])[None, :]
    pointers = table + start // 8 * 8 + (offset // 4 * 8 + offset % 4)
    return _quarters(tl.load(pointers)) + _quarters(tl.load(pointers + 4))


@triton.jit
def store_sums(slots: tl.tensor, closes: tl.tuple, values: tl.tuple, STRIDE: tl.constexpr) -> None:
    """Store the sum of `values` over each piece p of a vector in entry ``p * STRIDE``."""
    total = values[0]
    for j in tl.static_range(VECTOR):
        if j > 0:
            total = tl.fma(total, tl.where(closes[j - 1] < 0, 1.0, 0.0), values[j])
        tl.store(slots + closes[j].to(tl.int64) * (STRIDE * slots.shape[0]), total, closes[j] >= 0)


@triton.jit
def run_circuit(section: Section, slots: tl.tensor, which: tl.tensor, step: tl.tensor) -> None:
    """Run map `which`: its gates before (step 0), across (1) or after (2) the sections.

    Where a row has one section, all gates are in step 0.
    """
    THREADS: tl.constexpr = section.lanes.shape[1]
    tables, sections = section.tables, section.sections
    segment = tl.where(step == 1, sections, tl.program_id(1) + tl.where(step == 2, sections + 1, 0))
    factors, results = tables.factors + which * section.gates * 4, entry(slots, section.pieces)
    stage, last = tl.load(tables.segments + segment), tl.load(tables.segments + segment + 1)
    start = tl.load(tables.stages + stage)
    tl.debug_barrier()
    while stage < last:
        stop = tl.load(tables.stages + stage + 1)
        while start < stop:
            gate, term = start + section.lanes, start * 4 + tl.arange(0, 4 * THREADS)[None, :]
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
def write_logits(
    section: Section, slots: tl.tensor, features: tl.tensor, logits: tl.tensor, exists: tl.tensor,
    ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """In class order, once the slots hold the map `LOGITS`."""
    tables, start = section.tables, section.begin
    while start < section.end:
        x, theta = load_vectors(features, section, start, ALIGNED), load_table(tables.theta, section, start)
        piece, label = load_table(tables.piece, section, start), load_table(tables.label, section, start)
        for j in tl.static_range(VECTOR):
            valid = start + section.lanes * VECTOR + j < section.end
            above = tl.load(entry(slots, tl.load(tables.output + piece[j])))
            store_rounded(logits + label[j], above + theta[j] * x[j], valid & exists)
        start += VECTOR * section.lanes.shape[1]


class Launch(NamedTuple):
    """One step of a kernel, or all of them, for the blocks of rows from `begin` to `end`."""

    grid: tuple[int, int]
    begin: int
    end: int
    step: int


def plan_launches(
    layout: Layout, block: Block, rows: Tensor, width: int, steps: Sequence[int] | None
) -> tuple[Tensor, Iterator[Launch]]:
    """Scratch of `width` entries a row, and the launches that take all rows through a kernel.

    Without `steps`, a program takes whole rows through all steps, and then further rows, so its scratch
    stays in the cache. Else each step is a launch; steps 1 and 4 join the sections in one program.
    """
    blocks = -(-rows.shape[0] // block.rows)
    if steps is None:
        programs = min(blocks, resident_programs(rows.device, block))
        launches = iter([Launch((programs, 1), 0, blocks, 0)])
    else:
        programs = min(blocks, max(1, SCRATCH_ELEMENTS // (width * block.rows)))
        launches = (
            Launch((programs, 1 if step % 3 == 1 else layout.sections), at, min(at + programs, blocks), step)
            for at in range(0, blocks, programs)
            for step in steps
        )
    return rows.new_empty(programs * width * block.rows, dtype=torch.float32), launches


def is_aligned(features: Tensor, result: Tensor | None) -> bool:
    """Whether all vectors of both lie at multiples of 16 bytes."""
    address = features.data_ptr() | (0 if result is None else result.data_ptr())
    return address % 16 == 0 and features.shape[1] % tree_layout.VECTOR == 0
