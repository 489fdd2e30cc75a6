"""A last layer's weights in two spaces: one row for each feature of a frame, or one for each class."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.blocks import row_chunks
from .._core.tensors import no_autocast, sum_type, widest_float
from ..frame import Frame

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class MovedLinear(nn.Linear):
    """A Linear along `class_dim`, in place of the last dimension."""

    class_dim: int

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input.movedim(self.class_dim, -1), self.weight, self.bias).movedim(-1, self.class_dim)


def plain_linear(weight: Tensor, bias: Tensor | None, class_dim: int | None = None) -> nn.Linear:
    """A Linear whose parameters are these tensors."""
    kind = nn.Linear if class_dim in (None, -1) else MovedLinear
    linear = kind(weight.shape[1], len(weight), bias=False, device="meta")
    if class_dim is not None and isinstance(linear, MovedLinear):
        linear.class_dim = class_dim
    return with_parameters(linear, weight, bias)


def with_parameters(module: Any, weight: Tensor, bias: Tensor | None) -> Any:
    module.weight, module.bias = nn.Parameter(weight), None if bias is None else nn.Parameter(bias)
    return module


@torch.no_grad()
def map_columns(function: Callable[[Tensor], Tensor], values: Tensor, size: int) -> Tensor:
    """Apply `function`, which makes rows of `size` values, along the first dimension of a weight or bias."""
    columns = values.reshape(len(values), -1).T
    result = values.new_empty(size, len(columns))
    with no_autocast(values.device):
        for chunk in row_chunks(len(columns), max(size, len(values)), 2**22):
            result[:, chunk] = function(columns[chunk]).T
    return result.reshape(size, *values.shape[1:])


def fold(frame: Frame, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The weight and bias that give the logits of the features that these give."""
    if len(weight) != frame.dim:
        raise ValueError(f"expected a model with the frame's {frame.dim} features, got {len(weight)}")

    def to_classes(values: Tensor) -> Tensor:
        dtype = sum_type(values.dtype)
        return map_columns(lambda rows: frame(rows.to(frame.device, dtype)), values, frame.num_classes)

    return to_classes(weight), None if bias is None else to_classes(bias)


def unfold(frame: Frame, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The inverse of `fold`."""
    if len(weight) != frame.num_classes:
        raise ValueError(f"expected a layer with the frame's {frame.num_classes} classes, got {len(weight)}")

    def to_features(values: Tensor) -> Tensor:
        dtype = widest_float(frame.device)
        features = map_columns(lambda rows: frame.inverse(rows.to(frame.device, dtype)), values, frame.dim)
        _check_logits(frame, features, values)
        return features

    return to_features(weight), None if bias is None else to_features(bias)


@torch.no_grad()
def _check_logits(frame: Frame, features: Tensor, logits: Tensor) -> None:
    """Compare the two weights on one input. A shift of all logits, which a simplex drops, is no loss."""
    if logits.is_meta:
        return
    dtype = sum_type(logits.dtype)
    probe = torch.arange(logits[0].numel(), dtype=dtype, device=logits.device).cos()
    with no_autocast(logits.device):
        wanted, given = (values.reshape(len(values), -1).to(dtype) @ probe for values in (logits, features))
        error = (frame(given.to(frame.device)).to(wanted) - wanted).std() / wanted.square().mean().sqrt()
    if error > max(1e-3, 8 * torch.finfo(logits.dtype).eps):
        cause = (
            f"its {frame.dim} features are too few for {frame.num_classes} classes"
            if frame.dim < frame.num_classes - 1
            else f"its class vectors are too alike for {logits.dtype}: raise gamma, or use a wider type"
        )
        raise ValueError(f"through this frame the logits would change by {float(error):.1%}, since {cause}")
