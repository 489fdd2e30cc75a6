"""`haframe-fast check`, and so a sanitizer's run of it, must reach every kernel that ships."""

import re

import pytest

from haframe_fast.backends import cuda
from haframe_fast.cli import trials
from tests.cuda import host


def shipped_kernels():
    source = (host.KERNELS / "catalog.cuh").read_text()
    typed = re.findall(r'visit\("(\w+)" \+ type', source)
    return {name + dtype for name in typed for dtype in cuda.TYPE_NAMES.values()} | set(
        re.findall(r'visit\("(\w+)",', source)
    )


@pytest.mark.parametrize("device", host.DEVICES)
def test_the_trials_launch_every_kernel(emulator, monkeypatch, device):
    emulator.limits, emulator.paused, loops = host.DEVICES[device], True, set()
    monkeypatch.setattr(trials, "multiprocessors", lambda _: emulator.limits.multiprocessors)
    launch = emulator.launch

    def watch(kernel, grid, *rest):
        if (pack := re.match(r"[a-z]+(\d)_", kernel)) and grid[1] * int(pack[1]) < trial.rows:
            loops.add(kernel.partition("_")[0])
        launch(kernel, grid, *rest)

    monkeypatch.setattr(emulator, "launch", watch)
    for trial in trials.trials_for("cuda", trials.CPU):
        if trial.kind == "tree":
            trials._outputs(trial, "cuda", trials.CPU, trial.dtype)
    assert set(emulator.launched) == shipped_kernels()
    assert loops >= {"labels4", "product2"}


@pytest.mark.slow
def test_the_trials_pass(emulator):
    emulator.limits = emulator.limits._replace(multiprocessors=trials.multiprocessors(trials.CPU))
    for trial in trials.trials_for("cuda", trials.CPU):
        passed, line = trials.verdict(trial, "cuda", trials.CPU)
        assert passed, f"{trial}: {line}"
