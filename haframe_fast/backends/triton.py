"""The Triton kernels of kernels/. Triton itself is imported when one is first asked for."""

from __future__ import annotations

import functools
import importlib
import os
import re
import shutil
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

OLDEST_TRITON = (3, 6)
OLDEST_CAPABILITY = (8, 0)
STRIDED_ROWS = True
# The file of kernels/ that holds each function of `Backend`.
FILES = {
    "prepare_tree": "tree_layout",
    "prepare_shard": "tree_layout",
    "tree_product": "tree_product",
    "tree_loss": "tree_loss",
    "shard_pass": "shard",
    "shard_top": "shard_top",
    "dense_loss": "dense_loss",
    "scale_grad": "batch",
}


def __getattr__(name: str) -> Any:
    if name not in FILES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_kernels(FILES[name]), name)


@functools.cache
def _kernels(name: str) -> ModuleType:
    return importlib.import_module(f"haframe_fast.kernels.{name}")


def why_not(device: torch.device, dtype: torch.dtype, dense: bool) -> str | None:
    if dtype == torch.float64:
        return "its kernels compute in float32: pass float32, bfloat16 or float16 features"
    needs_gpu = (
        f"it needs tensors on a CUDA device, got {device.type} "
        "(or set TRITON_INTERPRET=1 before Triton is imported, to test it slowly on the CPU)"
    )
    if device.type != "cuda" and not (device.type == "cpu" and os.environ.get("TRITON_INTERPRET")):
        return needs_gpu
    if reason := _why_no_triton():
        return reason
    if _kernels("launch").INTERPRETED:
        return None if device.type == "cpu" else "TRITON_INTERPRET is set: unset it to run on a GPU"
    return _why_no_compiler(device) if device.type == "cuda" else needs_gpu


def _why_no_triton() -> str | None:
    wanted = "pip install 'triton>={}.{}'".format(*OLDEST_TRITON)
    try:
        version = importlib.import_module("triton").__version__
    except ImportError as error:
        return f"Triton cannot be imported ({error}): {wanted}"
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TRITON:
        return f"Triton {version} is too old: {wanted}"
    return None


def _why_no_compiler(device: torch.device) -> str | None:
    if torch.version.hip:
        return "its kernels are for NVIDIA GPUs, and this is a ROCm build of PyTorch"
    if not torch.cuda.is_available():
        return "PyTorch sees no CUDA device"
    if (capability := torch.cuda.get_device_capability(device)) < OLDEST_CAPABILITY:
        return "it needs compute capability {}.{} or newer, got {}.{}".format(*OLDEST_CAPABILITY, *capability)
    if os.name == "posix" and not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton builds its launcher with a C compiler: install gcc, or set CC"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # as Triton looks it up
    if not Path(sysconfig.get_path("include", scheme), "Python.h").exists():
        return "Triton builds its launcher against Python.h: install Python's headers, such as python3-dev"
    try:
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:  # its first use compiles, links and loads C code, which fails in many ways
        return f"Triton cannot start ({type(error).__name__}: {error})"
    return None
