"""Argument checks that several layers make."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .tensors import FLOAT_TYPES


def as_real(name: str, value: Any) -> float:
    """From a Python or NumPy number, or a tensor that holds one."""
    return float(_scalar(name, value, Real, "a number"))


def as_integer(name: str, value: Any) -> int:
    return int(_scalar(name, value, Integral, "an integer"))


def _scalar(name: str, value: Any, kind: type, described: str) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        if any(length != 1 for length in value.shape):
            raise TypeError(f"expected {name} to be {described}, got an array of shape {tuple(value.shape)}")
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"expected {name} to be {described}, got {type(value).__name__} {value!r:.60}")
    return value


def check_rows(name: str, rows: Any, width: int, device: torch.device) -> None:
    """Check a float tensor with `width` values in its last dimension."""
    if not isinstance(rows, Tensor):
        raise TypeError(f"expected {name} to be a tensor, got {type(rows).__name__}")
    if rows.dtype not in FLOAT_TYPES:
        raise TypeError(f"expected {name} of float32, bfloat16, float16 or float64, got {rows.dtype}")
    if rows.layout != torch.strided:
        raise TypeError(f"expected {name} to be a dense tensor, got layout {rows.layout}")
    if rows.dim() == 0 or rows.shape[-1] != width:
        raise ValueError(f"expected {name} of shape (..., {width}), got {tuple(rows.shape)}")
    if rows.device != device:
        raise ValueError(
            f"expected {name} on the frame's device, {device}, got {rows.device}: "
            "move the frame or the loss with .to(device)"
        )
