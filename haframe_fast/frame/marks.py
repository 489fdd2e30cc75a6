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

# Without autograd a cast leaves no trace but its values, so a few of the last logits are kept.
_SAMPLE = torch.arange(32, device="cpu")
_FEWEST_SAMPLES = 8
_last_sample: Tensor | None = None


def mark_logits(logits: Tensor, features: Tensor) -> None:
    """Note that a frame made `logits` from `features`."""
    global _last_sample
    if not torch.compiler.is_compiling():
        _mark(logits)
        if not logits.requires_grad and (sample := _sample(logits)) is not None:
            source = _sample(features)  # which an identity would make look like its logits
            is_alike = (
                source is not None
                and source.shape == sample.shape
                and sample.allclose(source.to(sample), 0.02, 0)
            )
            _last_sample = None if is_alike else sample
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
    if logits.grad_fn is not None:
        logits.grad_fn.metadata[MARK] = True


def _refuse(name: str, values: Tensor) -> None:
    if getattr(values._base, MARK, False) or getattr(_memory(values), MARK, False):
        raise _twice(name)
    if values.grad_fn is not None and _leads_to_logits(values.grad_fn):
        raise _twice(name)
    if (last := _last_sample) is not None and not values.requires_grad:
        sample = _sample(values)
        if sample is not None and torch.equal(sample, last.to(sample.dtype)):
            raise _twice(name)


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


def _sample(values: Tensor) -> Tensor | None:
    """The first few values, where they can be read at no wait and outside any trace."""
    if not values.is_cpu or not values.is_floating_point() or values.numel() < _FEWEST_SAMPLES:
        return None
    if (
        type(values) is not Tensor
        or _memory(values) is None
        or private.dispatch_modes()
        or private.under_jit_trace()
    ):
        return None
    return values.detach().take(_SAMPLE[: values.numel()])
