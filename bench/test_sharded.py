"""A training step of the sharded layer beside the same layer under DDP, on two gloo processes."""

from __future__ import annotations

import json
import os
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import haframe_fast as hf
from bench.harness import Report, process_peak
from haframe_fast import synthetic

RANKS, ROWS, WIDTH, STEPS = 2, 256, 128, 3


def bytes_written() -> int:
    """All that this process has handed to the system, which during a step goes to gloo's sockets."""
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


def worker(variant: str, classes: int, rank: int, folder: Path) -> None:
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=RANKS, rank=rank)
    frame = hf.build_frame(synthetic.ranked_taxonomy(classes), gamma=5.0)
    layer: torch.nn.Module
    if variant == "sharded":
        layer = hf.FrameLinear(WIDTH, frame, device="meta")
        hf.distributed.shard_classes(layer, init_device_mesh("cpu", (RANKS,)))
    else:
        layer = DistributedDataParallel(hf.FrameLinear(WIDTH, frame), gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(layer.parameters(), fused=True)
    torch.manual_seed(rank)
    hidden, labels = torch.randn(ROWS, WIDTH, requires_grad=True), torch.randint(classes, (ROWS,))
    seconds = []
    for _ in range(1 + STEPS):
        dist.barrier()
        start, before = time.perf_counter(), bytes_written()
        optimizer.zero_grad()
        layer(hidden, labels).backward()
        optimizer.step()
        dist.barrier()
        seconds.append(time.perf_counter() - start)
    figures = {
        "seconds": statistics.median(seconds[1:]),
        "sent": bytes_written() - before,
        "peak": process_peak(),
    }
    (folder / f"{rank}.json").write_text(json.dumps(figures))
    dist.destroy_process_group()


def measure(variant: str, classes: int, folder: Path) -> dict[str, float]:
    """The greatest of each figure over the ranks, which have one thread each."""
    (folder := folder / f"{variant}-{classes}").mkdir()
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    command = [sys.executable, "-m", "bench.test_sharded", variant, str(classes), str(folder)]
    root = Path(__file__).parents[1]
    workers = [subprocess.Popen([*command, str(rank)], cwd=root, env=environment) for rank in range(RANKS)]
    try:
        assert [each.wait(900) for each in workers] == [0] * RANKS
    finally:
        for each in workers:
            each.kill()
    figures = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]
    return {name: max(each[name] for each in figures) for name in figures[0]}


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="it counts bytes as Linux does")
def test_beside_data_parallel(benchmark: Any, report: Report, tmp_path: Path) -> None:
    ours = benchmark.pedantic(measure, ("sharded", 1_000_000, tmp_path))
    theirs, small = measure("ddp", 1_000_000, tmp_path), measure("sharded", 10_000, tmp_path)
    case = f"sharded {RANKS} x {ROWS} x {WIDTH} x 1,000,000"
    report.cost(case, "DDP", ours["seconds"], theirs["seconds"], at_most=1)
    for what, name, other, limit in [
        ("peak memory a rank over DDP", "peak", theirs, 0.6),
        ("bytes sent over DDP", "sent", theirs, 0.02),
        ("bytes sent over 10,000 classes", "sent", small, 2),
    ]:
        note = f"{ours[name] / 1e6:,.2f} against {other[name] / 1e6:,.2f} MB"
        report.figure(case, what, ours[name] / other[name], "x", at_most=limit, note=note)


if __name__ == "__main__":
    worker(sys.argv[1], int(sys.argv[2]), int(sys.argv[4]), Path(sys.argv[3]))
