"""The loss. Forward computes the gradient too; backward applies the upstream factor."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core import private
from .._core.tensors import packed, sum_type
from ..backends import load
from ..interface import common
from ..interface.backend import Call, LossResult
from ..tables.dense import DenseTables
from ..tables.tree import TreeTables
from . import dispatch, ontology, self_check
from .ancestors import explain_label_error, label_weights
from .dispatch import CALL_SCHEMA, Tables, flatten_call, unflatten_call
from .margin import loss_with_margin


def fused_loss(features: Tensor, call: Call) -> LossResult:
    """The loss of [rows, D] features. Only its `loss` carries a gradient."""
    if call.options.need_grad != (need_grad := features.requires_grad and torch.is_grad_enabled()):
        call = call._replace(options=call.options._replace(need_grad=need_grad))
    if torch.compiler.is_compiling() or private.under_jit_trace():
        refuse_export()
        return _through_operator(features, call)
    if private.under_torch_func():
        raise RuntimeError("the fused loss does not run under torch.func; write it with frame(x), which does")
    if not need_grad and torch.autograd.forward_ad.unpack_dual(features).tangent is not None:
        raise RuntimeError("the fused loss has no forward-mode derivative")
    if not dispatch.is_direct(features, *call.tensors()):
        dispatch.refuse_dtensors(features, *call.tensors())
        return _through_operator(features, call)
    call = with_sound_backend(features, call)
    if not need_grad:
        return launch(features, call)
    results: list[LossResult] = []
    loss = _apply(features, call, results)
    (result,) = results
    return result if loss is result.loss else result._replace(loss=loss)


def frame_shape(tables: Tables) -> tuple[int, ...]:
    """K and D."""
    if isinstance(tables, TreeTables):
        return tables.num_classes, tables.num_classes
    return tables.vectors.shape


@private.constant_while_tracing
def refuse_export() -> None:
    if dispatch.is_exporting():
        raise RuntimeError(
            "the fused loss cannot be exported or traced, since its tables exist only in this process; "
            "export the logits, frame(x), which become plain operators"
        )


def refuse_second_derivative() -> None:
    # `once_differentiable` would not do: with a constant upstream factor it lets a gradient
    # penalty through as a constant, silently.
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the fused loss has no second derivative, so create_graph=True is not supported; "
            "write the loss with frame(x), which can be differentiated any number of times"
        )


def launch(features: Tensor, call: Call, out: Tensor | None = None, padded: bool = False) -> LossResult:
    """The loss without autograd, of tensors with memory. `out` is a buffer for the gradient.

    With `padded`, which is for a back end with `STRIDED_ROWS`, the rows are handed over as they lie.
    """
    tables, target, weight, term_weights, options = call
    if not features.shape[0]:
        return common.Results(features, call, sum_type(features.dtype), out).reduced()
    backend = load(options.backend)
    features = features if padded else packed(features)
    if weight is not None and (weight := label_weights(call)) is not None:
        weight = packed(weight)
    call = Call(tables, packed(target), weight, term_weights, options)
    if options.margin:
        return loss_with_margin(launch, features, call, out)
    has_runs = options.partial_labels and tables.ancestor_runs is not None
    if has_runs and len(rows := ontology.scattered_rows(call)):
        return ontology.loss_with_scattered_rows(partial(launch, padded=padded), features, call, rows, out)
    try:
        if isinstance(tables, TreeTables):
            layout = tables.layout(backend.prepare_tree, features.device)
            return backend.tree_loss(layout, features, call, out)
        tables = _packed_tables(tables, sum_type(features.dtype))
        return backend.dense_loss(tables, features, call, out)
    except IndexError as error:
        explain_label_error(error, call)
        raise


def with_sound_backend(features: Tensor, call: Call, padding: int = 0) -> Call:
    """`call`, with a back end whose kernel for such features has passed its self-check."""
    if (device := features.device).type not in self_check.CHECKED_DEVICES:
        return call
    dtype, tables, options = features.dtype, call.tables, call.options
    if isinstance(tables, TreeTables):
        frame: Hashable = tables.key
    else:
        frame = (tables.vectors.shape, tables.similarity is None, tables.cosine_targets is None)
    _, floor = options.target_shares(1)
    target = (call.target.dim(), call.weight is None, floor > 0, options.partial_labels, options.margin > 0)
    results = (options.reduction, options.need_grad, options.need_logits)
    variant = ("loss", frame, padding, target, results)
    trial = partial(_trial, call, device, dtype, padding)
    name = self_check.sound_backend(variant, options.backend, options.may_fall_back, device, dtype, trial)
    return call if name == options.backend else call._replace(options=options._replace(backend=name))


def _trial(
    like: Call, device: torch.device, dtype: torch.dtype, padding: int, name: str
) -> dict[str, Tensor]:
    options, results = like.options._replace(backend=name), {}
    for rows in self_check.trial_rows(max(frame_shape(like.tables)), device):
        call = self_check.made_up_call(like._replace(options=options), rows, sum_type(dtype))
        (_, dim), padded = frame_shape(call.tables), padding > 0 and takes_padded_rows(call)
        values = self_check.noise((rows, dim + padding), device).to(dtype)
        out = torch.zeros_like(values)[:, :dim] if padded and options.need_grad else None
        result = launch(values[:, :dim], call, out, padded)
        results[f"loss of {rows} rows"] = result.loss
        if result.logits is not None:
            results[f"logits of {rows} rows"] = result.logits
        if result.grad is not None:
            upstream = torch.full_like(result.loss, rows if options.reduction == "mean" else 2)
            grad = load(name).scale_grad(packed(result.grad), result.grad_scale, upstream, True)
            results[f"gradient of {rows} rows"] = grad
    return results


def takes_padded_rows(call: Call) -> bool:
    return isinstance(call.tables, TreeTables) and getattr(load(call.options.backend), "STRIDED_ROWS", False)


def _packed_tables(tables: DenseTables, sum_dtype: torch.dtype) -> DenseTables:
    for name in ("vectors", "inv_norms", "similarity", "cosine_targets"):
        part = getattr(tables, name)
        if part is not None and (part.dtype != sum_dtype or packed(part) is not part):
            tables = tables._replace(**{name: packed(part.to(sum_dtype))})
    return tables


class _FusedLoss(torch.autograd.Function):
    """Returns the loss alone, which is cheapest; the whole result is appended to `results`."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, call: Call, results: list[LossResult]) -> Tensor:
        result = launch(features, call)
        results.append(result)
        ctx.save_for_backward(result.grad, result.grad_scale)
        ctx.backend = call.options.backend
        return result.loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivative()
        grad, grad_scale = ctx.saved_tensors
        if not grad.shape[0] or not dispatch.is_direct(grad, upstream):
            return common.scale_grad(grad, grad_scale, upstream, False), None, None
        reuse = not private.graph_is_kept()
        return load(ctx.backend).scale_grad(packed(grad), grad_scale, packed(upstream), reuse), None, None


_apply = private.bare_apply(_FusedLoss)


def _through_operator(features: Tensor, call: Call) -> LossResult:
    loss, terms, grad, grad_scale, logits = torch.ops.haframe_fast.fixed_frame_loss(
        features, *flatten_call(call)
    )
    if not call.options.need_grad:
        grad = grad_scale = None
    return LossResult(loss, terms, grad, grad_scale, logits if call.options.need_logits else None)


def _operator(features: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """An output that was not asked for is empty."""
    call = with_sound_backend(features, unflatten_call(*arguments))
    loss, terms, grad, grad_scale, logits = launch(features, call)
    if grad_scale is None:
        grad_scale = loss.new_ones(0 if grad is None else len(grad))
    grad, logits = (features.new_empty(0) if part is None else part for part in (grad, logits))
    return loss, terms.contiguous(), grad, grad_scale.contiguous(), logits


def _fake(features: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    call, rows, sum_dtype = unflatten_call(*arguments), features.shape[0], sum_type(features.dtype)
    shape = (rows,) if call.options.reduction == "none" else ()
    return (
        features.new_empty(shape, dtype=sum_dtype),
        features.new_empty((2, *shape), dtype=sum_dtype),
        features.new_empty(features.shape if call.options.need_grad else 0),
        features.new_empty(rows if call.options.need_grad else 0, dtype=sum_dtype),
        features.new_empty((rows, call.tables.num_classes) if call.options.need_logits else 0),
    )


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, terms, grad, grad_scale, logits = output
    ctx.mark_non_differentiable(terms, grad, grad_scale, logits)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(grad, grad_scale)


def _backward(ctx: Any, upstream: Tensor, *unused: Tensor | None) -> tuple[Tensor | None, ...]:
    refuse_second_derivative()
    grad, grad_scale = ctx.saved_tensors
    constants = [None] * (len(ctx.needs_input_grad) - 1)
    return common.scale_grad(grad, grad_scale, upstream, False), *constants


dispatch.define_operator(
    "fixed_frame_loss",
    f"(Tensor features, {CALL_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _operator,
    _fake,
    _remember,
    _backward,
)
