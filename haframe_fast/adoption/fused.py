"""`fused_loss`: the layer's fused loss, through a model whose `forward` takes no target."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .._core import private
from ..loss import FrameLinear
from . import peft

# These go through the rest of the model beside the loss. If they arrive unchanged, so would the logits.
_MARKS = (-1.5, 2.25)
_checked: weakref.WeakKeyDictionary[nn.Module, set[bool]] = weakref.WeakKeyDictionary()
_REMEDY = "use layer.loss_from_logits(model(inputs), target)"
_CHANGED = f"the model changes its last layer's logits, which the fused loss misses: {_REMEDY}"


def fused_loss(model: nn.Module, inputs: Any, target: Tensor) -> Tensor:
    """The loss of ``model(inputs)``, from the fused kernels, with no rows x K tensor.

    The target reaches the model's `FrameLinear` inside the model's `forward`, so the model may be
    wrapped by DDP or `torch.compile`. No other thread may call the model meanwhile.

    Args:
        model: A model whose output is that of its one `FrameLinear`, as after `replace_head`.
        inputs: The argument of the model's `forward`.
        target: Integer labels or probabilities.

    Raises:
        ValueError: The model has several heads, or changes the layer's logits.

    Examples:
        >>> import torch, haframe_fast as hf
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
        >>> layer = hf.replace_head(model, hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "oak"]))
        >>> inputs, labels = torch.randn(4, 8), torch.tensor([0, 1, 2, 0])
        >>> loss = hf.fused_loss(model, inputs, labels)
        >>> torch.allclose(loss, layer.loss_from_logits(model(inputs), labels))
        True
    """
    layer = _only_layer(model)
    if isinstance(model, nn.DataParallel):
        raise ValueError(f"DataParallel would not split the target: {_REMEDY}")
    label_shape = target.shape
    if target.is_floating_point():
        label_shape = target.movedim(layer.class_dim or -1, -1).shape[:-1]
    calls: list[None] = []

    def forward(hidden: Tensor) -> Tensor:
        """The loss and the marks, in the place of the logits."""
        calls.append(None)
        pooled = hidden.dim() - 2 if layer.class_dim == 1 and set(hidden.shape[2:]) == {1} else 0
        is_flattened = pooled > 0 and len(label_shape) == 1  # a convolution after the pooling
        loss = type(layer).forward(layer, hidden.flatten(1) if is_flattened else hidden, target).reshape(-1)
        columns = torch.stack([loss, *(torch.full_like(loss, mark) for mark in _MARKS)], 1)
        return columns.reshape(*columns.shape, *(1,) * pooled)

    layer.forward = forward  # type: ignore[method-assign, assignment]
    try:
        output = model(inputs)
    finally:
        del layer.forward
    if len(calls) != 1:
        raise ValueError(f"the model calls its last layer {len(calls)} times, and not once: {_REMEDY}")
    is_same = _has_marks(output)
    if model.training in _checked.setdefault(model, set()):
        private.assert_async(is_same, _CHANGED)  # a learned scale starts at 1
    elif not is_same:  # once, since it waits for the device
        raise ValueError(_CHANGED)
    _checked[model].add(model.training)
    return output.flatten(1)[:, 0].reshape(label_shape if layer.reduction == "none" else ())


def _only_layer(model: nn.Module) -> FrameLinear:
    layers = [
        module
        for name, module in model.named_modules()
        if isinstance(module, FrameLinear) and peft.is_in_use(model, name)
    ]
    if not layers:
        raise ValueError("the model holds no FrameLinear: call replace_head first")
    if len(layers) > 1:
        raise ValueError(f"the model has {len(layers)} heads, and the fused loss serves one: {_REMEDY}")
    return layers[0]


def _has_marks(output: Any) -> Tensor:
    if not isinstance(output, Tensor):
        raise ValueError(
            f"expected a model that gives a tensor of logits, got {type(output).__name__}: for a "
            "Hugging Face model, use model(**batch, labels=target).loss"
        )
    if output.dim() < 2 or output.shape[1:].numel() != 1 + len(_MARKS):
        raise ValueError(_CHANGED)
    columns = output.flatten(1)
    return ((columns[:, 1] == _MARKS[0]) & (columns[:, 2] == _MARKS[1])).all()
