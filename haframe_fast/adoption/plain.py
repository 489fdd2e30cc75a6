"""The classifier of a model that follows no library's conventions."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..loss import FrameLinear
from ..loss.folding import CONVOLUTIONS
from .library import ancestors
from .peft import plain_name


def last_linear(model: nn.Module) -> str:
    """The last Linear, or the last convolution if there is none or it is known to come later."""
    linears = list(_linears(model))
    convolutions = [name for name, module in model.named_modules() if isinstance(module, CONVOLUTIONS)]
    if convolutions and (not linears or runs_before(model, linears[-1], convolutions[-1])):
        return convolutions[-1]
    if not linears:
        raise ValueError(f"found no Linear in this {type(model).__name__}: add a FrameLinear to it yourself")
    return linears[-1]


def check_is_clear(model: nn.Module, head: str, num_classes: int, settled: str) -> None:
    """Raise if another layer could be the classifier: modules need not run in the order they were made.

    Within the module named `settled`, its library has made the choice.
    """
    for name, _ in model.named_parameters():
        if not name.startswith(f"{settled}.") and runs_before(model, head, name):
            raise ValueError(
                f"the last Linear, {head!r}, is followed by the parameter {name!r}, so it may not give the "
                "logits: choose the classifier with name="
            )
    linears = _linears(model)
    last, widths = linears.get(head), {linear.in_features for linear in linears.values()}
    for name, other in linears.items():
        if f"{plain_name(name)}.".startswith(f"{plain_name(settled)}.") or runs_before(model, name, head):
            continue
        if last is not None and last.out_features == num_classes != other.out_features:
            continue
        is_rival = settled != head  # as a head of the user's own is, beside a library's backbone
        if last is not None and not is_rival:
            # A second head reads what the last Linear reads or gives, and no Linear reads what it gives.
            is_end = other.out_features not in widths and name.count(".") <= head.count(".") + 1
            is_rival = is_end and other.in_features in (last.in_features, last.out_features)
        if is_rival:
            raise ValueError(f"both {name!r} and {head!r} could be the classifier: choose one with name=")


def runs_before(model: nn.Module, first: str, second: str) -> bool:
    """Whether a Sequential puts the module named `first` before the module or parameter named `second`."""
    for parent, one, other in zip(ancestors(model, first).values(), first.split("."), second.split(".")):
        if one != other:
            order = list(parent._modules) if isinstance(parent, nn.Sequential) else []
            return other in order and order.index(one) < order.index(other)
    return False


def _linears(model: nn.Module) -> dict[str, Any]:
    # Attention reads the weight of its Linear, and never calls it.
    skipped = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | FrameLinear) and module not in skipped
    }
