"""How often answers of one or several nodes are right, and how specific they are."""

from __future__ import annotations

from collections.abc import Iterable

from .._core.blocks import row_chunks
from .._core.scores import Array, check_ignore_index, integer_target, labelled_rows
from .._core.tensors import widest_float
from ..prediction import Calibration, Prediction
from ..prediction.calibration import predict_each, rows_needed
from .curve import Curve, as_curve, specificities
from .inputs import Sums

ACCURACIES = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.925, 0.95, 0.97, 0.98, 0.99)


def coverage(prediction: Prediction, target: Array, *, ignore_index: int = -100) -> float:
    """The share of rows whose answer holds the true class: the accuracy that `calibrate` states.

    Args:
        target: Labels (...) of any nodes. An answer must hold all classes below an ancestor label.

    Example:
        >>> import torch, haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> pets = hf.prediction.back_off(torch.tensor([[0.5, 0.4, 0.1]] * 2).log(), taxonomy, 0.8)
        >>> hf.metrics.coverage(pets, taxonomy.encode(["dog", "oak"]))
        0.5
    """
    _check_prediction(prediction)
    check_ignore_index(ignore_index, prediction.taxonomy.num_classes, prediction.taxonomy.num_nodes)
    labels = integer_target(target, prediction.nodes.device)
    kept = labels != ignore_index
    return float(prediction.holds(labels.where(kept, 0))[kept].cpu().double().mean())


def specificity(prediction: Prediction) -> float:
    """The mean of ``1 - log(classes in the answer) / log(K)``: 0 for the root, and 1 for one class.

    Example:
        >>> import torch, haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak", "tree > fir"])
        >>> hf.metrics.specificity(hf.prediction.top_k(torch.zeros(4), taxonomy, level=1))
        0.5
    """
    _check_prediction(prediction)
    return float(specificities(prediction.sizes, prediction.taxonomy.num_classes).mean())


def calibration_curve(
    calibration: Calibration,
    logits: Array,
    target: Array,
    accuracies: Iterable[float] | None = None,
    *,
    ignore_index: int = -100,
    class_dim: int | None = None,
) -> Curve:
    """For each stated accuracy, the `coverage` and the `specificity` that `calibration` reaches.

    Args:
        logits: (..., K), of other rows than it was calibrated on.
        target: Labels (...) of any nodes.
        accuracies: By default twelve from 0.5 to 0.99, as far as its rows can back them.

    Example:
        >>> import torch, haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> logits, labels = torch.tensor([[2.0, 1.0, -3.0]]).repeat(100, 1), torch.arange(100) % 4 // 3
        >>> calibration = hf.prediction.calibrate(logits, labels, taxonomy)
        >>> hf.metrics.calibration_curve(calibration, logits, labels, [0.7, 0.9]).correctness.tolist()
        [0.75, 1.0]
    """
    if accuracies is None:
        backed = [each for each in ACCURACIES if rows_needed(each) <= len(calibration.scores)]
        accuracies = {*backed, calibration.accuracy}
    stated = sorted(map(float, accuracies))
    if not stated:
        raise ValueError("expected at least one accuracy")
    rows, kept, labels = labelled_rows(logits, target, calibration.taxonomy, ignore_index, class_dim)
    totals = rows.new_zeros(2, len(stated), dtype=widest_float(rows.device))
    for chunk in row_chunks(len(kept), rows.shape[1]):
        for place, answers in enumerate(predict_each(calibration, rows[kept[chunk]], stated, None)):
            totals[0, place] += answers.holds(labels[chunk]).sum()
            totals[1, place] += specificities(answers.sizes, rows.shape[1]).sum()
    return as_curve(stated, Sums.of(totals, labels))


def _check_prediction(prediction: Prediction) -> None:
    if not isinstance(prediction, Prediction):
        raise TypeError(f"expected a Prediction from hf.prediction, got {type(prediction).__name__}")
