"""The back ends of the drawn gradient. Each goes with the loss's back end of the same name."""

from __future__ import annotations

import functools
import importlib
import warnings
from typing import cast

import torch

from ...errors import SlowPathWarning
from ...interface.drawn import DrawnBackend
from .. import triton

_MODULES = {
    "reference": f"{__name__}.reference",
    "cpu": f"{__name__}.cpu",
    "triton": "haframe_fast.kernels.drawn",
}


@functools.cache
def load(name: str) -> DrawnBackend:
    return cast(DrawnBackend, importlib.import_module(_MODULES[name]))


@functools.cache
def choose(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """The back end that draws where `name` would give the exact gradient, or None if there is none."""
    if name != "cuda":
        return name
    if reason := triton.why_not(device, dtype, False):
        warnings.warn(
            f"haframe_fast computes the exact gradient, since draws need Triton on a GPU ({reason}). "
            "Pass draws=None to choose that without this warning.",
            SlowPathWarning,
            stacklevel=3,
        )
        return None
    return "triton"
