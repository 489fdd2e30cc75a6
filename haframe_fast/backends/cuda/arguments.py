"""The kernels' arguments as bytes, field for field as in csrc/cuda/arguments.cuh."""

from __future__ import annotations

import struct
from typing import NamedTuple

from torch import Tensor

LOSS, LOGITS, TRANSPOSE, SHARD_SUMMARIES, SHARD_GRADIENT = range(5)  # Job
RESIDENT, READ, WRITE = range(3)  # Step
ONE, ROWS, COUNTED, STORED = range(4)  # Divisor

LABEL_BYTES = 32
TOP_SLOT_BYTES = 96
MAX_ROWS = 2**31 - 2**24  # rows are counted in 32 bits, with room for a step past the last

TABLES = struct.Struct("=19Q 4i q")
SCALE_ARGUMENTS = struct.Struct("=4Q 3q")


class Batch(NamedTuple):
    """The fields of `Arguments` that point to a call's tensors. None is the null pointer."""

    input: Tensor
    output: Tensor | None
    labels: Tensor | None = None
    probabilities: Tensor | None = None
    weight: Tensor | None = None
    term_weights: Tensor | None = None
    grad_scale: Tensor | None = None
    row_terms: Tensor | None = None
    loss: Tensor | None = None
    terms: Tensor | None = None
    stored_divisor: Tensor | None = None
    parts: Tensor | None = None


class Settings(NamedTuple):
    job: int
    ignore_index: int = 0
    smoothing: float = 0.0
    floor: float = 0.0
    label_count: int = 0
    divisor: int = ONE


# Tables, Batch, two scratch pointers, Settings, three counts of rows, the step, Offsets, the stride.
ARGUMENTS = struct.Struct(f"={TABLES.size}s {len(Batch._fields)}Q 2Q qq2f2i 3i i 5i i")


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
