"""Every binary compiles for the oldest and the newest supported architecture, and fits them."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT

BINARIES = {
    "short": {"tree_loss_kernel": 6, "tree_product_kernel": 3, "reduce_rows": 2},
    "long": {"tree_loss_kernel": 6, "tree_product_kernel": 3, "reduce_rows": 2},
    "dense": {"small_loss_kernel": 3, "row_loss_kernel": 4, "reduce_rows": 1},
    "backward": {"scale_rows": 3},
}
READS_LABELS = ("tree_loss_kernel", "small_loss_kernel", "row_loss_kernel")


@pytest.mark.slow
@pytest.mark.parametrize("group", BINARIES)
@pytest.mark.parametrize("capability", [80, 90], ids="sm_{}".format)
def test_compiles_without_spills(capability, group):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.triton_kernels.compile_kernels", str(capability), group]
    output = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    binaries = [json.loads(line) for line in output.stdout.splitlines()]

    # Sizes, alignments and options vary from call to call, and none of them may add a binary.
    names = [binary["kernel"] for binary in binaries]
    assert {name: names.count(name) for name in names} == BINARIES[group]
    for binary in binaries:
        assert binary["spilled"] == 0, binary
        assert binary["registers"] * 32 * binary["warps"] <= 65536, binary
        assert binary["shared"] <= 48 * 1024, binary  # what every GPU grants without being asked
        assert binary["atomics"] == 0, binary
        assert not binary["stale_loads"], binary  # the read-only cache would miss writes to the scratch
        assert binary["tensor_cores"] == binary.get("TF32", False), binary
        # The labels' assertion is there, and no overflow check came with it.
        checks_labels = binary["kernel"] in READS_LABELS and not binary.get("SOFT")
        assert binary["assertions"] == binary["can_trap"] == checks_labels, binary
