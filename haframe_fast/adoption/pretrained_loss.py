"""The `forward` of an adopted Hugging Face model, which gives the whole loss."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._core.tensors import sum_type
from ..loss import FrameLinear

_CACHE_NAMES = ("cache", "past_key_values")


def forward_with_loss(kind: Any) -> Callable[..., Any]:
    """A `forward` that calls that of the class `kind` without the labels, and adds the loss of its logits."""
    signature = inspect.signature(kind.forward)
    takes_labels = "labels" in signature.parameters
    position = list(signature.parameters).index("labels") - 1 if takes_labels else None

    @functools.wraps(kind.forward)
    def forward(self: Any, *args: Any, num_items_in_batch: Any = None, **kwargs: Any) -> Any:
        for name in _CACHE_NAMES:
            if kwargs.get(name) is not None and name not in signature.parameters:
                _check_takes_cache(self.base_model)
        layer = main_layer(self)
        if layer is None:
            return kind.forward(self, *args, **kwargs)
        labels = kwargs.pop("labels", None)
        if position is not None and position < len(args):
            labels, args = args[position], (*args[:position], None, *args[position + 1 :])
        elif takes_labels:
            kwargs["labels"] = None
        if labels is None and num_items_in_batch is not None:
            raise ValueError(
                "Trainer kept the labels back to compute a loss of its own, which lacks the cosine term. "
                "In place of label_smoothing_factor, give label_smoothing= to replace_head. For a "
                "compute_loss_func, set model.accepts_loss_kwargs = False"
            )
        output = kind.forward(self, *args, **kwargs)
        return output if labels is None else _with_loss(output, layer, labels, num_items_in_batch)

    if kind.__module__.startswith("transformers."):
        # Trainer keeps the columns that the signature names. PEFT's prefix tuning computes a loss of its own
        # unless it finds the cache there, which these models hand on to their backbone.
        missing = [name for name in ("labels", *_CACHE_NAMES) if name not in signature.parameters]
        added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in missing]
        parameters = sorted([*signature.parameters.values(), *added], key=lambda each: each.kind)
        forward.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return forward


def main_layer(model: nn.Module) -> FrameLinear | None:
    """The layer that `replace_head` returned, which stands before the copy that PEFT may have made of it."""
    layers = [module for module in model.modules() if isinstance(module, FrameLinear)]
    first = layers[0] if layers else None
    return next((layer for layer in layers if getattr(layer, "is_main", True)), first)


def _check_takes_cache(backbone: nn.Module) -> None:
    if inspect.signature(backbone.forward).parameters.keys().isdisjoint(_CACHE_NAMES):
        raise ValueError(f"{type(backbone).__name__} takes no cache, which prefix tuning needs")


def _with_loss(output: Any, layer: FrameLinear, labels: Tensor, count: Any) -> Any:
    """Put the loss before the other outputs, as the model would have."""
    if isinstance(output, dict):
        if "logits" not in output:
            raise ValueError(f"the loss needs an output named logits, but the model gives {list(output)}")
        rest = {key: value for key, value in output.items() if key != "loss"}
        kind: Any = type(output)
        while "loss" not in getattr(kind, "__dataclass_fields__", ["loss"]):
            kind = kind.__base__  # ModelOutput itself takes any field
        return kind(loss=_loss(layer, output["logits"], labels, count), **rest)
    values = [output] if isinstance(output, Tensor) else [each for each in output if each is not None]
    return (_loss(layer, values[0], labels, count), *values)


def _loss(layer: FrameLinear, logits: Tensor, labels: Tensor, count: Any) -> Tensor:
    """`count` is Trainer's number of entries other than -100, in all labels of an optimiser step."""
    labels, entries_per_row = labels.to(logits.device), 1
    if labels.shape == logits.shape:
        labels, entries_per_row = labels.to(sum_type(logits.dtype)), logits.shape[-1]
        if ((labels.sum(-1) - 1).abs() > 0.01).any():
            raise ValueError(
                "labels with a value for each class are read as probabilities, but a row of these does not "
                "add up to 1: the loss is for one class a row, and not for several labels"
            )
    elif labels.numel() == logits.shape[:-1].numel():
        labels = labels.reshape(logits.shape[:-1])
    if count is None:
        return layer.loss_from_logits(logits, labels)
    if layer.ignore_index != -100:
        raise ValueError(
            f"Trainer counts all labels but -100, so ignore_index cannot be {layer.ignore_index}"
        )
    count = torch.as_tensor(count, device=logits.device).reshape(())
    return layer.loss_from_logits(logits, labels, reduction="sum") * entries_per_row / count
