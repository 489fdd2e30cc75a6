"""What may replace a frame when a `state_dict` is loaded."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..errors import FrameError
from . import storage
from .storage import Record


def record_to_load(own: Record, state: Tensor) -> Record:
    """The record in `state`, which must have the kind, shape and classes of `own`. If equal, it is `own`."""
    record = storage.from_tensor(state)
    if record.kind != own.kind or record.shape != own.shape:
        raise FrameError(
            f"expected a {own.kind} frame of shape {own.shape} in the state_dict, got a {record.kind} frame "
            f"of shape {record.shape}. {_REMEDY}"
        )
    own_names, names = own.names, record.names
    if own_names is not None and names is not None and own_names != names:
        labels = [label for label, name in enumerate(names) if name != own_names[label]]
        shown = (f"{label} is {names[label]!r} there and {own_names[label]!r} here" for label in labels[:3])
        cause = "the classes in another order" if set(names) == set(own_names) else "other classes"
        raise FrameError(
            f"the state_dict's frame has {cause}: {len(labels):,} of {len(names):,} labels differ "
            f"(label {', '.join(shown)}). {_REMEDY}"
        )
    if record.method == own.method == "vectors" and names is None:
        record = replace(record, taxonomy=own.taxonomy, classes=own.classes)
    elif record.taxonomy == own.taxonomy:
        record = replace(record, taxonomy=own.taxonomy)  # with its rank names
    return own if record.as_tensor(False).equal(own.as_tensor(False)) else record


_REMEDY = (
    "Build the model on the checkpoint's frame, which load_frame opens from its `_extra_state` entry, load "
    "it, and then carry the layer to the new frame with with_frame"
)


def load_is_failing(wrong_keys: list[str], errors: list[str]) -> bool:
    """Whether the running `load_state_dict` will end in an error, going by what it has met so far."""
    if errors or not wrong_keys:
        return bool(errors)
    # Wrong keys are an error only in a strict load, and torch tells every module that the load is strict.
    call = inspect.currentframe()
    while call is not None and call.f_code is not nn.Module.load_state_dict.__code__:
        call = call.f_back
    return call is not None and bool(call.f_locals["strict"])


def faults_so_far(
    local_metadata: Any,
    strict: bool,
    missing_keys: list[str],
    unexpected_keys: list[str],
    error_msgs: list[str],
) -> tuple[list[str], list[str]]:
    """The wrong keys and the errors, from `_load_from_state_dict`'s arguments. Lightning names those."""
    return missing_keys + unexpected_keys, error_msgs
