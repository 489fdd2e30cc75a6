"""The sm_90 instructions that the tree loss runs for each element, in bfloat16 with plain labels.

    python -m tests.triton_kernels.count_instructions [TAXONOMY ...]

It multiplies the length of each loop in the machine code by its trips on each tree, the benchmark's
first. Predicated and masked instructions count, and a program's start counts for every pack. The
source line of a jump tells which loop it closes, or which option it skips.
"""

import re
import sys

import numpy as np

import haframe_fast as hf
from haframe_fast.backends import triton as backend
from tests.triton_kernels import variants
from tests.triton_kernels.compile_kernels import compile_for, machine_code

NOT_TAKEN = re.compile(r"if .*(\.ancestors|\.floor != 0|tiles > 1):")


def loop_trips(layout):
    """By the loops' conditions: all their trips in one pack."""
    tables, threads = layout.tables, 32 * layout.block.warps
    stages, pieces = tables.stages.diff().numpy(), -(-tables.pieces // threads)
    return {
        "while start < tile.end:": -(-tables.classes // layout.block.columns),
        "while start < tile.stop:": pieces,
        "while stage < last:": len(stages),
        "while start < stop:": (-(-stages // threads)).sum(),
    }


def count(binary, layout):
    (code, jumps), trips = machine_code(binary), loop_trips(layout)
    loops = [(at, to, source) for at, to, source in jumps if to < at and source in trips]
    assert len(loops) == 8, "two passes, two circuits of two loops, and two loops over the pieces"
    runs = np.array([instruction != "NOP" for instruction in code], dtype=int)
    for at, to, source in reversed(loops):  # an inner loop ends first
        runs[to : at + 1] = trips[source]
    for at, to, source in jumps:
        if to > at and NOT_TAKEN.fullmatch(source):
            runs[at + 1 : to] = 0
    return runs.sum() * 32 * layout.block.warps / (layout.block.rows * layout.tables.classes)


if __name__ == "__main__":
    trees = [hf.build_frame(hf.Taxonomy.read(path), gamma=5.0).tables for path in sys.argv[1:]]
    binary = compile_for(90, variants.variants_of(variants.tree_loss)[0])
    for tree in [variants.tables(10_000), *trees]:
        print(f"{count(binary, backend.prepare_tree(tree, variants.CPU)):.1f}")
