"""Small tensor helpers that every layer uses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import private

INTEGER_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def sum_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which features of `dtype` are summed, and in which their loss is returned."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def packed(tensor: Tensor) -> Tensor:
    """`tensor` with its values in memory as they read, row by row."""
    if tensor.is_contiguous() and not tensor.is_neg() and tensor.data_ptr():
        return tensor
    copy = tensor.clone(memory_format=torch.contiguous_format)  # autograd's zeros, for one, have no memory
    if not copy.data_ptr() and copy.numel() and not copy.is_meta:
        raise TypeError(f"expected a tensor with memory of its own, got a {type(tensor).__name__}")
    return copy


def no_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)


def label_error(label: int, num_classes: int) -> IndexError:
    return IndexError(f"label {label} is out of range: expected 0 to {num_classes - 1}")


def check_label_range(labels: Tensor, num_classes: int) -> None:
    """Raise on the CPU; elsewhere trip a device assertion, so that nothing waits for the host."""
    wrong = (labels < 0) | (labels >= num_classes)
    if labels.device.type == "cuda" or torch.compiler.is_compiling():
        private.assert_async(~wrong.any(), "a label is out of range")
    elif wrong.any():
        raise label_error(int(labels[wrong][0]), num_classes)


def as_labels(labels: Any, num_classes: int, device: torch.device | None = None) -> Tensor:
    """`labels` as an int64 tensor whose values are all in range."""
    tensor = torch.as_tensor(labels, device=device or (labels.device if isinstance(labels, Tensor) else None))
    if tensor.dtype not in INTEGER_TYPES and tensor.numel():
        raise TypeError(f"expected integer labels, got {tensor.dtype}")
    tensor = tensor.long()
    check_label_range(tensor, num_classes)
    return tensor
