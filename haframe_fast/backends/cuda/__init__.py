"""The fused CUDA C++ kernels of csrc/cuda, for tree frames. docs/internals/cuda.md describes them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...errors import BackendError
from ...interface import common
from ...interface.backend import LossOptions, LossResult
from ...tables.tree import TreeTables
from . import arguments as abi
from . import plan as cuda_plan
from .device import Gpu, open_gpu
from .layout import Arrays, Shape, Tile

TYPE_NAMES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
NO_DENSE_KERNEL = "it has no kernel for dense frames; use backend='triton'"
REDUCTION_BYTES = 256  # shared memory of block_reduce
LABELS_PER_THREAD = 32  # beyond so many, a launch counts the mean's divisor, and not every block


class Arrangement(NamedTuple):
    shape: Shape
    tables: bytes  # the struct `Tables`
    tensors: list[Tensor]  # what that points to


class Layout(NamedTuple):
    gpu: Gpu
    arrangements: list[Arrangement]  # the whole row, tiles, or both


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
    gpu = open_gpu(device)
    return Layout(gpu, [_upload(*found, device) for found in cuda_plan.arrangements(tables, gpu.limits)])


def _upload(arrays: Arrays, shape: Shape, device: torch.device) -> Arrangement:
    # The copies block until they are done, so any stream may read the tables afterwards.
    tensors = [torch.tensor(array.reshape(-1).view(np.uint8), device=device) for array in arrays]
    pointers = [abi.address(tensor if len(tensor) else None) for tensor in tensors]
    first = Tile(*arrays.tiles[0].tolist())
    counts = (shape.classes, shape.tiles, shape.top_nodes, shape.top_slots)
    tables = abi.TABLES.pack(*pointers, *counts, first.groups, first.nodes, first.levels, first.wide_levels)
    return Arrangement(shape, tables, tensors)


class _Launcher:
    """Launches one kind of kernel over a batch, and the kernels that go with it."""

    def __init__(self, layout: Layout, kind: str, rows: Tensor) -> None:
        if rows.shape[0] > abi.MAX_ROWS:
            raise BackendError(f"backend 'cuda' takes up to {abi.MAX_ROWS} rows a call, got {rows.shape[0]}")
        gpu, element_bytes = layout.gpu, rows.element_size()
        self.shape, self.tables, _ = layout.arrangements[0]
        if len(layout.arrangements) > 1 and not cuda_plan.fits(self.shape, gpu.limits, kind, element_bytes):
            self.shape, self.tables, _ = layout.arrangements[1]
        self.gpu, self.rows, self.soft = gpu, rows, kind == "soft"
        self.plan = cuda_plan.plan(self.shape, gpu.limits, kind, element_bytes, rows.shape[0])
        variant = "streamed_" if self.shape.tiles > 1 else ""
        self.kernel = f"{variant}{kind}{self.plan.pack_rows}_{TYPE_NAMES[rows.dtype]}"

    def over_rows(self, batch: abi.Batch, settings: abi.Settings, streaming_steps: tuple[int, ...]) -> None:
        gpu, plan, tiles = self.gpu, self.plan, self.shape.tiles
        for first, count, scratch in self._parts():
            grid = plan.grid(count, tiles)
            for step in streaming_steps if tiles > 1 else (abi.RESIDENT,):
                arguments = self._pack(batch, settings, scratch, first, count, step)
                if self.soft and step <= abi.GATHER:
                    gpu.launch("summary", (count, 1), cuda_plan.HELPER_THREADS, REDUCTION_BYTES, arguments)
                gpu.launch(self.kernel, grid, plan.threads, plan.shared.total, arguments)
                if step in (abi.GATHER, abi.SCORE):
                    gpu.launch("top", (count, 1), cuda_plan.HELPER_THREADS, REDUCTION_BYTES, arguments)

    def once(self, kernel: str, batch: abi.Batch, settings: abi.Settings) -> None:
        """Launch a single block that loops over all rows."""
        threads = min(1024, -(-self.rows.shape[0] // 128) * 32)
        arguments = self._pack(batch, settings, (0, 0, 0, 0), 0, 0, abi.RESIDENT)
        self.gpu.launch(kernel, (1, 1), threads, REDUCTION_BYTES, arguments)

    def _parts(self) -> Iterator[tuple[int, int, tuple[int, ...]]]:
        """The first row, the number of rows and the scratch pointers of each part of the batch."""
        shape, total = self.shape, self.rows.shape[0]
        if shape.tiles == 1 and not self.soft:
            yield 0, total, (0, 0, 0, 0)
            return
        sizes = [abi.ROW_BYTES]
        if shape.tiles > 1:
            slot = abi.TOP_SLOT_BYTES
            sizes += [abi.SUMS_BYTES * shape.tiles, slot * shape.top_slots, slot * shape.top_nodes]
        count = min(total, max(1, cuda_plan.SCRATCH_BYTES // sum(sizes)))
        scratch = [self.rows.new_empty(count * size, dtype=torch.uint8) for size in sizes]
        pointers = (*map(abi.address, scratch), 0, 0, 0)[:4]
        for first in range(0, total, count):
            yield first, min(count, total - first), pointers

    def _pack(
        self,
        batch: abi.Batch,
        settings: abi.Settings,
        scratch: tuple[int, ...],
        first: int,
        count: int,
        step: int,
    ) -> bytes:
        plan, total = self.plan, self.rows.shape[0]
        return abi.ARGUMENTS.pack(
            self.tables, *batch, *scratch, *settings, total, first, count, plan.period, *plan.shared[:3], step
        )


def tree_product(layout: Layout, rows: Tensor, transpose: bool) -> Tensor:
    product = rows.new_empty(rows.shape)
    batch, settings = abi.Batch(abi.address(rows), abi.address(product)), abi.Settings(transpose=transpose)
    _Launcher(layout, "product", rows).over_rows(batch, settings, (abi.GATHER, abi.WRITE))
    return product


def tree_loss(
    layout: Layout,
    features: Tensor,
    target: Tensor,
    weight: Tensor | None,
    mix: Tensor,
    options: LossOptions,
    out: Tensor | None = None,
) -> LossResult:
    rows, has_labels, reduced = features.shape[0], not target.is_floating_point(), options.reduction != "none"
    # With both weights and smoothing, a label's target differs from class to class too.
    soft = not has_labels or (weight is not None and options.label_smoothing > 0)
    launcher = _Launcher(layout, "soft" if soft else "labels", features)

    grad, grad_scale = common.empty_grad(features, options, out)
    logits = features.new_empty(features.shape) if options.need_logits else None
    row_terms = features.new_empty((2, rows), dtype=torch.float32)
    loss = row_terms.new_empty(() if reduced else rows)
    terms = row_terms.new_empty(2) if reduced else None
    divisor, stored_divisor = abi.ONE, None
    if options.reduction == "mean":
        divisor = abi.COUNTED if has_labels else abi.ROWS
        if has_labels and options.need_grad and rows > LABELS_PER_THREAD * launcher.plan.threads:
            divisor, stored_divisor = abi.STORED, mix.new_empty(())

    labels, probabilities = (target, None) if has_labels else (None, target)
    inputs = (features, grad, logits, labels, probabilities, weight, mix)
    batch = abi.Batch(*map(abi.address, (*inputs, grad_scale, row_terms, loss, terms, stored_divisor)))
    smoothing = options.label_smoothing
    settings = abi.Settings(options.ignore_index, smoothing, smoothing / features.shape[1], divisor)
    if divisor == abi.STORED:
        launcher.once("divisor", batch, settings)
    launcher.over_rows(batch, settings, (abi.GATHER, abi.SCORE, abi.WRITE)[: 2 + options.need_grad])
    if reduced:
        launcher.once("reduce", batch, settings)
    return LossResult(loss, row_terms if terms is None else terms, grad, grad_scale, logits)


def dense_loss(*arguments: Any) -> LossResult:
    raise BackendError(f"backend 'cuda' cannot run: {NO_DENSE_KERNEL}")


def scale_grad(grad: Tensor, grad_scale: Tensor | None, upstream: Tensor, reuse: bool) -> Tensor:
    gpu, (rows, columns) = open_gpu(grad.device), grad.shape
    scaled = grad if reuse else grad.new_empty(grad.shape)
    grad_scale = None if grad_scale is None else grad_scale.contiguous()
    pointers = map(abi.address, (grad, scaled, grad_scale, upstream))
    arguments = abi.SCALE_ARGUMENTS.pack(*pointers, rows, columns, upstream.dim())
    threads, vectors = (
        cuda_plan.HELPER_THREADS,
        rows * columns * grad.element_size() // cuda_plan.VECTOR_BYTES,
    )
    blocks = min(vectors // threads + 1, gpu.limits.multiprocessors * 4)  # all resident at once
    gpu.launch(f"scale_{TYPE_NAMES[grad.dtype]}", (blocks, 1), threads, 0, arguments)
    return scaled
