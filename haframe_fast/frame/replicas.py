"""Ranks that train one model must hold one frame, which DDP and FSDP neither send nor compare.

At a frame's first call in such a model, or on its output, each rank leaves a note in the process group's
store. That is no collective, so a rank may skip the call. Nor does it need a buffer, which DDP may be told
not to broadcast.
"""

from __future__ import annotations

import hashlib
import time
import weakref
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._core import private
from ..errors import FrameError
from .storage import Record

PATIENCE = 5.0  # seconds for which a training rank waits for the others, so that all can raise the error

_compared: weakref.WeakKeyDictionary[nn.Module, Record] = weakref.WeakKeyDictionary()
_models_seen: Counter[str] = Counter()
_wrappers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by their parameters' ids


def _note_wrapper(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """Nothing else leads from a parameter to the `DistributedDataParallel` that keeps it equal."""
    if isinstance(parent, DistributedDataParallel) and module is not None:
        _wrappers.update({id(parameter): parent for parameter in module.parameters()})


nn.modules.module.register_module_module_registration_hook(_note_wrapper)


def compare_with_other_ranks(frame: Any, source: Tensor | nn.Module) -> None:
    """Raise an error if another rank has this model with another frame.

    `source` is the features that the frame is given, or the layer that makes them.
    """
    if torch.compiler.is_compiling():
        _compare_under_ddp()
        return
    if not (dist.is_available() and dist.is_initialized()) or _is_compared(frame):
        return
    _compare_under_ddp()
    if isinstance(source, nn.Module) and getattr(source, "_is_fsdp_managed_module", False):
        # Which ranks share the layer is not known, so none is awaited.
        _compare([frame], next(source.parameters(), None), dist.group.WORLD, awaited=0)
    elif (wrapper := _wrappers.get(id(weights := _last_weights(source)))) is not None:
        if frame in wrapper.module.modules():
            _compare_model(wrapper)
        else:
            _compare([frame], weights, wrapper.process_group, awaited=wrapper.process_group.size())


@private.constant_while_tracing
def _compare_under_ddp() -> None:
    if (wrapper := DistributedDataParallel._get_active_ddp_module()) is not None:
        _compare_model(wrapper)


def _compare_model(wrapper: Any) -> None:
    model, group = wrapper.module, wrapper.process_group
    frames = [each for each in model.modules() if isinstance(getattr(each, "_record", None), Record)]
    _compare(frames, next(model.parameters(), None), group, group.size() if torch.is_grad_enabled() else 0)


def _last_weights(features: Any) -> Tensor | None:
    """A parameter of the last layer that made the features. A layer's operands end in its parameters."""
    node = getattr(features, "grad_fn", None)
    while node is not None and not hasattr(node, "variable"):
        node = next((source for source, _ in reversed(node.next_functions) if source is not None), None)
    return None if node is None else node.variable


def _is_compared(frame: Any) -> bool:
    return _compared.get(frame) is frame._record


def _compare(frames: list[Any], weights: Any, group: Any, awaited: int) -> None:
    if type(weights) not in (Tensor, nn.Parameter) or private.dispatch_modes():
        return
    if not all(map(_is_compared, frames)):
        _exchange(group.get_group_store(), _model_key(weights), frames, awaited)
        _compared.update({frame: frame._record for frame in frames})


def _model_key(weights: Any) -> str:
    """A name that all ranks give to one model: its weights are equal there."""
    start = repr((weights.shape, weights.detach().flatten()[:64].tolist()))
    digest = hashlib.sha256(start.encode()).hexdigest()
    _models_seen[digest] += 1  # a sweep starts one model after another from the same weights
    return f"haframe_fast/{digest}/{_models_seen[digest]}"


def _exchange(store: Any, key: str, frames: list[Any], awaited: int) -> None:
    own = "; ".join(_describe(frame) for frame in frames)
    first = store.compare_set(f"{key}/frames", "", own).decode()
    if first != own:
        store.set(f"{key}/error", f"rank {dist.get_rank()} has {own}, and another has {first}")
    arrived, deadline = store.add(f"{key}/arrived", 1), time.monotonic() + PATIENCE
    while arrived < awaited and time.monotonic() < deadline:
        time.sleep(0.05)
        arrived = store.add(f"{key}/arrived", 0)
    if store.check([f"{key}/error"]):
        raise FrameError(
            f"the ranks train one model with different frames: {store.get(f'{key}/error').decode()}. Build "
            "the frame from the same taxonomy, class order, gamma and seed on every rank"
        )


def _describe(frame: Any) -> str:
    record = frame._record
    if record.method in ("eigen", "etf"):  # the seed fixes these vectors, but for each machine's rounding
        record = replace(record, vectors=record.vectors[:0])
    digest = hashlib.sha256(record.as_tensor(False).numpy().data).hexdigest()[:16]
    return f"{frame!r} with seed {frame.seed}, classes from {frame.classes[:2]} and checksum {digest}"
