"""Hierarchical metrics. None of them makes a K x K matrix.

`predictions` is one of three things, for a `target` of labels with shape (...):

- scores (..., K), such as logits or probabilities, where greater is better;
- predicted labels (...);
- ranked labels (..., n), best first, such as ``prediction.rerank(...).labels``.

Rows whose target is `ignore_index` are left out. Accuracies are shares from 0 to 1. A `k` above
the number of classes is clamped. With no rows to count, a metric is NaN.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from ._core.scores import clamp_k, kept_labels, score_rows
from ._core.tensors import as_labels, widest_float
from .taxonomy import Taxonomy
from .taxonomy.node_sums import node_tables

__all__ = ["distance_at_k", "level_accuracy", "mistake_severity", "summary", "top_k_accuracy"]


def top_k_accuracy(predictions: Tensor, target: Tensor, k: int = 1, *, ignore_index: int = -100) -> float:
    """The share of rows whose label is among the best `k`."""
    return float(ratio(*top_k_sums(predictions, target, k, ignore_index)))


def mistake_severity(
    predictions: Tensor, target: Tensor, taxonomy: Taxonomy, *, ignore_index: int = -100
) -> float:
    """The mean distance from the label to the prediction, over the wrong rows. It is 0 if none is wrong."""
    return float(ratio(*severity_sums(predictions, target, taxonomy, ignore_index)))


def distance_at_k(
    predictions: Tensor, target: Tensor, taxonomy: Taxonomy, k: int = 1, *, ignore_index: int = -100
) -> float:
    """The mean distance from the label to the best `k` classes, over all rows."""
    return float(ratio(*distance_sums(predictions, target, taxonomy, k, ignore_index)))


def level_accuracy(
    predictions: Tensor, target: Tensor, taxonomy: Taxonomy, *, ignore_index: int = -100
) -> list[float]:
    """For each level, the share of rows whose predicted class is in the label's node at that level.

    The first entry is level 1, the root's children, and the last is top-1 accuracy. A class that
    lies higher up than a level is its own node there.
    """
    return ratio(*level_sums(predictions, target, taxonomy, ignore_index)).tolist()


def summary(
    predictions: Tensor,
    target: Tensor,
    taxonomy: Taxonomy,
    ks: Iterable[int] = (1, 5, 20),
    *,
    ignore_index: int = -100,
) -> dict[str, float]:
    """The paper's table from one ranking: ``top1``, ``severity``, and ``distance@k`` for each k."""
    ks = list(ks)
    ranking, labels = ranked(predictions, target, max(ks, default=1), taxonomy.num_classes, ignore_index)
    return {
        "top1": top_k_accuracy(ranking, labels),
        "severity": mistake_severity(ranking, labels, taxonomy),
        **{f"distance@{k}": distance_at_k(ranking, labels, taxonomy, k) for k in ks},
    }


# Each metric is a ratio of sums that add over batches and processes: (total, count, rows).
Sums = tuple[Tensor, Tensor, Tensor]


def ratio(total: Tensor, count: Tensor, rows: Tensor) -> Tensor:
    return torch.where(rows > 0, total.to(widest_float(total.device)) / count.clamp_min(1), torch.nan)


def top_k_sums(predictions: Tensor, target: Tensor, k: int, ignore_index: int) -> Sums:
    ranking, labels = ranked(predictions, target, k, None, ignore_index)
    return _per_row((ranking == labels[:, None]).any(1).sum(), labels)


def severity_sums(predictions: Tensor, target: Tensor, taxonomy: Taxonomy, ignore_index: int) -> Sums:
    ranking, labels = ranked(predictions, target, 1, taxonomy.num_classes, ignore_index)
    total, _, rows = _per_row(taxonomy.distance(ranking[:, 0], labels).sum(), labels)
    return total, (ranking[:, 0] != labels).sum(), rows


def distance_sums(predictions: Tensor, target: Tensor, taxonomy: Taxonomy, k: int, ignore_index: int) -> Sums:
    ranking, labels = ranked(predictions, target, k, taxonomy.num_classes, ignore_index)
    return _per_row(taxonomy.distance(ranking, labels[:, None]).mean(1).sum(), labels)


def level_sums(predictions: Tensor, target: Tensor, taxonomy: Taxonomy, ignore_index: int) -> Sums:
    ranking, labels = ranked(predictions, target, 1, taxonomy.num_classes, ignore_index)
    tables = node_tables(taxonomy.tree, labels.device)
    counts = torch.bincount(tables.shared_levels(ranking[:, 0], labels), minlength=tables.depth + 1)
    return _per_row(counts[1:].flip(0).cumsum(0).flip(0), labels)


def _per_row(total: Tensor, labels: Tensor) -> Sums:
    rows = labels.new_full((), len(labels))
    return total, rows, rows


def ranked(
    predictions: Tensor, target: Tensor, k: int, num_classes: int | None, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """The best k labels, [rows, k], and the true ones, [rows], of the rows that are not ignored."""
    if not isinstance(predictions, Tensor):
        raise TypeError(f"expected predictions to be a tensor, got {type(predictions).__name__}")
    are_scores = predictions.is_floating_point()
    if num_classes is None:  # labels alone do not tell how many classes there are
        num_classes = (
            predictions.shape[-1] if are_scores and predictions.dim() else torch.iinfo(torch.int64).max
        )
    labels, kept = kept_labels(target, num_classes, ignore_index)
    if not are_scores and predictions.shape == target.shape:
        predictions = predictions[..., None]
    if predictions.dim() == 0 or predictions.shape[:-1] != target.shape:
        raise ValueError(
            f"expected predictions for a target of shape {tuple(target.shape)}, with scores or ranked labels "
            f"in one more dimension, got {predictions.dtype} of shape {tuple(predictions.shape)}"
        )
    k = clamp_k(k, num_classes)
    if are_scores:
        ranking = score_rows("scores", predictions.detach(), num_classes).topk(k).indices[kept]
    elif predictions.shape[-1] < k:
        raise ValueError(f"expected scores, or at least {k} ranked labels a row, got {predictions.shape[-1]}")
    else:
        ranking = as_labels(predictions[..., :k].reshape(-1, k)[kept], num_classes)
    return ranking, labels
