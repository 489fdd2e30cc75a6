"""The eigen construction against the definition."""

import hashlib
import random
import re
import statistics

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.frame import simplex_etf
from haframe_fast.frame.rotation import draw_normals, random_rotation
from tests.frame.eigen_cases import (
    OFFICIAL,
    assert_gram,
    bipartite_distances,
    eigen_frame,
    official_taxonomy,
    point_distances,
    searched_floor,
    similarity,
)
from tests.support import assert_official, loss_and_grad, official_values, relative_error

CPU = torch.device("cpu")
TREES = {
    "pair": synthetic.flat_taxonomy(2),
    "flat": synthetic.flat_taxonomy(9),
    "chain": synthetic.chain_taxonomy(25),
    "ragged": synthetic.ragged_taxonomy(61),
    "ranked": synthetic.ranked_taxonomy(90),
}
SOURCES = TREES | {"points": hf.Taxonomy.from_distances(point_distances(40))}


@pytest.mark.parametrize("method", ["tree", "eigen"])
@pytest.mark.parametrize("name", OFFICIAL)
def test_both_methods_give_the_authors_values(name, method):
    values = official_values(name)
    assert_official(eigen_frame(official_taxonomy(name), values["gamma"], method=method), values)


def test_a_wide_frame_gives_the_authors_values():
    values = official_values("cifar100")
    assert_official(eigen_frame(official_taxonomy("cifar100"), values["gamma"], dim=512), values)


@pytest.mark.parametrize("extra", [0, 1, 70])
@pytest.mark.parametrize("name", SOURCES)
def test_the_frame_is_the_symmetric_root_times_the_rotation(name, extra):
    taxonomy = SOURCES[name]
    count, distances = taxonomy.num_classes, taxonomy.distance_matrix().numpy()
    frame = eigen_frame(taxonomy, dim=count + extra, seed=5)
    assert (frame.method, frame.num_classes, frame.dim, frame.seed) == ("eigen", count, count + extra, 5)
    assert frame.s_min == searched_floor(distances, 2.0)
    expected = similarity(distances, 2.0, frame.s_min)
    assert_gram(frame, expected)
    # Other solvers than the package's, with no use of the tree.
    q, r = np.linalg.qr(draw_normals(5, count, count + extra).numpy().T)
    vectors = scipy.linalg.sqrtm(expected) @ (q * np.sign(np.diag(r))).T
    np.testing.assert_allclose(frame.vectors().numpy(), vectors, rtol=0, atol=1e-11)
    np.testing.assert_allclose(frame.bounds(), np.linalg.eigvalsh(expected)[[0, -1]], rtol=1e-9)


@given(st.integers(2, 70), st.integers(0, 999), st.floats(0, 1), st.floats(0.05, 9))
def test_both_methods_give_one_loss_at_one_point(count, seed, depth_bias, gamma):
    taxonomy = synthetic.ragged_taxonomy(count, seed=seed, depth_bias=depth_bias)
    mixing, labels = torch.randn(5, count, dtype=torch.float64), torch.randint(count, (5,))

    def outcome(frame):
        criterion = hf.FixedFrameLoss(frame)
        loss, grad = loss_and_grad(lambda x: criterion(x, labels), mixing @ frame.vectors())
        return loss, frame(grad)

    tree, dense = eigen_frame(taxonomy, gamma, method="tree"), eigen_frame(taxonomy, gamma, dim=count + 3)
    assert dense.s_min == tree.s_min
    for actual, expected in zip(outcome(dense), outcome(tree)):
        assert relative_error(actual, expected) < 1e-10


def test_the_solver_gets_one_row_for_each_group_of_siblings(monkeypatch):
    shapes, eigh = [], torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda matrix: shapes.append(matrix.shape) or eigh(matrix))
    eigen_frame(hf.Taxonomy.from_paths([(i % 2, i % 6, i) for i in range(120)]))
    assert shapes == [(1, 6, 6)]


@pytest.mark.parametrize("fault", [torch.nan, 0.0, 1.001])
def test_a_wrong_result_of_the_solver_is_refused(fault, monkeypatch):
    solve = torch.linalg.eigh

    def faulty(matrices):
        values, vectors = solve(matrices)
        vectors[..., 1] *= fault
        return values, vectors

    monkeypatch.setattr(torch.linalg, "eigh", faulty)
    with pytest.raises(hf.FrameError, match="eigensolver on cpu gave a wrong result"):
        eigen_frame(point_distances(20))


@pytest.mark.parametrize("name", ["ragged", "points"])
def test_chunks_of_rows_do_not_change_the_frame(name, monkeypatch):
    whole = eigen_frame(SOURCES[name])
    monkeypatch.setattr("haframe_fast._core.blocks.CHUNK_ELEMENTS", 200)
    assert relative_error(eigen_frame(SOURCES[name]).vectors(), whole.vectors()) < 1e-14


class TestRotation:
    def test_the_draw_is_the_documented_stream(self):
        stream = hashlib.shake_128(b"haframe_fast rotation 7 2").digest(4 * 50)
        words = [int.from_bytes(stream[start : start + 4], "little") for start in range(0, 200, 4)]
        expected = [statistics.NormalDist().inv_cdf((word + 0.5) / 2**32) for word in words]
        np.testing.assert_allclose(draw_normals(7, 3, 50)[2].numpy(), expected, rtol=1e-13)

    def test_a_seeds_frame_never_changes(self):
        taxonomy = hf.Taxonomy.from_paths([("a", "x"), ("b", "z"), ("a", "y")])
        expected = [0.7059076407955519, 0.6250672797380389, -0.33314456091514744]
        np.testing.assert_allclose(eigen_frame(taxonomy).vectors()[0].numpy(), expected, rtol=1e-12)

    def test_it_is_uniform(self):
        rotations = torch.stack([random_rotation(seed, 3, 3, CPU) for seed in range(1500)])
        # Each entry of a uniform rotation of 3-space is uniform on [-1, 1]. Unfixed signs give a mean of 0.5.
        assert rotations.mean(0).abs().max() < 0.06
        assert (rotations.square().mean(0) - 1 / 3).abs().max() < 0.03

    def test_the_seed_alone_decides(self):
        first = eigen_frame(TREES["ragged"], seed=3).vectors()
        torch.manual_seed(99)
        assert torch.equal(eigen_frame(TREES["ragged"], seed=3).vectors(), first)
        assert relative_error(eigen_frame(TREES["ragged"], seed=4).vectors(), first) > 1

    def test_global_random_states_are_untouched(self):
        def states():
            return torch.get_rng_state().tolist(), repr(np.random.get_state()), random.getstate()

        before = states()
        eigen_frame(TREES["ragged"]), eigen_frame(point_distances(9)), simplex_etf(5)
        assert states() == before

    def test_the_solvers_choice_of_eigenvectors_does_not_matter(self, monkeypatch):
        taxonomy = hf.Taxonomy.from_paths([(i % 2, i % 8, i) for i in range(40)])  # repeated eigenvalues
        expected, eigh = eigen_frame(taxonomy).vectors(), torch.linalg.eigh

        def shuffled_eigh(matrices):
            order = torch.randperm(matrices.shape[-1])
            values, vectors = eigh(matrices[:, order][:, :, order])
            return values, -vectors[:, order.argsort()]

        monkeypatch.setattr(torch.linalg, "eigh", shuffled_eigh)
        assert relative_error(eigen_frame(taxonomy).vectors(), expected) < 1e-13

    @pytest.mark.gpu
    @pytest.mark.parametrize("name", SOURCES)
    def test_cuda_gives_the_same_frame(self, name):
        frame = eigen_frame(SOURCES[name], dim=130, device="cuda")
        assert frame.vectors().is_cuda
        assert relative_error(frame.vectors(), eigen_frame(SOURCES[name], dim=130).vectors()) < 1e-11


class TestAnyDistances:
    @given(
        st.integers(3, 14), st.integers(0, 999), st.sampled_from([None, 0.1, 1.0, 3.0, 8.0]), st.booleans()
    )
    def test_a_frame_exists_exactly_where_the_search_finds_one(self, count, seed, gamma, euclidean):
        noise = np.random.default_rng(seed).uniform(0.3, 1, (count, count))
        distances = point_distances(count, seed) if euclidean else (noise + noise.T) * (1 - np.eye(count))
        options = {"mapping": "linear"} if gamma is None else {}
        if (s_min := searched_floor(distances, gamma)) is None:
            with pytest.raises(hf.FrameError, match="not positive definite"):
                eigen_frame(distances, gamma, **options)
        else:
            frame = eigen_frame(distances, gamma, **options)
            assert frame.s_min == s_min
            assert_gram(frame, similarity(distances, gamma, s_min))

    def test_where_no_floor_helps_the_error_names_a_gamma_that_works(self):
        taxonomy = hf.Taxonomy.from_distances(bipartite_distances(), classes=list("abcxyz"))
        with pytest.raises(hf.FrameError, match="gamma=0.2.* at any s_min.* 'y' and the 4 before") as caught:
            eigen_frame(taxonomy, 0.2)
        gamma = float(re.search(r"has one at gamma=(\S+)$", str(caught.value))[1])
        frame = eigen_frame(taxonomy, gamma)
        assert_gram(frame, similarity(bipartite_distances(), gamma, frame.s_min))

    @pytest.mark.parametrize(
        ("distances", "gamma", "s_min"),
        [
            (point_distances(12), 2.0, -0.9),
            (point_distances(12), 2.0, 1.0),
            (np.array([[0, 1, 5.5], [1, 0, 1], [5.5, 1, 0]]), 1.0, None),  # only floors above 0 work
            (np.array([[0, 1, 5.5], [1, 0, 1], [5.5, 1, 0]]), 1.0, 0.01),
        ],
    )
    def test_the_range_of_floors_in_the_error_is_exact(self, distances, gamma, s_min):
        with pytest.raises(hf.FrameError, match="not positive definite") as caught:
            eigen_frame(distances, gamma, s_min=s_min)
        limit = float(re.search(r"(\S+) < s_min < 1", str(caught.value))[1])
        assert abs(np.linalg.eigvalsh(similarity(distances, gamma, limit))[0]) < 1e-9
        assert_gram(
            eigen_frame(distances, gamma, s_min=limit + 1e-6), similarity(distances, gamma, limit + 1e-6)
        )
        with pytest.raises(hf.FrameError, match="not positive definite"):
            eigen_frame(distances, gamma, s_min=limit - 1e-6)

    def test_a_nearly_tree_like_matrix_gives_nearly_the_trees_frame(self):
        distances = TREES["ranked"].distance_matrix().numpy()
        nudged = hf.Taxonomy.from_distances(distances + 1e-8 * point_distances(90))
        assert not nudged.is_tree
        assert relative_error(eigen_frame(nudged).vectors(), eigen_frame(TREES["ranked"]).vectors()) < 1e-6


@pytest.mark.parametrize("method", ["tree", "eigen"])
@pytest.mark.parametrize("name", ["chain", "ragged", "ranked"])
def test_the_linear_mapping(name, method):
    distances = TREES[name].distance_matrix().numpy()
    frame = eigen_frame(TREES[name], None, mapping="linear", method=method)
    assert frame.gamma is None
    assert frame.s_min == searched_floor(distances, None)
    assert_gram(frame, similarity(distances, None, frame.s_min))


class TestSimplex:
    @pytest.mark.parametrize(
        ("count", "dim"), [(2, 1), (2, None), (10, 9), (10, None), (10, 64), (257, None)]
    )
    def test_it_is_equiangular(self, count, dim):
        frame = simplex_etf(count, dim=dim, dtype=torch.float64)
        assert (frame.dim, frame.s_min, frame.method) == (dim or count, -1 / (count - 1), "etf")
        assert_gram(frame, (count * np.eye(count) - 1) / (count - 1))
        values = torch.linalg.svdvals(frame.vectors()).square().tolist()
        assert frame.bounds() == pytest.approx((values[-1], values[0]), abs=1e-12)

    def test_the_inverse_ignores_the_direction_that_rounding_opens(self):
        frame = simplex_etf(50)
        logits = torch.randn(4, 50)
        assert relative_error(frame(frame.inverse(logits)), logits - logits.mean(1, keepdim=True)) < 1e-5

    def test_bad_sizes(self):
        with pytest.raises(hf.FrameError, match="at least two classes"):
            simplex_etf(1)
        with pytest.raises(hf.FrameError, match="dim=8 is too small.* rank 9"):
            simplex_etf(10, dim=8)
        with pytest.raises(TypeError, match="num_classes to be an integer"):
            simplex_etf(10.5)
