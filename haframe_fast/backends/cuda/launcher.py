"""A tree's tables on a device, and the launches that take a batch through them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...errors import BackendError
from ...tables.shard import ShardTables
from ...tables.tree import TreeTables
from . import arguments as abi
from . import plan as cuda_plan
from .device import Gpu
from .layout import Shape

TYPE_NAMES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
REDUCTION_BYTES = 256  # shared memory of block_reduce


class Arrangement(NamedTuple):
    shape: Shape
    tables: bytes  # the struct `Tables`
    tensors: list[Tensor]  # what that points to


class Layout(NamedTuple):
    gpu: Gpu
    arrangements: list[Arrangement]  # the whole row, tiles, or both
    total_classes: int  # for a shard, those of the whole tree
    ancestors: int  # the labels beyond the classes


def upload(tables: TreeTables | ShardTables, gpu: Gpu, device: torch.device) -> Layout:
    found = []
    for arrays, shape in cuda_plan.arrangements(tables, gpu.limits):
        # The copies block until they are done, so any stream may read the tables afterwards.
        tensors = [torch.tensor(array.reshape(-1).view(np.uint8), device=device) for array in arrays.values()]
        pointers = [abi.address(tensor if len(tensor) else None) for tensor in tensors]
        counts = (shape.classes, shape.parts, shape.top_nodes, shape.top_levels, shape.top_slots)
        found.append(Arrangement(shape, abi.TABLES.pack(*pointers, *counts), tensors))
    if isinstance(tables, ShardTables):
        return Layout(gpu, found, tables.total_classes, 0)
    return Layout(gpu, found, tables.num_classes, len(tables.ancestor_spans))


class Launcher:
    """Launches one kind of kernel over a batch, and the kernels that go with it."""

    def __init__(self, layout: Layout, kind: str, rows: Tensor) -> None:
        if rows.shape[0] > abi.MAX_ROWS:
            raise BackendError(f"backend 'cuda' takes up to {abi.MAX_ROWS} rows a call, got {rows.shape[0]}")
        self.gpu, self.rows, size = layout.gpu, rows, rows.element_size()
        self.stride = rows.stride(0) if len(rows) > 1 else rows.shape[1]
        self.shape, self.tables, _ = layout.arrangements[0]
        limits = self.gpu.limits
        if (
            len(layout.arrangements) > 1
            and cuda_plan.least_need(self.shape, kind, size) > limits.block_shared
        ):
            self.shape, self.tables, _ = layout.arrangements[1]
        self.plan = cuda_plan.plan(self.shape, limits, kind, size, rows.shape[0])
        self.kernel = f"{kind}{self.plan.pack_rows}_{TYPE_NAMES[rows.dtype]}"

    def over_rows(self, batch: abi.Batch, settings: abi.Settings) -> None:
        gpu, plan, shape, total = self.gpu, self.plan, self.shape, self.rows.shape[0]
        has_likeliest = batch.probabilities is not None and settings.job == abi.LOSS
        sizes = (
            0 if shape.resident else abi.TOP_SLOT_BYTES * shape.top_slots,
            abi.LABEL_BYTES if has_likeliest else 0,
        )
        chunk = min(total, max(1, cuda_plan.SCRATCH_BYTES // sum(sizes))) if any(sizes) else total
        scratch = [self.rows.new_empty(chunk * size, dtype=torch.uint8) if size else None for size in sizes]
        if shape.resident:
            steps = [abi.RESIDENT]
        elif batch.output is None:
            steps = [abi.READ]
        else:
            steps = [abi.READ, abi.WRITE]
        for first in range(0, total, chunk):
            count = min(chunk, total - first)
            for step in steps:
                arguments = self._pack(batch, scratch, settings, first, count, step)
                if has_likeliest and step != abi.WRITE:
                    gpu.launch("likeliest", (count, 1), cuda_plan.HELPER_THREADS, REDUCTION_BYTES, arguments)
                gpu.launch(self.kernel, plan.grid(count, shape.tiles), plan.threads, plan.shared, arguments)
                if step == abi.READ:
                    gpu.launch("top", (count, 1), cuda_plan.top_threads(shape), REDUCTION_BYTES, arguments)

    def once(self, kernel: str, batch: abi.Batch, settings: abi.Settings) -> None:
        """Launch a single block that loops over all rows."""
        threads = min(1024, -(-self.rows.shape[0] // 128) * 32)
        arguments = self._pack(batch, [None, None], settings, 0, 0, abi.RESIDENT)
        self.gpu.launch(kernel, (1, 1), threads, REDUCTION_BYTES, arguments)

    def _pack(
        self, batch: abi.Batch, scratch: list[Tensor | None], settings: abi.Settings, *step: int
    ) -> bytes:
        pointers = map(abi.address, (*batch, *scratch))
        return abi.ARGUMENTS.pack(
            self.tables, *pointers, *settings, self.rows.shape[0], *step, *self.plan.offsets, self.stride
        )
