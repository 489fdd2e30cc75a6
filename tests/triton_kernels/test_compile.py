"""The kernels compile for the oldest and the newest supported architecture, and fit them."""

import json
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
    assert output.returncode == 0, output.stderr
    return [json.loads(line) for line in output.stdout.splitlines()]


@pytest.mark.parametrize(
    ("capability", "group"), [(90, "plain"), (80, "plain"), (90, "options"), (80, "shard"), (90, "dense")]
)
def test_compiles_without_spills(capability, group):
    binaries = output_of("compile_kernels", capability, group)
    assert binaries
    for binary in binaries:
        assert binary["spilled"] == 0, binary
        assert binary["registers"] * 32 * binary["warps"] <= 65536, binary
        assert binary["shared"] <= 48 * 1024, binary  # what every GPU grants without being asked
        assert binary["atomics"] == 0, binary
        assert not binary["stale_loads"], binary  # the read-only cache would miss writes to the scratch
        # The labels' assertion is there, and no overflow check came with it.
        soft = binary.get("SOFT") or binary.get("MODE", 0) % 2
        checks_labels = binary["kernel"].endswith("loss_kernel") and not soft
        assert binary["assertions"] == binary["can_trap"] == checks_labels, binary
    if group == "plain":
        assert [binary["kernel"] for binary in binaries] == ["tree_loss_kernel", "reduce_rows"]
        assert binaries[0]["narrow_accesses"] <= 3 * binaries[0]["ROWS"]  # only the pivots


def test_instructions_for_each_element():
    counts = output_of("count_instructions", shared_file("taxonomies/inat21.csv"))
    assert len(counts) == 2
    assert max(counts) <= 130
