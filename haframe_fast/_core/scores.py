"""Checks that the metrics, the prediction functions and the diagnostics share."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .checks import check_rows, classes_last
from .tensors import INTEGER_TYPES

Array = Tensor | np.ndarray


def as_tensor(name: str, values: Any) -> Tensor:
    """A tensor as it is, or one from a NumPy array or anything that gives one, such as a pandas series."""
    if isinstance(values, Tensor):
        return values
    if not hasattr(values, "__array__"):
        raise TypeError(f"expected {name} to be a tensor or an array, got {type(values).__name__}")
    array = np.asarray(values)
    if array.dtype.kind not in "iuf":
        remedy = ": taxonomy.encode turns names into labels" if array.dtype.kind in "OSUT" else ""
        raise TypeError(f"expected {name} to hold numbers, got an array of {array.dtype}{remedy}")
    dtype = array.dtype.newbyteorder("=") if array.dtype.kind == "f" else np.int64
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))


def class_scores(name: str, scores: Any, num_classes: int, class_dim: int | None) -> Tensor:
    """A view of `scores` with one float a class in the last dimension."""
    scores = classes_last(name, as_tensor(name, scores), num_classes, class_dim)
    check_rows(name, scores, num_classes, scores.device)
    return scores


def clamp_k(k: int, count: int) -> int:
    if operator.index(k) < 1:
        raise ValueError(f"expected k of at least 1, got {k}")
    return min(k, count)


def integer_target(target: Any, device: torch.device) -> Tensor:
    target = as_tensor("target", target)
    if target.dtype not in INTEGER_TYPES:
        raise TypeError(f"expected target to be a tensor of integer labels, got {target.dtype}")
    return target.to(device, torch.int64)
