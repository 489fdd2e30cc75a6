"""The loss of whole rows, for both kinds of frame."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._core.blocks import row_chunks
from ..._core.tensors import check_label_range, no_autocast, sum_type, widest_float
from ...interface import common
from ...interface.backend import Call, LossResult
from ...tables.dense import TINY_NORM, DenseTables
from ...tables.tree import TreeTables
from .tree import Levels


def tree_loss(layout: Levels, features: Tensor, call: Call, out: Tensor | None = None) -> LossResult:
    assert isinstance(call.tables, TreeTables)
    norms, spans = call.tables.layout(_norms_and_spans, features.device)

    def targets(share: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        return layout.times_similarity(share), share @ norms

    frame = _Frame(layout.logits, layout.transpose, targets, torch.ones_like(norms), layout.positions, spans)
    return _loss(frame, features, call, out)


def _norms_and_spans(tables: TreeTables, device: torch.device) -> tuple[Tensor, Tensor]:
    norms = torch.tensor(tables.similarity_norms[tables.positions], dtype=widest_float(device), device=device)
    return norms, torch.tensor(tables.ancestor_spans, device=device)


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
    weight = None if weight is None else weight.to(frame.inv_norms)
    num_classes, wide = len(frame.inv_norms), frame.inv_norms.dtype
    spans = frame.ancestor_spans if options.partial_labels else None
    num_labels = num_classes + (0 if spans is None else len(spans))
    w = torch.ones_like(frame.inv_norms) if weight is None else weight[:num_classes]
    alpha, beta = term_weights.to(wide)
    kept, floor = options.target_shares(num_classes)
    results = common.Results(features, call, wide, out)
    for rows in row_chunks(len(features), max(num_classes, features.shape[1])):
        x = features[rows].to(wide)
        q, counted = _distribution(target[rows], num_classes, num_labels, options.ignore_index, wide)
        z = frame.logits(x)

        tau = w * (kept * q + floor)
        cross_entropy, g = _cross_entropy(z, tau)
        if spans is not None and frame.positions is not None and not target.is_floating_point():
            labels = target[rows] * counted
            begin, end = spans[(labels - num_classes).clamp_min(0)].T[:, :, None]
            named = (begin <= frame.positions) & (frame.positions < end)
            span_loss, span_g = common.ancestor_cross_entropy(z, named, labels, weight, options)
            is_span = labels >= num_classes
            cross_entropy, g = span_loss.where(is_span, cross_entropy), span_g.where(is_span[:, None], g)

        norm = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        inv_norm = torch.where(norm < TINY_NORM, 0, 1 / norm)
        cos = z * frame.inv_norms * inv_norm
        mass = (w * q).sum(1, keepdim=True)
        mean_row, mean_norm = frame.targets(w * q / torch.where(mass == 0, 1, mass), rows)
        r = cos - mean_row
        spread = (mean_norm - mean_row.square().sum(1)).clamp_min(0) if target.is_floating_point() else 0
        cosine = mass[:, 0] * (r.square().sum(1) + spread)

        results.terms[rows] = torch.where(counted, torch.stack([cross_entropy, cosine]), 0).T
        if results.logits is not None:
            results.logits[rows] = z
        if options.need_grad:
            cosine_factor = 2 * alpha * mass * inv_norm
            dx = frame.transpose(beta * g + cosine_factor * r * frame.inv_norms)
            dx = dx - cosine_factor * (r * cos).sum(1, keepdim=True) * inv_norm * x
            dx *= common.grad_factor(results.divisor)
            results.store_grad(rows, torch.where(counted[:, None], dx, 0))

    result, dtype = results.reduced(), sum_type(features.dtype)
    return result._replace(loss=result.loss.to(dtype), terms=result.terms.to(dtype))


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
