"""Device functions for the loss of a pack of rows from tiles of their logits."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from .rows import (
    LOWEST,
    Call,
    Rows,
    class_weight,
    exp,
    inverse_norm,
    log1p,
    merge_exps,
    row_sum,
    term_weights,
    typed,
)

PIVOT_SHARE = tl.constexpr(0.75)


class Totals(NamedTuple):
    """What is known of a row before its logits."""

    norm_squared: tl.tensor
    mass: tl.tensor
    size: tl.tensor  # sum(|mass|)


class Sums(NamedTuple):
    """Sums over classes. The *pivot*, a class with most of the target, is kept out of the first four.

    That keeps the loss and the gradient of a confident row, which 1 - p would round away.
    """

    shift: tl.tensor  # max(z)
    exps: tl.tensor  # sum(exp(z - shift))
    tau: tl.tensor
    tau_z: tl.tensor
    pivot_tau: tl.tensor  # 0 where there is no pivot
    pivot_z: tl.tensor
    squares: tl.tensor  # of the cosine term
    radial: tl.tensor  # r . cos


class Slopes(NamedTuple):
    """The gradient in z is ``softmax * exp(z - shift) - target * tau + cosine * r``, and `pivot` there."""

    shift: tl.tensor
    softmax: tl.tensor
    target: tl.tensor
    pivot: tl.tensor
    cosine: tl.tensor
    radial: tl.tensor  # the gradient through |x| is -radial * x


@triton.jit
def _by_thread(tile: tl.tensor) -> tl.tensor:
    """The tile with a new last axis, of the four columns that a thread holds."""
    if len(tile.shape) == 1:
        groups = tl.trans(tl.reshape(tile, (4, tile.shape[0] // 4)))
    else:
        groups = tl.reshape(tile, (tile.shape[0], tile.shape[1] // 4, 4))
    return groups


@triton.jit
def fold(tile: tl.tensor) -> tl.tensor:
    """Add up each thread's columns, which keeps a running sum to one register, a *lane*."""
    return tl.sum(_by_thread(tile), -1)


@triton.jit
def zero_lanes(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.full((COLUMNS // 4,) if ROWS == 1 else (ROWS, COLUMNS // 4), 0, tl.float32)


@triton.jit
def label_totals(call: Call, rows: Rows, norm_squared: tl.tensor) -> Totals:
    mass = class_weight(call, rows.label, True)
    return Totals(norm_squared, mass, tl.abs(mass))


@triton.jit
def weighted_target(call: Call, rows: Rows, labels: tl.tensor, valid: tl.tensor) -> tuple:
    """The class weights and the masses at `labels`, for a probability target."""
    weight, probabilities = class_weight(call, labels, valid), typed(call.target, tl.float32)
    return weight, weight * tl.load(probabilities + rows.index * call.classes + labels, valid, 0.0)


@triton.jit
def target_tile(
    call: Call, rows: Rows, totals: Totals, labels: tl.tensor, valid: tl.tensor, SOFT: tl.constexpr
) -> tuple:
    """Tau and the pivot's place, for the classes `labels`."""
    if SOFT:
        weight, mass = weighted_target(call, rows, labels, valid)
        tau = mass * call.kept + tl.where(valid, weight * call.floor, 0.0)
        # The tensor comes first: Triton 3.8's interpreter takes a constexpr times a tensor for a constexpr.
        pivot = (tl.abs(mass) > totals.size * PIVOT_SHARE) & (tau != 0)
    else:
        weight = tl.full(labels.shape, 1, tl.float32)
        if call.weighted != 0 and call.floor != 0:
            weight = tl.load(call.weight + labels, valid, 0.0)
        pivot = valid & (labels == tl.where(totals.mass == 0, -1, rows.label))
        tau = tl.where(
            pivot, totals.mass * (call.kept + call.floor), tl.where(valid, weight * call.floor, 0.0)
        )
    return tau, pivot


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
) -> Sums:
    others = _by_thread(tl.where(valid & ~pivot, z, float("-inf")))
    shift = tl.maximum(sums.shift, tl.max(others, -1))
    other_tau = tl.where(pivot, 0.0, tau)
    return Sums(
        shift,
        sums.exps * exp(sums.shift - shift) + tl.sum(exp(others - tl.expand_dims(shift, -1)), -1),
        sums.tau + fold(other_tau),
        sums.tau_z + fold(other_tau * z),
        sums.pivot_tau + fold(tl.where(pivot, tau, 0.0)),
        sums.pivot_z + fold(tl.where(pivot, z, 0.0)),
        sums.squares + fold(tl.where(valid, squares, 0.0)),
        sums.radial + fold(tl.where(valid, radial, 0.0)),
    )


@triton.jit
def merge_lanes(sums: Sums) -> Sums:
    shift, exps = merge_exps(sums.shift, sums.exps)
    return Sums(
        shift,
        exps,
        row_sum(sums.tau),
        row_sum(sums.tau_z),
        row_sum(sums.pivot_tau),
        row_sum(sums.pivot_z),
        row_sum(sums.squares),
        row_sum(sums.radial),
    )


@triton.jit
def finish_rows(call: Call, rows: Rows, totals: Totals, sums: Sums, factor: tl.tensor) -> tuple:
    """The two terms of each row's loss, and the slopes of its gradient times `factor`."""
    pivot_z = tl.where(sums.pivot_tau != 0, sums.pivot_z, LOWEST)
    shift = tl.maximum(sums.shift, pivot_z)
    rest = sums.exps * exp(sums.shift - shift)
    excess = tl.where(pivot_z == shift, rest, rest - 1 + exp(pivot_z - shift))  # sum(exp(z - shift)) - 1
    tau = sums.tau + sums.pivot_tau
    cross_entropy = sums.pivot_tau * (shift - sums.pivot_z) + (sums.tau * shift - sums.tau_z)
    cross_entropy += tau * log1p(excess)
    cosine = totals.mass * sums.squares

    alpha, beta = term_weights(call)
    alpha, beta = alpha * factor, beta * factor
    softmax, inv_norm = beta * tau / (1 + excess), inverse_norm(totals.norm_squared)
    slope = 2 * alpha * totals.mass * inv_norm
    slopes = Slopes(
        shift, softmax, beta, beta * sums.tau - softmax * rest, slope, slope * sums.radial * inv_norm
    )
    return tl.where(rows.counted, cross_entropy, 0.0), tl.where(rows.counted, cosine, 0.0), slopes


@triton.jit
def logit_grad(
    slopes: Slopes, z: tl.tensor, tau: tl.tensor, pivot: tl.tensor, valid: tl.tensor, residual: tl.tensor
) -> tl.tensor:
    cross_entropy = slopes.softmax * exp(z - slopes.shift) - slopes.target * tau
    return tl.where(valid, tl.where(pivot, slopes.pivot, cross_entropy) + slopes.cosine * residual, 0.0)
