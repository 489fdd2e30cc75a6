"""Answers that are right as often as stated, by split conformal prediction over nested answers.

A labelled row's *score* is that of the narrowest of its answers that holds the label. A new row gets its
widest answer whose score is at most the ``ceil((n + 1) * accuracy)``-th least of n held-out rows' scores.
Where the rows are exchangeable, its own score is as likely to fall at any of the n + 1 ranks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.blocks import row_chunks
from .._core.checks import as_integer, as_real, classes_back
from .._core.scores import Array, as_tensor, class_scores, labelled_rows
from .._core.tensors import no_autocast, sum_type, widest_float
from ..taxonomy import Taxonomy
from .result import Prediction, of_classes, of_nodes
from .widening import CANDIDATES, widening_answers


@dataclass(frozen=True, eq=False)
class Calibration:
    """What `calibrate` returns. To keep one, store its attributes and pass them back to this class.

    Attributes:
        taxonomy: That of the logits.
        scores: One for each held-out row, as sorted float32. They serve any accuracy, but only this model,
            taxonomy, `max_nodes` and `temperature`.
        accuracy: What `predict` gives by default.
        max_nodes: The most nodes in an answer, or None for a set of classes.
        temperature: What the logits are divided by.

    Example:
        >>> import torch, haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> logits, labels = torch.tensor([[2.0, 1.0, -3.0]]).repeat(100, 1), torch.arange(100) % 4 // 3
        >>> scores = hf.prediction.calibrate(logits, labels, taxonomy).scores
        >>> hf.prediction.Calibration(taxonomy, scores, accuracy=0.7).predict(logits[0]).names
        'cat'
    """

    taxonomy: Taxonomy
    scores: Tensor = field(repr=False)
    accuracy: float = 0.95
    max_nodes: int | None = 1
    temperature: float = 1.0

    def __post_init__(self) -> None:
        scores = as_tensor("scores", self.scores).detach()
        if scores.dtype != torch.float32 or scores.dim() != 1 or scores.isnan().any():
            raise ValueError(
                "expected one float32 score a row, without NaN, "
                f"got {scores.dtype} of shape {tuple(scores.shape)}"
            )
        object.__setattr__(self, "scores", scores.cpu().sort().values)
        _check_settings(self.taxonomy, self.max_nodes, self.temperature)
        bounding_rank(self.accuracy, len(scores))

    def predict(
        self, logits: Array, accuracy: float | None = None, *, class_dim: int | None = None
    ) -> Prediction:
        """For logits (..., K), answers that hold the true class at least `accuracy` of the time.

        A higher accuracy gives each row the same answer or a wider one.

        Returns:
            With ``max_nodes=1``, a node for each row, in shape (...). Else several, (..., n), the most
                probable first, and -1 in the places that a row does not need.

        Example:
            >>> import torch, haframe_fast as hf
            >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
            >>> logits, labels = torch.tensor([[2.0, 1.0, -3.0]]).repeat(100, 1), torch.arange(100) % 4 // 3
            >>> calibration = hf.prediction.calibrate(logits, labels, taxonomy, max_nodes=None)
            >>> calibration.predict(logits[0]).names, calibration.predict(logits[0], accuracy=0.7).names
            (['cat', 'dog'], ['cat'])
        """
        return predict_each(self, logits, [self.accuracy if accuracy is None else accuracy], class_dim)[0]


def calibrate(
    logits: Array,
    labels: Array,
    taxonomy: Taxonomy,
    accuracy: float = 0.95,
    max_nodes: int | None = 1,
    *,
    temperature: float = 1.0,
    ignore_index: int = -100,
    class_dim: int | None = None,
) -> Calibration:
    """Learn from held-out rows how wide answers must be to hold the true class `accuracy` of the time.

    The guarantee is an average over new rows that are like these. It holds for any classifier, however
    wrong its probabilities are, but not for each class or each row.

    Args:
        logits: (..., K), of rows that the classifier was not trained or chosen on.
        labels: Labels (...) of any nodes. An ancestor label counts as right only in an answer that holds
            all classes below it.
        accuracy: Above 0 and below 1. It takes at least ``accuracy / (1 - accuracy)`` rows.
        max_nodes: The most nodes in an answer. With None, an answer is a set of any number of classes.
        temperature: Divides the logits, here and in `predict`. See `fit_temperature`.

    Raises:
        ValueError: where the rows are too few. It gives the number needed.

    Example:
        >>> import torch, haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> logits, labels = torch.tensor([[2.0, 1.0, -3.0]]).repeat(100, 1), torch.arange(100) % 4 // 3
        >>> calibration = hf.prediction.calibrate(logits, labels, taxonomy, accuracy=0.9)
        >>> calibration.predict(logits[0]).names  # a quarter of such rows were dogs
        'pet'
    """
    rows_needed(accuracy)
    scores = conformal_scores(logits, labels, taxonomy, max_nodes, temperature, ignore_index, class_dim)
    return Calibration(taxonomy, scores, accuracy, max_nodes, temperature)


def rows_needed(accuracy: float) -> int:
    """The fewest held-out rows that can back `accuracy`."""
    share = _as_fraction(accuracy)
    return math.ceil(share / (1 - share))


def conformal_scores(
    logits: Array,
    labels: Array,
    taxonomy: Taxonomy,
    max_nodes: int | None,
    temperature: float = 1.0,
    ignore_index: int = -100,
    class_dim: int | None = None,
) -> Tensor:
    """The float32 score of each row that is not ignored. Those of several batches can be joined."""
    _check_settings(taxonomy, max_nodes, temperature)
    rows, kept, known = labelled_rows(logits, labels, taxonomy, ignore_index, class_dim)
    scores = torch.empty(len(kept), dtype=torch.float32, device=rows.device)
    with no_autocast(rows.device):
        for chunk in _chunks(len(kept), rows, taxonomy, max_nodes):
            values, is_sound = _tempered(rows[kept[chunk]], temperature)
            if not is_sound.all():
                raise ValueError(
                    "expected logits without NaN or +inf, and with a finite one in each row, "
                    f"but row {int(kept[chunk][~is_sound][0])} is not so"
                )
            if max_nodes is None:
                scores[chunk] = _set_scores(values, known[chunk], taxonomy)
            else:
                scores[chunk] = _node_scores(values, known[chunk], taxonomy, max_nodes)
    return scores


def predict_each(
    calibration: Calibration, logits: Array, accuracies: Sequence[float], class_dim: int | None
) -> list[Prediction]:
    """`Calibration.predict` at several accuracies, in one pass."""
    taxonomy, max_nodes = calibration.taxonomy, calibration.max_nodes
    bounds = [
        float(calibration.scores[bounding_rank(each, len(calibration.scores)) - 1]) for each in accuracies
    ]
    logits = class_scores("logits", logits, taxonomy.num_classes, class_dim).detach()
    rows = logits.reshape(-1, taxonomy.num_classes)
    chunks = []
    with no_autocast(rows.device):
        for chunk in _chunks(len(rows), rows, taxonomy, max_nodes):
            values, is_sound = _tempered(rows[chunk], calibration.temperature)
            if max_nodes is None:
                answers = _class_sets(values, bounds)
            else:
                answers = _node_sets(values, bounds, taxonomy, max_nodes)
            chunks.append([_in_order(items, chances, is_sound) for items, chances in answers])

    def joined(parts: Sequence[Tensor], filler: int) -> Tensor:
        width = max(part.shape[1] for part in parts) if max_nodes is None else min(max_nodes, rows.shape[1])
        whole = torch.cat([F.pad(part, (0, width - part.shape[1]), value=filler) for part in parts])
        whole = whole.reshape(*logits.shape[:-1], width)
        return whole[..., 0] if max_nodes == 1 else classes_back(whole, class_dim)

    make = of_classes if max_nodes is None else of_nodes
    set_dim = -1 if class_dim is None else class_dim
    predictions = []
    for parts in zip(*chunks):
        items, chances = zip(*parts)
        probabilities = joined(chances, 0).to(sum_type(rows.dtype))
        predictions.append(
            make(joined(items, -1), probabilities, taxonomy, None if max_nodes == 1 else set_dim)
        )
    return predictions


def _as_fraction(accuracy: float) -> Fraction:
    """The decimal that was meant, since 20 * 0.95 must not be rounded up past 19."""
    if not 0 < (value := as_real("accuracy", accuracy)) < 1:
        raise ValueError(f"expected an accuracy above 0 and below 1, such as 0.95, got {accuracy}")
    return Fraction(repr(value))


def bounding_rank(accuracy: float, count: int) -> int:
    """Which of `count` scores, from 1 for the least, bounds the answers."""
    if count < rows_needed(accuracy):
        raise ValueError(
            f"an accuracy of {accuracy} needs at least {rows_needed(accuracy):,} calibration rows, "
            f"got {count:,}"
        )
    return math.ceil((count + 1) * _as_fraction(accuracy))


def _check_settings(taxonomy: Taxonomy, max_nodes: int | None, temperature: float) -> None:
    if not isinstance(taxonomy, Taxonomy):
        raise TypeError(f"expected a Taxonomy, such as frame.taxonomy, got {type(taxonomy).__name__}")
    if max_nodes is not None and as_integer("max_nodes", max_nodes) < 1:
        raise ValueError(f"expected max_nodes of at least 1, or None for a set of classes, got {max_nodes}")
    if max_nodes is not None and not taxonomy.is_tree:
        raise ValueError(
            "distances that no tree gives have no groups: pass max_nodes=None for sets of classes"
        )
    if not 0 < as_real("temperature", temperature) < math.inf:
        raise ValueError(f"expected a finite temperature above 0, got {temperature}")


def _chunks(count: int, rows: Tensor, taxonomy: Taxonomy, max_nodes: int | None) -> list[slice]:
    if max_nodes is None:
        return row_chunks(count, taxonomy.num_classes)
    tables = taxonomy._node_tables(rows.device)
    return row_chunks(count, max(tables.width, min(CANDIDATES, tables.num_nodes) ** 2))


def _tempered(rows: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The logits over the temperature, and which rows give probabilities. The others become 0."""
    values = rows.to(widest_float(rows.device)) / temperature
    is_sound = values.amax(1).isfinite()
    return values.masked_fill_(~is_sound[:, None], 0), is_sound


def _class_scores(logits: Tensor) -> Tensor:
    """Minus the log-probability (Sadinle et al., 2019), but the best class is in every set."""
    return (-logits.log_softmax(1)).float().scatter_(1, logits.argmax(1, keepdim=True), -torch.inf)


def _set_scores(logits: Tensor, labels: Tensor, taxonomy: Taxonomy) -> Tensor:
    each, is_group = _class_scores(logits), labels >= taxonomy.num_classes
    scores = each.gather(1, labels.masked_fill(is_group, 0)[:, None])[:, 0]
    if is_group.any():
        scores[is_group] = each[is_group].where(taxonomy.class_mask(labels[is_group]), -torch.inf).amax(1)
    return scores


def _node_scores(logits: Tensor, labels: Tensor, taxonomy: Taxonomy, max_nodes: int) -> Tensor:
    tables = taxonomy._node_tables(logits.device)
    found = torch.empty(len(labels), dtype=torch.float32, device=logits.device)
    waiting = torch.arange(len(labels), device=logits.device)
    for scores, nodes in widening_answers(logits, tables, max_nodes):
        found[waiting] = scores[waiting]
        waiting = waiting[~tables.covers(nodes[waiting], labels[waiting])]
        if not len(waiting):
            break
    return found


def _class_sets(logits: Tensor, bounds: list[float]) -> list[tuple[Tensor, Tensor]]:
    """For each bound, the labels of each row's set, with -1 in the empty places, and their probabilities."""
    scores, probabilities = _class_scores(logits), logits.softmax(1)
    answers = []
    for bound in bounds:
        width = int((scores <= bound).sum(1).max()) if len(scores) else 1
        least, labels = scores.topk(width, largest=False)
        answers.append((labels.where(least <= bound, -1), probabilities.gather(1, labels)))
    return answers


def _node_sets(
    logits: Tensor, bounds: list[float], taxonomy: Taxonomy, max_nodes: int
) -> list[tuple[Tensor, Tensor]]:
    """As `_class_sets`, with nodes."""
    tables = taxonomy._node_tables(logits.device)
    steps = widening_answers(logits, tables, max_nodes)
    answers = [next(steps)[1]] * len(bounds)
    for scores, nodes in steps:
        if (scores > max(bounds)).all():
            break
        answers = [nodes.where(scores[:, None] <= bound, old) for bound, old in zip(bounds, answers)]
    probabilities = tables.probabilities(logits).T
    return [(nodes, probabilities.gather(1, nodes.clamp_min(0))) for nodes in answers]


def _in_order(items: Tensor, probabilities: Tensor, is_sound: Tensor) -> tuple[Tensor, Tensor]:
    """The most probable first. A row that is not sound has nothing to predict."""
    probabilities, order = probabilities.where(items >= 0, -1).sort(dim=1, descending=True, stable=True)
    is_sound = is_sound[:, None]
    return items.gather(1, order).where(is_sound, -1), probabilities.clamp_min(0).where(is_sound, torch.nan)
