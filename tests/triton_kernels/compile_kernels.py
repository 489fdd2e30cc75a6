"""Compiles every Triton binary that the package can launch, with no GPU, and prints its resources as JSON.

    python -m tests.triton_kernels.compile_kernels 90 [GROUP ...]

It calls the real launchers on CPU tensors, with a driver that only names the target, and each launch
compiles and does not run. So the binaries are the ones that a GPU would get. Run it without
TRITON_INTERPRET.
"""

import contextlib
import functools
import itertools
import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.backends import triton as backend
from haframe_fast.interface.backend import LossOptions
from haframe_fast.tables.dense import DenseTables

TYPES = (torch.float32, torch.bfloat16, torch.float16)
CPU = torch.device("cpu")


class Driver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


@functools.cache
def layout(classes):
    return backend.prepare_tree(hf.build_frame(synthetic.ranked_taxonomy(classes), gamma=2.0).tables, CPU)


def loss_calls(classes, dim, dtype):
    """Arguments of every kind: none but the type of the target may lead to another binary."""
    mix = torch.ones(2, dtype=torch.float64)
    for soft, (rows, shift, reduction) in itertools.product(
        (False, True), [(16, 0, "mean"), (1, 1, "none"), (5000 if classes < 200 else 3, 1, "mean")]
    ):
        features = torch.empty(rows * dim + shift, dtype=dtype)[shift:].view(rows, dim)
        target = torch.empty(rows, classes) if soft else torch.zeros(rows + shift, dtype=torch.int64)[shift:]
        weight = torch.ones(classes + 1)[1:] if shift else None
        yield features, target, weight, mix, LossOptions(shift, reduction, 0.1 * shift, rows > 1, not shift)


def tree(sizes):
    for classes, dtype in itertools.product(sizes, TYPES):
        for arguments in loss_calls(classes, classes, dtype):
            backend.tree_loss(layout(classes), *arguments)
            for transpose in (False, True):
                backend.tree_product(layout(classes), arguments[0], transpose)


def dense():
    shapes = [(100, 128), (17, 1), (100, 129), (1010, 1024)]
    for (classes, dim), dtype, precision in itertools.product(shapes, TYPES, ("ieee", "tf32")):
        torch.backends.cuda.matmul.fp32_precision = precision
        bare = DenseTables.of(torch.ones(classes, dim))
        for tables in (bare, bare._replace(similarity=torch.ones(classes, classes))):
            for arguments in loss_calls(classes, dim, dtype):
                backend.dense_loss(tables, *arguments)


def backward():
    for dtype, upstream, reuse in itertools.product(TYPES, (torch.ones(()), torch.ones(3)), (False, True)):
        scale = torch.ones(3) if dtype == torch.float16 else None
        backend.scale_grad(torch.ones(3, 16 + reuse, dtype=dtype), scale, upstream, reuse)


GROUPS = {
    "short": lambda: tree([2, 100, 512]),
    "long": lambda: tree([1010, 40000]),
    "dense": dense,
    "backward": backward,
}


def resources(binary, arguments, constants):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "kernel": binary.name,
        "type": str(arguments[0].dtype).removeprefix("torch."),
        **{name: value for name, value in constants.items() if name.isupper()},
        "warps": binary.metadata.num_warps,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared": binary.metadata.shared,
        "assertions": binary.asm["ttir"].count("tt.assert"),
        "can_trap": "__assertfail" in binary.asm["ptx"],
        "stale_loads": "ld.global.nc" in binary.asm["ptx"],
        "atomics": len(re.findall(r"\b(?:atom|red)\.", binary.asm["ptx"])),
        "tensor_cores": "mma.sync" in binary.asm["ptx"],
    }


def compile_groups(capability, groups):
    """Each binary, with the arguments of its first launch."""
    binaries, run = {}, triton.JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **constants):
        binary = run(function, *arguments, grid=grid, warmup=True, **constants)
        binaries.setdefault(binary.hash, (binary, arguments, constants))

    triton.runtime.driver.set_active(Driver(capability))
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
    ):
        for group in groups:
            GROUPS[group]()
    return list(binaries.values())


if __name__ == "__main__":
    for compiled in compile_groups(int(sys.argv[1]), sys.argv[2:] or GROUPS):
        print(json.dumps(resources(*compiled)))
