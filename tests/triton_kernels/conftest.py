import pytest

from tests.contract.cases import GPU, Case


@pytest.fixture(autouse=True)
def _needs_triton():
    Case("triton", "tree", GPU).require()


@pytest.fixture
def gpu_blocks(monkeypatch):
    """Make the interpreter use a GPU's blocks, not its own larger ones."""
    from haframe_fast.kernels import launch, tree_layout

    monkeypatch.setattr(launch.Block, "for_batch", lambda block, rows: block)
    monkeypatch.setattr(tree_layout, "INTERPRETED", False)


@pytest.fixture
def small_tiles(monkeypatch, gpu_blocks):
    """Cut rows of over 256 classes into tiles of 256, and take them a block at a time."""
    from haframe_fast.kernels import steps, tree_layout

    monkeypatch.setattr(tree_layout, "LONGEST_WHOLE_ROW", 256)
    monkeypatch.setattr(tree_layout, "LONG_ROWS", tree_layout.SHORT_ROWS)
    monkeypatch.setattr(tree_layout, "SHORTEST_TILE", 256)
    monkeypatch.setattr(steps, "SCRATCH_ELEMENTS", 1)
