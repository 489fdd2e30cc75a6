"""Shares of rows that are right."""

from __future__ import annotations

import torch

from .._core.scores import Array
from ..taxonomy import Taxonomy
from .inputs import Batch, Predictions, Sums, ranked


def top_k_accuracy(
    predictions: Predictions,
    target: Array,
    k: int = 1,
    *,
    ignore_index: int = -100,
    class_dim: int | None = None,
) -> float:
    """The share of rows whose label is among the best `k`, from 0 to 1.

    Args:
        predictions: Scores (..., K), or ranked labels (..., n) with n of at least `k`.

    Example:
        >>> import torch, haframe_fast as hf
        >>> scores = torch.tensor([[0.5, 0.3, 0.2], [0.5, 0.3, 0.2]])
        >>> hf.metrics.top_k_accuracy(scores, torch.tensor([1, 2]), k=2)
        0.5
    """
    return float(top_k_sums(Batch(predictions, target, None, ignore_index, class_dim), k).ratio())


def level_accuracy(
    predictions: Predictions,
    target: Array,
    taxonomy: Taxonomy,
    *,
    ignore_index: int = -100,
    class_dim: int | None = None,
) -> list[float]:
    """For each level, the share of rows whose predicted class shares a node there with the label.

    Returns:
        One share a level, from level 1, the root's children, to the last, which is top-1 accuracy.
            A class that lies higher up than a level is its own node there.

    Example:
        >>> import torch, haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> hf.metrics.level_accuracy(torch.tensor([0, 1]), torch.tensor([0, 0]), taxonomy)
        [1.0, 0.5]
    """
    return level_sums(Batch(predictions, target, taxonomy, ignore_index, class_dim)).ratio().tolist()


def top_k_sums(batch: Batch, k: int) -> Sums:
    ranking, labels = ranked(batch, k)
    return Sums.of((ranking == labels[:, None]).any(1).sum(), labels)


def level_sums(batch: Batch) -> Sums:
    ranking, labels = ranked(batch, 1)
    tables = batch.taxonomy._node_tables(labels.device)
    counts = torch.bincount(tables.shared_levels(ranking[:, 0], labels), minlength=tables.deepest_level + 1)
    return Sums.of(counts[1:].flip(0).cumsum(0).flip(0), labels)
