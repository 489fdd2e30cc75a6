"""What every metric starts from, checked rows, and what it ends in, a ratio of sums."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.blocks import row_chunks
from .._core.checks import check_rows, classes_last
from .._core.scores import Array, as_tensor, clamp_k, integer_target
from .._core.tensors import as_labels, widest_float
from ..prediction import Prediction

Predictions = Array | Prediction

ONE_HOT_REMEDY = "a row takes one label, so turn one-hot rows into labels with argmax"


class Batch(NamedTuple):
    """The arguments that every metric takes, as the caller gave them."""

    predictions: Predictions
    target: Array
    taxonomy: Any  # None for top-k accuracy
    ignore_index: int
    class_dim: int | None


class Sums(NamedTuple):
    """A metric as sums that add over batches and processes."""

    total: Tensor
    divisor: Tensor
    rows: Tensor

    @classmethod
    def of(cls, total: Tensor, labels: Tensor, divisor: Tensor | None = None) -> Sums:
        """The divisor is the number of `labels`, unless it is given."""
        rows = labels.new_full((), len(labels))
        return cls(total, rows if divisor is None else divisor, rows)

    def ratio(self) -> Tensor:
        total = self.total.to(widest_float(self.total.device))
        return torch.where(self.rows > 0, total / self.divisor.clamp_min(1), torch.nan)


def aligned(predictions: Array, target: Array, class_dim: int | None) -> tuple[Tensor, Tensor]:
    """`predictions` as (..., scores or labels), and `target` as int64 (...) on their device."""
    values = as_tensor("predictions", predictions).detach()
    labels = integer_target(target, values.device)
    if not values.is_floating_point() and values.shape == labels.shape:
        return values[..., None], labels
    shape = tuple(values.shape)
    fits_dim_1 = class_dim is None and len(shape) > 2 and shape[:1] + shape[2:] == labels.shape
    if class_dim is not None:
        values = values.movedim(class_dim, -1)
    if not shape or values.shape[:-1] != labels.shape:
        raise ValueError(
            f"expected predictions for a target of shape {tuple(labels.shape)}, with scores or ranked labels "
            f"in one more dimension, got {values.dtype} of shape {shape}"
            + (": pass class_dim=1 if the classes lie in dimension 1" if fits_dim_1 else "")
            + (f": {ONE_HOT_REMEDY}" if shape == labels.shape else "")
        )
    if fits_dim_1:
        classes_last("predictions", values, shape[1], None)  # raises, since both dimensions fit
    return values, labels


def ranked(batch: Batch, k: int, num_labels: int | None = None) -> tuple[Tensor, Tensor]:
    """The best k labels, [rows, k], and the true ones, [rows], of the rows that are not ignored.

    Labels lie below `num_labels`, which is more than the classes where inner nodes are allowed.
    """
    predictions, target, taxonomy, ignore_index, class_dim = batch
    num_classes = None if taxonomy is None else taxonomy.num_classes
    if isinstance(predictions, Prediction):
        values, labels = aligned(predictions.labels, target, class_dim)
    else:
        values, labels = aligned(predictions, target, class_dim)
        if not values.is_floating_point():
            _refuse_indicators(values, labels, ignore_index, num_classes, num_labels)
    are_scores = values.is_floating_point()
    if num_classes is None:  # labels alone do not tell how many classes there are
        num_classes = values.shape[-1] if are_scores else torch.iinfo(torch.int64).max
    k, kept = clamp_k(k, num_classes), labels != ignore_index
    if are_scores:
        check_rows("scores", values, num_classes, values.device)
        ranking = _best_labels(values, kept, k)
    elif values.shape[-1] < k:
        raise ValueError(f"expected scores, or at least {k} ranked labels a row, got {values.shape[-1]}")
    else:
        ranking = values[..., :k][kept]
        if ranking.device.type == "cpu" and (ranking == -1).any():
            raise IndexError(
                "label -1 is out of range. In a Prediction it marks an empty place or a group of classes: to "
                "score groups, give the Prediction itself to coverage or hierarchical_f1"
            )
    limit = num_labels or num_classes
    return as_labels(ranking, limit), as_labels(labels[kept], limit)


def _best_labels(scores: Tensor, kept: Tensor, k: int) -> Tensor:
    """Of the `kept` rows. Equal scores rank by label, since `topk`'s order among them varies with k."""
    scores, kept, count = scores[None], kept[None], scores.shape[-1]  # a single row needs an index too
    best, labels = (each[kept] for each in scores.topk(min(k + 1, count)))
    if best.isnan().any():  # which would rank as the greatest score
        raise ValueError("expected scores without NaN, since a row with one predicts no class")
    tied = (best[:, 1:] == best[:, :-1]).any(1).nonzero()[:, 0]
    places, countdown = kept.nonzero()[tied], torch.arange(count, 0, -1, device=scores.device)
    for chunk in row_chunks(len(tied), count):
        rows, least = scores[places[chunk].unbind(1)], best[tied[chunk], k - 1, None]
        chosen = (
            torch.where(rows > least, countdown + count, countdown.where(rows == least, 0)).topk(k).indices
        )
        order = rows.gather(1, chosen).argsort(dim=1, descending=True, stable=True)
        labels[tied[chunk], :k] = chosen.gather(1, order)
    return labels[:, :k]


def _refuse_indicators(
    values: Tensor, labels: Tensor, ignore_index: int, num_classes: int | None, num_labels: int | None
) -> None:
    """Raise for integers with one entry a class, such as one-hot rows, which would pass for labels."""
    kept = labels != ignore_index
    if values.shape[-1] > 1:
        ordered = values[kept].sort(1).values
        if ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:].long() >= 0)).any():
            raise ValueError(
                "expected integer predictions to be ranked labels, but a row repeats one: "
                "if they are scores, votes or one-hot rows, pass them as floats"
            )
    elif labels.dim() > 1 and _could_list_classes(labels, num_classes, num_labels):
        both = torch.stack([values[..., 0][kept], labels[kept]])
        if both.any() and ((both == 0) | (both == 1)).all():
            raise ValueError(
                f"expected labels, got two 0/1 matrices of shape {tuple(labels.shape)}: {ONE_HOT_REMEDY}. "
                "If they do hold the labels 0 and 1, flatten both"
            )


def _could_list_classes(labels: Tensor, num_classes: int | None, num_labels: int | None) -> bool:
    """Whether dimension 1 or the last may have one entry a class, or a node."""
    if labels.dim() == 2 and labels.shape[1] > 1 and num_classes != 2:  # binarizers drop unseen classes
        return True
    if num_classes is None:
        return any(labels.shape[dim] > 1 and bool((labels.sum(dim) == 1).all()) for dim in (1, -1))
    return not {labels.shape[1], labels.shape[-1]}.isdisjoint({num_classes, num_labels})
