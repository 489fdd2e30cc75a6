"""The drawn gradient's kernels. `draw` is a matrix product that keeps no logit."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from haframe_fast.interface import drawn
from haframe_fast.interface.drawn import Affine, Draws, Links, add_product, gram

from .launch import INTERPRETED, AlignedPointer, Block, Kernel, Pointer, Untyped
from .rows import LOWEST, TYPE_CODES, exp, load_untyped, store_untyped

__all__ = ["add_product", "draw", "gather", "gram", "scatter"]

# A thread holds its share of two tiles: the one that is being summed, and the candidate.
HALF_BLOCK = Block(rows=128, columns=128, warps=8, registers=255, stages=6)
FLOAT_BLOCK = Block(rows=128, columns=64, warps=8, registers=255, stages=3)
DEPTH = tl.constexpr(32)  # columns of the factors at a time; with 64, sm_80 spills
LINKS_BLOCK = Block(rows=8, columns=256, warps=4)


@triton.jit
def uniform(keys: tl.tensor, turn: tl.tensor) -> tl.tensor:
    """A number from (0, 1) for each key, independent from turn to turn. The mixing is MurmurHash3's."""
    word = keys.to(tl.uint32) + turn.to(tl.uint32) * 0x9E3779B9
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return (((word ^ (word >> 16)) >> 9).to(tl.float32) + 0.5) * 2.0**-23


@Kernel
def draw_kernel(
    hidden: AlignedPointer,
    matrix: AlignedPointer,
    bias: Pointer,
    spans: Pointer,
    keys: Pointer,
    log_sums: Pointer,
    rivals: Pointer,
    rows: tl.int32,
    classes: tl.int32,
    inside: tl.int32,
    WIDTH: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One stratum of a block of rows. A class's place is its rank in its stratum.

    A tile becomes a row's candidate with probability (its own sum) / (the sum so far), and stays in
    registers. Only the last candidate is searched for the rival.
    """
    stratum, strata = tl.program_id(1), tl.num_programs(1)
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    row = tl.minimum(tl.arange(0, ROWS), (rows - 1 - first_row).to(tl.int32))  # the last one repeats
    hidden, spans = hidden + first_row * WIDTH, spans + 2 * first_row
    first_at = stratum.to(tl.int64) * rows + first_row
    key = tl.load(keys + first_at + row)
    begin = tl.cdiv(tl.load(spans + 2 * row).to(tl.int32) - stratum, strata)
    end = tl.cdiv(tl.load(spans + 2 * row + 1).to(tl.int32) - stratum, strata)
    places = tl.cdiv(classes - stratum, strata)
    lowest = tl.where(inside != 0, tl.min(tl.where(begin < end, begin, places)), 0)
    highest = tl.where(inside != 0, tl.max(tl.where(begin < end, end, 0)), places)
    # The places that count are `length` from `start` on, in unsigned numbers that wrap around.
    start = tl.where(inside != 0, begin, end)
    length = tl.where(inside != 0, end - begin, tl.minimum(begin - end, -1)).to(tl.uint32)
    start = tl.where(begin < end, start, 0)

    shift, total = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    candidate, candidate_first = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS,), tl.int32)
    for first in tl.range(
        lowest.handle.data.item() if INTERPRETED else lowest,  # 3.6's interpreter takes no run-time bounds
        highest.handle.data.item() if INTERPRETED else highest,
        COLUMNS,
        flatten=True,
    ):
        place = first + tl.arange(0, COLUMNS)
        position = tl.minimum(place, places - 1) * strata + stratum
        z = tl.zeros((ROWS, COLUMNS), tl.float32)
        for offset in range(0, WIDTH, DEPTH):
            column = offset + tl.arange(0, DEPTH)
            left = tl.load(hidden + row[:, None] * WIDTH + column[None, :], column[None, :] < WIDTH, 0.0)
            right = tl.load(
                matrix + position[None, :].to(tl.int64) * WIDTH + column[:, None],
                column[:, None] < WIDTH,
                0.0,
            )
            if INTERPRETED:  # whose bfloat16 product is garbage
                left, right = left.to(tl.float32), right.to(tl.float32)
            z = tl.dot(left, right, z, input_precision="tf32x3" if SPLIT else "tf32")
        z += tl.load(bias + position, place < places, -float("inf"))[None, :]
        z = tl.where((place[None, :] - start[:, None]).to(tl.uint32) < length[:, None], z, -float("inf"))

        new_shift = tl.maximum(shift, tl.max(z, 1))
        terms = exp(z - new_shift[:, None])
        tile_sum = tl.sum(terms, 1)
        shift, total = new_shift, total * exp(shift - new_shift) + tile_sum
        takes_over = uniform(key, tl.full((), 1, tl.int32) + first) * total < tile_sum
        candidate = tl.where(takes_over[:, None], terms, candidate)
        candidate_first = tl.where(takes_over, first, candidate_first)

    cumulative = tl.cumsum(candidate, 1)
    point = uniform(key, tl.zeros((), tl.int32)) * tl.max(cumulative, 1)
    passed = (cumulative > point[:, None]) & (candidate > 0)
    within = tl.min(tl.where(passed, tl.arange(0, COLUMNS)[None, :], COLUMNS), 1) % COLUMNS  # 0 for none
    at = first_at + tl.arange(0, ROWS)
    exists = first_row + tl.arange(0, ROWS) < rows
    tl.store(log_sums + at, shift + tl.log(total), exists)
    tl.store(rivals + at, (candidate_first + within) * strata + stratum, exists)


def draw(hidden: Tensor, classes: Affine, spans: Tensor, inside: bool, keys: Tensor) -> Draws:
    (strata, rows), size = keys.shape, hidden.element_size()
    hidden, matrix = _with_aligned_rows(hidden), _with_aligned_rows(classes.matrix)
    block = (HALF_BLOCK if size == 2 else FLOAT_BLOCK).for_batch(rows)
    # Three products of TF32 halves keep the digits of float32.
    split = size == 4 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    draws = Draws(classes.bias.new_empty(strata, rows), spans.new_empty(strata, rows))
    tensors = hidden, matrix, classes.bias, spans, keys, *draws
    constants = matrix.shape[1], split
    draw_kernel.launch(
        (triton.cdiv(rows, block.rows), strata), block, *tensors, rows, len(matrix), int(inside), *constants
    )
    return draws


def _with_aligned_rows(matrix: Tensor) -> Tensor:
    missing = -matrix.shape[1] % drawn.ALIGNED_COLUMNS
    return F.pad(matrix, (0, missing)) if missing or matrix.data_ptr() % 16 else matrix


class Table(NamedTuple):
    """An `Affine`, whose type is a run-time value."""

    matrix: Untyped
    bias: Pointer
    type_code: int


@triton.jit
def own_block(rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple:
    """This program's rows and columns, which of them exist, and the rows whose bias it serves."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    bias_rows = tl.where(tl.program_id(1) == 0, rows, 0)
    return row, column, (row < rows) & (column < width), row < bias_rows


@Kernel
def gather_kernel(
    index: Pointer,
    factors: Pointer,
    out: Table,
    table: Table,
    own: Table,
    scales: Pointer,
    own_rows: tl.int32,
    rows: tl.int32,
    each: tl.int32,
    width: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, exists, has_bias = own_block(rows, width, ROWS, COLUMNS)
    has_own = row < own_rows
    scale = tl.load(scales + row, has_own, 0.0)
    matrix = scale * load_untyped(own.matrix, own.type_code, row * width + column, exists & has_own)
    bias = scale * tl.load(own.bias + row, has_bias & has_own, 0.0)
    link = tl.zeros((), tl.int32)
    while link < each:
        source = tl.load(index + row * each + link, row < rows, 0)
        factor = tl.load(factors + row * each + link, row < rows, 0.0)
        matrix += factor * load_untyped(table.matrix, table.type_code, source * width + column, exists)
        bias += factor * tl.load(table.bias + source, has_bias, 0.0)
        link += 1
    tl.debug_barrier()  # several warps read a bias that one of them may now overwrite
    store_untyped(out.matrix, out.type_code, row * width + column, matrix, exists)
    tl.store(out.bias + row, bias, has_bias)


@Kernel
def scatter_kernel(
    index: Pointer,
    factors: Pointer,
    total_matrix: Pointer,
    total_bias: Pointer,
    source: Table,
    rows: tl.int32,
    each: tl.int32,
    width: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, exists, has_bias = own_block(rows, width, ROWS, COLUMNS)
    matrix = load_untyped(source.matrix, source.type_code, row * width + column, exists)
    bias = tl.load(source.bias + row, has_bias, 0.0)
    link = tl.zeros((), tl.int32)
    while link < each:
        target = tl.load(index + row * each + link, row < rows, 0)
        factor = tl.load(factors + row * each + link, row < rows, 0.0)
        tl.atomic_add(total_matrix + target * width + column, factor * matrix, exists, sem="relaxed")
        tl.atomic_add(total_bias + target, factor * bias, has_bias, sem="relaxed")
        link += 1


def gather(
    out: Affine, links: Links, table: Affine, own: Affine | None = None, scales: Tensor | None = None
) -> None:
    tables = _table(out), _table(table), _table(out if own is None else own)
    scaled = (out.bias, 0) if scales is None else (scales, len(scales))
    _over_links(gather_kernel, links, out.matrix.shape[1], *tables, *scaled)


def scatter(total: Affine, links: Links, rows: Affine) -> None:
    if torch.are_deterministic_algorithms_enabled():  # atomic additions come in any order
        drawn.scatter(total, links, rows)
    else:
        _over_links(scatter_kernel, links, total.matrix.shape[1], *total, _table(rows))


def _table(values: Affine) -> Table:
    return Table(*values, TYPE_CODES[values.matrix.dtype])


def _over_links(kernel: Kernel, links: Links, width: int, *arguments: object) -> None:
    rows, each = links.indices.shape
    block = LINKS_BLOCK.for_batch(rows)
    grid = triton.cdiv(rows, block.rows), triton.cdiv(width, block.columns)
    kernel.launch(grid, block, *links, *arguments, rows, each, width)
