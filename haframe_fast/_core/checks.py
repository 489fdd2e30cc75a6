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
    if type(value) is float:
        return value
    if isinstance(value, Tensor) and value.requires_grad:
        raise ValueError(f"there is no gradient for {name}, but it requires grad: detach it")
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


def classes_last(name: str, values: Any, width: int, class_dim: int | None) -> Any:
    """A view of `values` in which dimension `class_dim`, of length `width`, comes last.

    None means the last dimension. Since `F.cross_entropy` takes dimension 1, it is an error
    where that has the length too. All else about `values` is left to `check_rows`.
    """
    if not isinstance(values, Tensor):
        return values
    if class_dim is None:
        if values.dim() > 2 and values.shape[1] == width:
            if values.shape[-1] != width:
                raise ValueError(
                    f"expected {name} of shape (..., {width}), got {tuple(values.shape)}: "
                    "pass class_dim=1 if the classes lie in dimension 1"
                )
            raise ValueError(
                f"the classes of {name} could lie in dimension 1 or in the last, since its shape is "
                f"{tuple(values.shape)}: pass class_dim=-1 for the last, or class_dim=1 for (N, C, H, W) as "
                "in F.cross_entropy"
            )
        return values
    if type(class_dim) is not int:
        class_dim = as_integer("class_dim", class_dim)
    if not -values.dim() <= class_dim < values.dim() or values.shape[class_dim] != width:
        raise ValueError(
            f"expected {name} of length {width} in dimension class_dim={class_dim}, "
            f"got shape {tuple(values.shape)}"
        )
    return values if class_dim in (-1, values.dim() - 1) else values.movedim(class_dim, -1)


def classes_back(values: Tensor, class_dim: int | None) -> Tensor:
    """Undo `classes_last` on a result."""
    return values if class_dim is None else values.movedim(-1, int(class_dim))
