"""A narrow head's first weights, from the class means: a classifier that few rows are enough for."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.blocks import row_chunks
from ..frame import Frame
from ..heads import Head, NarrowHead
from .examples import Examples

PRIOR_ROWS = 2  # a dimension: the covariance is pooled with so many rows of an isotropic one
TRIAL_ROWS = 256


class Forms(NamedTuple):
    """Two classifiers, each [width + 1, classes] with the bias last."""

    direction: Tensor  # along each whitened mean: for embeddings, where a mean's length is mostly noise
    discriminant: Tensor  # linear discriminant analysis: for a few measured quantities


@torch.no_grad()
def start_from_means(
    head: NarrowHead, examples: Examples, scale: Tensor, frame: Frame | None, discriminant: bool
) -> None:
    """Make `head` classify by whitened class means: through `frame`, or with none, by its own output."""
    count = head.out_features if frame is None else frame.num_classes
    rows = normalized(head, examples, scale).of_classes(count)
    for block in head.blocks:  # with its last BatchNorm's scale at 0, a block passes its input on
        block.get_parameter("4.weight").zero_()
    forms = _forms(rows, count)
    classifier = forms.discriminant if discriminant else forms.direction
    if frame is not None:
        classifier = frame.inverse(classifier.to(frame.device)).cpu()
    head.output.load_state_dict({"weight": classifier[:-1].T, "bias": classifier[-1]})


@torch.no_grad()
def discriminant_is_better(head: NarrowHead, examples: Examples, scale: Tensor, count: int) -> bool:
    """Whether that one of the `Forms` has less cross-entropy, on rows that it has not seen."""
    rows = normalized(head, examples, scale).of_classes(count)
    if len(rows.labels) < 5:
        return False
    kept, held = rows.split(min(0.2, TRIAL_ROWS / len(rows.labels)))
    held = held.take(torch.isin(held.labels, kept.labels))

    def loss(form: Tensor) -> float:
        total, shares = 0.0, held.shares()
        for chunk in row_chunks(len(held.labels), count):
            logits = held.features[chunk] @ form[:-1] + form[-1]
            total += float(F.cross_entropy(logits, held.labels[chunk], reduction="none") @ shares[chunk])
        return total

    forms = _forms(kept, count)
    return loss(forms.discriminant) < loss(forms.direction)


@torch.no_grad()
def normalized(head: Head, examples: Examples, scale: Tensor) -> Examples:
    """Set the head's BatchNorm to the rows' statistics, and give the rows as it then leaves them."""
    hidden = torch.empty(len(examples.features), head.width)
    for chunk in row_chunks(*examples.features.shape):
        hidden[chunk] = head.projection(examples.features[chunk].float() * scale)
    variance, mean = torch.var_mean(hidden, 0, correction=0)
    if not variance.isfinite().all():
        raise ValueError("the features' variance is not finite in float32: scale them down")
    head.norm.load_state_dict({"running_mean": mean, "running_var": variance}, strict=False)
    return examples._replace(features=hidden.sub_(mean).div_((variance + head.norm.eps).sqrt()))


def _forms(rows: Examples, count: int) -> Forms:
    hidden, labels, shares, width = rows.features, rows.labels, rows.shares(), rows.features.shape[1]
    sizes = hidden.new_zeros(count).index_add_(0, labels, shares)
    means = hidden.new_zeros(count, width)
    scatter = hidden.new_zeros(width, width, dtype=torch.float64)
    chunks = row_chunks(len(labels), width)
    for chunk in chunks:
        means.index_add_(0, labels[chunk], hidden[chunk] * shares[chunk, None])
    means /= sizes.where(sizes > 0, 1)[:, None]
    for chunk in chunks:
        residuals = (hidden[chunk] - means[labels[chunk]]) * shares[chunk, None].sqrt()
        scatter += residuals.T @ residuals
    freedom, prior = len(labels) - int(sizes.count_nonzero()), PRIOR_ROWS * width
    variance = (scatter.diagonal().mean() + 1) / (freedom + 1)
    scatter.diagonal().add_(prior * variance)
    weight = torch.linalg.solve(scatter / (freedom + prior), means.T.double()).float()
    squares = (weight * means.T).sum(0)
    bias = (sizes + 0.5).log() - squares / 2
    return Forms(
        direction=torch.vstack([weight / squares.clamp_min(1e-12).sqrt(), torch.zeros(count)]),
        discriminant=torch.vstack([weight, bias - bias.mean()]),
    )
