import pytest
import torch

from haframe_fast import backends
from tests.contract.cases import GPU


@pytest.fixture(autouse=True)
def _needs_triton():
    if reason := backends.load("triton").why_not(torch.empty(0, device=GPU).device, torch.float32, False):
        pytest.skip(reason)


@pytest.fixture
def gpu_blocks(monkeypatch):
    """Make the interpreter use a GPU's blocks, not its own larger ones."""
    from haframe_fast.kernels import launch, tree_layout

    monkeypatch.setattr(launch.Block, "for_batch", lambda block, rows: block)
    monkeypatch.setattr(tree_layout, "INTERPRETED", False)


@pytest.fixture
def small_parts(monkeypatch, gpu_blocks):
    """Cut rows of over 128 classes into parts of 128, and take them a row at a time."""
    from haframe_fast.kernels import tree_layout, tree_product

    monkeypatch.setattr(tree_layout, "LONGEST_WHOLE_ROW", 128)
    monkeypatch.setattr(tree_layout, "SHORTEST_PART", 128)
    monkeypatch.setattr(tree_product, "SCRATCH_ELEMENTS", 1)
