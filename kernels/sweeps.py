"""Device functions that apply a tree frame to a block of rows; tree_layout.py explains the tables.

Values at the tree's nodes lie in a scratch buffer, which a program writes and reads back through the
cache. Any thread may read what any other wrote, so a barrier stands between a write and its reads,
and between those reads and the next write.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from . import circuit, tree_layout
from .rows import grouped, row_numbers
from .tree_layout import Tables

CHUNK = tl.constexpr(tree_layout.CHUNK)
NARROW, WIDE = tl.constexpr(circuit.NARROW), tl.constexpr(circuit.WIDE)


class Part(NamedTuple):
    """The positions `begin` to `end` of a row, which are one program's."""

    tables: Tables
    begin: tl.tensor
    end: tl.tensor
    parts: tl.tensor
    terms: tl.tensor


@triton.jit
def own_part(tables: Tables, classes: tl.tensor, part_size: tl.tensor, terms: tl.tensor) -> Part:
    begin = tl.program_id(1) * part_size
    return Part(
        tables, begin, tl.minimum(begin + part_size, classes), (classes + part_size - 1) // part_size, terms
    )


@triton.jit
def own_scratch(scratch: tl.tensor, width: tl.tensor, turn: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The program's rows of scratch, given its block's place in the launch.

    The remainder is the program's own number. But if the compiler knew that, it would compute every
    address ahead of the loop over blocks, and run out of registers.
    """
    return scratch + (turn % tl.num_programs(0) * ROWS + row_numbers(ROWS)).to(tl.int64) * width


@triton.jit
def positions(part: Part, start: tl.tensor, COLUMNS: tl.constexpr) -> tuple:
    # `start` is a multiple of the block. Once the compiler sees that, it reads the tables 16 bytes at a time.
    position = start // COLUMNS * COLUMNS + tl.arange(0, COLUMNS)
    return position, position < part.end


@triton.jit
def signed(part: Part, position: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(tl.load(part.tables.coefficient + position) < 0, -x, x)


@triton.jit
def _quarters(tile: tl.tensor) -> tuple:
    """Every fourth column, four times over."""
    even, odd = tl.split(grouped(tile, 2))
    first, third = tl.split(grouped(even, 2))
    second, fourth = tl.split(grouped(odd, 2))
    return first, second, third, fourth


@triton.jit
def store_inputs(part: Part, slots: tl.tensor, position: tl.tensor, values: tl.tensor) -> None:
    """Feed a tile of leaf values, zero past the row's end, to the circuit."""
    # A whole tile would go through shared memory on its way to a scattered store; its quarters do not.
    running, piece = (
        _quarters(tl.reshape(tl.cumsum(grouped(values, CHUNK), len(values.shape)), values.shape)),
        _quarters(tl.load(part.tables.piece + position)),
    )
    for index in tl.static_range(4):
        tl.store(slots + (piece[index] >> 1), running[index], (piece[index] & 1) != 0)


@triton.jit
def _run_gates(
    slots: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    first_slot: tl.tensor,
    first_term: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    done = 0
    while done < count:
        term, gate = done * WIDTH + tl.arange(0, COLUMNS), done + tl.arange(0, COLUMNS // WIDTH)
        at, live = first_term // NARROW * NARROW + term, term < count * WIDTH
        values = tl.load(slots + tl.load(sources + at, live, 0), live, 0.0) * tl.load(factors + at, live, 0.0)
        tl.store(slots + first_slot + gate, tl.sum(grouped(values, WIDTH), -1), gate < count)
        done += COLUMNS // WIDTH


@triton.jit
def run_circuit(
    part: Part, slots: tl.tensor, which: tl.tensor, step: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    """Run map `which`: its gates before (step 0), across (1) or after (2) the parts.

    Where a row has one part, all gates are in step 0.
    """
    tables = part.tables
    segment = tl.where(step == 1, part.parts, tl.program_id(1) + tl.where(step == 2, part.parts + 1, 0))
    factors = tables.factors + which * (part.terms // NARROW * NARROW)
    stage, stop = tl.load(tables.segments + segment), tl.load(tables.segments + segment + 1)
    tl.debug_barrier()
    while stage < stop:
        record = tables.stages + 4 * stage
        slot, term, narrow, wide = (
            tl.load(record),
            tl.load(record + 1),
            tl.load(record + 2),
            tl.load(record + 3),
        )
        _run_gates(slots, tables.sources, factors, slot, term, narrow, NARROW, COLUMNS)
        _run_gates(slots, tables.sources, factors, slot + narrow, term + NARROW * narrow, wide, WIDE, COLUMNS)
        tl.debug_barrier()
        stage += 1


@triton.jit
def at_parents(part: Part, slots: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The circuit's output for the parent of each leaf."""
    return tl.load(slots + tl.load(part.tables.output + position))


@triton.jit
def transposed(part: Part, slots: tl.tensor, position: tl.tensor, values: tl.tensor) -> tl.tensor:
    """``sign * (theta * g + rho * b[parent])`` for leaves."""
    coefficient, inverse = (
        tl.load(part.tables.coefficient + position),
        tl.load(part.tables.inverse + position),
    )
    return coefficient * values + inverse * at_parents(part, slots, position)
