"""When the back end can run, and what it says when it cannot."""

import os
import subprocess
import sys
import sysconfig
from types import SimpleNamespace

import pytest
import torch

from haframe_fast import backends
from haframe_fast.backends import triton as backend
from haframe_fast.errors import SlowPathWarning
from tests.support import ROOT

CUDA = torch.device("cuda", 0)


def reason(device=CUDA, dtype=torch.float32):
    return backend.why_not(device, dtype, False)


@pytest.fixture
def a_gpu(monkeypatch, tmp_path):
    from haframe_fast.kernels import launch

    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setenv("CC", "cc")
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: tmp_path)
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=lambda: None))
    monkeypatch.setattr(sys.modules["triton"].runtime, "driver", driver)
    return driver.active


def test_asking_imports_no_triton():
    program = (
        "import sys, torch, haframe_fast.backends.triton as backend\n"
        "print(backend.why_not(torch.device('cpu'), torch.float32, False))\n"
        "assert 'triton' not in sys.modules and not torch.cuda.is_initialized()"
    )
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=environment, text=True)
    assert "TRITON_INTERPRET=1" in output


def test_types_and_devices(a_gpu):
    assert reason() is None
    assert "float32" in reason(dtype=torch.float64)
    assert "CUDA device, got cpu" in reason(torch.device("cpu"))
    assert "CUDA device, got meta" in reason(torch.device("meta"))


def test_an_old_gpu(a_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "8.0 or newer, got 7.5" in reason()


def test_no_c_compiler(a_gpu, monkeypatch):
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    assert "install gcc" in reason()


def test_auto_falls_back_without_pythons_headers(a_gpu, tmp_path):
    (tmp_path / "Python.h").unlink()
    with pytest.warns(SlowPathWarning, match="Python.h.*python3-dev"):
        assert backends.choose.__wrapped__("auto", CUDA, torch.float32, True) == "reference"


def test_any_other_failure_to_start(a_gpu):
    def fail():
        raise subprocess.CalledProcessError(1, "gcc")

    a_gpu.get_current_target = fail
    assert "cannot start (CalledProcessError: Command 'gcc'" in reason()


def test_an_old_or_missing_triton(a_gpu, monkeypatch):
    monkeypatch.setattr(sys.modules["triton"], "__version__", "3.2.0+git1")
    assert "3.2.0+git1 is too old: pip install" in reason()
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "cannot be imported" in reason()
