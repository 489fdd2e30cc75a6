"""Frames that cannot be built are refused first, from a true count of memory."""

import json
import math
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.frame import build_frames, eigen, limits, memory, simplex_etf
from tests.frame.eigen_cases import eigen_frame, point_distances
from tests.support import ROOT

GB = 10**9


@pytest.fixture
def free(monkeypatch):
    """Sets the free memory, and fails a test that gets as far as a solver."""
    for name in ("random_rotation", "matrix_floor", "_symmetric_roots"):
        monkeypatch.setattr(eigen, name, lambda *args: pytest.fail("the frame was not refused"))
    return lambda count: monkeypatch.setattr(limits, "free_memory", lambda device: count)


def test_a_frame_too_large_for_memory_is_refused_before_it_is_allocated(free):
    free(16 * GB)
    taxonomy = synthetic.ranked_taxonomy(40_000)
    tracemalloc.start()
    with pytest.raises(hf.FrameError, match=r"40,000 x 40,000 takes 3\d\.\d\d GB.* 16\.00 GB.*method='tree'"):
        eigen_frame(taxonomy, dtype=torch.float32)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


def test_every_way_to_a_dense_frame_is_limited(free):
    free(GB)
    with pytest.raises(hf.FrameError, match="10 x 100,000,000 takes"):
        eigen_frame(synthetic.flat_taxonomy(10), dim=10**8)
    with pytest.raises(hf.FrameError, match="cluster the distances into a tree"):
        eigen_frame(point_distances(10), dim=10**8)
    with pytest.raises(hf.FrameError, match="20,000 x 20,000 takes"):
        simplex_etf(20_000)
    with pytest.raises(hf.FrameError, match="1,000 x 1,000 and the 199 beside it"):
        build_frames(synthetic.flat_taxonomy(1000), gamma=[2.0] * 200, method="eigen")


def test_the_solvers_limits(free):
    free(math.inf)
    with pytest.raises(hf.FrameError, match="eigenproblem of 33,000 rows.* takes 32,766.*method='tree'"):
        eigen_frame(synthetic.chain_taxonomy(33_000))
    with pytest.raises(hf.FrameError, match="50,000 x 50,000 has more entries than the QR solver"):
        eigen_frame(synthetic.flat_taxonomy(50_000))
    gpu = torch.device("cuda", 0)
    limits.check_limits([limits.Size(30_000, 30_000, 23_000)], gpu, torch.float32, "")
    with pytest.raises(hf.FrameError, match="solver on cuda:0 takes 23,000"):
        limits.check_limits([limits.Size(30_000, 30_000, 23_001)], gpu, torch.float32, "")


@pytest.mark.parametrize("short", ["cpu", "cuda"])
def test_a_cuda_frame_needs_room_on_the_device_and_on_the_host(short, monkeypatch):
    monkeypatch.setattr(limits, "free_memory", lambda device: GB if device.type == short else 80 * GB)
    with pytest.raises(hf.FrameError, match=f"of memory on {short}"):
        limits.check_limits([limits.Size(10_000, 10_000, 2000)], torch.device("cuda", 0), torch.float32, "")


def test_cusolver_is_given_a_workspace_of_four_matrices():
    gpu, rows = torch.device("cuda", 0), 10_000
    needed = limits.bytes_needed([limits.Size(rows, rows, rows)], gpu, torch.float32)[gpu]
    assert needed > (3 + 4) * 8 * rows**2  # beside the rotation, the matrix and its eigenvectors


MEASURE = """
import json, re, sys, torch
from pathlib import Path
from haframe_fast import synthetic
from haframe_fast.frame import build_frame, limits

def resident(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

torch.set_num_threads(1)
build_frame(synthetic.flat_taxonomy(300), gamma=2, method="eigen")
shape, size, dim, rows = json.loads(sys.argv[1])
taxonomy, before = getattr(synthetic, shape)(size), resident("VmRSS")
build_frame(taxonomy, gamma=2, method="eigen", dim=dim)
sizes = [limits.Size(taxonomy.num_classes, dim, rows)]
print(resident("VmHWM") - before, limits.bytes_needed(sizes, limits.HOST, torch.float32)[limits.HOST])
"""


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads the peak memory from /proc")
@pytest.mark.parametrize(
    "case",
    [
        ("flat_taxonomy", 100, 400_000, 1),
        ("chain_taxonomy", 100, 300_000, 100),
        ("chain_taxonomy", 2500, 2501, 2500),
    ],
    ids=["rotation", "products", "eigenproblem"],
)
def test_the_estimate_covers_the_real_peak(case):
    command = [sys.executable, "-c", MEASURE, json.dumps(case)]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    peak, estimate = map(int, output.split())
    assert (estimate - limits.SMALL_SCRATCH) / 2 < peak <= estimate


SLURM_2 = {
    "proc/self/cgroup": "0::/slurm/job_7/step_0\n",
    "sys/fs/cgroup/slurm/job_7/step_0/memory.max": "max\n",
    "sys/fs/cgroup/slurm/job_7/memory.max": "70000\n",
    "sys/fs/cgroup/slurm/job_8/memory.max": "20000\n",
    "sys/fs/cgroup/slurm/memory.max": "80000\n",
}
SLURM_1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/\n4:memory:/slurm/job_7\n1:name=systemd:/slurmd\n0::/\n",
    "sys/fs/cgroup/memory/slurm/job_7/memory.limit_in_bytes": "60000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 1_024_000),
        ({"sys/fs/cgroup/memory.max": "max\n"}, 1_024_000),
        ({"sys/fs/cgroup/memory.max": "90000\n"}, 90_000 - 10_240),
        ({"sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n"}, 0),
        (SLURM_2, 70_000 - 10_240),
        (SLURM_1, 60_000 - 10_240),
        # A container sees its own cgroup as the top, though /proc names it by the host's path.
        ({"proc/self/cgroup": "0::/docker/ab12\n", "sys/fs/cgroup/memory.max": "90000\n"}, 90_000 - 10_240),
    ],
)
def test_free_host_memory_is_the_least_that_machine_and_cgroups_leave(files, expected, tmp_path):
    files = files | {
        "proc/meminfo": "MemFree: 1 kB\nMemAvailable:  1000 kB\n",
        "proc/self/status": "RssAnon:\t 10 kB\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.free_host_memory(tmp_path) == expected


def test_without_proc_the_machines_memory_counts(tmp_path):
    assert memory.free_host_memory(tmp_path) >= memory.free_host_memory() > 0
