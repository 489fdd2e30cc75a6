"""What ptxas says of each kernel. `python -m tests.cuda.resources` prints it as a table."""

import os
import re
import subprocess
from typing import NamedTuple

import cuda_build
from tests.cuda.host import KERNELS, find_nvcc


class Usage(NamedTuple):
    registers: int
    local_bytes: int  # stack frame and spills
    static_shared: int


def catalog_name(symbol):
    """The name in catalog.cuh of a mangled symbol."""
    kind = re.search(r"\d+([a-z]+)_kernel", symbol)[1]
    if not (element := re.search(r"B?Float\d\d", symbol)):
        return kind
    if kind == "scale":
        return f"scale_{element[0].lower()}"
    rows, streamed, *soft = map(int, re.findall(r"L[ib](\d)E", symbol))
    if kind == "loss":
        kind = "soft" if soft[0] else "labels"
    return f"{'streamed_' * streamed}{kind}{rows}_{element[0].lower()}"


def compile_for(architecture):
    command = [find_nvcc(), *cuda_build.KERNEL_FLAGS, f"-arch={architecture}", "-cubin", "-Xptxas=-v"]
    result = subprocess.run(
        [*command, KERNELS / "launch.cu", "-o", os.devnull], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "warning" not in result.stderr, result.stderr
    usage = {}
    for report in result.stderr.split("Compiling entry function '")[1:]:
        shared = re.search(r"(\d+) bytes smem", report)
        usage[catalog_name(report.split("'")[0])] = Usage(
            int(re.search(r"Used (\d+) registers", report)[1]),
            sum(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill)", report))),
            int(shared[1]) if shared else 0,
        )
    return usage


if __name__ == "__main__":
    columns = [compile_for(architecture) for architecture in ("sm_80", "sm_90")]
    print("| kernel | registers, sm_80 | registers, sm_90 | local bytes |\n| --- | --- | --- | --- |")
    families = {}
    for name in sorted(columns[0]):
        families.setdefault(re.sub(r"_b?float\d\d", "", name), []).append(name)
    for family, names in families.items():
        registers = [max(column[name].registers for name in names) for column in columns]
        local = max(column[name].local_bytes for column in columns for name in names)
        print(f"| `{family}` | {registers[0]} | {registers[1]} | {local} |")
