"""The layer's loss with a drawn gradient: when it is taken, and its two operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._core import private
from .._core.tensors import no_autocast, packed, sum_type
from ..backends import drawn
from ..interface.common import grad_factor
from ..tables.tree import TreeTables
from ..taxonomy.tree import node_depths
from . import dispatch
from .chunks import Job, Linear, Wanted
from .dispatch import CALL_SCHEMA, flatten_call, unflatten_call
from .drawn_costs import draws_are_faster
from .drawn_step import DrawnStep, Forward, Saved, Slopes
from .loss import refuse_second_derivative


def draw_keys(linear: Linear, job: Job) -> Tensor | None:
    """The random numbers of this step, or None where it takes the exact gradient.

    It is the same with gradients off. Reentrant checkpointing runs a step first without them, and then
    again from the same random state, which it afterwards puts back.
    """
    call, rows, device = job.call, linear.hidden.shape[0], linear.hidden.device
    draws, tables = call.options.draws, call.tables
    if draws is None or job.team is not None or not isinstance(tables, TreeTables):
        return None
    if call.target.is_floating_point():
        return None
    has_ancestors = call.options.partial_labels
    if has_ancestors and tables.ancestor_runs is not None:
        return None
    if not draws_are_faster(rows, linear.matrix, job.dtype, draws, _levels(tables.key), has_ancestors):
        return None
    if _backend(call.options.backend, device, job.dtype) is None:
        return None
    return torch.randint(2**31 - 1, (draws, rows), dtype=torch.int32, device=device)


def drawn_loss(linear: Linear, job: Job, keys: Tensor) -> Tensor:
    """The loss of the features ``F.linear(*linear)``, with a gradient that is drawn by `keys`."""
    call, options = job.call, job.call.options
    _check_shapes(linear, call.tables.num_classes)
    backend = _backend(options.backend, keys.device, job.dtype)
    arguments = flatten_call(call._replace(options=options._replace(backend=backend)))
    losses, row_weights, *_ = torch.ops.haframe_fast.drawn_loss(*linear, keys, job.dtype, *arguments)
    if options.reduction == "mean":
        divisor = row_weights.sum()
        return torch.where(divisor == 0, torch.nan, losses.sum() * grad_factor(divisor))
    return losses if options.reduction == "none" else losses.sum()


def _check_shapes(linear: Linear, num_classes: int) -> None:
    """The kernels take addresses, and anyone can assign the parameters."""
    hidden, matrix, bias = linear
    expected = {"weight": (matrix, (num_classes, hidden.shape[1])), "bias": (bias, (num_classes,))}
    for name, (values, shape) in expected.items():
        if values is not None and (values.shape != shape or values.device != hidden.device):
            raise ValueError(
                f"expected a feature_{name} of shape {shape} on {hidden.device}, "
                f"got {tuple(values.shape)} on {values.device}"
            )


@private.constant_while_tracing
def _levels(key: str) -> int:
    return TreeTables.find(key).layout(_count_levels)


def _count_levels(tables: TreeTables) -> int:
    return int(node_depths(tables.nodes.parent).max()) + 1


@private.constant_while_tracing
def _backend(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    return drawn.choose(name, device, dtype)


def _losses(
    hidden: Tensor, matrix: Tensor, bias: Tensor | None, keys: Tensor, dtype: torch.dtype, *call: Any
) -> tuple[Tensor, ...]:
    """The fields of `Forward` and of `Saved`."""
    with no_autocast(hidden.device):
        forward, saved = DrawnStep(matrix, bias, dtype, unflatten_call(*call)).forward(hidden, keys)
    return *forward, *saved


def _fake_losses(
    hidden: Tensor, matrix: Tensor, bias: Tensor | None, keys: Tensor, dtype: torch.dtype, *call: Any
) -> tuple[Tensor, ...]:
    (rows, width), classes = hidden.shape, matrix.shape[0]
    links = 1 + keys.shape[0] * (2 if unflatten_call(*call).options.partial_labels else 1)
    losses = hidden.new_empty(rows, dtype=sum_type(dtype))
    saved = Saved(
        folded_matrix=matrix.new_empty(classes, width, dtype=dtype),
        folded_bias=losses.new_empty(classes),
        rows=losses.new_empty(rows, width + 1),
        classes=keys.new_empty(rows, links, dtype=torch.int64),
        logit_grads=losses.new_empty(rows, links),
        slopes=losses.new_empty(len(Slopes._fields), rows),
    )
    return *Forward(losses, torch.empty_like(losses), losses.new_empty(rows, width)), *saved


def _parameter_grads(
    upstream: Tensor, matrix: Tensor, bias: Tensor | None, saved: list[Tensor], dtype: torch.dtype, *call: Any
) -> tuple[Tensor, ...]:
    with no_autocast(matrix.device):
        step = DrawnStep(matrix, bias, dtype, unflatten_call(*call))
        return tuple(step.backward(Saved(*map(packed, saved)), upstream))


def _fake_parameter_grads(upstream: Tensor, matrix: Tensor, *unused: Any) -> tuple[Tensor, ...]:
    return upstream.new_empty(matrix.shape), upstream.new_empty(matrix.shape[0])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, matrix, bias, _, ctx.dtype, *call = inputs
    _, row_weights, hidden_grad, *saved = output
    ctx.mark_non_differentiable(row_weights, hidden_grad, *saved)
    ctx.set_materialize_grads(False)
    ctx.call = unflatten_call(*call)
    ctx.save_for_backward(hidden_grad, matrix, bias, ctx.call.weight, *saved)


def _backward(ctx: Any, upstream: Tensor, *unused: Tensor | None) -> tuple[Tensor | None, ...]:
    refuse_second_derivative()
    hidden_grad, matrix, bias, weight, *saved = ctx.saved_tensors
    leaves = len(Linear._fields)
    wanted = Wanted(*ctx.needs_input_grad[:leaves])
    grads = [hidden_grad * upstream[:, None], None, None]
    if wanted.matrix or wanted.bias:
        call = flatten_call(ctx.call._replace(weight=weight))
        grads[1:] = torch.ops.haframe_fast.drawn_grads(upstream, matrix, bias, saved, ctx.dtype, *call)
    constants = [None] * (len(ctx.needs_input_grad) - leaves)
    return *[grad if is_wanted else None for grad, is_wanted in zip(grads, wanted)], *constants


dispatch.define_operator(
    "drawn_loss",
    f"(Tensor hidden, Tensor matrix, Tensor? bias, Tensor keys, ScalarType dtype, {CALL_SCHEMA}) -> "
    f"({', '.join(['Tensor'] * len(Forward._fields + Saved._fields))})",
    _losses,
    _fake_losses,
    _remember,
    _backward,
)
# It runs only within backward, which refuses a second derivative.
torch.library.define(
    "haframe_fast::drawn_grads",
    f"(Tensor upstream, Tensor matrix, Tensor? bias, Tensor[] saved, ScalarType dtype, {CALL_SCHEMA}) -> "
    "(Tensor, Tensor)",
)
torch.library.impl("haframe_fast::drawn_grads", "default", _parameter_grads)
torch.library.register_fake("haframe_fast::drawn_grads", _fake_parameter_grads)
