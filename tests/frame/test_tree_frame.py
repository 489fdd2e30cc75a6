import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.tables.tree import draw_signs
from tests.support import (
    assert_official,
    compare_products_with_reference,
    compare_with_reference,
    official_values,
    relative_error,
    shared_file,
)

taxonomies = st.builds(
    synthetic.ragged_taxonomy,
    st.integers(2, 60),
    seed=st.integers(0, 10**6),
    depth_bias=st.sampled_from([0.0, 0.5, 0.95]),
)
gammas = st.floats(0.05, 8.0)


def similarity(taxonomy, gamma, s_min):
    distances = taxonomy.distance_matrix()
    return (1 - s_min) * torch.exp(-gamma * distances / distances.max()) + s_min


@pytest.mark.parametrize("name", ["cifar100", "inat2019"])
@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-5)])
def test_the_authors_values(name, backend, dtype, tolerance):
    values = official_values(name)
    taxonomy = hf.Taxonomy.read(shared_file(values["file"]))
    assert_official(hf.build_frame(taxonomy, gamma=values["gamma"], dtype=dtype), values, tolerance, backend)


@given(taxonomies, gammas, st.integers(0, 2**63))
def test_cosines_norms_and_the_frame_condition(taxonomy, gamma, seed):
    frame = hf.build_frame(taxonomy, gamma=gamma, seed=seed, dtype=torch.float64)
    vectors, expected = frame.vectors(), similarity(taxonomy, gamma, frame.s_min)
    torch.testing.assert_close(vectors @ vectors.T, expected, rtol=0, atol=1e-12)
    torch.testing.assert_close(frame.similarity(), expected, rtol=0, atol=1e-14)
    assert (vectors.norm(dim=1) - 1).abs().max() < 1e-12

    least, greatest = frame.bounds()
    eigenvalues = torch.linalg.eigvalsh(expected)
    assert (least, greatest) == pytest.approx(
        (eigenvalues[0].item(), eigenvalues[-1].item()), rel=1e-9, abs=1e-13
    )
    features = torch.randn(20, frame.dim, dtype=torch.float64)
    gain = frame(features).square().sum(1) / features.square().sum(1)
    assert least * (1 - 1e-9) <= gain.min() <= gain.max() <= greatest * (1 + 1e-9)
    assert relative_error(frame.inverse(frame(features)), features) < 1e-9


@given(taxonomies, gammas)
def test_s_min_is_what_the_search_over_eigenvalues_finds(taxonomy, gamma):
    grid = np.linspace(-1 / (taxonomy.num_classes - 1), -1, 100)
    least = torch.linalg.eigvalsh(similarity(taxonomy, gamma, torch.tensor(grid)[:, None, None]))[:, 0]
    valid = grid[least > 0]
    assert hf.build_frame(taxonomy, gamma=gamma).s_min == min(valid)


@pytest.mark.parametrize("s_min", [0.0, 0.5])
def test_a_given_s_min(s_min):
    taxonomy = synthetic.ragged_taxonomy(30)
    frame = hf.build_frame(taxonomy, gamma=1.0, s_min=s_min, dtype=torch.float64)
    expected = similarity(taxonomy, 1.0, s_min)
    assert relative_error(frame.vectors() @ frame.vectors().T, expected) < 1e-13
    assert frame.bounds() == pytest.approx(torch.linalg.eigvalsh(expected)[[0, -1]].tolist(), rel=1e-9)


def test_errors_state_a_range_that_works():
    taxonomy = synthetic.ragged_taxonomy(30)
    with pytest.raises(hf.FrameError, match=r"valid range is (\S+) < s_min < 1") as caught:
        hf.build_frame(taxonomy, gamma=2.0, s_min=-0.9)
    lowest = float(str(caught.value).split()[-5])
    assert hf.build_frame(taxonomy, gamma=2.0, s_min=lowest + 1e-6).bounds()[0] > 0
    assert torch.linalg.eigvalsh(similarity(taxonomy, 2.0, lowest - 1e-6))[0] < 0

    with pytest.raises(hf.FrameError, match="valid range is 0 < gamma < ") as caught:
        hf.build_frame(taxonomy, gamma=1e4)
    highest = float(str(caught.value).split("0 < gamma < ")[1].split(",")[0])
    assert hf.build_frame(taxonomy, gamma=0.99 * highest).s_min == -1 / 29
    with pytest.raises(hf.FrameError, match="valid range is gamma > "):
        hf.build_frame(taxonomy, gamma=1e-15)


def test_the_signs_of_a_seed_never_change():
    assert "".join("+" if sign > 0 else "-" for sign in draw_signs(0, 24)) == "--+-++--+-+--++--------+"
    assert not np.array_equal(draw_signs(1, 64), draw_signs(0, 64))


def test_the_frame_does_not_depend_on_how_the_tree_was_given():
    taxonomy = synthetic.ragged_taxonomy(50)
    names, parents = taxonomy.tree.names, taxonomy.tree.parents
    edges = [(names[parents[node]], names[node]) for node in range(1, len(names))]
    random.Random(0).shuffle(edges)
    state, expected = torch.get_rng_state(), hf.build_frame(taxonomy, gamma=2.0).vectors()
    for twin in (
        hf.Taxonomy.from_edges(edges, classes=taxonomy.classes),
        hf.Taxonomy.from_distances(taxonomy.distance_matrix()),
    ):
        assert torch.equal(hf.build_frame(twin, gamma=2.0).vectors(), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_frame_with_heights_of_its_own():
    frame = hf.build_frame(synthetic.ragged_taxonomy(30).distance_matrix().sqrt(), gamma=2.0)
    compare_with_reference("auto", frame, torch.randn(5, 30), torch.arange(5))
    compare_products_with_reference("auto", frame, torch.randn(5, 30))


def test_rows_by_label():
    frame, labels = hf.build_frame(synthetic.ragged_taxonomy(20), gamma=2.0), torch.tensor([[3, 3], [19, 0]])
    torch.testing.assert_close(frame.vectors(labels), frame.vectors()[labels])
    assert torch.equal(frame.similarity(labels), frame.similarity()[labels])
    assert frame.vectors([]).shape == (0, 20)
    with pytest.raises(IndexError, match="label -1"):
        frame.vectors([-1])


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: synthetic.chain_taxonomy(5000), id="deep"),
        pytest.param(lambda: synthetic.ranked_taxonomy(1_000_000), id="million", marks=pytest.mark.slow),
    ],
)
def test_large_frames_are_exact(make):
    frame = hf.build_frame(make(), gamma=3.0, dtype=torch.float64)
    labels = torch.tensor([0, frame.dim // 2, frame.dim - 1])
    vectors = frame.vectors(labels)
    assert (frame(vectors) - frame.similarity(labels)).abs().max() < 1e-11
    assert relative_error(frame.inverse(frame.similarity(labels)), vectors) < 1e-8
