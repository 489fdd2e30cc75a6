"""Temperature scaling (Guo et al., ICML 2017): one number that makes probabilities mean what they say."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .._core.blocks import row_chunks
from .._core.scores import Array, labelled_rows
from .._core.tensors import no_autocast, sum_type
from ..taxonomy import Taxonomy

Batches = Callable[[], Iterable[tuple[Array, Array]]]

PRIOR = 4.0  # the precision of a normal prior on log T, without which rows that are all right drive T to 0
TOLERANCE = 1e-3  # of log T
MOST_PASSES = 50


def fit_temperature(
    logits: Array | Batches,
    labels: Array | None = None,
    taxonomy: Taxonomy | None = None,
    *,
    ignore_index: int = -100,
    class_dim: int | None = None,
) -> float:
    """The T for which ``logits / T`` has the least cross-entropy on held-out rows.

    A weak prior keeps T near 1 where there are few rows.

    Args:
        logits: (..., K). For more rows than fit in memory, a function that gives batches of
            (logits, labels) anew on each of about five calls.
        labels: Labels (...).
        taxonomy: Needed only for ancestor labels.

    Example:
        >>> import torch, haframe_fast as hf
        >>> logits = torch.tensor([[0.9, 0.1]]).log().repeat(3000, 1)  # says 90%, but is right 75%
        >>> round(hf.prediction.fit_temperature(logits, (torch.arange(3000) % 4 == 0).long()), 1)
        2.0
    """
    if callable(logits) != (labels is None):
        raise TypeError("expected logits with their labels, or only a function that gives batches of both")
    # Newton's method on u = -log T, kept within the bounds that the slopes so far have set.
    u, low, high = 0.0, -math.inf, math.inf
    for _ in range(MOST_PASSES):
        slope, curvature, count = PRIOR * u, PRIOR, 0
        for values, target in logits() if callable(logits) else [(logits, labels)]:
            rows, kept, known = labelled_rows(values, target, taxonomy, ignore_index, class_dim)
            for chunk in row_chunks(len(kept), rows.shape[1]):
                first, second = _derivatives(rows[kept[chunk]], known[chunk], math.exp(u), taxonomy)
                slope, curvature = slope + first, curvature + max(second, 0)
            count += len(kept)
        if not count:
            raise ValueError("expected labelled rows to fit a temperature on, got none")
        low, high = (low, u) if slope > 0 else (u, high)
        step = min(max(-slope / curvature, -1), 1)
        if abs(step) < TOLERANCE:
            return math.exp(-u - step)
        u = u + step if low < u + step < high else (low + high) / 2
    return math.exp(-u)


def _derivatives(
    logits: Tensor, labels: Tensor, scale: float, taxonomy: Taxonomy | None
) -> tuple[float, float]:
    """The slope of the summed cross-entropy in log(scale), and the Gauss-Newton form of its curvature."""
    with no_autocast(logits.device):
        scaled = logits.to(sum_type(logits.dtype))
        if not scaled.amax(1).isfinite().all():
            raise ValueError("expected logits without NaN or +inf, and with a finite one in each row")
        scaled = scale * (scaled - scaled.amax(1, keepdim=True))
        mean, variance = _moments(scaled)
        is_group = labels >= scaled.shape[1]
        own_mean = scaled.gather(1, labels.masked_fill(is_group, 0)[:, None])[:, 0]
        if taxonomy is not None and is_group.any():
            named = scaled[is_group].masked_fill(~taxonomy.class_mask(labels[is_group]), -torch.inf)
            own_mean[is_group], own_variance = _moments(named)
            variance[is_group] -= own_variance
        counts = own_mean.isfinite()  # no temperature changes a probability of 0
        return float((mean - own_mean)[counts].sum()), float(variance[counts].sum())


def _moments(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of each row's logits under their own softmax."""
    probabilities = logits.softmax(1)
    logits = logits.masked_fill(probabilities == 0, 0)
    mean = (probabilities * logits).sum(1)
    return mean, (probabilities * (logits - mean[:, None]).square()).sum(1)
