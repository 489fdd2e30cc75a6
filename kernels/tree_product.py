"""The tree frame's logits and their backward: sums over the pieces, one sweep, and a pass that writes."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Kernel, Pointer
from .rows import Rows, pack_rows, store_rounded
from .steps import Launch, is_aligned, own_scratch, plan_launches, takes
from .sweeps import (
    LOGITS,
    TRANSPOSE,
    VECTOR,
    Tile,
    entry,
    load_table,
    load_vectors,
    own_tile,
    products,
    run_circuit,
    store_sums,
    store_vectors,
)
from .tree_layout import Layout, Tables

READ, WRITE = tl.constexpr(0), tl.constexpr(2)  # the first and the last step


@triton.jit
def _leaves(
    tile: Tile, source: tl.tensor, start: tl.tensor, MAP: tl.constexpr, ALIGNED: tl.constexpr
) -> tuple:
    """What the leaves of each vector put into the circuit: w of features, or a gradient in the logits."""
    if MAP == LOGITS:
        theta = load_table(tile.tables.theta, tile, start)
        values = products(theta, load_vectors(source, tile, start, True, ALIGNED))
    else:
        label, values = load_table(tile.tables.label, tile, start), ()
        for j in tl.static_range(VECTOR):
            values += (tl.load(source + label[j]).to(tl.float32),)
    return values


@triton.jit
def _read(tile: Tile, slots: tl.tensor, source: tl.tensor, MAP: tl.constexpr, ALIGNED: tl.constexpr) -> None:
    start = tile.begin
    while start < tile.end:
        closes = load_table(tile.tables.closes, tile, start)
        store_sums(slots, closes, _leaves(tile, source, start, MAP, ALIGNED), 1)
        start += VECTOR * tile.lanes.shape[1]


@triton.jit
def _write(
    tile: Tile, slots: tl.tensor, source: tl.tensor, out: tl.tensor, rows: Rows,
    MAP: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """Logits go out by label, and their transpose by position."""
    tables, start = tile.tables, tile.begin
    while start < tile.end:
        own, parent = _leaves(tile, source, start, MAP, ALIGNED), load_table(tables.parent, tile, start)
        if MAP == LOGITS:
            label = load_table(tables.label, tile, start)
            for j in tl.static_range(VECTOR):
                valid = start + tile.lanes * VECTOR + j < tile.end
                store_rounded(out + label[j], tl.load(entry(slots, parent[j])) + own[j], valid & rows.exists)
        else:
            theta, rho = load_table(tables.theta, tile, start), load_table(tables.rho, tile, start)
            result: tl.tuple = ()
            for j in tl.static_range(VECTOR):
                result += (theta[j] * own[j] + rho[j] * tl.load(entry(slots, parent[j])),)
            store_vectors(out, tile, start, result, rows.exists, ALIGNED)
        start += VECTOR * tile.lanes.shape[1]


@Kernel
def tree_product_kernel(
    values: Pointer, out: Pointer, count: tl.int64, which: tl.int32, tables: Tables, launch: Launch,
    ALIGNED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`which` is the map: `LOGITS` or `TRANSPOSE`."""
    tile = own_tile(tables, COLUMNS)
    pack = launch.begin + tl.program_id(0)
    while pack < launch.end:
        rows, slots = pack_rows(pack, count, ROWS), own_scratch(launch, pack, ROWS)
        source, result = values + rows.index * tables.classes, out + rows.index * tables.classes
        if takes(launch, READ, READ):
            if which == LOGITS:
                _read(tile, slots, source, LOGITS, ALIGNED)
            else:
                _read(tile, slots, source, TRANSPOSE, ALIGNED)
        run_circuit(tile, slots, which, launch)
        if takes(launch, WRITE, WRITE):
            if which == LOGITS:
                _write(tile, slots, source, result, rows, LOGITS, ALIGNED)
            else:
                _write(tile, slots, source, result, rows, TRANSPOSE, ALIGNED)
        tl.debug_barrier()  # the next pack overwrites the slots
        pack += tl.num_programs(0)


def tree_product(layout: Layout, rows: Tensor, transpose: bool) -> Tensor:
    out, tables, count = torch.empty_like(rows), layout.tables, rows.shape[0]
    block, aligned = layout.block.for_batch(count), is_aligned(layout, rows, out)
    which = TRANSPOSE.value if transpose else LOGITS.value
    for grid, launch in plan_launches(layout, block, rows, tables.pieces + tables.gates, WRITE.value):
        tree_product_kernel.launch(grid, block, rows, out, count, which, tables, launch, aligned)
    return out
