"""Steps around a kernel, in plain PyTorch, for the back ends that do not fuse them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._core.tensors import sum_type
from ..tables.dense import DenseTables
from ..tables.tree import TreeTables
from .backend import Call, LossOptions, LossResult


class Results:
    """Room for a batch's `LossResult`, to be filled in by chunks of rows. `dtype` is that of the sums."""

    def __init__(self, features: Tensor, call: Call, dtype: torch.dtype, out: Tensor | None) -> None:
        rows, options = features.shape[0], call.options
        self.call, self.divisor = call, divisor_of(call, dtype)
        self.terms = features.new_empty((rows, 2), dtype=dtype)  # cross-entropy and cosine
        self.grad, self.grad_scale = empty_grad(features, options, out)
        self.logits = features.new_empty(rows, call.tables.num_classes) if options.need_logits else None

    def store_grad(self, rows: slice, exact: Tensor) -> None:
        assert self.grad is not None
        store_grad(exact, self.grad[rows], None if self.grad_scale is None else self.grad_scale[rows])

    def reduced(self) -> LossResult:
        loss, terms = reduce_terms(self.terms, self.call, self.divisor)
        return LossResult(loss, terms, self.grad, self.grad_scale, self.logits)


def divisor_of(call: Call, dtype: torch.dtype) -> Tensor:
    """What "mean" divides by, and else 1. A label out of range is left for the kernel to report."""
    _, target, weight, _, options = call
    if options.reduction != "mean":
        return target.new_ones((), dtype=dtype)
    if target.is_floating_point():
        return target.new_full((), len(target), dtype=dtype)
    counted = target.ne(options.ignore_index)
    if weight is None:
        return counted.sum(dtype=dtype)
    return (weight[target.clamp(0, len(weight) - 1)] * counted).sum(dtype=dtype)


def grad_factor(divisor: Tensor) -> Tensor:
    return divisor.reciprocal().nan_to_num_(torch.nan, 0.0, 0.0)  # 0 where nothing counts


def reduce_terms(row_terms: Tensor, call: Call, divisor: Tensor) -> tuple[Tensor, Tensor]:
    """The loss and the terms of a `LossResult`, from [rows, 2] terms."""
    weights = call.term_weights.flip(0).type_as(row_terms)  # beta and alpha
    if call.options.reduction == "none":
        return (row_terms * weights).sum(1), row_terms.T
    terms = row_terms.sum(0).div_(divisor)
    return terms.dot(weights), terms


def ancestor_tensors(tables: TreeTables | DenseTables, device: torch.device) -> tuple[Any, Any, Any]:
    """The tables' `positions`, `ancestor_spans` and `ancestor_runs`, which may be None."""
    if isinstance(tables, TreeTables):
        return tables.layout(_tree_tensors, device)
    return tables.positions, tables.ancestor_spans, tables.ancestor_runs


def _tree_tensors(tables: TreeTables, device: torch.device) -> tuple[Any, ...]:
    arrays = tables.positions, tables.ancestor_spans, tables.ancestor_runs
    return tuple(None if each is None else torch.tensor(each, device=device) for each in arrays)


def num_labels(tables: TreeTables | DenseTables) -> int:
    """The number of classes and ancestor labels, for tables that have those."""
    assert tables.ancestor_spans is not None
    count = tables.num_classes + len(tables.ancestor_spans)
    return count if tables.ancestor_runs is None else max(count, int(tables.ancestor_runs[-1, 0]) + 1)


def classes_below(tables: TreeTables | DenseTables, labels: Tensor) -> Tensor:
    """[rows, K]: the classes in each ancestor label's span. A class label counts as the first such."""
    positions, spans, _ = ancestor_tensors(tables, labels.device)
    begin, end = spans[(labels - len(positions)).clamp_min(0)].T[:, :, None]
    return (positions >= begin) & (positions < end)


def ancestor_cross_entropy(
    z: Tensor, inside: Tensor, labels: Tensor, weight: Tensor | None, options: LossOptions
) -> tuple[Tensor, Tensor]:
    """For rows whose labels name the classes `inside`: the cross-entropy, and its gradient in the logits."""
    num_classes = z.shape[1]
    kept, floor = options.target_shares(num_classes)
    # Each side has its own shift, so that P and 1 - P both keep their digits.
    inside_shift = z.where(inside, -torch.inf).amax(1, keepdim=True)
    outside_shift = z.masked_fill(inside, -torch.inf).amax(1, keepdim=True)
    exps = (z - torch.where(inside, inside_shift, outside_shift)).exp_()
    sum_inside = (exps * inside).sum(1, keepdim=True)
    sum_outside = (exps * ~inside).sum(1, keepdim=True)
    log_odds = outside_shift - inside_shift + (sum_outside / sum_inside).log()
    own = kept if weight is None else kept * weight[labels, None]
    cross_entropy = (own * torch.logaddexp(log_odds, log_odds.new_zeros(())))[:, 0]
    missed = own * log_odds.sigmoid()
    grad = exps.mul_(torch.where(inside, -missed / sum_inside, missed / sum_outside))
    if floor:
        tau = floor * (z.new_ones(num_classes) if weight is None else weight[:num_classes])
        log_p = z.log_softmax(1)
        cross_entropy -= log_p @ tau
        grad += log_p.exp_().mul_(tau.sum()).sub_(tau)
    return cross_entropy, grad


def store_grad(exact: Tensor, out: Tensor, out_scale: Tensor | None) -> None:
    """Round `exact` into `out`. With `out_scale`, each row is first brought near 2^14."""
    if out_scale is not None:
        exponent = torch.frexp(exact.abs().amax(1).nan_to_num(1.0, 1.0)).exponent
        out_scale.copy_(torch.exp2((exponent - 14).clamp(-120, 120).to(out_scale.dtype)))
        exact = exact / out_scale[:, None]
    out.copy_(exact)


def empty_grad(
    features: Tensor, options: LossOptions, out: Tensor | None = None
) -> tuple[Tensor | None, Tensor | None]:
    """Room for `grad`, which is `out` where that is given, and in float16 for `grad_scale`."""
    if not options.need_grad:
        return None, None
    scaled = features.dtype == torch.float16
    grad = torch.empty_like(features) if out is None else out
    return grad, features.new_empty(len(features), dtype=torch.float32) if scaled else None


def scale_grad(grad: Tensor, grad_scale: Tensor | None, upstream: Tensor, reuse: bool) -> Tensor:
    factor = (upstream if grad_scale is None else upstream * grad_scale).reshape(-1, 1)
    if reuse and grad.dtype == factor.dtype:
        return grad.mul_(factor)
    return (grad.to(sum_type(grad.dtype)) * factor).to(grad.dtype)
