"""The loss as an operator, for `torch.compile`. Eager calls skip it, to save the cost of dispatch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._core.tensors import sum_type
from ..interface.backend import LossOptions, LossResult
from ..interface.common import scale_grad
from ..tables.dense import DenseTables
from ..tables.tree import TreeTables
from .loss import Call, num_classes, refuse_second_derivative, run

_OPERATOR = "haframe_fast::fixed_frame_loss"
# The frame is the key of a tree's tables, or the four dense tensors. An output not asked for is empty.
torch.library.define(
    _OPERATOR,
    "(Tensor features, Tensor target, Tensor? weight, Tensor term_weights, str? tree, Tensor? vectors, "
    "Tensor? inv_norms, Tensor? similarity, Tensor? cosine_targets, int ignore_index, str reduction, "
    "float label_smoothing, bool need_grad, bool need_logits, bool partial_labels, str backend) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)


def operator_arguments(features: Tensor, call: Call) -> tuple[Any, ...]:
    tables = call.tables
    frame = (tables.key, None, None, None, None) if isinstance(tables, TreeTables) else (None, *tables[:4])
    return (features, call.target, call.weight, call.term_weights, *frame, *call.options, call.backend)


def run_operator(features: Tensor, call: Call) -> LossResult:
    return LossResult(*torch.ops.haframe_fast.fixed_frame_loss(*operator_arguments(features, call)))


def _call(target: Tensor, weight: Tensor | None, term_weights: Tensor, tree: str | None, *rest: Any) -> Call:
    tables = DenseTables(*rest[:4]) if tree is None else TreeTables.find(tree)
    return Call(tables, target, weight, term_weights, LossOptions(*rest[4:-1]), rest[-1])


@torch.library.impl(_OPERATOR, "default")
def _operator(features: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    loss, terms, grad, grad_scale, logits = run(features, _call(*arguments))
    if grad_scale is None:
        grad_scale = loss.new_ones(0 if grad is None else len(grad))
    grad, logits = (features.new_empty(0) if part is None else part for part in (grad, logits))
    return loss, terms.contiguous(), grad, grad_scale.contiguous(), logits


@torch.library.register_fake(_OPERATOR)
def _fake(features: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    call, rows, sum_dtype = _call(*arguments), features.shape[0], sum_type(features.dtype)
    shape = (rows,) if call.options.reduction == "none" else ()
    return (
        features.new_empty(shape, dtype=sum_dtype),
        features.new_empty((2, *shape), dtype=sum_dtype),
        features.new_empty(features.shape if call.options.need_grad else 0),
        features.new_empty(rows if call.options.need_grad else 0, dtype=sum_dtype),
        features.new_empty((rows, num_classes(call.tables)) if call.options.need_logits else 0),
    )


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[2], output[3])
    ctx.constants = len(inputs) - 1


def _backward(ctx: Any, upstream: Tensor, *unused: Tensor | None) -> tuple[Tensor | None, ...]:
    refuse_second_derivative()
    grad, grad_scale = ctx.saved_tensors
    return scale_grad(grad, grad_scale, upstream, False), *[None] * ctx.constants


torch.library.register_autograd(_OPERATOR, _backward, setup_context=_remember)
