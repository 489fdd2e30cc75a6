"""Checks that the metrics, the prediction functions and the diagnostics share."""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor

from .checks import check_rows
from .tensors import INTEGER_TYPES, as_labels


def score_rows(name: str, scores: Any, num_classes: int) -> Tensor:
    """One float a class in the last dimension, as [rows, classes]."""
    check_rows(name, scores, num_classes, getattr(scores, "device", None))  # type: ignore[arg-type]
    return scores.reshape(-1, num_classes)


def clamp_k(k: int, count: int) -> int:
    if operator.index(k) < 1:
        raise ValueError(f"expected k of at least 1, got {k}")
    return min(k, count)


def kept_labels(target: Any, num_classes: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The flat labels that are not ignored, and the mask that picks their rows."""
    if not isinstance(target, Tensor) or target.dtype not in INTEGER_TYPES:
        raise TypeError(
            f"expected target to be a tensor of integer labels, got {getattr(target, 'dtype', type(target))}"
        )
    flat = target.reshape(-1).long()
    kept = flat != ignore_index
    return as_labels(flat[kept], num_classes), kept
