"""The sm_90 instructions that the tree loss runs for each element, in bfloat16 with labels.

    python -m tests.triton_kernels.count_instructions [TAXONOMY ...]

It multiplies the length of each loop in the machine code by its trips on each tree, the benchmark's
first. Predicated and masked instructions count, and a program's start counts for every block of rows.
"""

import re
import sys

import numpy as np

import haframe_fast as hf
from haframe_fast.backends import triton as backend
from tests.triton_kernels.compile_kernels import CPU, compile_calls, dump, plain, tables


def count(layout):
    binary = compile_calls(90, [lambda: plain(layout)])[0][0]
    code = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?);", dump(binary, "-sass"))
    jumps = [(re.search(r"BRA.* 0x([0-9a-f]+)", line), end) for end, line in enumerate(code)]
    loops = [slice(int(to[1], 16) // 16, end + 1) for to, end in jumps if to and int(to[1], 16) // 16 < end]

    threads, stages = 32 * layout.block.warps, layout.tables.stages.diff().numpy()
    vectors, pieces = -(-layout.classes // layout.block.columns), -(-layout.pieces // threads)
    circuit = [(-(-stages // threads)).sum(), len(stages)]
    # The loops in the order of their ends, after the two over the batch's labels.
    trips = [vectors, *circuit, pieces, pieces, *circuit, pieces, vectors]
    assert [sum("MUFU.EX2" in line for line in code[loop]) > 0 for loop in loops[2:11]] == [
        1,
        0,
        0,
        1,
        1,
        0,
        0,
        0,
        1,
    ]
    runs = np.array([line != "NOP" for line in code], dtype=int)
    for loop, times in reversed(list(zip(loops[2:], trips))):
        runs[loop] = times
    return runs.sum() * threads / (layout.block.rows * layout.classes)


if __name__ == "__main__":
    trees = [hf.build_frame(hf.Taxonomy.read(path), gamma=5.0).tables for path in sys.argv[1:]]
    for tree in [tables(10000), *trees]:
        print(f"{count(backend.prepare_tree(tree, CPU)):.1f}")
