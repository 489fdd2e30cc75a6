"""The autograd Function. Forward computes the gradient too; backward applies the upstream factor."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.tensors import packed, sum_type
from ..backends import load
from ..interface.backend import LossOptions, LossResult
from ..tables.dense import DenseTables
from ..tables.tree import TreeTables

# Private to torch, hence the default: without it, backward always makes a copy.
_graph_is_kept = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)


class Call(NamedTuple):
    """Everything of a loss call but the features. No part of it gets a gradient."""

    tables: TreeTables | DenseTables
    target: Tensor
    weight: Tensor | None
    term_weights: Tensor
    options: LossOptions
    backend: str


def run(features: Tensor, call: Call, out: Tensor | None = None) -> LossResult:
    """The loss without autograd. `out` is a contiguous buffer for the gradient, like the features."""
    tables, target, weight, term_weights, options, name = call
    if not features.shape[0]:
        return _empty_batch(features, call)
    backend = load(name)
    features, target = packed(features), packed(target)
    weight = None if weight is None else packed(weight)
    if isinstance(tables, TreeTables):
        layout = tables.layout(backend.prepare_tree, features.device)
        return backend.tree_loss(layout, features, target, weight, term_weights, options, out)
    sum_dtype = sum_type(features.dtype)
    if any(part is not None and (part.dtype != sum_dtype or packed(part) is not part) for part in tables[:4]):
        floats = (None if part is None else packed(part.to(sum_dtype)) for part in tables[:4])
        tables = DenseTables(*floats, *tables[4:])  # type: ignore[arg-type]
    return backend.dense_loss(tables, features, target, weight, term_weights, options, out)


def num_classes(tables: TreeTables | DenseTables) -> int:
    return tables.num_classes if isinstance(tables, TreeTables) else tables.vectors.shape[0]


def _empty_batch(features: Tensor, call: Call) -> LossResult:
    options, sum_dtype = call.options, sum_type(features.dtype)
    shape = (0,) if options.reduction == "none" else ()
    value = torch.nan if options.reduction == "mean" else 0.0
    return LossResult(
        features.new_full(shape, value, dtype=sum_dtype),
        features.new_full((2, *shape), value, dtype=sum_dtype),
        features.new_empty(features.shape) if options.need_grad else None,
        None,
        features.new_empty(0, num_classes(call.tables)) if options.need_logits else None,
    )


def refuse_second_derivative() -> None:
    # `once_differentiable` would not do: with a constant upstream factor it lets a gradient
    # penalty through as a constant, silently.
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the fused loss has no second derivative, so create_graph=True is not supported; "
            "write the loss with frame(x), which can be differentiated any number of times"
        )


class FusedLoss(torch.autograd.Function):
    """Returns the loss alone, which is cheapest; the whole result is appended to `results`."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, call: Call, results: list[LossResult]) -> Tensor:
        result = run(features, call)
        results.append(result)
        ctx.save_for_backward(result.grad, result.grad_scale)
        ctx.backend = call.backend
        return result.loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivative()
        grad, grad_scale = ctx.saved_tensors
        if grad.shape[0]:
            grad = load(ctx.backend).scale_grad(
                packed(grad), grad_scale, packed(upstream), not _graph_is_kept()
            )
        return grad, None, None


# `Function.apply` without its Python wrapper, which only serves `torch.func`.
apply_fused_loss = super(torch.autograd.Function, FusedLoss).apply
