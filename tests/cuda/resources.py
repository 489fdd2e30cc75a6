"""What ptxas says of each kernel."""

import os
import re
import subprocess
from typing import NamedTuple

import cuda_build
from tests.cuda.host import KERNELS, find_nvcc


class Usage(NamedTuple):
    registers: int
    local_bytes: int  # stack frame and spills


def catalog_name(symbol):
    """The name in catalog.cuh of a mangled symbol."""
    kind = re.search(r"\d+([a-z]+)_kernel", symbol)[1]
    if not (element := re.search(r"B?Float\d\d", symbol)):
        return kind
    if kind == "scale":
        return f"scale_{element[0].lower()}"
    rows, *soft = map(int, re.findall(r"L[ib](\d)E", symbol))
    if kind == "loss":
        kind = "soft" if soft[0] else "labels"
    return f"{kind}{rows}_{element[0].lower()}"


def compile_for(architecture):
    command = [find_nvcc(), *cuda_build.KERNEL_FLAGS, f"-arch={architecture}", "-cubin", "-Xptxas=-v"]
    result = subprocess.run(
        [*command, KERNELS / "launch.cu", "-o", os.devnull], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "warning" not in result.stderr, result.stderr
    usage = {}
    for report in result.stderr.split("Compiling entry function '")[1:]:
        usage[catalog_name(report.split("'")[0])] = Usage(
            int(re.search(r"Used (\d+) registers", report)[1]),
            sum(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill)", report))),
        )
    return usage
