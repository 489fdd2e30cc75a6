"""setup.py's CUDA part, and the extension that it built."""

import os
import shutil
import subprocess
import sys
import tarfile
from types import SimpleNamespace

import pytest
import torch

import cuda_build
import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.backends import cuda
from haframe_fast.backends.cuda import device as cuda_device
from haframe_fast.errors import BackendError
from haframe_fast.interface.extension import load_extension
from tests.cuda import host
from tests.cuda.test_resources import planned_kernels
from tests.support import ROOT

CUDA_12 = ["50", "70", "75", "80", "86", "87", "89", "90"]
CUDA_13 = ["75", "80", "86", "87", "88", "89", "90", "100", "103", "110", "120", "121"]


def targets(supported, requested):
    return " ".join(flag.split("code=")[-1] for flag in cuda_build.gencode_flags(supported, requested))


@pytest.mark.parametrize(
    ("supported", "requested", "expected"),
    [
        (CUDA_12, None, "sm_75 sm_80 sm_86 sm_89 sm_90 compute_90"),
        (CUDA_13, " ", "sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120 compute_90"),
        ([*CUDA_12, "130", "131"], None, "sm_75 sm_80 sm_86 sm_89 sm_90 compute_90"),
        (CUDA_13, "9.0", "sm_90"),
        (CUDA_13, "8.0;8.6 9.0a;12.0+PTX;", "sm_80 sm_86 sm_90a sm_120 compute_120"),
        (CUDA_13, "Ampere;8.0", "sm_80 sm_86 compute_86"),
        (CUDA_12, "7.0 7.5 8.0 12.0+PTX", "sm_75 sm_80"),
    ],
)
def test_targets(supported, requested, expected):
    assert targets(supported, requested) == expected


@pytest.mark.parametrize(("requested", "message"), [("sm_90", "got 'sm_90'"), ("6.1", "for nothing in")])
def test_a_useless_list_is_named(requested, message):
    with pytest.raises(cuda_build.CudaBuildError, match=message):
        targets(CUDA_13, requested)


@pytest.fixture
def project(tmp_path):
    """A copy of the sources, with an nvcc that fails under `broken` and none under `empty`."""
    pytest.importorskip("pybind11")
    for name in ("haframe_fast", "kernels", "csrc"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "cuda_build.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    nvcc = tmp_path / "broken" / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(
        '#!/bin/sh\n[ "$1" = --list-gpu-code ] && echo sm_90 && exit\necho it broke >&2\nexit 1\n'
    )
    nvcc.chmod(0o755)
    return tmp_path


def run_hook(project, hook, toolkit, **variables):
    """Call setuptools as pip does, with no C++ compiler."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("HAFRAME", "TORCH"))
    }
    variables |= {"CUDA_HOME": str(project / toolkit), "CC": "/missing/cc", "CXX": "/missing/c++"}
    command = [sys.executable, "-I", "-c", f"from setuptools import build_meta; build_meta.{hook}('dist')"]
    return subprocess.run(command, cwd=project, env=inherited | variables, capture_output=True, text=True)


@pytest.mark.parametrize("required", ["0", "1"])
@pytest.mark.parametrize(("toolkit", "cause"), [("empty", "has no bin/nvcc"), ("broken", "it broke")])
def test_a_failed_build_is_an_error_only_on_request(project, toolkit, cause, required):
    result = run_hook(project, "build_wheel", toolkit, HAFRAME_FAST_REQUIRE_CUDA=required)
    assert cause in result.stderr
    assert result.returncode == int(required)
    assert bool(list(project.glob("dist/*.whl"))) == (required == "0")


def test_a_missing_compiler_is_an_error_where_the_cpu_kernels_are_required(project):
    result = run_hook(project, "build_wheel", "empty", HAFRAME_FAST_REQUIRE_CPU="1")
    assert result.returncode == 1
    assert "/missing/c" in result.stderr
    assert not list(project.glob("dist/*.whl"))


def test_the_build_can_be_skipped(project):
    result = run_hook(project, "build_wheel", "broken", HAFRAME_FAST_SKIP_CUDA="1")
    assert result.returncode == 0
    assert "it broke" not in result.stderr


def test_an_sdist_made_without_nvcc_has_the_sources(project):
    assert run_hook(project, "build_sdist", "empty").returncode == 0
    with tarfile.open(next(project.glob("dist/*.tar.gz"))) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"cuda_build.py", *(f"csrc/cuda/{path.name}" for path in (ROOT / "csrc/cuda").iterdir())} <= names


@pytest.fixture
def extension():
    try:
        return load_extension("_cuda", cuda_device.INTERFACE_VERSION)
    except BackendError as error:
        if os.environ.get("HAFRAME_FAST_REQUIRE_CUDA") == "1":
            raise
        pytest.skip(str(error))


def test_the_extension_has_the_planned_kernels_and_refuses_arguments_of_another_size(extension):
    for name in planned_kernels():
        with pytest.raises(RuntimeError, match=f"do not fit the kernel {name}"):
            extension.launch(0, 0, name, 1, 1, 32, 0, b"\0" * 8)
    with pytest.raises(IndexError):
        extension.launch(0, 0, "labels3_float32", 1, 1, 32, 0, b"\0" * 8)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_driver_the_error_names_the_build(extension, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", lambda index: torch.no_grad())
    with pytest.raises(BackendError, match=r"CUDA could not start: .* built with CUDA \d+\.\d for compute_"):
        cuda_device.Gpu(0)


@pytest.mark.parametrize(
    ("cause", "remedy"), [("out of memory", "Free some"), ("no kernel image", "TORCH_CUDA_ARCH_LIST")]
)
def test_an_extension_that_cannot_start_gives_its_cause(monkeypatch, cause, remedy):
    def prepare_device(index):
        raise RuntimeError(f"CUDA could not load the kernel top: {cause}")

    built = SimpleNamespace(prepare_device=prepare_device, build_info=lambda: (13000, [900]))
    monkeypatch.setattr(cuda_device, "load_extension", lambda *_: built)
    monkeypatch.setattr(cuda, "open_gpu", cuda_device.open_gpu.__wrapped__)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", lambda index: torch.no_grad())
    reason = cuda.why_not(torch.device("cuda", 0), torch.float32, False)
    assert cause in reason
    assert remedy in reason
    assert ("reinstall" in reason) == (cause != "out of memory")


def test_static_shared_memory_is_left_to_the_kernels(tmp_path):
    """Runs launch.cu against a stand-in for the CUDA runtime, which refuses what a device would."""
    (tmp_path / "catalog.cuh").write_text(
        "void small(int) {}\nvoid large(long) {}\n"
        'template <class Visit> void each_kernel(Visit f) { f("small", small), f("large", large); }\n'
    )
    for name in ("launch.cu", "launch.h"):
        shutil.copy(host.KERNELS / name, tmp_path)
    sources = [host.EMULATOR / "runtime.cpp", f"-I{tmp_path}", *host.toolkit_includes()]
    host.run(host.find_compiler(), "-std=c++17", "-D__CUDA_ARCH_LIST__=900", *sources, "-o", tmp_path / "run")
    assert host.run(tmp_path / "run").split() == [str(49152 - 1024), str(49152 + 1024)]


@pytest.mark.parametrize(
    ("dtype", "dense", "reason"),
    [
        (torch.float32, False, "CUDA device, got cpu"),
        (torch.float64, False, "float64"),
        (torch.float32, True, "dense"),
    ],
)
def test_why_not(dtype, dense, reason):
    assert reason in cuda.why_not(torch.device("cpu"), dtype, dense)
    frame = hf.build_frame(synthetic.flat_taxonomy(4), gamma=1.0, dtype=dtype)
    with pytest.raises(BackendError, match=reason):
        features = torch.zeros(2, 4, dtype=dtype)
        hf.fixed_frame_loss(features, torch.arange(2), frame.vectors() if dense else frame, backend="cuda")
