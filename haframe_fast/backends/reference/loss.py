"""The loss of whole rows, for both kinds of frame."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.blocks import row_chunks
from ..._core.tensors import check_label_range, no_autocast, sum_type, widest_float
from ...interface import common
from ...interface.backend import Call, LossResult
from ...tables.dense import TINY_NORM, DenseTables
from ...tables.tree import TreeTables
from .tree import Levels


class _Frame(NamedTuple):
    logits: Callable[[Tensor], Tensor]
    transpose: Callable[[Tensor], Tensor]
    times_similarity: Callable[[Tensor], Tensor]
    inv_norms: Tensor
    similarity_norms: Tensor | None  # |S[k]|^2, which only probabilities need
    cosine_targets: Tensor | None = None


def tree_loss(layout: Levels, features: Tensor, call: Call, out: Tensor | None = None) -> LossResult:
    assert isinstance(call.tables, TreeTables)
    norms = call.tables.layout(_similarity_norms, features.device)
    frame = _Frame(layout.logits, layout.transpose, layout.times_similarity, torch.ones_like(norms), norms)
    return _loss(frame, features, call, out)


def _similarity_norms(tables: TreeTables, device: torch.device) -> Tensor:
    return torch.tensor(tables.similarity_norms[tables.positions], dtype=widest_float(device), device=device)


def dense_loss(tables: DenseTables, features: Tensor, call: Call, out: Tensor | None = None) -> LossResult:
    vectors = tables.vectors.to(widest_float(features.device))
    inv_norms = DenseTables.of(vectors).inv_norms
    units = vectors * inv_norms[:, None]
    maps = (lambda x: x @ vectors.T), (lambda g: g @ vectors), (lambda q: q @ units @ units.T)
    with no_autocast(features.device):
        norms = (units @ (units.T @ units) * units).sum(1) if call.target.is_floating_point() else None
        return _loss(_Frame(*maps, inv_norms, norms, tables.cosine_targets), features, call, out)


def _loss(frame: _Frame, features: Tensor, call: Call, out: Tensor | None) -> LossResult:
    tables, target, weight, term_weights, options = call
    weight = None if weight is None else weight.to(frame.inv_norms)
    num_classes, wide = len(frame.inv_norms), frame.inv_norms.dtype
    soft = target.is_floating_point()
    has_ancestors = options.partial_labels and not soft
    num_labels = common.num_labels(tables) if has_ancestors else num_classes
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
        if has_ancestors:
            labels = target[rows] * counted
            named = common.classes_below(tables, labels)
            span_loss, span_g = common.ancestor_cross_entropy(z, named, labels, weight, options)
            is_span = labels >= num_classes
            cross_entropy, g = span_loss.where(is_span, cross_entropy), span_g.where(is_span[:, None], g)

        norm = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        inv_norm = torch.where(norm < TINY_NORM, 0, 1 / norm)
        cos = z * frame.inv_norms * inv_norm
        mass = (w * q).sum(1, keepdim=True)
        share = w * q / torch.where(mass == 0, 1, mass)
        mean_row = (
            frame.times_similarity(share) if frame.cosine_targets is None else frame.cosine_targets[rows]
        )
        r = cos - mean_row
        squares = r.square().sum(1)
        if soft and frame.similarity_norms is not None:  # the variance of S[k] counts too
            squares += (share @ frame.similarity_norms - mean_row.square().sum(1)).clamp_min(0)
        cosine = mass[:, 0] * squares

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
