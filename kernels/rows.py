"""Device functions for a block of rows, for both kinds of frame.

A value for each row has the shape [ROWS, 1], and a tile [ROWS, COLUMNS]. A block of one row drops
the first axis, with which Triton 3.6 would pass every gather through shared memory.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from haframe_fast.tables import dense

from .launch import INTERPRETED

# A call's flags. They are run-time values, so that no batch size or reduction compiles anything.
WEIGHTED = tl.constexpr(1)
NEED_GRAD = tl.constexpr(2)
NEED_LOGITS = tl.constexpr(4)
ROW_LOSSES = tl.constexpr(8)
COUNT_DIVISOR = tl.constexpr(16)
LOAD_FACTOR = tl.constexpr(32)

TINY_NORM = tl.constexpr(dense.TINY_NORM)
LOWEST = tl.constexpr(-3.0e38)  # finite, so that an empty maximum can be subtracted from itself


class Call(NamedTuple):
    target: tl.tensor
    weight: tl.tensor
    term_weights: tl.tensor
    rows: tl.tensor
    classes: tl.tensor
    labels: tl.tensor  # the classes and the ancestor labels
    ignore_index: tl.tensor
    smoothing: tl.tensor
    flags: tl.tensor


class Rows(NamedTuple):
    index: tl.tensor  # int64; a row past the end repeats the last one
    exists: tl.tensor
    counted: tl.tensor
    label: tl.tensor  # int32, in range


@triton.jit
def as_mask(condition: tl.tensor) -> tl.tensor:
    """The interpreter mistypes a comparison of scalars, and then cannot combine it with a mask."""
    return tl.where(condition, True, False)


@triton.jit
def has(flags: tl.tensor, flag: tl.constexpr) -> tl.tensor:
    return as_mask((flags & flag) != 0)


@triton.jit
def store_rounded(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if INTERPRETED and pointers.dtype.element_ty == tl.bfloat16:  # its own cast would truncate
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        values = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    tl.store(pointers, values, mask)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 1.4426950408889634)  # unlike `tl.exp`, spends nothing on subnormal results


@triton.jit
def row_sum(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, -1, keep_dims=True)


@triton.jit
def add_exps(
    top: tl.tensor, exps: tl.tensor, new_top: tl.tensor, new_exps: tl.tensor, mask: tl.tensor
) -> tuple:
    """Add two sums of exponentials, each taken about its own maximum, where `mask` holds."""
    new_top, new_exps = tl.where(mask, new_top, LOWEST), tl.where(mask, new_exps, 0.0)
    scale = exp(-tl.abs(top - new_top))
    return tl.maximum(top, new_top), tl.where(
        new_top > top, tl.fma(exps, scale, new_exps), tl.fma(new_exps, scale, exps)
    )


@triton.jit
def merge_exps(top: tl.tensor, exps: tl.tensor) -> tuple:
    """Add such sums along each row."""
    greatest = tl.max(top, -1, keep_dims=True)
    return greatest, row_sum(exps * exp(top - greatest))


@triton.jit
def row_numbers(ROWS: tl.constexpr) -> tl.tensor:
    return tl.arange(0, 1) if ROWS == 1 else tl.arange(0, ROWS)[:, None]


@triton.jit
def mean_divisor(call: Call, SOFT: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    if SOFT:
        divisor = call.rows.to(tl.float32)
    else:
        total = tl.full((SIZE,), 0, tl.float32)
        start = tl.full((), 0, tl.int64)
        while start < call.rows:
            index = start + tl.arange(0, SIZE)
            label = tl.load(call.target + index, index < call.rows, -1)
            counted = (label != call.ignore_index) & (label >= 0) & (label < call.labels)
            weight = tl.load(call.weight + label, counted & has(call.flags, WEIGHTED), 1.0)
            total += tl.where(counted, weight, 0.0)
            start += SIZE
        divisor = tl.sum(total)
    return divisor


@triton.jit
def grad_factor(call: Call, given: tl.tensor, SOFT: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """1 over the mean's divisor, or 1. Each program counts a small batch itself, which saves a launch."""
    factor = tl.load(given, has(call.flags, LOAD_FACTOR), 1.0)
    if has(call.flags, COUNT_DIVISOR):
        divisor = mean_divisor(call, SOFT, SIZE)
        factor = tl.where(divisor == 0, 0.0, 1 / divisor)
    return factor


@triton.jit
def block_rows(block: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr) -> Rows:
    index = block.to(tl.int64) * ROWS + row_numbers(ROWS)
    return Rows(tl.minimum(index, rows - 1), index < rows, index < rows, tl.full(index.shape, 0, tl.int32))


@triton.jit
def check_labels(call: Call, SIZE: tl.constexpr) -> None:
    """The programs share the batch. This comes first in a kernel, where its call spills no register."""
    start = tl.program_id(0).to(tl.int64) * SIZE
    while start < call.rows:
        index = start + tl.arange(0, SIZE)
        label = tl.load(call.target + index, index < call.rows, 0)
        valid = (label == call.ignore_index) | ((label >= 0) & (label < call.labels))
        tl.device_assert(valid, "haframe_fast: a label is out of range")
        start += tl.num_programs(0) * SIZE


@triton.jit
def labelled_rows(call: Call, block: tl.tensor, SOFT: tl.constexpr, ROWS: tl.constexpr) -> Rows:
    rows = block_rows(block, call.rows, ROWS)
    if not SOFT:
        label = tl.load(call.target + rows.index)
        counted = label != call.ignore_index
        in_range = (label >= 0) & (label < call.labels)
        rows = Rows(rows.index, rows.exists, counted, tl.where(in_range, label, 0).to(tl.int32))
    return rows


@triton.jit
def inverse_norm(squares: tl.tensor) -> tl.tensor:
    norm = tl.sqrt_rn(squares)
    return tl.where(norm < TINY_NORM, 0.0, 1 / norm)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / (rounded - 1)))


@triton.jit
def store_terms(
    call: Call, rows: Rows, terms: tl.tensor, losses: tl.tensor, cross_entropy: tl.tensor, cosine: tl.tensor
) -> None:
    tl.store(terms + rows.index, cross_entropy, rows.exists)
    tl.store(terms + call.rows + rows.index, cosine, rows.exists)
    if has(call.flags, ROW_LOSSES):
        loss = (
            tl.load(call.term_weights + 1).to(tl.float32) * cross_entropy
            + tl.load(call.term_weights).to(tl.float32) * cosine
        )
        tl.store(losses + rows.index, loss, rows.exists)


@triton.jit
def float16_gain(rows: Rows, bound: tl.tensor, grad_scale: tl.tensor, store: tl.tensor) -> tl.tensor:
    """The power of two that brings values up to `bound` just under 2^15. Its inverse is stored."""
    exponent = (bound.to(tl.int32, bitcast=True) >> 23) & 255
    exponent = tl.where(rows.counted, tl.maximum(exponent - 14, 2), 127)
    tl.store(grad_scale + rows.index, (exponent << 23).to(tl.float32, bitcast=True), rows.exists & store)
    return ((254 - exponent) << 23).to(tl.float32, bitcast=True)
