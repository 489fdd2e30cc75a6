import os
import subprocess
import sys

import pytest
import torch

import haframe_fast as hf
from haframe_fast import backends
from haframe_fast.cli import check, main, trials
from tests.support import ROOT


@pytest.fixture
def only_cpu(monkeypatch):
    """The CPU kernel alone, on the smallest trial."""
    if reason := backends.load("cpu").why_not(check.CPU, torch.float32, False):
        pytest.skip(reason)
    for name in ("triton", "cuda"):
        monkeypatch.setattr(backends.load(name), "why_not", lambda *_: "switched off; switch it on")
    monkeypatch.setattr(check, "trials_for", lambda *given: trials.trials_for(*given)[:1])
    yield backends.load("cpu")
    backends.choose.cache_clear()


@pytest.mark.slow
def test_checks_every_back_end_that_can_run(capsys):
    assert main(["check"]) == 0
    output = capsys.readouterr().out
    assert f"haframe-fast {hf.__version__}" in output
    assert f"torch {torch.__version__}" in output
    for name in ("reference", "cpu", "triton", "cuda"):
        assert f"\n  {name}: " in output
    for name in check.FUSED:
        assert (f"  {name}: available" in output) == (f"\n{name} on " in output)
    usable = [name for name in check.FUSED if f"  {name}: available" in output]
    assert output.count(" ok (") >= sum(len(trials.trials_for(name, check.CPU)) for name in usable)
    assert output.endswith("all checks passed\n")


def test_says_why_a_back_end_is_missing(only_cpu, capsys):
    assert main(["check", "--require", "cpu"]) == 0
    assert "triton: not available: switched off; switch it on" in capsys.readouterr().out
    assert main(["check", "--require", "triton"]) == 1
    assert "FAILED: triton is required" in capsys.readouterr().out


@pytest.mark.parametrize("factor", [1.0001, torch.nan])
def test_a_wrong_gradient_fails(only_cpu, monkeypatch, capsys, factor):
    scale_grad = only_cpu.scale_grad
    monkeypatch.setattr(only_cpu, "scale_grad", lambda *arguments: scale_grad(*arguments) * factor)
    assert main(["check"]) == 1
    output = capsys.readouterr().out
    assert "MISMATCH in the gradient" in output
    assert output.endswith("FAILED: cpu on cpu\n")


def test_a_kernel_that_raises_fails(only_cpu, monkeypatch, capsys):
    def broken(*arguments):
        raise RuntimeError("no kernel image\nfor this device")

    monkeypatch.setattr(only_cpu, "tree_loss", broken)
    assert main(["check"]) == 1
    assert "ERROR RuntimeError: no kernel image for this device" in capsys.readouterr().out


def test_runs_as_a_user_would():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = "1"  # as in NVIDIA's containers
    command = [sys.executable, "-m", "haframe_fast", "check"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    if not torch.cuda.is_available():
        assert "triton: not available: it needs tensors on a CUDA device" in done.stdout
