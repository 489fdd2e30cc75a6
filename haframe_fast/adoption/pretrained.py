"""The class of an adopted Hugging Face model, and how it saves a plain Linear."""

from __future__ import annotations

import functools
import inspect
import os
import re
import types
from typing import Any

from torch import Tensor, nn

from .._core.tensors import sum_type
from ..loss import FrameLinear
from ..loss.folding import to_classes, to_features
from .library import in_label_order
from .pretrained_loss import forward_with_loss, main_layer

_PLAIN_KEYS = {"weight": "feature_weight", "bias": "feature_bias"}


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

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **named: Any
    ) -> None:
        if f"{prefix}weight" in state_dict and f"{prefix}feature_weight" not in state_dict:
            for key, values in self.criterion.state_dict(prefix=f"{prefix}criterion.").items():
                state_dict.setdefault(key, values)  # a plain layer's weights fit the frame as it is
        for plain, name in _PLAIN_KEYS.items():
            values = state_dict.pop(prefix + plain, None)
            if values is not None and prefix + name not in state_dict:
                values = values.flatten(1) if values.dim() > 2 else values
                state_dict[prefix + name] = to_features(self.frame, values.to(sum_type(values.dtype)))
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)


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
        _check_class_names(self)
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
        if main_layer(self) is None:  # the copy that `fold_frame` makes
            _set_class(self, self._own_class)


def _check_class_names(model: Any) -> None:
    """The config may rename the classes, but it is stale if it has other places for them."""
    if (layer := main_layer(model)) is None:
        return
    stated, names = in_label_order(model.config.id2label), [str(name) for name in layer.frame.classes]
    own = set(names)
    if len(stated) != len(names) or any(one != other and one in own for one, other in zip(stated, names)):
        raise ValueError(
            f"the config's labels, {stated[:3]} and so on, are not those of the model's layer, {names[:3]}: "
            "change a model's classes with replace_head(model, frame)"
        )


def adopt(model: nn.Module) -> None:
    # A class, since PEFT calls `forward` past any hook, and DataParallel's replicas share attributes.
    _set_class(model, _adopted_class(own_class(model)))


def own_class(model: nn.Module) -> Any:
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
    names = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__", "config_class")}
    names.update(forward=forward_with_loss(kind), _own_class=kind)
    return type(kind.__name__, (Adopted, kind), names)
