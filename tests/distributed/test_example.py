"""examples/train_sharded.py under torchrun."""

import re
import subprocess
import sys

import pytest

from tests.distributed.launch import ENVIRONMENT
from tests.support import ROOT


@pytest.mark.slow
def test_it_learns_on_two_ranks_and_resumes_on_one(tmp_path):
    def run(ranks, steps):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        options = ["--classes=101", "--rows=64", f"--steps={steps}", f"--output={tmp_path}"]
        command = [*torchrun, f"--nproc-per-node={ranks}", "examples/train_sharded.py", *options]
        environment = ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
        return subprocess.run(
            command, cwd=ROOT, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    for output, first_step in [(run(2, 30), 1), (run(1, 1), 31)]:
        assert output.startswith(f"step {first_step}:")
        assert float(re.search(r"top-1 (.*)%", output)[1]) > 90
