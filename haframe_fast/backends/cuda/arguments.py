"""The kernels' arguments as bytes, field for field as in csrc/cuda/arguments.cuh."""

from __future__ import annotations

import struct
from typing import NamedTuple

from torch import Tensor

from .layout import Arrays

# Step
RESIDENT, GATHER, SCORE, WRITE = range(4)
# Divisor
ONE, ROWS, COUNTED, STORED = range(4)

ROW_BYTES = 80
SUMS_BYTES = 32
TOP_SLOT_BYTES = 16
MAX_ROWS = 2**31 - 2**24  # rows are counted in 32 bits, with room for a step past the last

TABLES = struct.Struct(f"={len(Arrays._fields)}Q8i")
SCALE_ARGUMENTS = struct.Struct("=4Q3q")


class Batch(NamedTuple):
    """The fields of `Arguments` that point to a call's tensors. 0 is the null pointer."""

    input: int
    output: int
    logits: int = 0
    labels: int = 0
    probabilities: int = 0
    weight: int = 0
    mix: int = 0
    grad_scale: int = 0
    row_terms: int = 0
    loss: int = 0
    terms: int = 0
    stored_divisor: int = 0


class Settings(NamedTuple):
    ignore_index: int = 0
    smoothing: float = 0.0
    floor: float = 0.0
    divisor: int = ONE
    transpose: bool = False


# Tables, Batch, four scratch pointers, Settings, three counts of rows, the period, three offsets, the step.
ARGUMENTS = struct.Struct(f"={TABLES.size}s{len(Batch._fields)}Q 4Q q2f2i 3i i 3i i")


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
