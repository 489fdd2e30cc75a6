"""The loss of logits: that of the features which give them."""

from __future__ import annotations

from typing import cast

from torch import Tensor

from .._core.tensors import FLOAT_TYPES, sum_type
from .functional import evaluate
from .module import FixedFrameLoss


def loss_from_logits(
    criterion: FixedFrameLoss, logits: Tensor, target: Tensor, reduction: str | None
) -> Tensor:
    frame, options = criterion.frame, criterion.options
    rank = frame.num_classes - 1 if frame.method == "etf" else frame.num_classes
    if frame.dim > rank and criterion.alpha > 0:
        raise ValueError(
            f"the cosine term needs the length of all {frame.dim} features, and the logits show only "
            f"{rank} directions: call layer(hidden, target), build the frame with dim={rank}, or set alpha=0"
        )
    if reduction is not None:
        options = options._replace(reduction=reduction).checked()
    if isinstance(logits, Tensor) and logits.dtype in FLOAT_TYPES:
        logits = logits.to(sum_type(logits.dtype))  # features in a half type would round the logits again
        if logits.dim() <= 2:  # as when a model flattens a 1 x 1 convolution's output
            options = options._replace(class_dim=None)
    features = frame.inverse(logits, class_dim=options.class_dim)
    given, device = criterion._given(features, target)
    return cast(Tensor, evaluate(features, given._replace(options=options), device, False))
