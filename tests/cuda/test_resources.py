"""Every kernel compiles without spills, and every plan fits the devices that it is made for."""

import itertools

import numpy as np
import pytest

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.backends import cuda
from haframe_fast.backends.cuda import plan as cuda_plan
from tests.cuda import resources
from tests.cuda.host import DEVICES


def planned_kernels():
    """Each kernel that the planner can name, with the registers that it counts on."""
    registers = dict.fromkeys(["divisor", "reduce"], 64)
    registers |= dict.fromkeys(["top", "likeliest"], 2**16 // cuda_plan.HELPER_THREADS)
    for element in cuda.TYPE_NAMES.values():
        registers[f"scale_{element}"] = 64
        for kind, counts in cuda_plan.PACK_ROWS.items():
            for rows in counts:
                registers[f"{kind}{rows}_{element}"] = 2**16 // cuda_plan.most_threads(kind, rows)
    return registers


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_no_kernel_spills(architecture):
    usage, allowed = resources.compile_for(architecture), planned_kernels()
    assert usage.keys() == allowed.keys()
    assert {name: used for name, used in usage.items() if used.local_bytes} == {}
    assert {name: used for name, used in usage.items() if used.registers > allowed[name]} == {}


TREES = {
    "two": lambda: synthetic.flat_taxonomy(2),
    "hundred": lambda: synthetic.ranked_taxonomy(100),
    "thousand": lambda: synthetic.ranked_taxonomy(1010),
    "ten thousand": lambda: synthetic.ranked_taxonomy(10_000),
    "ragged": lambda: synthetic.ragged_taxonomy(21_841),
    "chain": lambda: synthetic.chain_taxonomy(9000),
    "flat": lambda: synthetic.flat_taxonomy(65_535),
    "flat beyond 16 bits": lambda: synthetic.flat_taxonomy(65_537),
}


@pytest.mark.parametrize("device", ["sm_75", "sm_86", "sm_90"])
@pytest.mark.parametrize("tree", TREES)
def test_every_plan_fits(tree, device):
    limits, tables = DEVICES[device], hf.build_frame(TREES[tree](), gamma=3.0).tables
    shapes = [shape for _, shape in cuda_plan.arrangements(tables, limits)]
    for kind, size, rows in itertools.product(cuda_plan.PACK_ROWS, (2, 4), (1, 7, 300, 4096, 2**30)):
        shape = next(
            shape for shape in shapes if cuda_plan.least_need(shape, kind, size) <= limits.block_shared
        )
        plan = cuda_plan.plan(shape, limits, kind, size, rows)
        blocks = plan.blocks // limits.multiprocessors
        assert max(shape.columns, shape.slots) < 2**16
        assert plan.shared <= limits.shared_for(blocks)
        assert plan.threads in range(32, 1025, 32)
        assert blocks * plan.threads <= cuda_plan.most_threads(kind, plan.pack_rows)
        assert min(plan.grid(rows, shape.tiles)) > 0


def test_an_h100_holds_four_rows_of_ten_thousand_classes():
    limits, tables = DEVICES["sm_90"], hf.build_frame(TREES["ten thousand"](), gamma=3.0).tables
    [(_, shape)] = cuda_plan.arrangements(tables, limits)
    plan = cuda_plan.plan(shape, limits, "labels", 2, 4096)
    assert (plan.pack_rows, plan.threads, plan.grid(4096, 1)) == (4, 448, (1, 132))


def test_few_long_rows_still_fill_the_device():
    limits, tables = DEVICES["sm_90"], hf.build_frame(synthetic.ranked_taxonomy(150_000), gamma=3.0).tables
    [(_, shape)] = cuda_plan.arrangements(tables, limits)
    plan = cuda_plan.plan(shape, limits, "labels", 2, 8)
    assert np.prod(plan.grid(8, shape.tiles)) >= limits.multiprocessors
