"""From a row's sums over all its classes to its loss, and to the coefficients of its gradient.

The named classes stay out of the others' exponentials. So a confident row keeps its loss and its gradient,
which 1 - p would round away.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from haframe_fast.interface.backend import Coefficients

from .rows import Call, Goal, Outputs, exp, term_weights


class Sums(NamedTuple):
    """Sums over classes, with ``cos = z / |x|``. The pivot counts as named."""

    others_shift: tl.tensor
    others: tl.tensor  # sum(exp(z - others_shift))
    named_shift: tl.tensor
    named: tl.tensor
    cosine: tl.tensor  # the cosine term
    radial: tl.tensor  # cos . (mass * cos - s)
    tau: tl.tensor  # without the label's own
    tau_z: tl.tensor


@triton.jit
def _softmax_sums(sums: Sums) -> tuple:
    """The greatest logit, and the others' and the named leaves' exponentials about it."""
    shift = tl.maximum(sums.others_shift, sums.named_shift)
    return shift, sums.others * exp(sums.others_shift - shift), sums.named * exp(sums.named_shift - shift)


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / (rounded - 1)))


@triton.jit
def not_below_zero(difference: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Only negative weights take a term truly below 0, so a rounding error of `size` counts as 0."""
    return tl.where((difference < 0) & (difference > tl.abs(size) * -1e-5), 0.0, difference)


@triton.jit
def cross_entropy(sums: Sums, own: tl.tensor) -> tl.tensor:
    """`own` is the label's own tau. A comparison stands for a maximum here, since it keeps a NaN."""
    log_odds = (sums.others_shift - sums.named_shift) + tl.log(sums.others / sums.named)
    named_loss = tl.where(log_odds < 0, 0.0, log_odds) + _log1p(exp(-tl.abs(log_odds)))
    shift, others, named = _softmax_sums(sums)
    rest = sums.tau * shift - sums.tau_z + sums.tau * tl.log(others + named)  # sum(tau * (L - z))
    return own * named_loss + not_below_zero(rest, sums.tau_z)


@triton.jit
def store_loss(call: Call, outputs: Outputs, goal: Goal, sums: Sums) -> None:
    """Each row's two terms, and its loss."""
    rows = goal.rows
    entropy = tl.where(rows.counted, cross_entropy(sums, goal.own), 0.0)
    cosine = tl.where(sums.cosine * goal.mass < 0, 0.0, sums.cosine)  # the mass times a sum of squares
    cosine = tl.where(rows.counted, cosine, 0.0)
    tl.store(outputs.terms + 2 * rows.index, entropy, rows.exists)
    tl.store(outputs.terms + 2 * rows.index + 1, cosine, rows.exists)
    if outputs.by_row != 0:
        alpha, beta = term_weights(call, 1.0)
        tl.store(outputs.losses + rows.index, beta * entropy + alpha * cosine, rows.exists)


@triton.jit
def root_coefficients(
    sums: Sums, own: tl.tensor, mass: tl.tensor, inv_norm: tl.tensor, alpha: tl.tensor, beta: tl.tensor
) -> Coefficients:
    shift, others, named = _softmax_sums(sums)
    total, of_s, zero = others + named, -2 * alpha * inv_norm, tl.zeros_like(inv_norm)
    return Coefficients(
        others=beta * (own + sums.tau) / total,
        others_shift=shift,
        # The label's own tau is in this one: its g is minus the others' probability.
        named=beta * (sums.tau * named - own * others) / (total * sums.named),
        named_shift=sums.named_shift,
        of_z=-of_s * mass * inv_norm,
        of_s=of_s,
        of_tau=-beta,
        constant=zero,
        downward=zero,
        of_x=of_s * inv_norm * sums.radial,
    )
