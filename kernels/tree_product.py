"""The tree frame's logits and their backward: sums over the pieces, the circuit, and a pass that writes."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Kernel, Pointer, Scratch
from .rows import block_rows
from .sweeps import (
    LOGITS,
    TRANSPOSE,
    VECTOR,
    Section,
    entry,
    is_aligned,
    load_table,
    load_vectors,
    own_scratch,
    own_section,
    plan_launches,
    run_circuit,
    store_sums,
    store_vectors,
    write_logits,
)
from .tree_layout import Layout, Tables


@triton.jit
def _leaves(
    section: Section, rows: tl.tensor, start: tl.tensor, MAP: tl.constexpr, ALIGNED: tl.constexpr
) -> tuple:
    """What the leaves of each vector put into the circuit."""
    values: tl.tuple = ()
    if MAP == LOGITS:
        x, theta = (
            load_vectors(rows, section, start, ALIGNED),
            load_table(section.tables.theta, section, start),
        )
        for j in tl.static_range(VECTOR):
            values += (theta[j] * x[j],)
    else:
        label = load_table(section.tables.label, section, start)
        for j in tl.static_range(VECTOR):
            values += (tl.load(rows + label[j]).to(tl.float32),)
    return values


@triton.jit
def _write_transposed(
    section: Section,
    slots: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    exists: tl.tensor,
    ALIGNED: tl.constexpr,
) -> None:
    tables, start = section.tables, section.begin
    while start < section.end:
        theta, piece = load_table(tables.theta, section, start), load_table(tables.piece, section, start)
        values = _leaves(section, rows, start, TRANSPOSE, ALIGNED)
        result: tl.tuple = ()
        for j in tl.static_range(VECTOR):
            above = tl.load(entry(slots, tl.load(tables.output + piece[j])))
            result += (theta[j] * values[j] + above * (1 / theta[j]),)
        store_vectors(out, section, start, result, exists, ALIGNED)
        start += VECTOR * section.lanes.shape[1]


@Kernel
def tree_product_kernel(
    values: Pointer, out: Pointer, count: tl.int64, classes: tl.int32, scratch: Scratch,
    tables: Tables, section_size: tl.int32, pieces: tl.int32, gates: tl.int32,
    begin: tl.int32, end: tl.int32, step: tl.int32,
    MAP: tl.constexpr, WHOLE: tl.constexpr, ALIGNED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    section = own_section(tables, section_size, pieces, gates, classes, COLUMNS)
    block = begin + tl.program_id(0)
    while block < end:
        rows = block_rows(block, count, ROWS)
        slots = own_scratch(scratch, (pieces + gates).to(tl.int64), block - begin, ROWS)
        source, result = values + rows.index * classes, out + rows.index * classes
        if WHOLE or step == 0:
            start = section.begin
            while start < section.end:
                closes = load_table(tables.closes, section, start)
                store_sums(slots, closes, _leaves(section, source, start, MAP, ALIGNED), 1)
                start += COLUMNS
        run_circuit(section, slots, MAP, step)
        if WHOLE or step == 2:
            if MAP == LOGITS:
                write_logits(section, slots, source, result, rows.exists, ALIGNED)
            else:
                _write_transposed(section, slots, source, result, rows.exists, ALIGNED)
        tl.debug_barrier()  # the next rows overwrite the slots
        block += tl.num_programs(0)


def tree_product(layout: Layout, rows: Tensor, transpose: bool) -> Tensor:
    out, block, whole = torch.empty_like(rows), layout.block.for_batch(rows.shape[0]), layout.sections == 1
    scratch, launches = plan_launches(
        layout, block, rows, layout.pieces + layout.gates, None if whole else range(3)
    )
    arguments = rows, out, *rows.shape, scratch, *layout.arguments
    constants = (TRANSPOSE if transpose else LOGITS).value, whole, is_aligned(rows, out)
    for grid, *blocks in launches:
        tree_product_kernel.launch(grid, block, *arguments, *blocks, *constants)
    return out
