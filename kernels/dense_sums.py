"""Device functions for the loss of a block of rows from tiles of their logits."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from .rows import LOWEST, WEIGHTED, Call, Rows, exp, has, inverse_norm, log1p, merge_exps, row_sum

PIVOT_SHARE = tl.constexpr(0.75)


class Totals(NamedTuple):
    """What is known of a row before its logits. With w the class weights and q the target:"""

    squares: tl.tensor  # |x|^2
    mass: tl.tensor  # sum(w * q)
    size: tl.tensor  # sum(|w * q|)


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
def label_totals(call: Call, rows: Rows, squares: tl.tensor) -> Totals:
    mass = tl.load(call.weight + rows.label, has(call.flags, WEIGHTED), 1.0)
    return Totals(squares, mass, tl.abs(mass))


@triton.jit
def weighted_target(call: Call, rows: Rows, labels: tl.tensor, valid: tl.tensor) -> tuple:
    """w and ``w * q`` at `labels`, for a probability target."""
    weight = tl.load(call.weight + labels, valid & has(call.flags, WEIGHTED), 1.0)
    return weight, weight * tl.load(call.target + rows.index * call.classes + labels, valid, 0.0)


@triton.jit
def target_tile(
    call: Call, rows: Rows, totals: Totals, labels: tl.tensor, valid: tl.tensor, SOFT: tl.constexpr
) -> tuple:
    """Tau and the pivot's place, for the classes `labels`."""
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
        tau = tl.where(
            pivot, (1 - call.smoothing + spread) * totals.mass, tl.where(valid, spread * weight, 0.0)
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
    top = tl.maximum(sums.top, tl.max(others, -1))
    other_tau = tl.where(pivot, 0.0, tau)
    return Sums(
        top,
        sums.exps * exp(sums.top - top) + tl.sum(exp(others - tl.expand_dims(top, -1)), -1),
        sums.tau + fold(other_tau),
        sums.tau_z + fold(other_tau * z),
        sums.pivot_tau + fold(tl.where(pivot, tau, 0.0)),
        sums.pivot_z + fold(tl.where(pivot, z, 0.0)),
        sums.squares + fold(tl.where(valid, squares, 0.0)),
        sums.radial + fold(tl.where(valid, radial, 0.0)),
    )


@triton.jit
def merge_lanes(sums: Sums) -> Sums:
    top, exps = merge_exps(sums.top, sums.exps)
    return Sums(
        top,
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
    top = tl.maximum(sums.top, pivot_z)
    rest = sums.exps * exp(sums.top - top)
    excess = tl.where(pivot_z == top, rest, rest - 1 + exp(pivot_z - top))  # sum(exp(z - top)) - 1
    tau = sums.tau + sums.pivot_tau
    cross_entropy = sums.pivot_tau * (top - sums.pivot_z) + (sums.tau * top - sums.tau_z)
    cross_entropy += tau * log1p(excess)
    cosine = totals.mass * sums.squares

    alpha, beta = (
        tl.load(call.term_weights).to(tl.float32) * factor,
        tl.load(call.term_weights + 1).to(tl.float32) * factor,
    )
    softmax, inv_norm = beta * tau / (1 + excess), inverse_norm(totals.squares)
    slope = 2 * alpha * totals.mass * inv_norm
    slopes = Slopes(
        top, softmax, beta, beta * sums.tau - softmax * rest, slope, slope * sums.radial * inv_norm
    )
    return tl.where(rows.counted, cross_entropy, 0.0), tl.where(rows.counted, cosine, 0.0), slopes


@triton.jit
def logit_grad(
    slopes: Slopes, z: tl.tensor, tau: tl.tensor, pivot: tl.tensor, valid: tl.tensor, residual: tl.tensor
) -> tl.tensor:
    cross_entropy = slopes.softmax * exp(z - slopes.top) - slopes.target * tau
    return tl.where(valid, tl.where(pivot, slopes.pivot, cross_entropy) + slopes.cosine * residual, 0.0)
