"""`replace_head`."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from .._core.tensors import FLOAT_TYPES
from ..frame import Frame, build_frame
from ..loss import FrameLinear
from ..loss.folding import CONVOLUTIONS, is_pointwise, plain_linear
from ..taxonomy import Taxonomy
from . import peft, plain
from .library import LAYERS, Library, ancestors, join, last_layer
from .pretrained import PretrainedHead
from .timm import Timm
from .torchvision import Torchvision
from .transformers import Transformers

LIBRARIES = (Transformers(), Timm(), Torchvision())
DEFAULT_GAMMA = 3.0
_PARALLEL = ("DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine")


class Owner(NamedTuple):
    """A library's model around the head. It is the whole model, or a part of the user's own."""

    prefix: str
    model: nn.Module
    library: Library

    def heads(self, num_classes: int) -> list[str]:
        return [join(self.prefix, name) for name in self.library.heads(self.model, num_classes)]


def replace_head(
    model: nn.Module,
    frame: Frame | Taxonomy,
    *,
    name: str | None = None,
    keep_logits: bool | None = None,
    **options: Any,
) -> FrameLinear:
    """Put a `FrameLinear` in place of a model's classifier, and return it.

    The layer has the old head's type, device, and bias or none. The model's number of classes and its
    class names are updated, and auxiliary heads are replaced too. A Hugging Face model then computes the
    whole loss from ``labels=``, and its `save_pretrained` writes a plain model.

    Call it before you make the optimiser, and before DDP or FSDP wrap the model.

    Args:
        model: A timm, torchvision or Hugging Face classification model, or any that ends in a Linear.
        frame: A frame, or a `Taxonomy` to build one from.
        name: The classifier's name in ``model.named_modules()``, where the choice is not clear.
        keep_logits: Whether to start from the old head's logits. By default it does where the model's
            class names include all of the frame's, in any order. True says that the old head's outputs
            are the frame's classes in order, whatever their names.
        **options: Those of `FrameLinear`, such as `alpha`. With a `Taxonomy`, also `gamma` (by default 3),
            `s_min` and `seed`.

    Raises:
        ValueError: The classifier is not clear, or the model cannot be served.

    Examples:
        >>> import torch, haframe_fast as hf
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1000))
        >>> layer = hf.replace_head(model, hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "oak"]))
        >>> logits = model(torch.randn(4, 8))
        >>> layer.loss_from_logits(logits, torch.tensor([0, 1, 2, 0])).backward()
        >>> logits.shape
        torch.Size([4, 3])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a model, got {type(model).__name__}")
    if isinstance(model, LAYERS):
        raise TypeError("expected a model around the layer: for a bare one, use FrameLinear.from_linear")
    if fixed := sorted(options.keys() & {"bias", "class_dim", "device", "dtype"}):
        raise TypeError(f"replace_head takes no {fixed[0]}=, since the layer keeps that of the old head")
    frame = _as_frame(frame, options)
    FrameLinear(1, frame, device="meta", **options)  # bad options raise before the model changes

    library = _library_of(model)
    if library is not None and name is None and library.lacks_heads(model):
        if keep_logits:
            raise ValueError("keep_logits=True, but the model was built without a classifier")
        library.add_heads(model, frame.num_classes)
        keep_logits = False
    heads, owners = _find(model, name, frame.num_classes)
    _check_place(model, heads[0])

    old = {each: model.get_submodule(each) for head in heads for each in peft.copies(model, head)}
    kind = owners[0].library.layer_type if owners else FrameLinear
    old_names = owners[0].library.class_names(owners[0].model) if owners else None
    new = {}
    for each, head in old.items():
        _check_head(each, head)
        layer = new[each] = _new_layer(kind, head, old_names, frame, keep_logits, options)
        layer.train(head.training).requires_grad_(peft.is_in_use(model, each))
        layer.kernel_size = getattr(head, "kernel_size", ())
        if isinstance(layer, PretrainedHead):
            layer.is_main = len(new) == 1

    for each in old:
        _install(model, each, new[each])
    for owner in owners:
        owner.library.update(owner.model, [str(each) for each in frame.classes])
    return next(iter(new.values()))


def _as_frame(frame: Frame | Taxonomy, options: dict[str, Any]) -> Frame:
    """Takes the frame's options out of `options`."""
    settings = {name: options.pop(name) for name in ("gamma", "s_min", "seed") if name in options}
    if isinstance(frame, Taxonomy):
        return build_frame(frame, **{"gamma": DEFAULT_GAMMA, **settings})
    if not isinstance(frame, Frame):
        raise TypeError(f"expected a frame or a Taxonomy, got {type(frame).__name__}: see Taxonomy.read")
    if settings:
        raise TypeError(f"{next(iter(settings))}= is for a Taxonomy, but this frame is already built")
    return frame


def _find(model: nn.Module, name: str | None, num_classes: int) -> tuple[list[str], list[Owner]]:
    """The names of the heads, the main one first, and the library models whose heads they are."""
    if name is None:
        inner = peft.base_name(model)
        library = _library_of(model.get_submodule(inner))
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


def _library_of(model: nn.Module) -> Library | None:
    return next((library for library in LIBRARIES if library.recognises(model)), None)


def _owners(model: nn.Module, name: str) -> list[Owner]:
    """The outermost model of each library, from the outside in: Hugging Face wraps timm's models."""
    owners: dict[Library, Owner] = {}
    for prefix, module in ancestors(model, name).items():
        if library := _library_of(module):
            owners.setdefault(library, Owner(prefix, module, library))
    return list(owners.values())


def _check_place(model: nn.Module, name: str) -> None:
    peft.check_is_saved(model, peft.copies(model, name)[0])
    for module in ancestors(model, name).values():
        for kind in type(module).__mro__:
            if kind.__name__ in _PARALLEL:
                raise ValueError(
                    f"{kind.__name__} would not know the new parameters: call replace_head first"
                )


def _check_head(name: str, head: Any) -> None:
    if not isinstance(head, LAYERS) or (isinstance(head, CONVOLUTIONS) and not is_pointwise(head)):
        raise ValueError(f"expected a Linear or a 1 x 1 convolution at {name!r}, got {head!r:.100}")
    weight = _parameter(head)
    if nn.parameter.is_lazy(weight):
        raise ValueError(f"the width of {name!r} is not known yet: call the model once first")
    if weight.dtype not in FLOAT_TYPES:
        raise ValueError(f"{name!r} is quantised to {weight.dtype}: leave the classifier out of that")
    if weight.is_meta and hasattr(head, "_hf_hook"):
        raise ValueError(f"{name!r} is offloaded: give the classifier a device in the device map")


def _parameter(head: Any) -> Any:
    return head.feature_weight if isinstance(head, FrameLinear) else head.weight


def _new_layer(
    kind: type[FrameLinear],
    head: Any,
    old_names: list[str] | None,
    frame: Frame,
    keep_logits: bool | None,
    options: dict[str, Any],
) -> FrameLinear:
    class_dim = 1 if isinstance(head, CONVOLUTIONS) else getattr(head, "class_dim", None) or -1
    start = None if keep_logits is False else _old_logits(head, old_names, frame, bool(keep_logits))
    if start is None:
        weight, bias = _parameter(head), head.feature_bias if isinstance(head, FrameLinear) else head.bias
        like = {"bias": bias is not None, "device": weight.device, "dtype": weight.dtype}
        return kind(weight.shape[1], frame, class_dim=class_dim, **like, **options)
    try:
        return kind.from_linear(start, frame, class_dim=class_dim, **options)
    except ValueError as error:
        raise ValueError(f"{error}. With keep_logits=False, the head starts anew") from error


@torch.no_grad()
def _old_logits(head: Any, old_names: list[str] | None, frame: Frame, is_asked: bool) -> nn.Linear | None:
    """A Linear that gives the old head's logits for the frame's classes, if it has them."""
    if isinstance(head, FrameLinear):
        if not set(head.frame.classes).isdisjoint(frame.classes):
            return head.with_frame(frame).to_linear()
        head = head.to_linear()
    count = len(head.weight)
    known = [str(name) for name in old_names] if old_names and len(old_names) == count else []
    uses = Counter(known)
    labels = {name: label for label, name in enumerate(known) if uses[name] == 1}
    names = [str(name) for name in frame.classes]
    if names == known:
        rows = list(range(count))
    elif labels.keys() >= set(names):
        rows = [labels[name] for name in names]
    elif not is_asked:
        return None
    elif count != len(names):
        raise ValueError(f"keep_logits=True, but the head has {count:,} outputs for {len(names):,} classes")
    else:
        rows = list(range(count))
        for label, name in enumerate(names):
            if labels.get(name, label) != label:
                raise ValueError(
                    f"keep_logits=True, but {name!r} is the model's label {labels[name]} and the frame's "
                    f"{label}: put the taxonomy in the model's order, with classes="
                )
    _check_is_linear(head)
    return plain_linear(head.weight.flatten(1)[rows], None if head.bias is None else head.bias[rows])


def _check_is_linear(head: Any) -> None:
    """A subclass may do more than multiply, as a cosine classifier does."""
    weight = head.weight.flatten(1)
    if type(head) in LAYERS or weight.is_meta:
        return
    probe = torch.arange(weight.shape[1], device=weight.device).cos().to(weight.dtype)[None]
    logits = head(probe.reshape(1, *head.weight.shape[1:])).flatten(1)
    if not torch.allclose(logits, F.linear(probe, weight, head.bias), rtol=0.02, atol=1e-3):
        raise ValueError(f"the logits of this {type(head).__name__} are not linear: pass keep_logits=False")


def _install(model: nn.Module, name: str, layer: FrameLinear) -> None:
    old = model.get_submodule(name)
    old_count = old.out_features if isinstance(old, FrameLinear) else len(_parameter(old))
    for module in ancestors(model, name).values():
        for attribute in ("num_classes", "num_labels"):
            if vars(module).get(attribute) in (0, old_count):
                setattr(module, attribute, layer.out_features)
    for alias, module in list(model.named_modules(remove_duplicate=False)):
        if module is old:
            model.set_submodule(alias, layer)
