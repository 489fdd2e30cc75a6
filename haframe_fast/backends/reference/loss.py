"""The loss of whole rows, for both kinds of frame."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._core.tensors import check_label_range, no_autocast, sum_type, widest_float
from ...interface import common
from ...interface.backend import Call, LossResult
from ...tables.dense import TINY_NORM, DenseTables
from .tree import CHUNK, Levels


def tree_loss(layout: Levels, features: Tensor, call: Call, out: Tensor | None = None) -> LossResult:
    def targets(share: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        return layout.times_similarity(share), share @ layout.similarity_norms

    frame = _Frame(
        layout.logits,
        layout.transpose,
        targets,
        torch.ones_like(layout.similarity_norms),
        layout.positions,
        layout.ancestor_spans,
    )
    return _loss(frame, features, call, out)


def dense_loss(tables: DenseTables, features: Tensor, call: Call, out: Tensor | None = None) -> LossResult:
    vectors = tables.vectors.to(widest_float(features.device))
    inv_norms = DenseTables.of(vectors).inv_norms
    units = vectors * inv_norms[:, None]

    def targets(share: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        if tables.cosine_targets is not None:
            mean = tables.cosine_targets[rows].to(units.dtype)
        else:
            mean = share @ units @ units.T
        return mean, mean.square().sum(1) if similarity_norms is None else share @ similarity_norms

    with no_autocast(features.device):
        soft = call.target.is_floating_point()
        similarity_norms = (units @ (units.T @ units) * units).sum(1) if soft else None
        frame = _Frame(
            lambda x: x @ vectors.T,
            lambda g: g @ vectors,
            targets,
            inv_norms,
            tables.positions,
            tables.ancestor_spans,
        )
        return _loss(frame, features, call, out)


@dataclass(frozen=True)
class _Frame:
    logits: Callable[[Tensor], Tensor]
    transpose: Callable[[Tensor], Tensor]
    # The means of S[k] and of |S[k]|^2 over a distribution of k, for these rows of the batch.
    targets: Callable[[Tensor, slice], tuple[Tensor, Tensor]]
    inv_norms: Tensor
    positions: Tensor | None
    ancestor_spans: Tensor | None


def _loss(frame: _Frame, features: Tensor, call: Call, out: Tensor | None) -> LossResult:
    _, target, weight, term_weights, options = call
    num_classes, wide = len(frame.inv_norms), frame.inv_norms.dtype
    spans = frame.ancestor_spans if options.partial_labels else None
    num_labels = num_classes + (0 if spans is None else len(spans))
    label_weight = frame.inv_norms.new_ones(num_labels) if weight is None else weight.to(wide)
    w = label_weight[:num_classes]
    alpha, beta = term_weights.to(wide)
    kept, floor = options.target_shares(num_classes)
    divisor = common.divisor_of(call, wide)
    factor = 1.0 if divisor is None else common.grad_factor(divisor)
    row_terms = features.new_empty(2, len(features), dtype=wide)
    grad, grad_scale = common.empty_grad(features, options, out)
    logits = features.new_empty(len(features), num_classes) if options.need_logits else None

    step = max(1, CHUNK // max(num_classes, features.shape[1]))
    for rows in (slice(start, start + step) for start in range(0, len(features), step)):
        x = features[rows].to(wide)
        q, counted = _distribution(target[rows], num_classes, num_labels, options.ignore_index, wide)
        z = frame.logits(x)

        tau = w * (kept * q + floor)
        cross_entropy, g = _cross_entropy(z, tau)
        if spans is not None and frame.positions is not None and not target.is_floating_point():
            labels = target[rows] * counted
            begin, end = spans[(labels - num_classes).clamp_min(0)].T[:, :, None]
            own = kept * label_weight[labels] * (labels >= num_classes)
            span_loss, span_g = _span_cross_entropy(z, (begin <= frame.positions) & (frame.positions < end))
            cross_entropy, g = cross_entropy + own * span_loss, g + own[:, None] * span_g

        norm = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        inv_norm = torch.where(norm < TINY_NORM, 0, 1 / norm)
        cos = z * frame.inv_norms * inv_norm
        mass = (w * q).sum(1, keepdim=True)
        mean_row, mean_norm = frame.targets(w * q / torch.where(mass == 0, 1, mass), rows)
        r = cos - mean_row
        spread = (mean_norm - mean_row.square().sum(1)).clamp_min(0) if target.is_floating_point() else 0
        cosine = mass[:, 0] * (r.square().sum(1) + spread)

        row_terms[:, rows] = torch.where(counted, torch.stack([cross_entropy, cosine]), 0)
        if logits is not None:
            logits[rows] = z
        if grad is not None:
            cosine_factor = 2 * alpha * mass * inv_norm
            dx = frame.transpose(beta * g + cosine_factor * r * frame.inv_norms)
            dx = dx - cosine_factor * (r * cos).sum(1, keepdim=True) * inv_norm * x
            dx = torch.where(counted[:, None], dx * factor, 0)
            common.store_grad(dx, grad[rows], None if grad_scale is None else grad_scale[rows])

    loss, terms = common.reduce_terms(row_terms, term_weights, divisor, options)
    return LossResult(
        loss.to(sum_type(features.dtype)), terms.to(sum_type(features.dtype)), grad, grad_scale, logits
    )


def _distribution(
    target: Tensor, num_classes: int, num_labels: int, ignore_index: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The target as [rows, K] probabilities, all 0 for an ancestor label, and the rows that count."""
    if target.is_floating_point():
        return target.to(dtype), target.new_ones(len(target), dtype=torch.bool)
    counted = target != ignore_index
    labels = target * counted
    if target.device.type != "meta":
        check_label_range(labels, num_labels)
    return (labels[:, None] == torch.arange(num_classes, device=target.device)).to(dtype), counted


def _cross_entropy(z: Tensor, tau: Tensor) -> tuple[Tensor, Tensor]:
    """``-sum(tau * log_softmax(z))`` and its gradient, both exact also where one class has nearly all."""
    top, index = z.max(1, keepdim=True)
    others = (z - top).exp().scatter(1, index, 0)
    rest, total = others.sum(1, keepdim=True), tau.sum(1, keepdim=True)
    loss = (tau * (top - z + rest.log1p())).sum(1)
    g = (total * others / (1 + rest) - tau).scatter(1, index, 0)
    return loss, g.scatter(1, index, -g.sum(1, keepdim=True))  # the gradient sums to 0


def _span_cross_entropy(z: Tensor, named: Tensor) -> tuple[Tensor, Tensor]:
    """Minus the log of the probability of the `named` classes together, and its gradient."""
    inside, outside = (z.masked_fill(mask, -torch.inf).logsumexp(1, keepdim=True) for mask in (~named, named))
    loss = torch.logaddexp(torch.zeros_like(inside), outside - inside)
    return loss[:, 0], torch.where(named, (z - inside).exp() * torch.expm1(-loss), (z - inside - loss).exp())
