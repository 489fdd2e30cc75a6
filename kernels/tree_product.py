"""The tree frame's logits and their backward, and the launch plan that the loss shares."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import tree_layout
from .launch import Block, Pointer, kernel, launch, resident_programs
from .rows import block_rows, store_rounded
from .sweeps import (
    at_parents,
    own_part,
    own_scratch,
    positions,
    run_circuit,
    signed,
    store_inputs,
    transposed,
)
from .tree_layout import Layout, Tables

LOGITS = tl.constexpr(tree_layout.LOGITS)
SCRATCH_ELEMENTS = 2**25  # rows that are cut into parts go in groups, to stay within this


class Launch(NamedTuple):
    """Steps `first` to `last` of a kernel, for the blocks of rows from `begin` to `end`."""

    grid: tuple[int, int]
    begin: int
    end: int
    first: int
    last: int


def plan_launches(
    layout: Layout, block: Block, rows: Tensor, steps: int, scratch_width: int
) -> tuple[Tensor, Iterator[Launch]]:
    """A scratch buffer, and the launches that take all rows through a kernel's steps.

    Programs that hold whole rows run all steps in one launch, and then take further rows, so their
    scratch stays in the cache. Where a row has several parts, each step is a launch; steps 1 and 4
    join the parts, with one program a row.
    """
    blocks = triton.cdiv(len(rows), block.rows)
    if layout.parts == 1:
        programs = min(blocks, resident_programs(rows.device, block))
        launches = iter([Launch((programs, 1), 0, blocks, 0, steps - 1)])
    else:
        programs = min(blocks, max(1, SCRATCH_ELEMENTS // (scratch_width * block.rows)))
        launches = (
            Launch(
                (programs, 1 if step % 3 == 1 else layout.parts),
                begin,
                min(begin + programs, blocks),
                step,
                step,
            )
            for begin in range(0, blocks, programs)
            for step in range(steps)
        )
    return rows.new_empty((programs * block.rows, scratch_width), dtype=torch.float32), launches


@kernel
def tree_product_kernel(
    values: Pointer, out: Pointer, count: tl.int64, classes: tl.int32, which: tl.int32, scratch: Pointer,
    tables: Tables, part_size: tl.int32, pieces: tl.int32, slot_count: tl.int32, terms: tl.int32,
    begin: tl.int32, end: tl.int32, first: tl.int32, last: tl.int32,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    part = own_part(tables, classes, part_size, terms)
    block = begin + tl.program_id(0)
    while block < end:
        rows, slots = block_rows(block, count, ROWS), own_scratch(scratch, slot_count, block - begin, ROWS)
        source, result = values + rows.index * classes, out + rows.index * classes
        start = tl.where(first == 0, part.begin, part.end)
        while start < part.end:
            position, valid = positions(part, start, COLUMNS)
            if which == LOGITS:
                tile = signed(part, position, tl.load(source + position, valid, 0.0).to(tl.float32))
            else:
                tile = tl.load(source + tl.load(tables.label + position), valid, 0.0).to(tl.float32)
            store_inputs(part, slots, position, tile)
            start += COLUMNS
        run_circuit(part, slots, which, first, COLUMNS)
        start = tl.where(last == 2, part.begin, part.end)
        while start < part.end:
            position, valid = positions(part, start, COLUMNS)
            label = tl.load(tables.label + position)
            if which == LOGITS:
                x = tl.load(source + position, valid, 0.0).to(tl.float32)
                z = tl.load(tables.coefficient + position) * x + at_parents(part, slots, position)
                store_rounded(result + label, z, valid & rows.exists)
            else:
                g = tl.load(source + label, valid, 0.0).to(tl.float32)
                store_rounded(result + position, transposed(part, slots, position, g), valid & rows.exists)
            start += COLUMNS
        tl.debug_barrier()  # the next rows overwrite the slots
        block += tl.num_programs(0)


def tree_product(layout: Layout, rows: Tensor, transpose: bool) -> Tensor:
    out, block = torch.empty_like(rows), layout.block.for_batch(len(rows))
    which = tree_layout.TRANSPOSE if transpose else tree_layout.LOGITS
    scratch, launches = plan_launches(layout, block, rows, 3, layout.slots)
    arguments = rows, out, len(rows), layout.classes, which, scratch, layout.tables, *layout.sizes
    for grid, *steps in launches:
        launch(tree_product_kernel, grid, block, *arguments, *steps)
    return out
