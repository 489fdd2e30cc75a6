"""The back ends, and the one place that chooses between them."""

from __future__ import annotations

import functools
import importlib
import warnings
from importlib.util import find_spec
from typing import cast

import torch

from ..errors import BackendError, SlowPathWarning
from ..interface.backend import Backend, check_name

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
                _warn_once(candidate, reasons[0])
            return candidate
        reasons.append(f"{candidate}: {reason}")
    cause = (
        "; ".join(reasons) or f"there is no fused kernel for {device.type} devices: use a CPU or a CUDA GPU"
    )
    if device.type != "meta":
        _warn_once("reference", cause)
    return "reference"


@functools.cache
def fall_back(name: str, device: torch.device, dtype: torch.dtype, fault: str) -> str:
    """What "auto" takes where a kernel of `name` failed its self-check."""
    preferred = PREFERENCE[device.type, False]
    later = preferred[preferred.index(name) + 1 :]
    usable = (each for each in later if load(each).why_not(device, dtype, False) is None)
    successor = next(usable, "reference")
    _warn_once(successor, f"a {name!r} kernel failed its self-check: {fault}", about=name)
    return successor


def _warn_once(name: str, cause: str, about: str | None = None) -> None:
    if (about or cause) not in _warned:
        _warned.add(about or cause)
        what = "its slow pure-PyTorch path" if name == "reference" else f"the slower {name!r} kernels"
        warnings.warn(
            f"haframe_fast runs {what} ({cause}). Pass backend={name!r} to choose that without this warning.",
            SlowPathWarning,
            stacklevel=3,
        )
