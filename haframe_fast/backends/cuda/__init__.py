"""The fused CUDA C++ kernels of csrc/cuda, for tree frames. docs/internals/cuda.md describes them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...errors import BackendError
from ...interface import common
from ...interface.backend import Call, LossResult, Summary
from ...tables.shard import ShardTables
from ...tables.tree import TreeTables
from . import arguments as abi
from .device import open_gpu
from .launcher import TYPE_NAMES, Launcher, Layout, upload
from .plan import HELPER_THREADS, VECTOR_BYTES

STRIDED_ROWS = True
NO_DENSE_KERNEL = "it has no kernel for dense frames; use backend='triton'"
LABELS_PER_THREAD = 32  # beyond so many, a launch counts the mean's divisor, and not every block


def why_not(device: torch.device, dtype: torch.dtype, dense: bool) -> str | None:
    if dense:
        return NO_DENSE_KERNEL
    if dtype not in TYPE_NAMES:
        return f"it has no kernel for {dtype}; use float32, bfloat16 or float16, or backend='reference'"
    try:
        open_gpu(device)
    except BackendError as error:
        return str(error)
    return None


def prepare_tree(tables: TreeTables, device: torch.device) -> Layout:
    return upload(tables, open_gpu(device), device)


def prepare_shard(shard: ShardTables, device: torch.device) -> Layout:
    return upload(shard, open_gpu(device), device)


def tree_product(layout: Layout, rows: Tensor, transpose: bool) -> Tensor:
    product, job = rows.new_empty(rows.shape), abi.TRANSPOSE if transpose else abi.LOGITS
    Launcher(layout, "product", rows).over_rows(abi.Batch(rows, product), abi.Settings(job=job))
    return product


def _loss_call(
    layout: Layout, features: Tensor, call: Call, job: int
) -> tuple[Launcher, tuple[Tensor | None, Tensor | None, Tensor | None], abi.Settings]:
    """The launcher, the labels, probabilities and weight, and the settings of a loss or a shard's pass."""
    _, target, weight, _, options = call
    has_labels, (kept, floor) = not target.is_floating_point(), options.target_shares(layout.total_classes)
    # With both weights and smoothing, a label's target differs from class to class too.
    soft = not has_labels or (weight is not None and floor > 0)
    label_count = layout.total_classes + (layout.ancestors if options.partial_labels else 0)
    return (
        Launcher(layout, "soft" if soft else "labels", features),
        (target, None, weight) if has_labels else (None, target, weight),
        abi.Settings(job, options.ignore_index, 1 - kept, floor, label_count),
    )


def tree_loss(layout: Layout, features: Tensor, call: Call, out: Tensor | None = None) -> LossResult:
    _, target, _, term_weights, options = call
    launcher, targets, settings = _loss_call(layout, features, call, abi.LOSS)
    rows, reduced = features.shape[0], options.reduction != "none"
    grad, grad_scale = common.empty_grad(features, options, out)
    row_terms = features.new_empty((2, rows), dtype=torch.float32)
    loss = row_terms.new_empty(() if reduced else rows)
    terms = row_terms.new_empty(2) if reduced else None
    stored_divisor = None
    if options.reduction == "mean":
        divisor = abi.ROWS if target.is_floating_point() else abi.COUNTED
        few = launcher.shape.resident and rows <= LABELS_PER_THREAD * launcher.plan.threads
        if divisor == abi.COUNTED and options.need_grad and not few:
            divisor, stored_divisor = abi.STORED, term_weights.new_empty(())
        settings = settings._replace(divisor=divisor)

    batch = abi.Batch(
        features, grad, *targets, term_weights, grad_scale, row_terms, loss, terms, stored_divisor
    )
    if stored_divisor is not None:
        launcher.once("divisor", batch, settings)
    launcher.over_rows(batch, settings)
    if reduced:
        launcher.once("reduce", batch, settings)
    logits = tree_product(layout, features, False) if options.need_logits else None
    return LossResult(loss, row_terms if terms is None else terms, grad, grad_scale, logits)


def shard_pass(layout: Layout, features: Tensor, call: Call, coefficients: Tensor | None = None) -> Tensor:
    job = abi.SHARD_SUMMARIES if coefficients is None else abi.SHARD_GRADIENT
    launcher, targets, settings = _loss_call(layout, features, call, job)
    if coefficients is None:
        shape = (features.shape[0], launcher.shape.parts, len(Summary._fields))
        grad, parts = None, features.new_empty(shape, dtype=torch.float64)
    else:
        grad, parts = features.new_empty(features.shape), coefficients
    launcher.over_rows(abi.Batch(features, grad, *targets, parts=parts), settings)
    return parts if grad is None else grad


def dense_loss(*arguments: Any) -> LossResult:
    raise BackendError(f"backend 'cuda' cannot run: {NO_DENSE_KERNEL}")


def scale_grad(grad: Tensor, grad_scale: Tensor | None, upstream: Tensor, reuse: bool) -> Tensor:
    gpu, (rows, columns) = open_gpu(grad.device), grad.shape
    scaled = grad if reuse else grad.new_empty(grad.shape)
    grad_scale = None if grad_scale is None else grad_scale.contiguous()
    pointers = map(abi.address, (grad, scaled, grad_scale, upstream))
    arguments = abi.SCALE_ARGUMENTS.pack(*pointers, rows, columns, upstream.dim())
    vectors = rows * columns * grad.element_size() // VECTOR_BYTES
    blocks = min(vectors // HELPER_THREADS + 1, gpu.limits.multiprocessors * 4)  # all resident at once
    gpu.launch(f"scale_{TYPE_NAMES[grad.dtype]}", (blocks, 1), HELPER_THREADS, 0, arguments)
    return scaled
