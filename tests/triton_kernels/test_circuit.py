"""The host's tables, evaluated in NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.backends import reference
from haframe_fast.tables.shard import ShardTables

pytest.importorskip("triton")
from haframe_fast.kernels import tree_layout


def arranged(taxonomy):
    frame = hf.build_frame(taxonomy, gamma=2.0)
    return frame, tree_layout.prepare_tree(frame.tables, torch.device("cpu"))


def at_parents(layout, which, values):
    """Run the circuit. A gate that reads a slot of its own stage, or of a later one, gets a NaN."""
    tables = tree_layout.Tables(*(each.numpy() if torch.is_tensor(each) else each for each in layout.tables))
    slots = np.append(np.add.reduceat(values, tables.starts[:-1]), np.full(tables.gates, np.nan))
    for gates in map(slice, tables.stages[:-1], tables.stages[1:]):
        slots[tables.pieces :][gates] = (slots[tables.sources[gates]] * tables.factors[which, gates]).sum(1)
    return slots[tables.output[tables.piece[: len(values)]]]


def assert_maps(frame, layout):
    count, labels = frame.num_classes, frame.tables.labels
    values = np.random.default_rng(0).normal(size=count)
    row, theta, placed = torch.tensor(values), layout.tables.theta[:count].double().numpy(), values[labels]
    logits, back = frame(row, backend="reference"), frame.transpose(row, backend="reference")
    similar = frame(back, backend="reference")
    for actual, expected in [
        (theta * values + at_parents(layout, tree_layout.LOGITS, theta * values), logits[labels]),
        (theta * placed + at_parents(layout, tree_layout.TRANSPOSE, placed) / theta, back),
        (theta**2 * placed + at_parents(layout, tree_layout.SIMILARITY, placed), similar[labels]),
    ]:
        assert np.linalg.norm(actual - expected.numpy()) < 1e-6 * expected.norm()


@given(st.integers(2, 700), st.sampled_from([0.0, 0.5, 0.9, 1.0]), st.integers(0, 99), st.booleans())
def test_the_circuit_gives_all_three_maps(classes, depth_bias, seed, in_tiles):
    with pytest.MonkeyPatch.context() as patch:
        if in_tiles:
            patch.setattr(tree_layout, "plan", lambda *_: (tree_layout.SHORT_ROWS, 256))
        assert_maps(*arranged(synthetic.ragged_taxonomy(classes, seed=seed, depth_bias=depth_bias)))


@given(st.integers(2, 300), st.sampled_from([0.0, 0.9]), st.integers(0, 99))
def test_two_look_ups_give_any_entry_of_s(classes, depth_bias, seed):
    frame, layout = arranged(synthetic.ragged_taxonomy(classes, seed=seed, depth_bias=depth_bias))
    piece, table = layout.tables.piece[frame.tables.positions].long(), layout.tables.similarity
    length = torch.frexp((piece[:, None] ^ piece).float()).exponent
    found = torch.minimum(table[length, piece], table[length, piece[:, None]])
    torch.testing.assert_close(found.fill_diagonal_(1), frame.similarity(), rtol=0, atol=1e-7)
    torch.testing.assert_close(layout.tables.norms[piece], frame.similarity().square().sum(1))


@given(
    st.integers(2, 300), st.sampled_from([0.5, 1.0]), st.integers(0, 99), st.floats(0, 0.99), st.floats(0, 1)
)
def test_the_circuit_of_any_shard(classes, depth_bias, seed, start, share):
    frame = hf.build_frame(synthetic.ragged_taxonomy(classes, seed=seed, depth_bias=depth_bias), gamma=2.0)
    begin, cpu = int(start * classes), torch.device("cpu")
    shard = ShardTables(frame.tables, begin, begin + max(1, int(share * (classes - begin))))
    layout, x = tree_layout.prepare_shard(shard, cpu), torch.randn(1, shard.num_classes, dtype=torch.float64)
    own = (layout.tables.theta[: shard.num_classes] * x[0]).numpy()
    expected = reference.tree_product(reference.prepare_shard(shard, cpu), x, False)[0]
    np.testing.assert_allclose(own + at_parents(layout, tree_layout.LOGITS, own), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("taxonomy", "most_stages"),
    [
        (lambda: synthetic.chain_taxonomy(4000), 64),
        (lambda: synthetic.flat_taxonomy(30000), 8),
        (lambda: synthetic.ranked_taxonomy(10000), 16),
    ],
    ids=["chain", "flat", "ranked"],
)
def test_any_shape_takes_few_stages_and_linear_work(taxonomy, most_stages):
    frame, layout = arranged(taxonomy())
    assert_maps(frame, layout)
    assert len(layout.tables.stages) - 1 <= most_stages
    assert layout.tables.pieces + layout.tables.gates <= 6 * frame.num_classes


@pytest.mark.parametrize("classes", [2, 1024, 1025, 32768, 32769, 10**6, 2**21 + 1, 10**8])
def test_a_row_has_no_more_tiles_than_a_program_has_threads(gpu_blocks, classes):
    block, size = tree_layout.plan(classes)
    tiles = -(-classes // size)
    assert size % block.columns == 0
    assert tiles <= 32 * block.warps == block.columns // tree_layout.VECTOR
    assert (tiles == 1) == (classes <= 32768)
