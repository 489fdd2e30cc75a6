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


def plain_layer(layer: Any) -> nn.Module:
    """A `FrameLinear` as a Linear, or as the 1 x 1 convolution that it replaced."""
    linear = layer.to_linear()
    if not layer.kernel_size or layer.class_dim != 1:
        return linear
    kind = CONVOLUTIONS[len(layer.kernel_size) - 1]
    empty = kind(layer.in_features, layer.out_features, 1, device="meta")
    return with_parameters(empty, linear.weight.reshape(empty.weight.shape), linear.bias)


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


def class_dim_of(linear: Any) -> int:
    """Where a Linear or 1 x 1 convolution has its classes. A module with other logits is an error."""
    if not (isinstance(linear, nn.Linear) or (isinstance(linear, CONVOLUTIONS) and is_pointwise(linear))):
        raise TypeError(f"expected a Linear or a 1 x 1 convolution, got {linear!r:.100}")
    if not has_plain_logits(linear):
        raise TypeError(
            f"the logits of this {type(linear).__name__} are not those of its weight and bias, so a "
            "FrameLinear cannot take it over: make a new one with FrameLinear(in_features, frame)"
        )
    return getattr(linear, "class_dim", -1) if isinstance(linear, nn.Linear) else 1


@torch.no_grad()
def has_plain_logits(linear: Any) -> bool:
    """False for a subclass whose logits its weight and bias do not give, such as a cosine classifier."""
    weight = linear.weight
    if type(linear) in (nn.Linear, MovedLinear, *CONVOLUTIONS) or weight.is_meta:
        return True
    probe = torch.arange(weight.shape[1], device=weight.device).cos().to(weight.dtype)
    with no_autocast(weight.device):
        logits = linear.forward(probe.view(1, *weight.shape[1:])).flatten()
        plain = F.linear(probe, weight.flatten(1), linear.bias)
    return logits.shape == plain.shape and not (logits - plain).norm() > 0.02 * plain.norm()


def is_pointwise(convolution: Any) -> bool:
    """Whether it is a Linear along dimension 1."""
    padding = () if isinstance(convolution.padding, str) else convolution.padding
    return {*convolution.kernel_size, *convolution.stride, convolution.groups} == {1} and not any(padding)


def fold(frame: Frame, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The weight and bias that give the logits of the features that these give."""
    return to_classes(frame, weight), None if bias is None else to_classes(frame, bias)


def unfold(frame: Frame, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The inverse of `fold`, but for a shift of all logits, which a simplex drops."""
    return to_features(frame, weight), None if bias is None else to_features(frame, bias)


def to_classes(frame: Frame, values: Tensor) -> Tensor:
    """From a weight or bias with one row for each feature, that with one for each class."""
    if len(values) != frame.dim:
        raise ValueError(f"expected a model with the frame's {frame.dim} features, got {len(values)}")
    if values.is_meta:
        return values.new_empty(frame.num_classes, *values.shape[1:])
    device, dtype = frame.device_for(values), sum_type(values.dtype)
    # Not `frame(rows)`, which would take these weights for features and logits.
    return map_columns(
        lambda rows: frame._product(rows.to(device, dtype), False, "auto"), values, frame.num_classes
    )


def to_features(frame: Frame, values: Tensor, *, keep_shift: bool = False) -> Tensor:
    """The inverse of `to_classes`. It raises an error where the result would not give `values` back."""
    if len(values) != frame.num_classes:
        raise ValueError(f"expected a layer with the frame's {frame.num_classes} classes, got {len(values)}")
    if values.is_meta:
        return values.new_empty(frame.dim, *values.shape[1:])
    if not values.isfinite().all():
        raise ValueError(
            "expected a finite weight and bias, since a frame mixes the classes: mask the logits instead"
        )
    device = frame.device_for(values)
    features = map_columns(
        lambda rows: frame.inverse(rows.to(device, widest_float(device))), values, frame.dim
    )
    _check_logits(frame, features, values, keep_shift)
    return features


@torch.no_grad()
def _check_logits(frame: Frame, features: Tensor, logits: Tensor, keep_shift: bool) -> None:
    """Compare the two weights on one input."""
    dtype = sum_type(logits.dtype)
    probe = torch.arange(logits[0].numel(), dtype=dtype, device=logits.device).cos()
    with no_autocast(logits.device):
        wanted, given = (values.reshape(len(values), -1).to(dtype) @ probe for values in (logits, features))
    errors = to_classes(frame, given) - wanted
    if not keep_shift:
        errors -= errors.mean()
    # Each class is held to its own size or a typical one, so that one huge value excuses no other's error.
    typical = torch.maximum(wanted.abs().median(), wanted.square().mean().sqrt().clamp(1e-30, 1))
    error = float((errors / torch.maximum(wanted.abs(), typical)).square().mean().sqrt())
    if error <= max(1e-3, 8 * torch.finfo(logits.dtype).eps):
        return
    if frame.method == "etf":
        cause = "a simplex's logits add up to 0: subtract the mean over the classes"
    elif frame.dim < frame.num_classes - 1:
        cause = f"its {frame.dim} features are too few for {frame.num_classes} classes"
    elif wanted.abs().max() > 100 * typical:
        cause = f"a few classes' values are too large beside the others' for {logits.dtype}"
    else:
        cause = f"its class vectors are too alike for {logits.dtype}: raise gamma, or use a wider type"
    raise ValueError(f"through this frame the logits would change by {error:.1%}, since {cause}")
