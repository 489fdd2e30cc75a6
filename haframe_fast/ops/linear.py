"""A Linear and the loss as one operator, which holds the features of one chunk at a time."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import private
from .._core.tensors import no_autocast, sum_type
from ..backends import load
from ..interface.backend import LossResult
from ..interface.common import grad_factor, mean_divisor
from ..tables.tree import TreeTables
from . import dispatch
from .ancestors import label_weights
from .loss import (
    CALL_SCHEMA,
    Call,
    flatten_call,
    fused_loss,
    refuse_export,
    refuse_second_derivative,
    run,
    unflatten_call,
)

# Each chunk reads the weight twice and rewrites its gradient, so fewer rows wait for memory.
CHUNK_BYTES = 2**26
LEAST_BYTES_A_FEATURE = 384


def default_chunk_size(dim: int, dtype: torch.dtype) -> int:
    """The most rows of `dim` features to hold at once."""
    return max(CHUNK_BYTES // dim, LEAST_BYTES_A_FEATURE) // dtype.itemsize


def even_chunks(rows: int, chunk_size: int) -> list[slice]:
    """As few chunks as `chunk_size` allows, of about one length, the first being the longest."""
    count = -(-rows // chunk_size)
    return [slice(-(-rows * index // count), -(-rows * (index + 1) // count)) for index in range(count)]


def linear_loss(
    hidden: Tensor, matrix: Tensor, bias: Tensor | None, dtype: torch.dtype, chunk_size: int, call: Call
) -> Tensor:
    """The loss of the features ``F.linear(hidden, matrix, bias)``, for [rows, width] `hidden`."""
    if hidden.shape[0] <= chunk_size:  # autograd then holds no more, and saves two passes over the matrix
        features = F.linear(hidden, matrix, bias)
        options = call.options._replace(need_grad=features.requires_grad)
        return fused_loss(features, call._replace(options=options)).loss
    refuse_export()
    dispatch.refuse_dtensors(hidden, matrix, call.target)
    if not torch.compiler.is_compiling():
        _refuse_transforms(hidden, matrix, bias)
    # With "none" each row's factor is known only in backward, which therefore makes the features again.
    early = torch.is_grad_enabled() and call.options.reduction != "none"
    wanted = [early and leaf is not None and leaf.requires_grad for leaf in (hidden, matrix, bias)]
    if call.options.reduction == "none":  # alpha may be assigned before backward
        call = call._replace(term_weights=call.term_weights.clone())
    reuse = not torch.compiler.is_compiling() and dispatch.is_direct(hidden, matrix)
    return torch.ops.haframe_fast.linear_loss(
        hidden, matrix, bias, None, wanted, dtype, chunk_size, reuse, *flatten_call(call)
    )[0]


def _refuse_transforms(*leaves: Tensor | None) -> None:
    duals = (torch.autograd.forward_ad.unpack_dual(leaf) for leaf in leaves if leaf is not None)
    if private.under_torch_func() or any(dual.tangent is not None for dual in duals):
        raise RuntimeError(
            "the fused loss has no forward-mode derivative and does not run under torch.func; "
            "write it with the logits, layer(hidden), which do"
        )


def add_product(total: Tensor, left: Tensor, right: Tensor, unit: Tensor | None = None) -> None:
    """``total += unit * left @ right``, where the factors may be of a half type and `total` is not."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif unit is None and left.is_cuda and torch.cuda.get_device_capability(left.device) >= (8, 0):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    elif unit is None:
        total.add_(left @ right)  # bfloat16, whose range is that of float32
    elif left.is_cuda:
        total.addcmul_(torch.mm(left, right, out_dtype=total.dtype), unit)
    else:
        total.addcmul_(left.to(total.dtype) @ right.to(total.dtype), unit)


def _features_grad(result: LossResult, factors: Tensor | None, backend: str) -> tuple[Tensor, Tensor | None]:
    """A chunk's gradient with its rows' factors applied in place; in float16, in multiples of a unit."""
    grad, unit = result.grad, None
    assert grad is not None
    if result.grad_scale is not None:
        factors = result.grad_scale if factors is None else factors * result.grad_scale
    if factors is None:
        return grad, None
    if grad.dtype == torch.float16:  # the chunk's greatest value becomes 2^14, to keep the small ones
        lowest, highest = torch.aminmax(grad, dim=1)
        peaks = torch.maximum(-lowest, highest) * factors.abs()
        unit = torch.exp2((peaks.nan_to_num(0.0, 0.0).amax().log2().floor() - 14).clamp_min(-80))
        factors = factors / unit
    return load(backend).scale_grad(grad, None, factors.contiguous(), True), unit


def _zero_gradients(leaves: tuple[Tensor, Tensor, Tensor | None], wanted: list[bool], dtype: Any) -> Any:
    return [
        leaves[0].new_zeros(leaf.shape if leaf is not None and is_wanted else 0, dtype=sum_type(dtype))
        for leaf, is_wanted in zip(leaves, wanted)
    ]


def _operator(
    hidden: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    row_factors: Tensor | None,
    wanted: list[bool],
    dtype: torch.dtype,
    chunk_size: int,
    reuse: bool,
    *arguments: Any,
) -> tuple[Tensor, ...]:
    """The loss, its factor (1, or that of the mean), and gradients in the first three arguments.

    Those are of the sum of the rows' losses times `row_factors`. They are float32 or wider, and empty
    where not `wanted`. The products run in `dtype`. With `reuse`, backward scales the gradients in place.
    """
    call = unflatten_call(*arguments)
    if call.weight is not None and call.options.partial_labels:
        call = call._replace(weight=label_weights(call.weight, call.tables))
    options = call.options._replace(reduction="none", need_grad=any(wanted))
    hidden_grad, matrix_grad, bias_grad = grads = _zero_gradients((hidden, matrix, bias), wanted, dtype)
    losses = hidden.new_empty(len(hidden), dtype=sum_type(dtype))
    chunks = even_chunks(len(hidden), chunk_size)
    hidden, matrix, bias = hidden.to(dtype), matrix.to(dtype), None if bias is None else bias.to(dtype)
    shape = (chunks[0].stop if chunks else 0, len(matrix))
    features_buffer = hidden.new_empty(shape)
    in_place = call.backend == "cpu" and isinstance(call.tables, TreeTables)
    grad_buffer = hidden.new_empty(shape) if options.need_grad and not in_place else features_buffer

    with no_autocast(hidden.device):
        for rows in chunks:
            inputs = hidden[rows]
            features = features_buffer[: len(inputs)]
            if bias is None:
                torch.mm(inputs, matrix.T, out=features)
            else:
                torch.addmm(bias, inputs, matrix.T, out=features)
            out = grad_buffer[: len(inputs)] if options.need_grad else None
            result = run(features, call._replace(target=call.target[rows], options=options), out)
            losses[rows] = result.loss
            if not options.need_grad:
                continue
            factors = None if row_factors is None else row_factors[rows]
            grad, unit = _features_grad(result, factors, call.backend)
            if wanted[0]:
                add_product(hidden_grad[rows], grad, matrix, unit)
            if wanted[1]:
                add_product(matrix_grad, grad.T, inputs, unit)
            if wanted[2]:
                sums = grad.sum(0, dtype=bias_grad.dtype)
                bias_grad.add_(sums if unit is None else sums * unit)

    if call.options.reduction == "mean":
        divisor = mean_divisor(call.target, call.weight, options.ignore_index, losses.dtype)
        return torch.where(divisor == 0, torch.nan, losses.sum() / divisor), grad_factor(divisor), *grads
    return losses if call.options.reduction == "none" else losses.sum(), losses.new_ones(()), *grads


def _fake(hidden: Tensor, matrix: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    _, wanted, dtype, _, _, *arguments = rest
    shape = hidden.shape[:1] if unflatten_call(*arguments).options.reduction == "none" else ()
    loss = hidden.new_empty(shape, dtype=sum_type(dtype))
    return loss, loss.new_empty(()), *_zero_gradients((hidden, matrix, bias), wanted, dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.reuse, call = inputs[7], unflatten_call(*inputs[8:])
    ctx.tables = call.tables  # which live as long as the graph
    ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs]
    ctx.repeats = call.options.reduction == "none"
    tensors = [value if isinstance(value, Tensor) else None for value in inputs]
    ctx.save_for_backward(*(tensors if ctx.repeats else output[1:]))


def _backward(ctx: Any, upstream: Tensor, *unused: Tensor | None) -> tuple[Tensor | None, ...]:
    refuse_second_derivative()
    wanted, saved = list(ctx.needs_input_grad[:3]), ctx.saved_tensors
    if ctx.repeats:
        inputs = [constant if tensor is None else tensor for tensor, constant in zip(saved, ctx.constants)]
        grads = torch.ops.haframe_fast.linear_loss(*inputs[:3], upstream, wanted, *inputs[5:])[2:]
    else:
        # The mean's divisor and a loss scale meet here, in float32, before autograd rounds to a half type.
        factor = upstream * saved[0]
        in_place = ctx.reuse and type(factor) is Tensor and not private.graph_is_kept()
        grads = [grad.mul_(factor) if in_place else grad * factor for grad in saved[1:]]
    leaf_grads = [grad if is_wanted else None for grad, is_wanted in zip(grads, wanted)]
    return *leaf_grads, *[None] * (len(ctx.constants) - 3)


dispatch.define_operator(
    "linear_loss",
    "(Tensor hidden, Tensor matrix, Tensor? bias, Tensor? row_factors, bool[3] wanted, ScalarType dtype, "
    f"SymInt chunk_size, bool reuse, {CALL_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _operator,
    _fake,
    _remember,
    _backward,
)
