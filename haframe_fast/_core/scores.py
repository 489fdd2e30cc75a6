"""Checks that the metrics, the prediction functions and the diagnostics share."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import private
from .checks import check_rows, classes_last
from .tensors import INTEGER_TYPES, as_labels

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
    """A view of logits with one float a class in the last dimension."""
    scores = classes_last(name, as_tensor(name, scores), num_classes, class_dim)
    check_rows(name, scores, num_classes, scores.device)
    if _are_probabilities(scores):
        raise ValueError(
            f"expected {name}, but every row is probabilities that add up to 1: pass their logarithm"
        )
    return scores


def _are_probabilities(scores: Tensor) -> bool:
    """False for so few values that logits might look so by chance, and where nothing may wait for values."""
    if torch.compiler.is_compiling() or private.under_jit_trace() or private.under_torch_func():
        return False
    if scores.numel() < 6 or scores.is_meta or private.dispatch_modes():
        return False
    if scores.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    slack = max(1e-3, 2 * torch.finfo(scores.dtype).eps)
    for rows in (scores[(0,) * (scores.dim() - 1)], scores):  # the first row nearly always settles it
        if not ((rows >= 0).all() & ((rows.sum(-1, dtype=torch.float32) - 1).abs() < slack).all()):
            return False
    return bool((scores.amax(-1) < 1).any())  # rows of 0 and 1 may be meant as logits


def clamp_k(k: int, count: int) -> int:
    if operator.index(k) < 1:
        raise ValueError(f"expected k of at least 1, got {k}")
    return min(k, count)


def integer_target(target: Any, device: torch.device) -> Tensor:
    target = as_tensor("target", np.asarray(target) if isinstance(target, list) else target)
    if target.dtype not in INTEGER_TYPES:
        raise TypeError(f"expected target to be a tensor of integer labels, got {target.dtype}")
    return target.to(device, torch.int64)


def check_ignore_index(ignore_index: int, num_classes: int, num_labels: int) -> None:
    """Where ancestor labels are taken, `ignore_index` must not be one."""
    if num_classes <= ignore_index < num_labels:
        raise ValueError(
            f"ignore_index={ignore_index} is also the label of a group, as are all from {num_classes} to "
            f"{num_labels - 1}: mark the rows to leave out with -100"
        )


def labelled_rows(
    logits: Any, labels: Any, taxonomy: Any, ignore_index: int, class_dim: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The logits as [rows, K], the indices of the rows that are not ignored, and the labels of those.

    Without a taxonomy, K is the length of the classes' dimension, and no label may name a group.
    """
    logits = as_tensor("logits", logits).detach()
    if taxonomy is None:
        num_classes = num_labels = logits.size(-1 if class_dim is None else class_dim)
    else:
        num_classes, num_labels = taxonomy.num_classes, taxonomy.num_nodes
    check_ignore_index(ignore_index, num_classes, num_labels)
    logits = class_scores("logits", logits, num_classes, class_dim)
    labels = integer_target(labels, logits.device)
    if labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"expected one label a row, in shape {tuple(logits.shape[:-1])}, got {tuple(labels.shape)}"
        )
    kept = (labels.reshape(-1) != ignore_index).nonzero()[:, 0]
    return logits.reshape(-1, num_classes), kept, as_labels(labels.reshape(-1)[kept], num_labels)
