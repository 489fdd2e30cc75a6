"""Which layers of a model are its heads, and which library's conventions hold for them."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from . import peft, plain
from .library import Library, ancestors, join, last_layer
from .timm import Timm
from .torchvision import Torchvision
from .transformers import Transformers

LIBRARIES = (Transformers(), Timm(), Torchvision())


class Owner(NamedTuple):
    """A library's model around the head. It is the whole model, or a part of the user's own."""

    prefix: str
    model: nn.Module
    library: Library

    def heads(self, num_classes: int) -> list[str]:
        return [join(self.prefix, name) for name in self.library.heads(self.model, num_classes)]


def find_heads(model: nn.Module, name: str | None, num_classes: int) -> tuple[list[str], list[Owner]]:
    """The names of the heads, the main one first, and the library models whose heads they are."""
    if name is None:
        inner = peft.base_name(model)
        library = library_of(model.get_submodule(inner))
        if library and (found := Owner(inner, model.get_submodule(inner), library).heads(num_classes)):
            return found, _owners(model, found[0])
        head = plain.last_linear(model)
    elif name and name in dict(model.named_modules(remove_duplicate=False)):
        head = last_layer(model, name)
    else:
        raise ValueError(f"the model has no module named {name!r}: see model.named_modules()")

    owners = _owners(model, head)
    found = owners[0].heads(num_classes) if owners else []
    if not found:
        if name is None:
            plain.check_is_clear(model, head, num_classes, settled=head)
        return [head], owners
    if name is None:
        plain.check_is_clear(model, found[0], num_classes, settled=owners[0].prefix)
    elif peft.plain_name(head) not in map(peft.plain_name, found):
        if isinstance(owners[0].library, Transformers):
            raise ValueError(f"from_pretrained could not open a new {head!r}: the classifier is {found[0]!r}")
        return [head], []
    return found, _owners(model, found[0])


def library_of(model: nn.Module) -> Library | None:
    return next((library for library in LIBRARIES if library.recognises(model)), None)


def _owners(model: nn.Module, name: str) -> list[Owner]:
    """The outermost model of each library, from the outside in: Hugging Face wraps timm's models."""
    owners: dict[Library, Owner] = {}
    for prefix, module in ancestors(model, name).items():
        if library := library_of(module):
            owners.setdefault(library, Owner(prefix, module, library))
    return list(owners.values())
