"""Device functions for the loss of a block of rows, whatever gives the logits.

A value for each row has the shape [ROWS, 1], and a tile [ROWS, COLUMNS]. A block of one row drops
the first axis: with it, Triton 3.6 would pass every gather through shared memory.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from haframe_fast.tables import dense

from .launch import INTERPRETED

# A call's flags. They are run-time values, since each constant would double the number of binaries.
WEIGHTED = tl.constexpr(1)
NEED_GRAD = tl.constexpr(2)
NEED_LOGITS = tl.constexpr(4)
ROW_LOSSES = tl.constexpr(8)
COUNT_DIVISOR = tl.constexpr(16)
LOAD_FACTOR = tl.constexpr(32)

TINY_NORM = tl.constexpr(dense.TINY_NORM)
LOWEST = tl.constexpr(-3.0e38)  # finite, so that an empty maximum can be subtracted from itself
PIVOT_SHARE = tl.constexpr(0.75)


class Call(NamedTuple):
    target: tl.tensor
    weight: tl.tensor
    mix: tl.tensor
    rows: tl.tensor
    classes: tl.tensor
    ignore_index: tl.tensor
    smoothing: tl.tensor
    flags: tl.tensor


class Rows(NamedTuple):
    index: tl.tensor  # int64; a row past the end repeats the last one
    exists: tl.tensor
    counted: tl.tensor
    label: tl.tensor  # int32, in range


class Totals(NamedTuple):
    """What is known of a row before its logits. With w the class weights and q the target:"""

    squares: tl.tensor  # |x|^2
    mass: tl.tensor  # sum(w * q)
    size: tl.tensor  # sum(|w * q|)
    energy: tl.tensor  # the part of the cosine term that no feature changes


class Sums(NamedTuple):
    """Sums over classes. The *pivot*, a class with most of the target, is kept out of the first four.

    That keeps the loss and the gradient of a confident row, which 1 - p would round away.
    """

    top: tl.tensor  # max(z)
    exps: tl.tensor  # sum(exp(z - top))
    tau: tl.tensor
    tau_z: tl.tensor
    pivot_tau: tl.tensor  # 0 where there is no pivot
    pivot_z: tl.tensor
    squares: tl.tensor  # of the cosine term
    radial: tl.tensor  # r . cos


class Slopes(NamedTuple):
    """The gradient in z is ``softmax * exp(z - top) - target * tau + cosine * r``, and `pivot` there."""

    top: tl.tensor
    softmax: tl.tensor
    target: tl.tensor
    pivot: tl.tensor
    cosine: tl.tensor
    radial: tl.tensor  # the gradient through |x| is -radial * x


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
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 1.4426950408889634)  # unlike `tl.exp`, spends nothing on subnormal results


@triton.jit
def row_sum(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, -1, keep_dims=True)


@triton.jit
def grouped(tile: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The tile with a new last axis, of `SIZE` neighbours."""
    if len(tile.shape) == 1:
        groups = tl.reshape(tile, (tile.shape[0] // SIZE, SIZE))
    else:
        groups = tl.reshape(tile, (tile.shape[0], tile.shape[1] // SIZE, SIZE))
    return groups


@triton.jit
def _by_thread(tile: tl.tensor, APART: tl.constexpr) -> tl.tensor:
    """A thread holds four columns: neighbours where the kernel has 16-byte loads, and else far `APART`."""
    if APART and len(tile.shape) == 1:
        groups = tl.trans(tl.reshape(tile, (4, tile.shape[0] // 4)))
    else:
        groups = grouped(tile, 4)
    return groups


@triton.jit
def fold(tile: tl.tensor, APART: tl.constexpr = False) -> tl.tensor:
    """Add up each thread's columns, which keeps a running sum to one register, a *lane*."""
    return tl.sum(_by_thread(tile, APART), -1)


@triton.jit
def zero_lanes(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.full((COLUMNS // 4,) if ROWS == 1 else (ROWS, COLUMNS // 4), 0, tl.float32)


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
            counted = (label != call.ignore_index) & (label >= 0) & (label < call.classes)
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
def labelled_rows(call: Call, block: tl.tensor, SOFT: tl.constexpr, ROWS: tl.constexpr) -> Rows:
    rows = block_rows(block, call.rows, ROWS)
    if not SOFT:
        label = tl.load(call.target + rows.index)
        counted = label != call.ignore_index
        in_range = (label >= 0) & (label < call.classes)
        tl.device_assert(in_range | ~counted, "haframe_fast: a label is out of range")
        rows = Rows(rows.index, rows.exists, counted, tl.where(in_range, label, 0).to(tl.int32))
    return rows


@triton.jit
def label_totals(call: Call, rows: Rows, squares: tl.tensor) -> Totals:
    mass = tl.load(call.weight + rows.label, has(call.flags, WEIGHTED), 1.0)
    return Totals(squares, mass, tl.abs(mass), tl.full(mass.shape, 0, tl.float32))


@triton.jit
def inverse_norm(totals: Totals) -> tl.tensor:
    norm = tl.sqrt_rn(totals.squares)
    return tl.where(norm < TINY_NORM, 0.0, 1 / norm)


@triton.jit
def weighted_target(call: Call, rows: Rows, labels: tl.tensor, valid: tl.tensor) -> tuple:
    """w and ``w * q`` at `labels`, for a probability target."""
    weight = tl.load(call.weight + labels, valid & has(call.flags, WEIGHTED), 1.0)
    return weight, weight * tl.load(call.target + rows.index * call.classes + labels, valid, 0.0)


@triton.jit
def target_tile(
    call: Call, rows: Rows, totals: Totals, labels: tl.tensor, valid: tl.tensor, SOFT: tl.constexpr
) -> tuple:
    """``w * q``, tau and the pivot's place, for the classes `labels`."""
    spread = call.smoothing / call.classes.to(tl.float32)
    if SOFT:
        weight, share = weighted_target(call, rows, labels, valid)
        tau = (1 - call.smoothing) * share + tl.where(valid, spread * weight, 0.0)
        # The tensor comes first: Triton 3.8's interpreter takes a constexpr times a tensor for a constexpr.
        pivot = (tl.abs(share) > totals.size * PIVOT_SHARE) & (tau != 0)
    else:
        weight = tl.full(labels.shape, 1, tl.float32)
        if has(call.flags, WEIGHTED) & (spread != 0):
            weight = tl.load(call.weight + labels, valid, 0.0)
        pivot = valid & (labels == tl.where(totals.mass == 0, -1, rows.label))
        share = tl.where(pivot, totals.mass, 0.0)
        tau = tl.where(
            pivot, (1 - call.smoothing + spread) * totals.mass, tl.where(valid, spread * weight, 0.0)
        )
    return share, tau, pivot


@triton.jit
def no_sums(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Sums:
    zero = zero_lanes(ROWS, COLUMNS)
    return Sums(zero + LOWEST, zero, zero, zero, zero, zero, zero, zero)


@triton.jit
def add_tile(
    sums: Sums,
    z: tl.tensor,
    tau: tl.tensor,
    pivot: tl.tensor,
    valid: tl.tensor,
    squares: tl.tensor,
    radial: tl.tensor,
    APART: tl.constexpr = False,
) -> Sums:
    others = _by_thread(tl.where(valid & ~pivot, z, float("-inf")), APART)
    top = tl.maximum(sums.top, tl.max(others, -1))
    other_tau = tl.where(pivot, 0.0, tau)
    return Sums(
        top,
        sums.exps * _exp(sums.top - top) + tl.sum(_exp(others - tl.expand_dims(top, -1)), -1),
        sums.tau + fold(other_tau, APART),
        sums.tau_z + fold(other_tau * z, APART),
        sums.pivot_tau + fold(tl.where(pivot, tau, 0.0), APART),
        sums.pivot_z + fold(tl.where(pivot, z, 0.0), APART),
        sums.squares + fold(tl.where(valid, squares, 0.0), APART),
        sums.radial + fold(tl.where(valid, radial, 0.0), APART),
    )


@triton.jit
def merge_lanes(sums: Sums) -> Sums:
    top = tl.max(sums.top, -1, keep_dims=True)
    return Sums(
        top,
        row_sum(sums.exps * _exp(sums.top - top)),
        row_sum(sums.tau),
        row_sum(sums.tau_z),
        row_sum(sums.pivot_tau),
        row_sum(sums.pivot_z),
        row_sum(sums.squares),
        row_sum(sums.radial),
    )


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / (rounded - 1)))


@triton.jit
def finish_rows(call: Call, rows: Rows, totals: Totals, sums: Sums, factor: tl.tensor) -> tuple:
    """The two terms of each row's loss, and the slopes of its gradient times `factor`."""
    pivot_z = tl.where(sums.pivot_tau != 0, sums.pivot_z, LOWEST)
    top = tl.maximum(sums.top, pivot_z)
    rest = sums.exps * _exp(sums.top - top)
    excess = tl.where(pivot_z == top, rest, rest - 1 + _exp(pivot_z - top))  # sum(exp(z - top)) - 1
    tau = sums.tau + sums.pivot_tau
    cross_entropy = sums.pivot_tau * (top - sums.pivot_z) + (sums.tau * top - sums.tau_z)
    cross_entropy += tau * _log1p(excess)
    cosine = totals.mass * sums.squares + totals.energy

    alpha, beta = tl.load(call.mix).to(tl.float32) * factor, tl.load(call.mix + 1).to(tl.float32) * factor
    softmax, inv_norm = beta * tau / (1 + excess), inverse_norm(totals)
    pull = 2 * alpha * totals.mass * inv_norm
    slopes = Slopes(top, softmax, beta, beta * sums.tau - softmax * rest, pull, pull * sums.radial * inv_norm)
    return tl.where(rows.counted, cross_entropy, 0.0), tl.where(rows.counted, cosine, 0.0), slopes


@triton.jit
def logit_grad(
    slopes: Slopes, z: tl.tensor, tau: tl.tensor, pivot: tl.tensor, valid: tl.tensor, residual: tl.tensor
) -> tl.tensor:
    cross_entropy = slopes.softmax * _exp(z - slopes.top) - slopes.target * tau
    return tl.where(valid, tl.where(pivot, slopes.pivot, cross_entropy) + slopes.cosine * residual, 0.0)


@triton.jit
def store_terms(
    call: Call, rows: Rows, terms: tl.tensor, losses: tl.tensor, cross_entropy: tl.tensor, cosine: tl.tensor
) -> None:
    tl.store(terms + rows.index, cross_entropy, rows.exists)
    tl.store(terms + call.rows + rows.index, cosine, rows.exists)
    if has(call.flags, ROW_LOSSES):
        loss = (
            tl.load(call.mix + 1).to(tl.float32) * cross_entropy + tl.load(call.mix).to(tl.float32) * cosine
        )
        tl.store(losses + rows.index, loss, rows.exists)


@triton.jit
def float16_gain(rows: Rows, bound: tl.tensor, grad_scale: tl.tensor, store: tl.tensor) -> tl.tensor:
    """The power of two that brings values up to `bound` just under 2^15. Its inverse is stored."""
    exponent = (bound.to(tl.int32, bitcast=True) >> 23) & 255
    exponent = tl.where(rows.counted, tl.maximum(exponent - 14, 2), 127)
    tl.store(grad_scale + rows.index, (exponent << 23).to(tl.float32, bitcast=True), rows.exists & store)
    return ((254 - exponent) << 23).to(tl.float32, bitcast=True)
