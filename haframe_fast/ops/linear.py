"""A Linear and the loss as one step of autograd, which holds the features of one chunk at a time."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import private
from .._core.tensors import sum_type
from . import dispatch
from .chunks import Job, Linear, Totals, Wanted, row_padding, run_chunks, zero_gradients
from .dispatch import CALL_SCHEMA, flatten_call, unflatten_call
from .drawn import draw_keys, drawn_loss
from .loss import fused_loss, refuse_export, refuse_second_derivative

# From so many multiplications on, padded rows repay the launches of the loop for a single chunk.
PADDING_PAYS = 2**32


def linear_loss(linear: Linear, job: Job) -> Tensor:
    """The loss of the features ``F.linear(*linear)``."""
    call, enabled = job.call, torch.is_grad_enabled()
    wanted = Wanted(*[enabled and leaf is not None and leaf.requires_grad for leaf in linear])
    keys = draw_keys(linear, job)
    is_drawn = keys is not None and any(wanted)
    is_whole = job.team is None and linear.hidden.shape[0] <= job.chunk_size
    if is_whole and not is_drawn and not _gains_from_padding(linear, job):
        return fused_loss(F.linear(*linear), call).loss  # it holds no more, and saves passes over the matrix
    refuse_export()
    dispatch.refuse_dtensors(linear.hidden, linear.matrix, call.target)
    if not torch.compiler.is_compiling():
        _refuse_transforms(linear)
    if keys is not None and is_drawn:
        return drawn_loss(linear, job, keys)
    if call.options.reduction == "none":
        # Each row's factor is known only in backward, which therefore makes the features again.
        wanted = Wanted()
        job = job._replace(call=call._replace(term_weights=call.term_weights.clone()))  # alpha may change
    if not torch.compiler.is_compiling() and _is_direct(job, *linear):
        return _apply(*linear, job, wanted)
    return _through_operator(linear, job, wanted, None).loss


def _gains_from_padding(linear: Linear, job: Job) -> bool:
    if job.dtype.itemsize > 2 or not row_padding(linear.matrix, job.dtype):
        return False
    return linear.hidden.shape[0] * linear.matrix.numel() >= PADDING_PAYS


def _is_direct(job: Job, *tensors: Tensor | None) -> bool:
    """A team has no operator."""
    return job.team is not None or dispatch.is_direct(*tensors, *job.call.tensors())


def _refuse_transforms(linear: Linear) -> None:
    duals = (torch.autograd.forward_ad.unpack_dual(leaf) for leaf in linear if leaf is not None)
    if private.under_torch_func() or any(dual.tangent is not None for dual in duals):
        raise RuntimeError(
            "the fused loss has no forward-mode derivative and does not run under torch.func; "
            "write it with the logits, layer(hidden), which do"
        )


def _save(ctx: Any, linear: Linear, job: Job, totals: Totals) -> None:
    ctx.job = job
    if job.call.options.reduction == "none":
        ctx.save_for_backward(*linear, job.call.target, job.call.weight)
    else:
        ctx.save_for_backward(totals.factor, *totals.gradients)


def _backward(ctx: Any, upstream: Tensor, *unused: Tensor | None) -> tuple[Tensor | None, ...]:
    """That of both the Function and the operator, whose first three arguments are the `Linear`."""
    refuse_second_derivative()
    job, leaves = ctx.job, len(Linear._fields)
    wanted = Wanted(*ctx.needs_input_grad[:leaves])
    if job.team is not None:
        upstream = job.team.join_upstream(upstream)
    if job.call.options.reduction == "none":
        hidden, matrix, bias, target, weight = ctx.saved_tensors
        job = job._replace(call=job.call._replace(target=target, weight=weight))
        run = run_chunks if _is_direct(job, hidden, matrix, bias, upstream) else _through_operator
        grads = list(run(Linear(hidden, matrix, bias), job, wanted, upstream).gradients)
    else:
        # The mean's divisor and a loss scale meet here, in float32, before autograd rounds to a half type.
        factor, *grads = ctx.saved_tensors
        factor = upstream * factor
        in_place = ctx.owns_gradients and type(factor) is Tensor and not private.graph_is_kept()
        grads = [grad.mul_(factor) if in_place else grad * factor for grad in grads]
    constants = [None] * (len(ctx.needs_input_grad) - leaves)
    return *[grad if is_wanted else None for grad, is_wanted in zip(grads, wanted)], *constants


class _LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, matrix: Tensor, bias: Tensor | None, job: Job, wanted: Wanted
    ) -> Tensor:
        linear = Linear(hidden, matrix, bias)
        totals = run_chunks(linear, job, wanted, None)
        _save(ctx, linear, job, totals)
        ctx.owns_gradients = True
        return totals.loss

    backward = staticmethod(_backward)


_apply = private.bare_apply(_LinearLoss)


def _through_operator(linear: Linear, job: Job, wanted: Wanted, row_factors: Tensor | None) -> Totals:
    outputs = torch.ops.haframe_fast.linear_loss(
        *linear, row_factors, list(wanted), job.dtype, job.chunk_size, *flatten_call(job.call)
    )
    return Totals(*outputs)


def _unflatten(
    hidden: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    row_factors: Tensor | None,
    wanted: list[bool],
    dtype: torch.dtype,
    chunk_size: int,
    *call: Any,
) -> tuple[Linear, Job, Wanted, Tensor | None]:
    """The arguments of `run_chunks`, from the operator's."""
    job = Job(unflatten_call(*call), dtype, chunk_size)
    return Linear(hidden, matrix, bias), job, Wanted(*wanted), row_factors


def _operator(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(run_chunks(*_unflatten(*arguments)))


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    linear, job, wanted, _ = _unflatten(*arguments)
    shape = linear.hidden.shape[:1] if job.call.options.reduction == "none" else ()
    loss = linear.hidden.new_empty(shape, dtype=sum_type(job.dtype))
    return loss, loss.new_empty(()), *zero_gradients(linear, wanted, loss.dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (linear, job, _, _), totals = _unflatten(*inputs), Totals(*output)
    ctx.mark_non_differentiable(totals.factor, *totals.gradients)
    ctx.set_materialize_grads(False)
    _save(ctx, linear, job, totals)
    ctx.owns_gradients = False


dispatch.define_operator(
    "linear_loss",
    "(Tensor hidden, Tensor matrix, Tensor? bias, Tensor? row_factors, bool[3] wanted, ScalarType dtype, "
    f"SymInt chunk_size, {CALL_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _operator,
    _fake,
    _remember,
    _backward,
)
