"""Some variants compile with the installed Triton. `.ci/rehearse` compiles all of them with the oldest."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT, shared_file

pytestmark = pytest.mark.slow


def output_of(module, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", f"tests.triton_kernels.{module}", *map(str, arguments)]
    output = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert output.returncode == 0, output.stdout + output.stderr
    return output.stdout.splitlines()


@pytest.mark.parametrize(
    ("capability", "patterns"),
    [
        (90, ["tree_loss_kernel bfloat16 GATHER=0 ALIGNED=1 *", "reduce_rows *", "scale_rows *"]),
        (80, ["tree_loss_kernel float16 GATHER=1 ALIGNED=0 2x2048", "find_pivots *", "shard_top_kernel *"]),
        (
            80,
            [
                "shard_kernel bfloat16 GRADIENT=1 GATHER=0 ALIGNED=1 *",
                "tree_product_kernel float32 ALIGNED=0 4x256",
            ],
        ),
        (80, ["tree_loss_kernel bfloat16 GATHER=0 ALIGNED=0 4x2048"]),
        (90, ["dense_loss_kernel float16 SMALL=1 *", "dense_loss_kernel float32 SMALL=0 1x1024"]),
        (90, ["draw_kernel bfloat16 WIDTH=512 *", "gather_kernel *", "scatter_kernel *"]),
        (80, ["draw_kernel float16 WIDTH=512 *", "draw_kernel float32 WIDTH=512 SPLIT=1 *"]),
    ],
    ids=["labels", "probabilities", "shard-and-product", "unaligned", "dense", "drawn", "drawn-sm80"],
)
def test_compiles_and_fits_the_device(capability, patterns):
    lines = output_of("compile_kernels", capability, *patterns)
    assert [line.split()[0] for line in lines] == [pattern.split()[0] for pattern in patterns]
    assert all(line.endswith(" ok") for line in lines)


def test_instructions_for_each_element():
    counts = output_of("count_instructions", shared_file("taxonomies/inat21.csv"))
    assert len(counts) == 2
    assert max(map(float, counts)) <= 130
