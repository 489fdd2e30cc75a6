"""The launches that take a batch through a tree kernel.

A sweep over the top has three steps: within each tile, across the tiles, and within each tile again. A
product has one sweep, so steps 0 to 2. A loss has a second one for its gradient, so steps 0 to 5.

Where a row is one tile, a program takes a pack through all steps, and then further packs, so that its
scratch stays in the cache. Else each step is a launch, since only that makes programs wait for each other.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Block, Int64, Scratch, resident_programs
from .tree_layout import SHORT_ROWS, VECTOR, Layout

JOIN = tl.constexpr(1)  # the step of a sweep in which one program joins a row's tiles

SCRATCH_ELEMENTS = 2**25  # rows that take several launches go in groups, to stay within this


class Launch(NamedTuple):
    """The steps `first_step` to `last_step`, both included, for the packs from `begin` to `end`."""

    scratch: Scratch
    width: Int64  # a row's entries of scratch
    begin: int
    end: int
    first_step: int
    last_step: int


@triton.jit
def takes(launch: Launch, first: tl.constexpr, last: tl.constexpr) -> tl.tensor:
    """Whether the launch has one of the steps `first` to `last`."""
    return (launch.first_step <= last) & (launch.last_step >= first)


@triton.jit
def own_scratch(launch: Launch, pack: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Pointers to the first entry of the program's rows of scratch.

    The remainder is the program's own number. But if the compiler knew that, it would compute every
    address ahead of the loop over packs, and run out of registers.
    """
    program = (pack - launch.begin) % tl.num_programs(0)
    return launch.scratch + program * launch.width * ROWS + tl.arange(0, ROWS)[:, None]


def plan_launches(
    layout: Layout, block: Block, rows: Tensor, width: int, last_step: int
) -> Iterator[tuple[tuple[int, int], Launch]]:
    """The grid and the record of each launch, with `width` entries of scratch for a row."""
    packs, tiles = triton.cdiv(rows.shape[0], block.rows), layout.tables.tiles
    if tiles == 1:
        programs = min(packs, resident_programs(rows.device, block))
    else:
        programs = min(packs, max(1, SCRATCH_ELEMENTS // (width * block.rows)))
    scratch = rows.new_empty(programs * width * block.rows, dtype=torch.float32)
    if tiles == 1:
        yield (programs, 1), Launch(scratch, width, 0, packs, 0, last_step)
        return
    for begin in range(0, packs, programs):
        for step in range(last_step + 1):
            grid = programs, 1 if step % 3 == JOIN.value else tiles
            yield grid, Launch(scratch, width, begin, min(begin + programs, packs), step, step)


def is_aligned(layout: Layout, features: Tensor, result: Tensor) -> bool:
    """Whether all vectors of both lie at multiples of 16 bytes, in rows long enough to repay a binary."""
    if layout.block == SHORT_ROWS:
        return False
    starts_aligned = features.data_ptr() % 16 == 0 and result.data_ptr() % 16 == 0
    return starts_aligned and features.shape[1] % VECTOR == 0 and features.stride(0) % VECTOR == 0
