"""PEFT, which keeps a head that it trains as a frozen original and a copy for each adapter."""

from __future__ import annotations

import re
from typing import Any

from torch import nn

from .library import ancestors, comes_from, join

_COPY = re.compile(r"\.(original_module|modules_to_save\.[^.]+)(?=\.|$)")


def base_name(model: Any) -> str:
    """The name of the model that PEFT wraps. Without PEFT, that is the empty name of `model` itself."""
    base = model.get_base_model() if hasattr(type(model), "get_base_model") else model
    return next((name for name, module in model.named_modules() if module is base), "")


def plain_name(name: str) -> str:
    """The name that a layer had before PEFT copied it."""
    return _COPY.sub("", name)


def copies(model: nn.Module, name: str) -> list[str]:
    """The names of all copies of a layer, the one in use first. Without PEFT, that is its own name."""
    plain = plain_name(name)
    names = [
        each
        for each, module in model.named_modules()
        if plain_name(each) == plain and not comes_from(module, "peft")
    ]
    return sorted(names, key=lambda each: not is_in_use(model, each)) or [name]


def is_in_use(model: nn.Module, name: str) -> bool:
    """False for the copies that the model's `forward` passes by."""
    for prefix, module in ancestors(model, name).items():
        if comes_from(module, "peft") and "original_module" in module._modules:
            wrapper: Any = module
            active = [each for each in wrapper.active_adapters if each in wrapper.modules_to_save]
            used = (
                f"modules_to_save.{active[0]}"
                if active and not wrapper.disable_adapters
                else "original_module"
            )
            return f"{name}.".startswith(f"{join(prefix, used)}.")
    return True


def check_is_saved(model: nn.Module, name: str) -> None:
    """An adapter is saved with its own weights and its copies, so any other new head would be lost."""
    for module in ancestors(model, name).values():
        has_adapter = "peft_config" in vars(module) and any(comes_from(m, "peft") for m in module.modules())
        if has_adapter and plain_name(name) == name:
            raise ValueError(
                f"PEFT would neither train nor save a new classifier at {name!r}: list the classifier in the "
                'PEFT config\'s modules_to_save, as task_type="SEQ_CLS" does, and not in its target_modules'
            )
