"""Ranks that train one model must hold one frame, which DDP and FSDP neither send nor compare.

At its first call inside such a model, each rank leaves a note in the process group's store. That is no
collective, so a rank may skip the call. Nor does it need a buffer, which DDP may be told not to broadcast.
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

from .._core import private
from ..errors import FrameError
from .storage import Record

PATIENCE = 5.0  # seconds for which a training rank waits for the others, so that all can raise the error

_compared: weakref.WeakKeyDictionary[nn.Module, Record] = weakref.WeakKeyDictionary()
_models_seen: Counter[str] = Counter()


def compare_with_other_ranks(frame: Any, owner: nn.Module | None = None) -> None:
    """Raise an error if another rank has this model with another frame. `owner` holds the frame's weights."""
    if torch.compiler.is_compiling():
        _compare_under_ddp()
    elif dist.is_available() and dist.is_initialized() and _compared.get(frame) is not frame._record:
        is_under_fsdp = getattr(owner, "_is_fsdp_managed_module", False)
        if not _compare_under_ddp() and owner is not None and is_under_fsdp:
            _compare(owner, dist.group.WORLD, awaited=0)  # which ranks share the layer is not known


@private.constant_while_tracing
def _compare_under_ddp() -> bool:
    """Whether the call comes from a `DistributedDataParallel`."""
    wrapper = nn.parallel.DistributedDataParallel._get_active_ddp_module()
    if wrapper is not None:
        group = wrapper.process_group
        _compare(wrapper.module, group, awaited=group.size() if torch.is_grad_enabled() else 0)
    return wrapper is not None


def _compare(model: nn.Module, group: Any, awaited: int) -> None:
    frames: list[Any] = [
        each for each in model.modules() if isinstance(getattr(each, "_record", None), Record)
    ]
    weights = next(model.parameters(), None)
    if type(weights) not in (Tensor, nn.Parameter) or private.dispatch_modes():
        return
    if any(_compared.get(frame) is not frame._record for frame in frames):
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
