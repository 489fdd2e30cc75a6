"""Device functions for a pack of rows, for both kinds of frame.

A value for each row has the shape [ROWS, 1], and one for each column too [ROWS, COLUMNS]. A pack of one
row drops the first axis, with which Triton 3.6 would pass every gather through shared memory.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from haframe_fast.tables import dense

from .launch import INTERPRETED, Int64, Pointer

TINY_NORM = tl.constexpr(dense.TINY_NORM)
LOWEST = tl.constexpr(-3.0e38)  # finite, so that an empty maximum can be subtracted from itself

# For a tensor whose type is a run-time value.
FLOAT32, BFLOAT16, FLOAT16 = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
TYPE_CODES = {torch.float32: FLOAT32.value, torch.bfloat16: BFLOAT16.value, torch.float16: FLOAT16.value}

# Where a kernel gets the divisor of the gradient.
DIVISOR_ONE, DIVISOR_COUNTED, DIVISOR_GIVEN = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Call(NamedTuple):
    """A loss's target and options. All are run-time values, so none of them compiles anything."""

    labels: Pointer  # a probability target's label is its pivot: the class with the greatest mass
    probabilities: Pointer  # this and the next are read only where `soft` is set
    rests: Pointer  # each row's sum of the masses off the pivot, found with no subtraction
    weight: Pointer  # read only where `weighted` is set
    term_weights: Pointer  # alpha and beta
    divisor: Pointer  # read only with `DIVISOR_GIVEN`
    rows: Int64
    classes: int
    num_labels: int  # the classes and the ancestor labels
    ignore_index: Int64
    kept: float  # tau is ``weight * (kept * target + floor)``
    floor: float
    soft: int
    weighted: int
    need_grad: int
    divisor_source: int


class Outputs(NamedTuple):
    grad: Pointer
    grad_scale: Pointer  # written only in float16
    terms: Pointer  # [rows, 2]
    losses: Pointer  # [rows], written only where `by_row` is set
    by_row: int


class Rows(NamedTuple):
    index: tl.tensor  # int64; a row past the end repeats the last one
    exists: tl.tensor
    counted: tl.tensor


class Goal(NamedTuple):
    """The target of each row of a pack. In a dense frame, a class's position is its label."""

    rows: Rows
    probabilities: tl.tensor  # pointers to the rows' starts
    begin: tl.tensor  # the positions that the label names
    end: tl.tensor
    pivot: tl.tensor  # a position, or -1
    own: tl.tensor  # the label's own tau
    mass: tl.tensor  # the factor of S[pivot]
    rest: tl.tensor  # the sum of the masses off the pivot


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
def load_untyped(values: tl.tensor, type_code: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if type_code == FLOAT32:
        loaded = tl.load(typed(values, tl.float32) + at, mask, 0.0)
    elif type_code == BFLOAT16:
        loaded = tl.load(typed(values, tl.bfloat16) + at, mask, 0.0).to(tl.float32)
    else:
        loaded = tl.load(typed(values, tl.float16) + at, mask, 0.0).to(tl.float32)
    return loaded


@triton.jit
def store_untyped(
    out: tl.tensor, type_code: tl.tensor, at: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> None:
    if type_code == FLOAT32:
        tl.store(typed(out, tl.float32) + at, values, mask)
    elif type_code == BFLOAT16:
        store_rounded(typed(out, tl.bfloat16) + at, values, mask)
    else:
        tl.store(typed(out, tl.float16) + at, values, mask)


@triton.jit
def load_fields(records: tl.tensor, at: tl.tensor, mask: tl.tensor, FIELDS: tl.constexpr) -> tuple:
    """From an array whose last axis holds a record's fields."""
    values: tl.tuple = ()
    for field in tl.static_range(FIELDS):
        values += (tl.load(records + at * FIELDS + field, mask, 0.0),)
    return values


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 1.4426950408889634)  # unlike `tl.exp`, spends nothing on subnormal results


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
    return Rows(tl.minimum(index, rows - 1), index < rows, index < rows)


@triton.jit
def goal_of(call: Call, pack: tl.tensor, spans: tl.tensor, SOFT: tl.constexpr, ROWS: tl.constexpr) -> Goal:
    """`spans` is a tree's table, or None. `SOFT` says whether the target may be probabilities."""
    rows = pack_rows(pack, call.rows, ROWS)
    label = tl.load(call.labels + rows.index)
    rows = Rows(rows.index, rows.exists, label != call.ignore_index)
    label = tl.where((label >= 0) & (label < call.num_labels), label, 0).to(tl.int32)
    probabilities, probability, rest = call.probabilities + rows.index * call.classes, 1.0, 0.0
    if SOFT:
        probability = tl.load(probabilities + label, as_mask(call.soft != 0), 1.0)
        rest = tl.load(call.rests + rows.index, as_mask(call.soft != 0), 0.0)
    own = class_weight(call, label, True) * probability
    mass = tl.where(label < call.classes, own + rest, 0.0)
    begin, end = label, label + 1
    if spans is not None:
        begin, end = tl.load(spans + 2 * label), tl.load(spans + 2 * label + 1)
    pivot = tl.where(end - begin == 1, begin, -1)
    return Goal(rows, probabilities, begin, end, pivot, own * call.kept, mass, rest)


@triton.jit
def check_labels(call: Call, SIZE: tl.constexpr) -> None:
    """The programs share the batch. This comes first in a kernel, where its call spills no register."""
    start = tl.program_id(0).to(tl.int64) * SIZE
    while start < call.rows:
        index = start + tl.arange(0, SIZE)
        label = tl.load(call.labels + index, index < call.rows, 0)
        valid = (label == call.ignore_index) | ((label >= 0) & (label < call.num_labels))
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
        label = tl.load(call.labels + index, index < call.rows, -1)
        counted = (label != call.ignore_index) & (label >= 0) & (label < call.num_labels)
        total += tl.where(counted, class_weight(call, label, counted), 0.0)
        start += SIZE
    return tl.where(call.soft != 0, call.rows.to(tl.float32), tl.sum(total))


@triton.jit
def grad_factor(call: Call, SIZE: tl.constexpr) -> tl.tensor:
    """1 over the mean's divisor, or 1. Each program counts a small batch itself, which saves a launch."""
    divisor = tl.load(call.divisor, as_mask(call.divisor_source == DIVISOR_GIVEN), 1.0)
    if call.divisor_source == DIVISOR_COUNTED:
        divisor = mean_divisor(call, SIZE)
    return tl.where(divisor == 0, 0.0, 1 / divisor)


@triton.jit
def term_weights(call: Call, factor: tl.tensor) -> tuple:
    """Alpha and beta, times `factor`."""
    alpha, beta = tl.load(call.term_weights), tl.load(call.term_weights + 1)
    return alpha.to(tl.float32) * factor, beta.to(tl.float32) * factor


@triton.jit
def float16_gain(rows: Rows, bound: tl.tensor, grad_scale: tl.tensor, store: tl.tensor) -> tl.tensor:
    """The power of two that brings values up to `bound` just under 2^15. Its inverse is stored."""
    exponent = (bound.to(tl.int32, bitcast=True) >> 23) & 255
    exponent = tl.where(rows.counted, tl.maximum(exponent - 14, 2), 127)
    tl.store(grad_scale + rows.index, (exponent << 23).to(tl.float32, bitcast=True), rows.exists & store)
    return ((254 - exponent) << 23).to(tl.float32, bitcast=True)
