"""`replace_head`."""

from __future__ import annotations

from typing import Any

from torch import nn

from .._core.tensors import FLOAT_TYPES
from ..frame import Frame, build_frame
from ..frame.build import DEFAULT_GAMMA
from ..loss import FrameLinear
from ..loss.folding import CONVOLUTIONS, is_pointwise
from ..taxonomy import Taxonomy
from . import peft
from .finding import find_heads, library_of
from .library import LAYERS, ancestors
from .pretrained import PretrainedHead
from .start import new_layer

_PARALLEL = ("DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine")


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

    library = library_of(model)
    may_be_empty = name is None or isinstance(dict(model.named_modules()).get(name), nn.Identity)
    if library is not None and may_be_empty and library.lacks_heads(model):
        if keep_logits:
            raise ValueError("keep_logits=True, but the model was built without a classifier")
        library.add_heads(model, frame.num_classes)
        keep_logits = False
    heads, owners = find_heads(model, name, frame.num_classes)
    _check_place(model, heads[0])

    old = {each: model.get_submodule(each) for head in heads for each in peft.copies(model, head)}
    kind = owners[0].library.layer_type if owners else FrameLinear
    old_names = owners[0].library.class_names(owners[0].model) if owners else None
    new = {}
    for each, head in old.items():
        _check_head(each, head)
        layer = new[each] = new_layer(kind, head, old_names, frame, keep_logits, options)
        layer.train(head.training).requires_grad_(peft.is_in_use(model, each))
        layer.kernel_size = getattr(head, "kernel_size", ())
    main, *others = new.values()
    for layer in others:
        if isinstance(layer, PretrainedHead):
            layer.is_main = False

    for each in old:
        _install(model, each, new[each])
    for owner in owners:
        owner.library.update(owner.model, [str(each) for each in frame.classes])
    return main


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
    weight = head.weight
    if nn.parameter.is_lazy(weight):
        raise ValueError(f"the width of {name!r} is not known yet: call the model once first")
    if weight.dtype not in FLOAT_TYPES:
        raise ValueError(f"{name!r} is quantised to {weight.dtype}: leave the classifier out of that")
    if hasattr(weight, "full_tensor") or hasattr(weight, "ds_id"):  # FSDP's, or DeepSpeed's
        raise ValueError(f"{name!r} is sharded: call replace_head first")
    if weight.is_meta and hasattr(head, "_hf_hook"):
        raise ValueError(f"{name!r} is offloaded: give the classifier a device in the device map")


def _install(model: nn.Module, name: str, layer: FrameLinear) -> None:
    old: Any = model.get_submodule(name)
    old_count = old.weight.shape[0]
    for module in ancestors(model, name).values():
        for attribute in ("num_classes", "num_labels"):
            if vars(module).get(attribute) in (0, old_count):
                setattr(module, attribute, layer.out_features)
    for alias, module in list(model.named_modules(remove_duplicate=False)):
        if module is old:
            model.set_submodule(alias, layer)
