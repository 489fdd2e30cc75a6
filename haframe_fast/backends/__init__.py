"""The back ends, and the one place that chooses between them."""

from __future__ import annotations

import functools
import importlib
import warnings
from importlib.util import find_spec
from typing import cast

import torch

from ..errors import BackendError, SlowPathWarning
from ..interface.backend import BACKENDS, Backend, check_name

NAMES = BACKENDS
# What "auto" tries before the reference. The dense frame has no CUDA C++ kernel.
PREFERENCE = {
    ("cpu", False): ("cpu",),
    ("cpu", True): ("cpu",),
    ("cuda", False): ("cuda", "triton"),
    ("cuda", True): ("triton",),
}

_warned: set[str] = set()


@functools.cache
def load(name: str) -> Backend:
    """A back end's module. Importing one starts no device and imports no compiler."""
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


@functools.cache
def choose(name: str, device: torch.device, dtype: torch.dtype, dense: bool) -> str:
    """The back end that serves a request for `name`."""
    if check_name(name) != "auto":
        if reason := load(name).why_not(device, dtype, dense):
            raise BackendError(f"backend {name!r} cannot run: {reason}")
        return name
    reasons: list[str] = []
    for candidate in PREFERENCE.get((device.type, dense), ()):
        if (reason := load(candidate).why_not(device, dtype, dense)) is None:
            if reasons and find_spec("haframe_fast._cuda"):  # it was built, so it was wanted
                _warn_once(f"the slower {candidate!r} kernels", candidate, reasons[0])
            return candidate
        reasons.append(f"{candidate}: {reason}")
    cause = (
        "; ".join(reasons) or f"there is no fused kernel for {device.type} devices: use a CPU or a CUDA GPU"
    )
    if device.type != "meta":
        _warn_once("its slow pure-PyTorch path", "reference", cause)
    return "reference"


def _warn_once(what: str, name: str, cause: str) -> None:
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(
            f"haframe_fast runs {what} ({cause}). Pass backend={name!r} to choose that without this warning.",
            SlowPathWarning,
            stacklevel=3,
        )
