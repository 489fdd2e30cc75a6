"""What `prediction.back_off` trades: correctness against specificity, over its thresholds."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.blocks import row_chunks
from .._core.scores import Array, labelled_rows
from .._core.tensors import no_autocast, widest_float
from ..taxonomy import Taxonomy
from .inputs import Batch, Sums

Step = tuple[Tensor, Tensor]  # thresholds [n], and what the sums gain at and below each, [2, n]


class Curve(NamedTuple):
    """The result of `back_off_curve`: three tensors with one value a threshold.

    `calibration_curve` gives one too, whose thresholds are the stated accuracies.

    Attributes:
        thresholds: In rising order.
        correctness: The share of rows whose predicted node and label lie on one path from the root.
        specificity: The mean of ``1 - log(classes below the predicted node) / log(K)``: 0 for the
            root, and 1 for a class.

    Example:
        >>> import torch, haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> logits = torch.tensor([[0.5, 0.3, 0.2]]).log()
        >>> curve = hf.metrics.back_off_curve(logits, torch.tensor([1]), taxonomy, thresholds=10)
        >>> float(curve.thresholds[curve.correctness >= 0.95][0])
        0.6
    """

    thresholds: Tensor
    correctness: Tensor
    specificity: Tensor


def back_off_curve(
    logits: Array,
    target: Array,
    taxonomy: Taxonomy,
    thresholds: int | Iterable[float] | None = None,
    *,
    ignore_index: int = -100,
    class_dim: int | None = None,
) -> Curve:
    """How correct and how specific `prediction.back_off` is at each threshold.

    Args:
        logits: (..., K). For probabilities, pass their logarithm.
        target: Labels (...) of any nodes, as `Taxonomy.encode` gives them.
        thresholds: The thresholds, or n for 1/n, 2/n, ... 1. By default all at which a prediction
            changes, which can be as many as rows x levels.

    Example:
        >>> import torch, haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> logits = torch.tensor([[0.5, 0.3, 0.2]]).log()
        >>> curve = hf.metrics.back_off_curve(logits, torch.tensor([1]), taxonomy)
        >>> [values.round(decimals=2).tolist() for values in curve]
        [[0.5, 0.8, 1.0], [0.0, 1.0, 1.0], [1.0, 0.37, 0.0]]
    """
    batch = Batch(logits, target, taxonomy, ignore_index, class_dim)
    if thresholds is not None:
        points = threshold_list(thresholds)
        return as_curve(points, curve_sums(batch, points))
    labels, steps = _steps(batch)
    reached, gains = (torch.cat(same, -1) for same in zip(*steps))
    changes = reached.unique()
    return as_curve(changes, _sums_at(changes, labels, [(reached, gains)]))


def threshold_list(thresholds: int | Iterable[float]) -> list[float]:
    if isinstance(thresholds, Integral):
        values = [step / int(thresholds) for step in range(1, int(thresholds) + 1)]
    elif isinstance(thresholds, Iterable):
        values = sorted(map(float, thresholds))
    else:
        values = []
    if not values or not all(0 < value <= 1 for value in values):
        raise ValueError(
            f"expected thresholds to be a count, or a list of numbers above 0 and at most 1, got {thresholds}"
        )
    return values


def curve_sums(batch: Batch, thresholds: list[float]) -> Sums:
    return _sums_at(thresholds, *_steps(batch))


def as_curve(thresholds: list[float] | Tensor, sums: Sums) -> Curve:
    shares = sums.ratio().clamp(0, 1)
    return Curve(torch.as_tensor(thresholds, dtype=shares.dtype, device=shares.device), *shares)


def _sums_at(thresholds: list[float] | Tensor, labels: Tensor, steps: Iterable[Step]) -> Sums:
    points = torch.as_tensor(thresholds, dtype=widest_float(labels.device), device=labels.device)
    bins = points.new_zeros(2, len(points) + 1)
    for reached, gains in steps:
        bins.index_add_(1, torch.searchsorted(points, reached, right=True), gains)
    return Sums.of(bins[:, 1:].flip(1).cumsum(1).flip(1), labels)


def _steps(batch: Batch) -> tuple[Tensor, Iterator[Step]]:
    """The labels that count, and for each chunk of their rows the steps that the predictions take.

    As the threshold falls, a row's prediction descends through the most probable children.
    """
    rows, kept, labels = labelled_rows(*batch)
    tables = batch.taxonomy._node_tables(rows.device)

    def step(chunk: slice) -> Step:
        with no_autocast(rows.device):
            nodes, reached = tables.descent(tables.probabilities(rows[kept[chunk]]).nan_to_num_(0))
        true = tables.label_nodes[labels[chunk]]
        on_one_path = tables.holds(nodes, true) | tables.holds(true, nodes)
        scores = torch.stack([on_one_path, specificities(tables.sizes[nodes], rows.shape[1])])
        gains = scores.diff(dim=1, prepend=torch.zeros_like(scores[:, :1]))
        return reached[reached > 0], gains[:, reached > 0]

    return labels, map(step, row_chunks(len(kept), tables.width))


def specificities(sizes: Tensor, num_classes: int) -> Tensor:
    """Of answers that hold `sizes` classes. An empty one says as little as the root."""
    sizes = sizes.where(sizes > 0, num_classes).to(widest_float(sizes.device))
    return (1 - sizes.log() / math.log(num_classes)).clamp_min(0)
