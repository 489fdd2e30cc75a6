"""Compiles the Triton kernels with no GPU, and prints each binary's resources as JSON.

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
from haframe_fast.tables.shard import ShardTables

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
def tables(classes):
    return hf.build_frame(synthetic.ranked_taxonomy(classes), gamma=2.0).tables


def loss_call(classes, dim, dtype, soft=False, everything=False, rows=16):
    """With `everything`, all options are on and no tensor is aligned."""
    shift = int(everything)
    features = torch.empty(rows * dim + shift, dtype=dtype)[shift:].view(rows, dim)
    target = torch.empty(rows, classes) if soft else torch.zeros(rows + shift, dtype=torch.int64)[shift:]
    weight = torch.ones(2 * classes)[1:] if everything else None
    options = LossOptions(-100, "mean", 0.1 * shift, True, everything, everything)
    return features, target, weight, torch.ones(2, dtype=torch.float64), options


def plain(layout=None):
    layout = layout or backend.prepare_tree(tables(10000), CPU)
    for rows in (16, 1, 33):  # these share their binaries
        backend.tree_loss(layout, *loss_call(layout.classes, layout.classes, torch.bfloat16, rows=rows))


def tree(*kinds):
    for classes, dtype, soft, everything in kinds:
        layout = backend.prepare_tree(tables(classes), CPU)
        call = loss_call(classes, classes, dtype, soft, everything)
        backend.tree_loss(layout, *call)
        backend.tree_product(layout, call[0], transpose=soft)


def shard():
    layout = backend.prepare_shard(ShardTables(tables(10000), 0, 5000), CPU)
    coefficients = torch.empty(16, len(layout.parts.starts) - 1, 10, dtype=torch.float64)
    for dtype, soft in [(torch.bfloat16, False), (torch.float32, True)]:
        features, target, weight, _, options = loss_call(5000, 5000, dtype, soft, soft)
        backend.shard_summaries(layout, features, target, weight, options)
        backend.shard_gradient(layout, features, target, weight, options, coefficients)


def dense():
    for (classes, dim), soft in itertools.product([(100, 128), (100, 129), (1010, 1024)], (False, True)):
        frame = DenseTables.of(torch.ones(classes, dim))
        backend.dense_loss(frame, *loss_call(classes, dim, torch.float16, soft))
    for dtype in (torch.float32, torch.float16):
        backend.scale_grad(torch.ones(3, 17, dtype=dtype), torch.ones(3), torch.ones(3), False)


GROUPS = {
    "plain": plain,
    "options": lambda: tree(
        (100, torch.float32, False, False),
        (10000, torch.float16, True, True),
        (40000, torch.bfloat16, False, True),
    ),
    "shard": shard,
    "dense": dense,
}


def dump(binary, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def resources(binary, constants):
    usage, ptx = dict(re.findall(r"(\w+):(\d+)", dump(binary, "-res-usage"))), binary.asm["ptx"]
    return {
        "kernel": binary.name,
        **constants,
        "warps": binary.metadata.num_warps,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared": binary.metadata.shared,
        "assertions": binary.asm["ttir"].count("tt.assert"),
        "can_trap": "__assertfail" in ptx,
        "stale_loads": "ld.global.nc" in ptx,
        "atomics": len(re.findall(r"\b(?:atom|red)\.", ptx)),
        "narrow_accesses": len(re.findall(r"(?:ld|st)\.global\.b16", ptx)),
    }


def compile_calls(capability, calls):
    """Each binary, with its first pointer's type and its constants."""
    binaries, run = {}, triton.JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        binary = run(function, *arguments, grid=grid, warmup=True, **options)
        constants = {name: value for name, value in zip(function.arg_names, arguments) if name.isupper()}
        binaries.setdefault(binary.hash, (binary, {"type": str(arguments[0].dtype), **constants}))

    triton.runtime.driver.set_active(Driver(capability))
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
    ):
        for call in calls:
            call()
    return list(binaries.values())


if __name__ == "__main__":
    for compiled in compile_calls(int(sys.argv[1]), [GROUPS[name] for name in sys.argv[2:] or GROUPS]):
        print(json.dumps(resources(*compiled)))
