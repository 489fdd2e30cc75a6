"""Compiles the CUDA extension with nvcc, for setup.py. It needs neither a GPU nor torch."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path

SOURCES = ["csrc/cuda/launch.cu", "csrc/cuda/bindings.cpp"]
KERNEL_FLAGS = ["-std=c++17", "-O3"]
# Code for an architecture also runs on the later ones of its major version, so the first of each
# newer family is enough. sm_110 is only found beside Arm processors.
DEFAULT_ARCHITECTURES = ("75", "80", "86", "89", "90", "100", "120")
NAMED_ARCHITECTURES = {
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}
OLDEST = 75


class CudaBuildError(Exception):
    pass


def _toolkit() -> str | None:
    return os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")


def find_nvcc() -> str | None:
    """nvcc under CUDA_HOME or CUDA_PATH if one is set; else on the PATH, or in the usual place."""
    if home := _toolkit():
        return shutil.which("nvcc", path=os.path.join(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def _run(command: Sequence[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise CudaBuildError(f"{command[0]} does not run: {error}") from None
    if result.returncode:
        raise CudaBuildError(f"{shlex.join(command)} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def gencode_flags(supported: Sequence[str], requested: str | None) -> list[str]:
    """The targets of TORCH_CUDA_ARCH_LIST, or by default sm_75 and newer, with PTX for later GPUs."""
    if requested and requested.strip():
        machine, ptx = _parse_list(requested, supported)
        pairs = [(name, f"sm_{name}") for name in machine] + [(name, f"compute_{name}") for name in ptx]
    else:
        machine = [name for name in DEFAULT_ARCHITECTURES if name in supported]
        if "90" not in machine:
            raise CudaBuildError("this nvcc cannot compile for sm_90: install CUDA 12 or newer")
        # The kernels use nothing newer than these two, and making PTX is most of the build's time.
        pairs = [("75" if int(name) < 90 else "90", f"sm_{name}") for name in machine]
        pairs.append(("90", "compute_90"))
    return [f"-gencode=arch=compute_{source},code={target}" for source, target in pairs]


def _parse_list(requested: str, supported: Sequence[str]) -> tuple[list[str], list[str]]:
    words = re.split(r"[;,\s]+", requested.strip())
    entries = [entry for word in words if word for entry in NAMED_ARCHITECTURES.get(word, word).split(";")]
    machine, ptx = [], []
    for entry in entries:
        if not (match := re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)):
            raise CudaBuildError(
                f"expected entries such as 8.6 or 9.0+PTX in TORCH_CUDA_ARCH_LIST, got {entry!r}"
            )
        number = match[1] + match[2]
        # Container images set the list for torch, with GPUs too old for these kernels or for nvcc.
        if int(number) < OLDEST or number not in supported:
            print(
                f"warning: TORCH_CUDA_ARCH_LIST has {entry}, for which the CUDA kernels cannot be built here"
            )
            continue
        machine.append(number + match[3])
        if match[4]:
            ptx.append(number + match[3])
    if not machine:
        raise CudaBuildError(
            f"this nvcc can build the kernels for nothing in TORCH_CUDA_ARCH_LIST={requested}"
        )
    return list(dict.fromkeys(machine)), list(dict.fromkeys(ptx))


def build(output: Path, include_dirs: Sequence[str]) -> None:
    """Write the extension module to `output`."""
    if (nvcc := find_nvcc()) is None:
        place = f"{_toolkit()} has no bin/nvcc" if _toolkit() else "nvcc is not on the PATH"
        raise CudaBuildError(f"{place}; set CUDA_HOME to the toolkit")
    supported = re.findall(r"sm_(\d+)", _run([nvcc, "--list-gpu-code"]))
    targets = gencode_flags(supported, os.environ.get("TORCH_CUDA_ARCH_LIST"))
    python = [sysconfig.get_path("include"), sysconfig.get_path("platinclude")]
    flags = [
        *KERNEL_FLAGS,
        *(f"-I{path}" for path in (*include_dirs, *python)),
        f"--threads={os.environ.get('MAX_JOBS') or 0}",  # 0 is one for each core
        "-Xcompiler=-fPIC,-fvisibility=hidden",
        # With its own hidden runtime, the module needs only the driver and cannot clash with torch's.
        "-cudart=static",
        "-Xlinker=--exclude-libs=ALL",
        f"-L{Path(nvcc).resolve().parents[1] / 'lib'}",  # NVIDIA's wheels lack the lib64 that nvcc tries
    ]
    print(f"building the CUDA kernels with {nvcc} {' '.join(targets)}")
    output.parent.mkdir(parents=True, exist_ok=True)
    _run([nvcc, "-shared", *flags, *targets, *SOURCES, "-o", str(output)])
