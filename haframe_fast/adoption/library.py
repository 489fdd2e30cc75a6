"""What `replace_head` must know of a model library, and the helpers that find layers by name."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..loss import FrameLinear
from ..loss.folding import CONVOLUTIONS

LAYERS = (nn.Linear, FrameLinear, *CONVOLUTIONS)


class Library:
    """The conventions of one library's models."""

    layer_type = FrameLinear

    def recognises(self, model: nn.Module) -> bool:
        raise NotImplementedError

    def heads(self, model: Any, num_classes: int) -> list[str]:
        """The names of the layers that have an output for each class, the main one first.

        The list is empty where the library cannot tell. A model that cannot be served raises ValueError.
        """
        raise NotImplementedError

    def lacks_heads(self, model: Any) -> bool:
        """Whether the model was built without classes."""
        return False

    def add_heads(self, model: Any, num_classes: int) -> None:
        """Give plain heads to a model that lacks them."""
        raise NotImplementedError

    def class_names(self, model: Any) -> list[str] | None:
        """What the model says that its outputs mean, in label order."""
        return None

    def update(self, model: Any, names: list[str]) -> None:
        """Tell a model whose heads were replaced of its new classes."""


def comes_from(module: nn.Module, package: str) -> bool:
    """Whether the module's own class is defined in `package`."""
    return f"{type(module).__module__}.".startswith(f"{package}.")


def in_label_order(names: dict[Any, Any]) -> list[str]:
    """From names by label. JSON turns the labels into text."""
    return [str(names.get(label, names.get(str(label)))) for label in range(len(names))]


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def ancestors(model: nn.Module, name: str) -> dict[str, nn.Module]:
    """The modules around the one of this name, by their own names, from `model` inwards."""
    parts = name.split(".")
    prefixes = [".".join(parts[:depth]) for depth in range(len(parts))]
    return {prefix: model.get_submodule(prefix) for prefix in prefixes}


def last_layer(model: nn.Module, name: str) -> str:
    """The name of the last Linear or convolution inside the module of this name, or else that name."""
    inside = model.get_submodule(name).named_modules(prefix=name)
    names = [inner for inner, module in inside if isinstance(module, LAYERS)]
    return names[-1] if names else name


def auxiliary_heads(model: nn.Module) -> list[str]:
    """The side classifiers of models such as Inception, which must have the main one's classes."""
    names = [last_layer(model, name) for name, _ in model.named_children() if name.lower().startswith("aux")]
    return [name for name in names if isinstance(model.get_submodule(name), LAYERS)]
