"""Ancestor labels whose classes are no subtree, and which the kernels so cannot serve.

The back end runs with those rows ignored. They are then filled in from their logits, by the formula in
interface/backend.py. Finding them waits for the device.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._core.blocks import row_chunks
from .._core.tensors import check_label_range, no_autocast, sum_type
from ..backends import load
from ..interface import common
from ..interface.backend import LossResult
from ..tables.tree import TreeTables
from .ancestors import ancestor_tensors, num_labels

if TYPE_CHECKING:
    from .loss import Call

Launch = Callable[[Tensor, "Call", Tensor | None], LossResult]


def scattered_rows(call: Call) -> Tensor:
    """The indices of the rows whose label has `ancestor_runs`."""
    target, runs = call.target, ancestor_tensors(call.tables, call.target.device).runs
    assert runs is not None
    counted = target != call.options.ignore_index
    check_label_range(target * counted, num_labels(call.tables))
    return (torch.isin(target, runs[:, 0]) & counted).nonzero()[:, 0]


def loss_with_scattered_rows(
    launch: Launch, features: Tensor, call: Call, rows: Tensor, out: Tensor | None
) -> LossResult:
    """What `launch` would give, if its back ends knew `rows`' labels. `call` has a weight for each label."""
    options = call.options
    own_features = features[rows]  # `out` may be the features
    others = call._replace(
        target=call.target.index_fill(0, rows, options.ignore_index),
        options=options._replace(reduction="none"),
    )
    _, terms, grad, grad_scale, logits = launch(features, others, out)
    with no_autocast(features.device):
        for chunk in row_chunks(len(rows), features.shape[1]):
            places = rows[chunk]
            x = own_features[chunk].to(sum_type(features.dtype))
            z = _product(x, call, transpose=False)
            terms[0, places], logits_grad = _cross_entropy(z, call.target[places], call)
            if grad is not None:
                exact = _product(call.term_weights[1].to(z.dtype) * logits_grad, call, transpose=True)
                stored, scale = common.empty_grad(own_features[chunk], options)
                assert stored is not None
                common.store_grad(exact, stored, scale)
                grad[places] = stored
                if grad_scale is not None:
                    grad_scale[places] = 1.0 if scale is None else scale

    divisor = None
    if options.reduction == "mean":
        divisor = common.mean_divisor(call.target, call.weight, options.ignore_index, terms.dtype)
        if grad is not None:
            factors = common.grad_factor(divisor).repeat(len(grad))
            grad_scale = factors if grad_scale is None else grad_scale * factors
    return LossResult(
        *common.reduce_terms(terms, call.term_weights, divisor, options), grad, grad_scale, logits
    )


def _product(rows: Tensor, call: Call, transpose: bool) -> Tensor:
    tables = call.tables
    if isinstance(tables, TreeTables):
        backend = load(call.options.backend)
        return backend.tree_product(tables.layout(backend.prepare_tree, rows.device), rows, transpose)
    vectors = tables.vectors.to(rows.dtype)
    return rows @ (vectors if transpose else vectors.T)


def _named_classes(labels: Tensor, call: Call) -> Tensor:
    """bool [rows, K]: a class is named where the last run that begins at or before it has not ended."""
    positions, _, runs = ancestor_tensors(call.tables, labels.device)
    assert runs is not None
    begins, ends = (runs[:, 0] * len(positions) + runs[:, column] for column in (1, 2))
    keys = labels[:, None] * len(positions) + positions
    last = torch.searchsorted(begins, keys, right=True) - 1
    return (last >= 0) & (keys < ends[last])


def _cross_entropy(z: Tensor, labels: Tensor, call: Call) -> tuple[Tensor, Tensor]:
    """Each row's cross-entropy, and its gradient in the logits."""
    count, named = z.shape[1], _named_classes(labels, call)
    kept, floor = call.options.target_shares(count)
    weight = z.new_ones(num_labels(call.tables)) if call.weight is None else call.weight
    z = z - z.amax(1, keepdim=True)
    inside = z.masked_fill(~named, -torch.inf).logsumexp(1, keepdim=True)
    outside = z.masked_fill(named, -torch.inf).logsumexp(1, keepdim=True)
    # Written in the odds, so that a confident row keeps the digits of its small loss and gradient.
    surprise = torch.logaddexp(torch.zeros_like(inside), outside - inside)
    log_p = z - torch.logaddexp(inside, outside)
    own = kept * weight[labels, None]
    loss = own[:, 0] * surprise[:, 0]
    grad = own * torch.where(named, (z - inside).exp() * torch.expm1(-surprise), log_p.exp())
    if floor:
        loss -= floor * (log_p * weight[:count]).sum(1)
        grad += floor * (weight[:count].sum() * log_p.exp() - weight[:count])
    return loss, grad
