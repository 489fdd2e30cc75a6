"""bench/run_gpu.sh, with stand-ins for Python and compute-sanitizer."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("timeout"), reason="needs bash and GNU timeout")

PYTHON = """#!/bin/sh
case "$*" in
  *get_device_capability*) echo 9.0 ;;
  *find_nvcc*) echo /bin/nvcc ;;
  *"$FAIL"*) echo "the cause"; exit 1 ;;
  *"$HANG"*) exec sleep 60 ;;
  *) echo "ran $* for $TORCH_CUDA_ARCH_LIST" ;;
esac
"""


@pytest.fixture
def run(tmp_path):
    for name, text in {"python": PYTHON, "compute-sanitizer": '#!/bin/sh\nshift 4\nexec "$@"\n'}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def run(*steps, **variables):
        defaults = {"PYTHON": str(tmp_path / "python"), "OUT": str(tmp_path), "FAIL": "?!", "HANG": "?!"}
        environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", **defaults, **variables}
        command = ["bash", ROOT / "bench" / "run_gpu.sh", *steps]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


def verdicts(folder):
    lines = (folder / "summary.txt").read_text().splitlines()
    return {line.split()[0]: line.split(" s  ")[1] for line in lines}


def test_runs_every_step(run, tmp_path):
    assert run().returncode == 0
    sanitizers = [f"sanitize-{tool}" for tool in ("memcheck", "racecheck", "synccheck")]
    assert verdicts(tmp_path) == dict.fromkeys(["build", "check", "test", *sanitizers, "bench"], "passed")
    assert (tmp_path / "build.log").read_text().endswith("for 9.0\n")
    assert "--require cuda" in (tmp_path / "check.log").read_text()


def test_a_failure_is_shown_and_the_rest_still_runs(run, tmp_path):
    done = run("test", "bench", FAIL="tests/gpu")
    assert done.returncode == 1
    assert "the cause" in done.stdout
    assert verdicts(tmp_path) == {"test": "FAILED: status 1", "bench": "passed"}


def test_a_step_stops_at_the_limit(run, tmp_path):
    assert run("test", HANG="tests/gpu", LIMIT="2").returncode == 1
    assert verdicts(tmp_path) == {"test": "FAILED: out of time"}


def test_an_unknown_step_is_refused(run):
    done = run("benchmark")
    assert (done.returncode, "unknown step 'benchmark'" in done.stderr) == (2, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_says_that_there_is_no_gpu(run):
    done = run(PYTHON=sys.executable)
    assert (done.returncode, "sees a CUDA device" in done.stderr) == (2, True)
