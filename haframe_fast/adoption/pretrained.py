"""An adopted Hugging Face model: it computes the whole loss, and saves a plain Linear."""

from __future__ import annotations

import functools
import inspect
import os
import re
import types
from typing import Any

import torch
from torch import Tensor, nn

from .._core.tensors import sum_type
from ..loss import FrameLinear
from ..loss.folding import to_classes, to_features

_PLAIN_KEYS = {"weight": "feature_weight", "bias": "feature_bias"}
_CACHE_NAMES = ("cache", "past_key_values")


class PretrainedHead(FrameLinear):
    """A `FrameLinear` whose `state_dict` also holds the `weight` and `bias` of the plain layer.

    PEFT saves exactly those keys with an adapter, which so loads into a plain model and an adopted one.
    """

    is_main = True  # False for further heads and for PEFT's spare copies, whose options are not used

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        weight = destination[f"{prefix}feature_weight"]
        if not hasattr(weight, "full_tensor") and weight.shape == (self.frame.dim, self.in_features):
            destination.update(_plain_state(self, destination, prefix))  # a shard cannot be folded

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}weight" in state_dict and f"{prefix}feature_weight" not in state_dict:
            for key, values in self.criterion.state_dict(prefix=f"{prefix}criterion.").items():
                state_dict.setdefault(key, values)  # a plain layer's weights fit the frame as it is
        for plain, name in _PLAIN_KEYS.items():
            values = state_dict.pop(prefix + plain, None)
            if values is not None and prefix + name not in state_dict:
                values = values.flatten(1) if values.dim() > 2 else values
                state_dict[prefix + name] = to_features(self.frame, values.to(sum_type(values.dtype)))
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _plain_state(layer: FrameLinear, state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
    """The plain layer's keys, in float32 or wider, so that weights of a half type can be had back."""
    plain = {}
    for key, name in _PLAIN_KEYS.items():
        if (values := state.get(prefix + name)) is not None:
            values = values.full_tensor() if hasattr(values, "full_tensor") else values
            plain[prefix + key] = to_classes(layer.frame, values.detach().to(sum_type(values.dtype)))
    weight = plain[f"{prefix}weight"]
    plain[f"{prefix}weight"] = weight.reshape(*weight.shape, *layer.kernel_size)
    return plain


class Adopted:
    """The first base of an adopted model's class. The second is the model's own class."""

    accepts_loss_kwargs = True  # Trainer then passes the number of labels in all accumulated batches
    _own_class: type

    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        """Save a model that `from_pretrained` opens without this package."""
        save = super().save_pretrained  # type: ignore[misc]
        call = inspect.signature(save).bind(save_directory, *args, **kwargs)
        if not getattr(self, "_hf_peft_config_loaded", False):  # else PEFT picks the keys
            given = call.arguments.get("state_dict")
            # Trainer's checkpoints keep the layer's own keys too, to resume exactly and check the classes.
            is_checkpoint = re.fullmatch(r"checkpoint-\d+", os.path.basename(save_directory)) is not None
            state = dict(self.state_dict() if given is None else given)
            for name, layer in self.named_modules():
                if isinstance(layer, FrameLinear) and f"{name}.feature_weight" in state:
                    plain = _plain_state(layer, state, f"{name}.")
                    if not is_checkpoint:
                        state = {key: value for key, value in state.items() if not key.startswith(f"{name}.")}
                    state.update(plain)
            call.arguments["state_dict"] = state
        return save(*call.args, **call.kwargs)

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._own_class,), self.__getstate__()

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        if _main_layer(self) is None:  # the copy that `fold_frame` makes
            _set_class(self, self._own_class)


def adopt(model: nn.Module) -> None:
    # A class, since PEFT calls `forward` past any hook, and DataParallel's replicas share attributes.
    _set_class(model, _adopted_class(own_class(model)))


def own_class(model: nn.Module) -> type:
    return model._own_class if isinstance(model, Adopted) else type(model)


def _set_class(model: Any, kind: Any) -> None:
    model.__class__ = kind
    if "_old_forward" in vars(model):  # what the hook of accelerate's device map calls
        model._old_forward = types.MethodType(kind.forward, model)


def _blank(kind: type) -> Any:
    return object.__new__(_adopted_class(kind))


@functools.cache
def _adopted_class(kind: Any) -> type:
    """A subclass with the same name and signature, from which transformers reads much."""
    signature = inspect.signature(kind.forward)
    takes_labels = "labels" in signature.parameters
    position = list(signature.parameters).index("labels") - 1 if takes_labels else None

    @functools.wraps(kind.forward)
    def forward(self: Any, *args: Any, num_items_in_batch: Any = None, **kwargs: Any) -> Any:
        for name in _CACHE_NAMES:
            if kwargs.get(name) is not None and name not in signature.parameters:
                _check_takes_cache(self.base_model)
        layer = _main_layer(self)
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
    names = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__", "config_class")}
    names.update(forward=forward, _own_class=kind)
    return type(kind.__name__, (Adopted, kind), names)


def _main_layer(model: nn.Module) -> FrameLinear | None:
    """The layer that `replace_head` returned, which stands before the copy that PEFT may have made of it."""
    layers = [module for module in model.modules() if isinstance(module, FrameLinear)]
    return next(iter([layer for layer in layers if getattr(layer, "is_main", True)] or layers), None)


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
