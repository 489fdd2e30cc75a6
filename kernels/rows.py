"""Device functions for a pack of rows, for both kinds of frame.

A value for each row has the shape [ROWS, 1], and one for each column too [ROWS, COLUMNS]. A pack of one
row drops the first axis, with which Triton 3.6 would pass every gather through shared memory.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from haframe_fast.tables import dense

from .launch import INTERPRETED, Int64, Pointer, Untyped

TINY_NORM = tl.constexpr(dense.TINY_NORM)
LOWEST = tl.constexpr(-3.0e38)  # finite, so that an empty maximum can be subtracted from itself

# Where a kernel gets the factor of the gradient.
FACTOR_ONE, FACTOR_COUNTED, FACTOR_GIVEN = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Call(NamedTuple):
    """A loss's target and options. All are run-time values, so none of them compiles anything."""

    target: Untyped  # int64 labels, or where `soft` is set float32 probabilities
    weight: Pointer  # read only where `weighted` is set
    term_weights: Pointer  # alpha and beta
    factor: Pointer  # read only with `FACTOR_GIVEN`
    rows: Int64
    classes: int
    labels: int  # the classes and the ancestor labels
    ignore_index: Int64
    kept: float  # tau is ``weight * (kept * target + floor)``
    floor: float
    soft: int
    weighted: int
    need_grad: int
    factor_source: int


class Outputs(NamedTuple):
    grad: Pointer
    grad_scale: Pointer  # written only in float16
    terms: Pointer  # [2, rows]
    losses: Pointer  # [rows], written only where `by_row` is set
    by_row: int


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
def typed(pointer: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return pointer.to(tl.pointer_type(TYPE))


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
def log1p(x: tl.tensor) -> tl.tensor:
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / (rounded - 1)))


@triton.jit
def row_sum(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, -1, keep_dims=True)


@triton.jit
def add_exps(shift: tl.tensor, exps: tl.tensor, other_shift: tl.tensor, other_exps: tl.tensor) -> tuple:
    """Add two sums of exponentials, each with its own shift. An empty one has `LOWEST` and 0."""
    scale = exp(-tl.abs(shift - other_shift))
    exps = tl.where(other_shift > shift, tl.fma(exps, scale, other_exps), tl.fma(other_exps, scale, exps))
    return tl.maximum(shift, other_shift), exps


@triton.jit
def merge_exps(shift: tl.tensor, exps: tl.tensor) -> tuple:
    """Add such sums along each row."""
    greatest = tl.max(shift, -1, keep_dims=True)
    return greatest, row_sum(exps * exp(shift - greatest))


@triton.jit
def inverse_norm(norm_squared: tl.tensor) -> tl.tensor:
    norm = tl.sqrt_rn(norm_squared)
    return tl.where(norm < TINY_NORM, 0.0, 1 / norm)


@triton.jit
def pack_rows(pack: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr) -> Rows:
    within = tl.arange(0, 1) if ROWS == 1 else tl.arange(0, ROWS)[:, None]
    index = pack.to(tl.int64) * ROWS + within
    return Rows(tl.minimum(index, rows - 1), index < rows, index < rows, tl.full(index.shape, 0, tl.int32))


@triton.jit
def labelled_rows(call: Call, pack: tl.tensor, SOFT: tl.constexpr, ROWS: tl.constexpr) -> Rows:
    """`SOFT` says whether the target may be probabilities, whose rows all count and have label 0."""
    rows = pack_rows(pack, call.rows, ROWS)
    soft = as_mask(call.soft != 0) if SOFT else as_mask(False)
    label = tl.load(typed(call.target, tl.int64) + rows.index, ~soft, 0)
    in_range = (label >= 0) & (label < call.labels)
    counted = (label != call.ignore_index) | soft
    return Rows(rows.index, rows.exists, counted, tl.where(in_range, label, 0).to(tl.int32))


@triton.jit
def check_labels(call: Call, SIZE: tl.constexpr) -> None:
    """The programs share the batch. This comes first in a kernel, where its call spills no register."""
    start = tl.program_id(0).to(tl.int64) * SIZE
    while start < tl.where(call.soft != 0, 0, call.rows):
        index = start + tl.arange(0, SIZE)
        label = tl.load(typed(call.target, tl.int64) + index, index < call.rows, 0)
        valid = (label == call.ignore_index) | ((label >= 0) & (label < call.labels))
        tl.device_assert(valid, "haframe_fast: a label is out of range")
        start += tl.num_programs(0) * SIZE


@triton.jit
def class_weight(call: Call, label: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return tl.load(call.weight + label, valid & as_mask(call.weighted != 0), 1.0)


@triton.jit
def mean_divisor(call: Call, SIZE: tl.constexpr) -> tl.tensor:
    total, start = tl.full((SIZE,), 0, tl.float32), tl.full((), 0, tl.int64)
    while start < tl.where(call.soft != 0, 0, call.rows):
        index = start + tl.arange(0, SIZE)
        label = tl.load(typed(call.target, tl.int64) + index, index < call.rows, -1)
        counted = (label != call.ignore_index) & (label >= 0) & (label < call.labels)
        total += tl.where(counted, class_weight(call, label, counted), 0.0)
        start += SIZE
    return tl.where(call.soft != 0, call.rows.to(tl.float32), tl.sum(total))


@triton.jit
def grad_factor(call: Call, SIZE: tl.constexpr) -> tl.tensor:
    """1 over the mean's divisor, or 1. Each program counts a small batch itself, which saves a launch."""
    factor = tl.load(call.factor, as_mask(call.factor_source == FACTOR_GIVEN), 1.0)
    if call.factor_source == FACTOR_COUNTED:
        divisor = mean_divisor(call, SIZE)
        factor = tl.where(divisor == 0, 0.0, 1 / divisor)
    return factor


@triton.jit
def term_weights(call: Call) -> tuple:
    """Alpha and beta."""
    return tl.load(call.term_weights).to(tl.float32), tl.load(call.term_weights + 1).to(tl.float32)


@triton.jit
def store_terms(
    call: Call, outputs: Outputs, rows: Rows, cross_entropy: tl.tensor, cosine: tl.tensor
) -> None:
    alpha, beta = term_weights(call)
    tl.store(outputs.terms + rows.index, cross_entropy, rows.exists)
    tl.store(outputs.terms + call.rows + rows.index, cosine, rows.exists)
    if outputs.by_row != 0:
        tl.store(outputs.losses + rows.index, beta * cross_entropy + alpha * cosine, rows.exists)


@triton.jit
def float16_gain(rows: Rows, bound: tl.tensor, grad_scale: tl.tensor, store: tl.tensor) -> tl.tensor:
    """The power of two that brings values up to `bound` just under 2^15. Its inverse is stored."""
    exponent = (bound.to(tl.int32, bitcast=True) >> 23) & 255
    exponent = tl.where(rows.counted, tl.maximum(exponent - 14, 2), 127)
    tl.store(grad_scale + rows.index, (exponent << 23).to(tl.float32, bitcast=True), rows.exists & store)
    return ((254 - exponent) << 23).to(tl.float32, bitcast=True)
