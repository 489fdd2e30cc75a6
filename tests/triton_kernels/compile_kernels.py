"""Compiles the Triton kernels with no GPU, side by side, and says whether each binary fits the device.

    python -m tests.triton_kernels.compile_kernels 90 [PATTERN ...]

The number is the compute capability. The patterns choose among the variants, as in
"tree_loss_kernel bfloat16*". The real launchers give the arguments, and the driver only names the target,
so the binaries are the ones that a GPU would get. Run it without TRITON_INTERPRET.
"""

import fnmatch
import linecache
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import traceback
from typing import NamedTuple

import triton
from haframe_fast.kernels.launch import REGISTER_FILE
from triton.backends.compiler import GPUTarget

from tests.support import ROOT
from tests.triton_kernels.variants import every_variant, variants_of

MOST_SHARED = {90: 227 * 1024, 100: 227 * 1024}  # for a block; any other supported GPU has at least:
LEAST_SHARED = 99 * 1024


class Driver(NamedTuple):
    capability: int

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_for(capability, variant):
    triton.runtime.driver.set_active(Driver(capability))
    return variant.kernel.compile(variant.block, variant.arguments)


def dump(binary, tool, *options):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        return subprocess.check_output(
            [getattr(triton.knobs.nvidia, tool).path, *options, file.name], text=True
        )


def machine_code(binary):
    """The instructions, and for each jump its place, its goal and its line of source."""
    code, sources, labels, source = [], [], {}, ""
    for line in dump(binary, "nvdisasm", "--print-code", "--print-line-info").splitlines():
        if place := re.search(r'//## File "(.*?)", line (\d+)', line):
            # A binary from Triton's cache names the checkout that first compiled it, which may be gone.
            path = re.sub(r".*/kernels(?=/)", lambda _: str(ROOT / "kernels"), place[1])
            source = linecache.getline(path, int(place[2])).partition("#")[0].strip()
        elif label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(code)
        elif instruction := re.search(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", line):
            code.append(instruction[1])
            sources.append(source)
    goals = [re.search(r"BRA.*`\((\.L_\w+)\)", instruction) for instruction in code]
    return code, [(at, labels[goal[1]], sources[at]) for at, goal in enumerate(goals) if goal]


def faults(variant, binary, usage):
    ptx, name = binary.asm["ptx"], variant.kernel.name
    if spilled := usage["STACK"] + usage["LOCAL"]:
        yield f"spills {spilled} bytes"
    if usage["REG"] * 32 * binary.metadata.num_warps > REGISTER_FILE:
        yield "needs more registers than a multiprocessor has"
    if binary.metadata.shared > MOST_SHARED.get(binary.metadata.target.arch, LEAST_SHARED):
        yield "needs more shared memory than some GPUs have"
    if name == "draw_kernel" and not re.search(r"\b(?:wgmma\.mma_async|mma\.sync)\.", ptx):
        yield "does not use the tensor cores"
    if re.search(r"\b(?:atom|red)\.", ptx) and name != "scatter_kernel":
        yield "has atomics, so its results may not repeat"
    if "ld.global.nc" in ptx:
        yield "loads through the read-only cache, which would miss writes to the scratch"
    # The labels' assertion is there, and no overflow check came with it.
    if not binary.asm["ttir"].count("tt.assert") == ("__assertfail" in ptx) == name.endswith("loss_kernel"):
        yield "has other assertions than the one on the labels"
    # A loss's pivots are its only 2-byte accesses, where the rows are aligned.
    narrow = len(re.findall(r"(?:ld|st)\.global\.b16", ptx))
    if "GATHER=0 ALIGNED=1" in str(variant) and narrow > 3 * variant.block.rows:
        yield "has narrow accesses to aligned rows"


def cpu_seconds():
    """The assembler is a child process."""
    return sum(os.times()[:4])


def report(index):
    """A line about a variant, and whether it is sound."""
    variant, start = chosen[index], cpu_seconds()
    try:
        binary = compile_for(capability, variant)
    except Exception as error:
        return f"{variant!s:<62} FAILED to compile:\n{''.join(traceback.format_exception(error))}", False
    seconds = cpu_seconds() - start
    listed = re.findall(r"(\w+):(\d+)", dump(binary, "cuobjdump", "-res-usage"))
    usage = {key: int(value) for key, value in listed}
    found = "; ".join(faults(variant, binary, usage))
    memory = f"{usage['STACK'] + usage['LOCAL']:3} bytes spilled {binary.metadata.shared:6} shared"
    resources = f"{seconds:4.1f} s {usage['REG']:4} registers {memory}"
    return f"{variant!s:<62} {resources}  {'FAILED: ' + found if found else 'ok'}", not found


if __name__ == "__main__":
    capability, patterns = int(sys.argv[1]), sys.argv[2:] or ["*"]
    variants = variants_of(every_variant)
    chosen = [each for pattern in patterns for each in variants if fnmatch.fnmatch(str(each), pattern)]
    all_sound = bool(chosen)
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        for line, sound in pool.imap(report, range(len(chosen))):
            print(line, flush=True)
            all_sound &= sound
    sys.exit(0 if all_sound else 1)
