"""The fused CPU kernels of csrc/cpu. Each takes the fields of its call in csrc/cpu/calls.h."""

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

INTERFACE_VERSION = 5
PIECE_SIZE = 2048  # classes; a piece of a tile should stay in the first two cache levels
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


def _objective(call: Call) -> tuple[Any, ...]:
    _, target, weight, term_weights, options = call
    labels, probabilities = (None, target) if target.is_floating_point() else (target, None)
    settings = options.label_smoothing, options.ignore_index, options.partial_labels
    return labels, probabilities, weight, term_weights, *settings


def tree_product(layout: Any, rows: Tensor, transpose: bool) -> Tensor:
    result, threads = torch.empty_like(rows), torch.get_num_threads()
    _kernels().tree_product(layout, rows.dtype, rows.shape[0], rows, result, transpose, threads)
    return result


def tree_loss(layout: Any, features: Tensor, call: Call, out: Tensor | None = None) -> LossResult:
    rows, dtype, options = features.shape[0], features.dtype, call.options
    shape, sum_dtype = (rows,) if options.reduction == "none" else (), sum_type(dtype)
    loss = features.new_empty(shape) if sum_dtype is dtype else features.new_empty(shape, dtype=sum_dtype)
    grad, grad_scale = common.empty_grad(features, options, out)
    logits = torch.empty_like(features) if options.need_logits else None
    result = LossResult(loss, loss.new_empty(2, *shape), grad, grad_scale, logits)
    given = layout, dtype, rows, features, _objective(call), _REDUCTIONS[options.reduction]
    _kernels().tree_loss(*given, *result, None, None, torch.get_num_threads())
    return result


def shard_pass(layout: Any, features: Tensor, call: Call, coefficients: Tensor | None = None) -> Tensor:
    rows, threads = features.shape[0], torch.get_num_threads()
    given = layout, features.dtype, rows, features, _objective(call), _REDUCTIONS["none"]
    if coefficients is None:
        summaries = features.new_empty(rows, layout.parts, len(Summary._fields), dtype=torch.float64)
        _kernels().tree_loss(*given, None, None, None, None, None, summaries, None, threads)
        return summaries
    grad = torch.empty_like(features)
    _kernels().tree_loss(*given, None, None, grad, None, None, None, coefficients, threads)
    return grad


def shard_top(top: TopInput, soft: bool) -> tuple[Tensor, Tensor]:
    parts, rows = top.offsets.shape
    losses = top.offsets.new_empty(rows)
    coefficients = losses.new_empty(parts, rows, len(Coefficients._fields))
    _kernels().shard_top(*top, soft, parts, rows, losses, coefficients)
    return losses, coefficients


def _dense_rows(chunk: Chunk) -> None:
    sizes = chunk.logits.dtype, *chunk.logits.shape, chunk.features.shape[1]
    given = chunk.logits, chunk.features, _objective(chunk.call), chunk.cosine_targets, chunk.by_label
    divisor, threads = chunk.divisor.item(), torch.get_num_threads()
    factor = 1 / divisor if divisor else 0.0
    _kernels().dense_rows(*sizes, *given, chunk.inv_norms, factor, chunk.terms, chunk.grad, threads)


def dense_loss(tables: DenseTables, features: Tensor, call: Call, out: Tensor | None = None) -> LossResult:
    return chunked_loss(_dense_rows, tables, features, call, out)


def scale_grad(grad: Tensor, grad_scale: Tensor | None, upstream: Tensor, reuse: bool) -> Tensor:
    factors = upstream if grad_scale is None else upstream * grad_scale
    per_row = factors.dim() == 1
    if reuse and not per_row and factors.item() == 1:
        return grad
    result = grad if reuse else torch.empty_like(grad)
    _kernels().scale_rows(grad.dtype, *grad.shape, grad, result, factors, per_row, torch.get_num_threads())
    return result
