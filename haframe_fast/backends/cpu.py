"""The fused CPU kernels of csrc/cpu."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch
from torch import Tensor

from .._core.tensors import sum_type
from ..errors import BackendError
from ..interface import common
from ..interface.backend import Call, Coefficients, LossResult, Summary, TopInput
from ..interface.dense import Chunk, chunked_loss
from ..interface.extension import load_extension
from ..tables.dense import DenseTables
from ..tables.shard import ShardTables
from ..tables.tree import TreeTables

INTERFACE_VERSION = 4
PIECE_SIZE = 2048  # classes; a piece of a tile should stay in the first two cache levels

# The enumerations of csrc/cpu/calls.h.
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float64: 3}
_REDUCTIONS = {"mean": 0, "sum": 1, "none": 2}


def extension() -> Any:
    return load_extension("_cpu", INTERFACE_VERSION)


def instruction_set() -> str:
    """The best that this processor runs, or the one that HAFRAME_FAST_CPU_ISA names."""
    available = list(extension().INSTRUCTION_SETS)
    name = os.environ.get("HAFRAME_FAST_CPU_ISA") or available[0]
    if name not in available:
        raise BackendError(f"HAFRAME_FAST_CPU_ISA is {name!r}, but this processor runs only {available}")
    return name


@functools.cache
def _kernels() -> Any:
    return extension().INSTRUCTION_SETS[instruction_set()]


def why_not(device: torch.device, dtype: torch.dtype, dense: bool) -> str | None:
    if device.type != "cpu":
        return f"it takes CPU tensors, and these are on {device}"
    try:
        _kernels()
    except BackendError as error:
        return str(error)
    return None


def _piece_size(tables: TreeTables | ShardTables) -> int:
    """`PIECE_SIZE`, or more for a tree so deep that its top would cost more than its pieces."""
    size, below = PIECE_SIZE, tables.nodes.end - tables.nodes.begin
    while 128 * (below > size).sum() > tables.num_classes:
        size *= 2
    return size


def prepare_tree(tables: TreeTables, device: torch.device) -> Any:
    return extension().Plan(tables, _piece_size(tables), False)


def prepare_shard(shard: ShardTables, device: torch.device) -> Any:
    return extension().Plan(shard, _piece_size(shard), True)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _objective(call: Call) -> tuple[Any, ...]:
    _, target, weight, term_weights, options = call
    soft = target.dim() == 2
    return (
        target.data_ptr(),
        soft,
        _address(weight),
        term_weights.data_ptr(),
        options.label_smoothing,
        options.ignore_index,
        options.partial_labels,
    )


def tree_product(layout: Any, rows: Tensor, transpose: bool) -> Tensor:
    result = torch.empty_like(rows)
    _kernels().tree_product(
        layout,
        _DTYPES[rows.dtype],
        rows.shape[0],
        rows.data_ptr(),
        result.data_ptr(),
        transpose,
        torch.get_num_threads(),
    )
    return result


def tree_loss(layout: Any, features: Tensor, call: Call, out: Tensor | None = None) -> LossResult:
    rows, dtype, options = features.shape[0], features.dtype, call.options
    shape, sum_dtype = (rows,) if options.reduction == "none" else (), sum_type(dtype)
    loss = features.new_empty(shape) if sum_dtype is dtype else features.new_empty(shape, dtype=sum_dtype)
    terms = loss.new_empty(2, *shape)
    grad, grad_scale = common.empty_grad(features, options, out)
    logits = torch.empty_like(features) if options.need_logits else None
    _kernels().tree_loss(
        layout,
        _DTYPES[dtype],
        rows,
        features.data_ptr(),
        _objective(call),
        _REDUCTIONS[options.reduction],
        loss.data_ptr(),
        terms.data_ptr(),
        _address(grad),
        _address(grad_scale),
        _address(logits),
        torch.get_num_threads(),
    )
    return LossResult(loss, terms, grad, grad_scale, logits)


def shard_pass(layout: Any, features: Tensor, call: Call, coefficients: Tensor | None = None) -> Tensor:
    if coefficients is None:
        output = features.new_empty(len(features), layout.parts, len(Summary._fields), dtype=torch.float64)
    else:
        output = torch.empty_like(features)
    _kernels().shard_pass(
        layout,
        _DTYPES[features.dtype],
        features.shape[0],
        features.data_ptr(),
        call.target.data_ptr(),
        call.target.is_floating_point(),
        _address(call.weight),
        call.options.label_smoothing,
        None if coefficients is None else coefficients.data_ptr(),
        output.data_ptr(),
        torch.get_num_threads(),
    )
    return output


def shard_top(top: TopInput, soft: bool) -> tuple[Tensor, Tensor]:
    parts, rows = top.offsets.shape
    losses, coefficients = (
        top.offsets.new_empty(rows),
        top.offsets.new_empty(parts, rows, len(Coefficients._fields)),
    )
    extension().shard_top(*map(_address, top), soft, parts, rows, losses.data_ptr(), coefficients.data_ptr())
    return losses, coefficients


def _dense_rows(chunk: Chunk) -> None:
    _kernels().dense_rows(
        _DTYPES[chunk.logits.dtype],
        *chunk.logits.shape,
        chunk.features.shape[1],
        chunk.logits.data_ptr(),
        chunk.features.data_ptr(),
        _objective(chunk.call),
        chunk.cosine_targets.data_ptr(),
        chunk.by_label,
        chunk.inv_norms.data_ptr(),
        chunk.factor.item(),
        chunk.terms.data_ptr(),
        _address(chunk.grad),
        torch.get_num_threads(),
    )


def dense_loss(tables: DenseTables, features: Tensor, call: Call, out: Tensor | None = None) -> LossResult:
    return chunked_loss(_dense_rows, tables, features, call, out)


def scale_grad(grad: Tensor, grad_scale: Tensor | None, upstream: Tensor, reuse: bool) -> Tensor:
    factors = upstream if grad_scale is None else upstream * grad_scale
    per_row = factors.dim() == 1
    if reuse and not per_row and factors.item() == 1:
        return grad
    result = grad if reuse else torch.empty_like(grad)
    _kernels().scale_rows(
        _DTYPES[grad.dtype],
        *grad.shape,
        grad.data_ptr(),
        result.data_ptr(),
        factors.data_ptr(),
        per_row,
        torch.get_num_threads(),
    )
    return result
