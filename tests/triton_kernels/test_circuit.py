"""The host's tables, evaluated in NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import haframe_fast as hf
from haframe_fast import synthetic

pytest.importorskip("triton")
from haframe_fast.kernels import circuit, tree_layout


def arranged(taxonomy):
    frame = hf.build_frame(taxonomy, gamma=2.0)
    return frame, tree_layout.arrange(frame.tables, torch.device("cpu"))


def at_parents(layout, which, values):
    """Run the circuit. A gate that reads a slot of its own stage, or of a later one, gets a NaN."""
    tables = tree_layout.Tables(*(table.numpy() for table in layout.tables))
    slots = np.full(layout.slots, np.nan)
    padded = np.pad(values, (0, len(tables.piece) - len(values)))
    is_last = tables.piece & 1 == 1
    slots[tables.piece[is_last] >> 1] = padded.reshape(-1, tree_layout.CHUNK).cumsum(1).ravel()[is_last]
    for slot, term, narrow, wide in tables.stages.tolist():
        widths = np.repeat([circuit.NARROW, circuit.WIDE], [narrow, wide])
        terms = slice(term, term + widths.sum())
        products = slots[tables.sources[terms]] * tables.factors[which, terms]
        slots[slot : slot + len(widths)] = np.add.reduceat(products, np.cumsum(widths) - widths)
    return slots[tables.output[: len(values)]]


def assert_maps(frame, layout):
    count, labels = frame.num_classes, frame.tables.labels
    values = np.random.default_rng(0).normal(size=count)
    row, coefficient = torch.tensor(values), layout.tables.coefficient[:count].double().numpy()
    logits, back = frame(row, backend="reference"), frame.transpose(row, backend="reference")
    by_position = values[labels]
    pairs = [
        (
            coefficient * values + at_parents(layout, tree_layout.LOGITS, np.sign(coefficient) * values),
            logits[labels],
        ),
        (
            coefficient * by_position + at_parents(layout, tree_layout.TRANSPOSE, by_position) / coefficient,
            back,
        ),
        (
            coefficient**2 * by_position + at_parents(layout, tree_layout.SIMILARITY, by_position),
            frame(back, backend="reference")[labels],
        ),
    ]
    for actual, expected in pairs:
        assert np.linalg.norm(actual - expected.numpy()) < 1e-6 * expected.norm()


@given(st.integers(2, 700), st.sampled_from([0.0, 0.5, 0.9, 1.0]), st.integers(0, 99), st.booleans())
def test_the_circuit_gives_all_three_maps(classes, depth_bias, seed, in_parts):
    with pytest.MonkeyPatch.context() as patch:
        if in_parts:
            patch.setattr(tree_layout, "plan", lambda _: (tree_layout.SHORT_ROWS, 128))
        assert_maps(*arranged(synthetic.ragged_taxonomy(classes, seed=seed, depth_bias=depth_bias)))


@given(st.integers(2, 300), st.sampled_from([0.0, 0.9]), st.integers(0, 99))
def test_two_look_ups_give_any_entry_of_s(classes, depth_bias, seed):
    frame, layout = arranged(synthetic.ragged_taxonomy(classes, seed=seed, depth_bias=depth_bias))
    piece = (layout.tables.piece[layout.tables.position] >> 1).long()
    height = torch.frexp((piece[:, None] ^ piece).float()).exponent
    found = torch.minimum(layout.tables.levels[height, piece], layout.tables.levels[height, piece[:, None]])
    torch.testing.assert_close(found.fill_diagonal_(1), frame.similarity(), rtol=0, atol=1e-7)
    energy = layout.tables.energy[layout.tables.position]
    torch.testing.assert_close(energy, frame.similarity().square().sum(1))


@pytest.mark.parametrize(
    ("taxonomy", "most_stages"),
    [
        (lambda: synthetic.chain_taxonomy(4000), 64),
        (lambda: synthetic.flat_taxonomy(30000), 5),
        (lambda: synthetic.ranked_taxonomy(10000), 16),
    ],
    ids=["chain", "flat", "ranked"],
)
def test_any_shape_takes_few_stages_and_linear_work(taxonomy, most_stages):
    frame, layout = arranged(taxonomy())
    assert_maps(frame, layout)
    assert len(layout.tables.stages) <= most_stages
    assert layout.slots <= 6 * frame.num_classes


@pytest.mark.parametrize("classes", [2, 512, 513, 32768, 32769, 10**6, 2**21 + 1, 10**8])
def test_the_parts_of_a_row_fit_one_vector(gpu_blocks, classes):
    block, part_size = tree_layout.plan(classes)
    parts = -(-classes // part_size)
    assert part_size % block.columns == 0
    assert parts <= block.columns // 4
    assert (parts == 1) == (classes <= 32768)
