"""A narrow head's first weights, from the class means: a classifier that few rows are enough for."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.blocks import row_chunks
from ..frame import Frame
from ..heads import NarrowHead
from .examples import Examples

PRIOR_ROWS = 2  # a dimension: the covariance is pooled with so many rows of an isotropic one
TRIAL_ROWS = 256


@torch.no_grad()
def start_from_means(head: NarrowHead, examples: Examples, frame: Frame | None) -> None:
    """Make `head` classify by whitened class means: through `frame`, or with none, by its own output."""
    features, count = examples.features, head.out_features if frame is None else frame.num_classes
    hidden = torch.empty(len(features), head.width)
    for chunk in row_chunks(*features.shape):
        hidden[chunk] = head.projection(features[chunk].float())
    variance, mean = torch.var_mean(hidden, 0, correction=0)
    if not variance.isfinite().all():
        raise ValueError("the features' variance is not finite in float32: scale them down")
    hidden.sub_(mean).div_((variance + head.norm.eps).sqrt())
    head.norm.load_state_dict({"running_mean": mean, "running_var": variance}, strict=False)
    for block in head.blocks:  # with its last BatchNorm's scale at 0, a block passes its input on
        block.get_parameter("4.weight").zero_()

    rows = Examples(hidden, examples.labels).of_classes(count)
    classifier = _classifiers(rows, count)[_better_form(rows, count)]
    if frame is not None:
        classifier = frame.inverse(classifier.to(frame.device)).cpu()
    head.output.load_state_dict({"weight": classifier[:-1].T, "bias": classifier[-1]})


def _classifiers(rows: Examples, count: int) -> list[Tensor]:
    """Two forms, each [width + 1, classes] with the bias last.

    One scores a row along each whitened mean's direction, which suits embeddings, where a mean's length
    is mostly noise. The other is linear discriminant analysis, which suits a few measured quantities.
    """
    (hidden, labels), width = rows, rows.features.shape[1]
    sizes = torch.bincount(labels, minlength=count)
    means = hidden.new_zeros(count, width).index_add_(0, labels, hidden) / sizes.clamp_min(1)[:, None]
    scatter = hidden.new_zeros(width, width, dtype=torch.float64)
    for chunk in row_chunks(len(labels), width):
        residuals = hidden[chunk] - means[labels[chunk]]
        scatter += residuals.T @ residuals
    freedom, prior = len(labels) - int(sizes.count_nonzero()), PRIOR_ROWS * width
    variance = (scatter.diagonal().mean() + 1) / (freedom + 1)
    scatter.diagonal().add_(prior * variance)
    weight = torch.linalg.solve(scatter / (freedom + prior), means.T.double()).float()
    squares = (weight * means.T).sum(0)
    bias = (sizes + 0.5).log() - squares / 2
    return [
        torch.vstack([weight / squares.clamp_min(1e-12).sqrt(), torch.zeros(count)]),
        torch.vstack([weight, bias - bias.mean()]),
    ]


def _better_form(rows: Examples, count: int) -> int:
    """The one of `_classifiers` with less cross-entropy on rows that it has not seen."""
    if len(rows.labels) < 5:
        return 0
    kept, held = rows.split(min(0.2, TRIAL_ROWS / len(rows.labels)))
    held = held.take(torch.isin(held.labels, kept.labels))
    chunks = [held.take(chunk) for chunk in row_chunks(len(held.labels), count)]
    losses = [
        sum(float(F.cross_entropy(x @ form[:-1] + form[-1], y, reduction="sum")) for x, y in chunks)
        for form in _classifiers(kept, count)
    ]
    return int(losses[1] < losses[0])
