"""What bench/run_gpu.sh does when a step fails or hangs. A shell script stands in for Python."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("timeout"), reason="needs bash and GNU timeout")

SCRIPT = ROOT / "bench" / "run_gpu.sh"
PYTHON = """#!/bin/sh
case "$*" in
  *get_device_capability*) echo 9.0 ;;
  *find_nvcc*) echo /bin/nvcc ;;
  *"$FAIL"*) echo "the cause"; exit 1 ;;
  *"$HANG"*) exec sleep 60 ;;
  *--benchmark-only*) printf '=== ratios ===\\nthe table\\n' ;;
  *) echo "$*" ;;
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
        return subprocess.run(["bash", SCRIPT, *steps], env=environment, capture_output=True, text=True)

    return run


def verdicts(folder):
    lines = (folder / "summary.txt").read_text().splitlines()
    return {line.split()[0]: line.split(" s  ")[1] for line in lines}


def test_values_and_headline_timings_are_printed_before_the_rest_starts(run):
    done = run()
    assert done.returncode == 0
    places = [done.stdout.index(text) for text in ("--require cuda", "the table", "nccl ", "\nbench ")]
    assert places == sorted(places)


def test_every_path_that_it_hands_to_pytest_exists(run, tmp_path):
    run("nccl", "test")
    words = ((tmp_path / "nccl.log").read_text() + (tmp_path / "test.log").read_text()).split()
    paths = [word for word in words if word.startswith("tests/")]
    assert len(paths) > 5
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_a_failure_is_shown_and_the_rest_still_runs(run, tmp_path):
    done = run("test", "bench", FAIL="tests/gpu")
    assert done.returncode == 1
    assert "the cause" in done.stdout
    assert verdicts(tmp_path) == {"test": "FAILED: status 1", "bench": "passed"}


def test_a_step_that_hangs_leaves_time_for_the_later_ones(run, tmp_path):
    assert run("build", "check", HANG="setup.py", LIMIT="12").returncode == 1
    assert verdicts(tmp_path) == {"build": "FAILED: out of time", "check": "passed"}


def test_an_unknown_step_is_refused(run):
    done = run("benchmark")
    assert (done.returncode, "unknown step 'benchmark'" in done.stderr) == (2, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_says_that_there_is_no_gpu(run):
    done = run(PYTHON=sys.executable)
    assert (done.returncode, "sees a CUDA device" in done.stderr) == (2, True)
