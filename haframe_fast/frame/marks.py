"""Telling a frame's logits from its features, which have the same shape.

Logits stay ordinary tensors. Their memory carries a mark, which views share, and so does their node in
the autograd graph, which casts and copies lead back to.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._core import private
from ..ops.dispatch import is_exporting

MARK = "_haframe_fast_logits"

# The autograd nodes of steps that give logits again. No feature is made from logits by these alone.
_STEPS = """Alias AsStrided Expand Index IndexSelect Permute ReshapeAlias Select Slice Split SplitWithSizes
Squeeze T Transpose Unbind UnsafeView Unsqueeze View Clone ToCopy Add Sub Mul Div Mean NativeDropout Softmax
LogSoftmax UpsampleBilinear2D UpsampleNearest2D _DDPSink"""
_JOINS = frozenset(["CatBackward", "StackBackward", "GatherBackward"])
_KEEP_LOGITS = frozenset(f"{step}Backward" for step in _STEPS.split()) | _JOINS

# Without autograd a cast leaves no trace but its values. So the first few of the last logits on the CPU are
# kept, beside those of their features, which an identity would make look like logits.
_FIRST = torch.arange(8, device="cpu")
_last_samples: tuple[Tensor, Tensor] | None = None


def mark_logits(logits: Tensor, features: Tensor) -> None:
    """Note that a frame made `logits` from `features`."""
    global _last_samples
    if not torch.compiler.is_compiling():
        _mark(logits)
        if not logits.requires_grad and _can_sample(logits) and features.numel() >= _FIRST.numel():
            _last_samples = logits.take(_FIRST), features.detach().take(_FIRST)
    elif not is_exporting():
        torch.ops.haframe_fast.mark_logits(logits)
        setattr(logits, MARK, True)  # Dynamo sets this again on a graph's result


def refuse_logits(name: str, features: Any) -> None:
    """Raise an error where `features` came out of a frame."""
    if not isinstance(features, Tensor):
        return
    if getattr(features, MARK, False):
        raise _twice(name)
    if not torch.compiler.is_compiling():
        _refuse(name, features)
    elif not is_exporting():
        torch.ops.haframe_fast.refuse_logits(name, features)


def _mark(logits: Tensor) -> None:
    if (memory := _memory(logits)) is not None:
        setattr(memory, MARK, True)
    node: Any = logits.grad_fn
    if node is not None:
        node.metadata[MARK] = True


def _refuse(name: str, values: Tensor) -> None:
    if getattr(values._base, MARK, False) or getattr(_memory(values), MARK, False):
        raise _twice(name)
    if values.grad_fn is not None and _leads_to_logits(values.grad_fn):
        raise _twice(name)
    if not values.requires_grad and _has_last_values(values):
        raise _twice(name)


def _has_last_values(values: Tensor) -> bool:
    if (last := _last_samples) is None or not _can_sample(values):
        return False
    logits, features = last
    if not values.take(_FIRST).equal(logits.to(values.dtype)):
        return False
    is_varied = logits.to(values.dtype).unique().numel() > _FIRST.numel() // 2  # zeros prove nothing
    return is_varied and not logits.allclose(features.to(logits), rtol=0.02, atol=0)


def _twice(name: str) -> ValueError:
    return ValueError(
        f"expected {name} that go into a frame, got the logits of a FrameLinear or a frame, so the frame "
        "would be applied twice. Predict from logits as they are. Their loss is "
        "layer.loss_from_logits(logits, target), or layer(hidden, target)"
    )


# These two run on the compiler's stand-ins for tensors, and leave nothing in its graph.
torch.library.define("haframe_fast::mark_logits", "(Tensor logits) -> ()")
torch.library.impl("haframe_fast::mark_logits", "CompositeImplicitAutograd", _mark)
torch.library.define("haframe_fast::refuse_logits", "(str name, Tensor values) -> ()")
torch.library.impl("haframe_fast::refuse_logits", "CompositeImplicitAutograd", _refuse)


def _leads_to_logits(node: Any) -> bool:
    while MARK not in node.metadata:
        name = type(node).__name__.rstrip("0123456789")
        if name not in _KEEP_LOGITS:
            return False
        sources = [source for source, _ in node.next_functions if source is not None]
        if len(sources) > 1 and name not in _JOINS:
            return False
        node = sources[0]
    return True


def _memory(values: Tensor) -> torch.UntypedStorage | None:
    try:
        return values.untyped_storage()
    except RuntimeError:  # a sparse tensor has none, nor has one under `torch.func`
        return None


def _can_sample(values: Tensor) -> bool:
    """Whether they can be read at no wait and outside any trace."""
    if type(values) is not Tensor or not values.is_cpu or values.layout != torch.strided:
        return False
    if private.dispatch_modes() or private.under_jit_trace() or private.under_torch_func():
        return False
    return values.is_floating_point() and values.numel() >= _FIRST.numel()
