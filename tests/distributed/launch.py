"""Runs a function of a test module on several gloo processes, and gives what each returned."""

import importlib
import os
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support import ROOT

ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}


def launch(function, size, folder):
    if not (dist.is_available() and dist.is_gloo_available()):
        pytest.skip("this torch has no gloo")
    command = [
        sys.executable,
        "-m",
        "tests.distributed.launch",
        function.__module__,
        function.__name__,
        folder,
    ]
    workers = [
        subprocess.Popen([*command, str(rank), str(size)], cwd=ROOT, env=ENVIRONMENT) for rank in range(size)
    ]
    try:
        assert [each.wait(600) for each in workers] == [0] * size
    finally:
        for each in workers:
            each.kill()
    return [torch.load(folder / f"{rank}-of-{size}.pt") for rank in range(size)]


if __name__ == "__main__":
    module, name, folder, rank, size = sys.argv[1:]
    store = Path(folder, f"store-{size}").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=300), int(size), int(rank))
    result = getattr(importlib.import_module(module), name)(int(rank), Path(folder))
    torch.save(result, Path(folder, f"{rank}-of-{size}.pt"))
    dist.barrier()
    dist.destroy_process_group()
