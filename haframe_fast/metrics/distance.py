"""Distances from the label to the prediction: the metrics of the HAFrame paper."""

from __future__ import annotations

from collections.abc import Iterable

from .._core.scores import Array
from ..taxonomy import Taxonomy
from .accuracy import top_k_accuracy
from .inputs import Batch, Predictions, Sums, ranked


def mistake_severity(
    predictions: Predictions,
    target: Array,
    taxonomy: Taxonomy,
    *,
    ignore_index: int = -100,
    class_dim: int | None = None,
) -> float:
    """The mean distance from the label to the prediction, over the wrong rows. It is 0 if none is wrong.

    Example:
        >>> import torch, haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> hf.metrics.mistake_severity(torch.tensor([0, 1, 2]), torch.tensor([0, 0, 0]), taxonomy)
        1.5
    """
    return float(severity_sums(Batch(predictions, target, taxonomy, ignore_index, class_dim)).ratio())


def distance_at_k(
    predictions: Predictions,
    target: Array,
    taxonomy: Taxonomy,
    k: int = 1,
    *,
    ignore_index: int = -100,
    class_dim: int | None = None,
) -> float:
    """The mean distance from the label to the best `k` classes, over all rows.

    Args:
        predictions: Scores (..., K), or ranked labels (..., n) with n of at least `k`.

    Example:
        >>> import torch, haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> hf.metrics.distance_at_k(torch.tensor([[0.5, 0.3, 0.2]]), torch.tensor([0]), taxonomy, k=2)
        0.5
    """
    return float(distance_sums(Batch(predictions, target, taxonomy, ignore_index, class_dim), k).ratio())


def summary(
    predictions: Predictions,
    target: Array,
    taxonomy: Taxonomy,
    ks: Iterable[int] = (1, 5, 20),
    *,
    ignore_index: int = -100,
    class_dim: int | None = None,
) -> dict[str, float]:
    """The paper's table from one ranking: ``top1``, ``severity``, and ``distance@k`` for each of `ks`.

    Args:
        predictions: Scores (..., K), or ranked labels (..., n) with n of at least the greatest k.

    Example:
        >>> import torch, haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> hf.metrics.summary(torch.tensor([0, 2]), torch.tensor([0, 0]), taxonomy, ks=[1])
        {'top1': 0.5, 'severity': 2.0, 'distance@1': 1.0}
    """
    ks = list(ks)
    ranking, labels = ranked(
        Batch(predictions, target, taxonomy, ignore_index, class_dim), max(ks, default=1)
    )
    return {
        "top1": top_k_accuracy(ranking, labels),
        "severity": mistake_severity(ranking, labels, taxonomy),
        **{f"distance@{k}": distance_at_k(ranking, labels, taxonomy, k) for k in ks},
    }


def severity_sums(batch: Batch) -> Sums:
    ranking, labels = ranked(batch, 1)
    distances = batch.taxonomy.distance(ranking[:, 0], labels)
    return Sums.of(distances.sum(), labels, distances.count_nonzero())


def distance_sums(batch: Batch, k: int) -> Sums:
    ranking, labels = ranked(batch, k)
    return Sums.of(batch.taxonomy.distance(ranking, labels[:, None]).mean(1).sum(), labels)
