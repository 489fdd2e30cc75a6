"""Hugging Face's models, whose config sets the number of classes."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch
from torch import nn

from .library import LAYERS, Library, comes_from, in_label_order
from .peft import plain_name
from .pretrained import PretrainedHead, adopt, own_class


class Transformers(Library):
    layer_type = PretrainedHead

    def recognises(self, model: nn.Module) -> bool:
        return any(
            kind.__name__ == "PreTrainedModel" and kind.__module__.startswith("transformers.")
            for kind in type(model).__mro__
        )

    def heads(self, model: Any, num_classes: int) -> list[str]:
        _check_is_classifier(model)
        heads = _rebuilt_heads(model, num_classes)
        modules = {plain_name(name): module for name, module in model.named_modules()}
        for name in heads:
            if name not in modules or not (
                isinstance(modules[name], LAYERS) or comes_from(modules[name], "peft")
            ):
                raise ValueError(
                    f"with {num_classes:,} labels a {type(model).__name__} has a Linear at {name!r}, and "
                    f"this one has none: load it with num_labels={num_classes}, and leave its head as it is"
                )
        return list(heads)

    def lacks_heads(self, model: Any) -> bool:
        return model.config.num_labels == 0

    def add_heads(self, model: Any, num_classes: int) -> None:
        _check_is_classifier(model)
        for name, head in _rebuilt_heads(model, num_classes).items():
            model.set_submodule(name, head.to_empty(device=model.device).to(model.dtype))

    def class_names(self, model: Any) -> list[str] | None:
        return in_label_order(model.config.id2label or {})

    def update(self, model: Any, names: list[str]) -> None:
        # Models that were built from one config share it, and so do a model's parts.
        copied: dict[int, Any] = {}
        copy.deepcopy(model.config, copied)
        for module in model.modules():
            if id(vars(module).get("config")) in copied:
                module.config = copied[id(module.config)]
        _set_classes(model.config, names)
        model.config.problem_type = "single_label_classification"
        adopt(model)


def _check_is_classifier(model: Any) -> None:
    name = type(model).__name__
    tasks = [
        kind.__name__
        for kind in type(model).__mro__
        if kind.__module__.startswith("transformers.models.")
        and not kind.__name__.endswith("PreTrainedModel")
    ]
    if (tasks or model.can_generate()) and not any("Classif" in each for each in [name, *tasks]):
        raise ValueError(
            f"{name} is no classification model: load the weights with a class such as "
            "AutoModelForSequenceClassification, or if it is a backbone, choose your own head with name="
        )
    if "target_values" in inspect.signature(own_class(model).forward).parameters:
        raise ValueError(f"{name} computes its loss from target_values, and not from labels")
    if model.config.problem_type not in (None, "single_label_classification"):
        raise ValueError(
            f"the model's config has problem_type={model.config.problem_type!r}, but the loss is for one "
            "class a row: set model.config.problem_type = None if that is your task"
        )
    if "forward" in vars(model) and "_old_forward" not in vars(model) and own_class(model) is type(model):
        raise ValueError(
            f"the forward of this {name} was patched, as Trainer does for mixed precision, and would pass "
            "the loss by: call replace_head first"
        )


def _set_classes(config: Any, names: list[str]) -> None:
    config.num_labels = len(names)  # a few configs store it
    config.id2label = dict(enumerate(names))
    config.label2id = {name: label for label, name in enumerate(names)}


def _rebuilt_heads(model: Any, num_classes: int) -> dict[str, nn.Module]:
    """The layers whose size `from_pretrained` will take from the number of labels, on the meta device."""
    try:
        wanted, other = (_rebuilt_layers(model, count) for count in (num_classes, num_classes + 1))
    except Exception:  # a class of the user's may need more than a config
        return {}
    return {
        name: layer
        for name, layer in wanted.items()
        if len(layer.weight) == num_classes and (name not in other or len(other[name].weight) != num_classes)
    }


def _rebuilt_layers(model: Any, num_classes: int) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    _set_classes(config, [str(label) for label in range(num_classes)])
    with torch.device("meta"):
        rebuilt = own_class(model)(config)
    return {name: module for name, module in rebuilt.named_modules() if isinstance(module, LAYERS)}
