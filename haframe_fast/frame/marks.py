"""Telling a frame's logits from its features, which have the same shape.

Logits stay ordinary tensors. Their memory carries a mark, which views share, and so does their node in
the autograd graph, which casts and copies lead back to. Without autograd a cast leaves no trace but its
values, so the first few of recent logits are kept, where reading them costs no wait.
"""

from __future__ import annotations

import math
from collections import deque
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

_FIRST = torch.arange(8, device="cpu")
_recent: deque[tuple[list[float], list[float]]] = deque(maxlen=8)  # of logits, and of their features


def mark_logits(logits: Tensor, features: Tensor) -> None:
    """Note that a frame made `logits` from `features`."""
    if not torch.compiler.is_compiling():
        _mark(logits, features)
    elif not is_exporting():
        torch.ops.haframe_fast.mark_logits(logits)
        setattr(logits, MARK, features.detach() if features.is_cpu else None)


def refuse_logits(name: str, features: Any) -> None:
    """Raise an error where `features` came out of a frame."""
    if not isinstance(features, Tensor):
        return
    if not torch.compiler.is_compiling():
        _refuse(name, features)
    elif getattr(features, MARK, False) is True:
        raise _twice(name)
    elif not is_exporting():
        torch.ops.haframe_fast.refuse_logits(name, features)


def _mark(logits: Tensor, features: Tensor | None = None) -> None:
    if (memory := _memory(logits)) is not None:
        setattr(memory, MARK, True)
    node: Any = logits.grad_fn
    if node is not None:
        node.metadata[MARK, logits.output_nr] = True
    if features is not None and len(set(first := _first_values(logits))) > 4:  # zeros prove nothing
        _recent.append((first, _first_values(features)))


def _refuse(name: str, values: Tensor) -> None:
    if _are_logits(values):
        raise _twice(name)


def _are_logits(values: Tensor) -> bool:
    if hasattr(_memory(values), MARK):
        return True
    if values.grad_fn is not None:
        return _leads_to_logits(values.grad_fn, values.output_nr)
    if not _recent or not (first := _first_values(values)):
        return False
    # Under a frame that is nearly the identity, features pass.
    near = [
        logits for logits, own in _recent.copy() if _are_close(first, logits) and not _are_close(own, logits)
    ]
    return any(values.new_tensor(logits).tolist() == first for logits in near)


def _twice(name: str) -> ValueError:
    return ValueError(
        f"expected {name} that go into a frame, got the logits of a FrameLinear or a frame, so the frame "
        "would be applied twice. Predict from logits as they are. Their loss is "
        "layer.loss_from_logits(logits, target), or layer(hidden, target)"
    )


# Within a compiled graph, these two run on the compiler's stand-ins for tensors, and leave nothing in it.
torch.library.define("haframe_fast::mark_logits", "(Tensor logits) -> ()")
torch.library.impl("haframe_fast::mark_logits", "CompositeImplicitAutograd", _mark)
torch.library.define("haframe_fast::refuse_logits", "(str name, Tensor values) -> ()")
torch.library.impl("haframe_fast::refuse_logits", "CompositeImplicitAutograd", _refuse)
# At its edges, Dynamo reads an attribute from the real input, and sets one on the real result.
setattr(Tensor, MARK, property(_are_logits, private.outside_dynamo(_mark)))


def _leads_to_logits(node: Any, output: int) -> bool:
    while (MARK, output) not in node.metadata:
        name = type(node).__name__.rstrip("0123456789")
        if name not in _KEEP_LOGITS:
            return False
        sources = [source for source in node.next_functions if source[0] is not None]
        if len(sources) > 1 and name not in _JOINS:
            return False
        node, output = sources[0]
    return True


def _memory(values: Tensor) -> torch.UntypedStorage | None:
    try:
        return values.untyped_storage()
    except RuntimeError:  # a sparse tensor has none, nor has one under `torch.func`
        return None


def _first_values(values: Tensor) -> list[float]:
    """Empty unless they can be read at no wait and outside any trace."""
    if type(values) is not Tensor or not values.is_cpu or values.layout != torch.strided:
        return []
    if private.dispatch_modes() or private.under_jit_trace() or private.under_torch_func():
        return []
    if not values.is_floating_point() or values.numel() < _FIRST.numel():
        return []
    return values.detach().take(_FIRST).tolist()


def _are_close(first: list[float], second: list[float]) -> bool:
    return all(math.isclose(one, other, rel_tol=0.02) for one, other in zip(first, second))
