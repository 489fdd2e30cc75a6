"""The arguments of build_frame, and batches of frames."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.frame import build_frames, limits, simplex_etf
from tests.frame.eigen_cases import eigen_frame, point_distances
from tests.support import relative_error

TAXONOMY = synthetic.ragged_taxonomy(20)
METHODS = pytest.mark.parametrize("method", ["tree", "eigen"])


@METHODS
@pytest.mark.parametrize(
    "wrap", [np.float32, np.float64, np.array, torch.tensor, lambda x: torch.tensor([x])]
)
def test_numpy_and_tensor_numbers_are_saved_as_plain_ones(method, wrap, tmp_path):
    options = {"gamma": wrap(2.0), "s_min": wrap(-0.0625), "seed": np.int64(3), "dim": torch.tensor(20)}
    hf.build_frame(TAXONOMY, method=method, **options).save(tmp_path / "wrapped")
    hf.build_frame(TAXONOMY, method=method, gamma=2, s_min=-0.0625, seed=3).save(tmp_path / "plain")
    assert (tmp_path / "wrapped").read_bytes() == (tmp_path / "plain").read_bytes()


@METHODS
@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.long, torch.Tensor.numpy, torch.Tensor.tolist])
def test_a_bare_distance_matrix(method, form):
    frame = eigen_frame(form(TAXONOMY.distance_matrix()), method=method)
    assert relative_error(frame.vectors(), eigen_frame(TAXONOMY, method=method).vectors()) < 1e-13
    assert frame.classes == list(range(20))


@METHODS
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"taxonomy": "tree.csv"}, TypeError, r"the path 'tree.csv'.*Taxonomy.read"),
        ({"taxonomy": Path("tree.csv")}, TypeError, "Taxonomy.read"),
        ({"taxonomy": None}, TypeError, "a Taxonomy or a K x K distance matrix, got NoneType"),
        ({"taxonomy": {"a": "b"}}, TypeError, "got dict"),
        ({"taxonomy": 10}, TypeError, "got int"),
        ({"taxonomy": [("root", "a"), ("root", "b")]}, TypeError, "from_edges"),
        ({"taxonomy": ["cat", "dog"]}, TypeError, "got a list of str"),
        ({"taxonomy": []}, TypeError, "got an empty list"),
        ({"taxonomy": [TAXONOMY, TAXONOMY]}, TypeError, "build_frames"),
        ({"taxonomy": np.ones((2, 3))}, hf.TaxonomyError, "square"),
        ({"gamma": None}, hf.FrameError, "gamma must be given"),
        ({"gamma": 0}, hf.FrameError, "greater than 0, got 0"),
        ({"gamma": math.nan}, hf.FrameError, "got nan"),
        ({"gamma": 1e-14}, hf.FrameError, "the same vector"),
        ({"gamma": 5000.0}, hf.FrameError, "0 < gamma <"),
        ({"gamma": "2"}, TypeError, "gamma to be a number, got str '2'"),
        ({"gamma": True}, TypeError, "got bool"),
        ({"gamma": [1.0, 2.0]}, TypeError, "build_frames"),
        ({"gamma": torch.ones(2)}, TypeError, r"shape \(2,\)"),
        ({"s_min": -0.9}, hf.FrameError, "< s_min < 1"),
        ({"s_min": 1}, hf.FrameError, "< s_min < 1"),
        ({"s_min": math.nan}, hf.FrameError, "s_min=nan"),
        ({"dim": 19}, hf.FrameError, r"dim=19 is too small.* rank 20.*nn.Linear\(19, 20\)"),
        ({"dim": 0}, hf.FrameError, "dim must be positive, got 0"),
        ({"dim": 20.0}, TypeError, "dim to be an integer"),
        ({"seed": None}, TypeError, "seed to be an integer"),
        ({"seed": 2**64}, hf.FrameError, "64 bits"),
        ({"method": "qr"}, hf.FrameError, "'tree', 'eigen'.* got 'qr'"),
        ({"mapping": "cubic"}, hf.FrameError, "got 'cubic'"),
        ({"mapping": "linear"}, hf.FrameError, "takes no gamma"),
        ({"dtype": torch.int64}, TypeError, "got torch.int64"),
        ({"dtype": "float32"}, TypeError, "got 'float32'"),
        ({"device": "gpu"}, RuntimeError, "gpu"),
    ],
)
def test_bad_arguments(method, change, error, message):
    with pytest.raises(error, match=message):
        hf.build_frame(**{"taxonomy": TAXONOMY, "gamma": 2.0, "method": method} | change)


def test_the_tree_method_points_to_the_eigen_method():
    with pytest.raises(hf.FrameError, match="dim=21: use method='eigen'"):
        hf.build_frame(TAXONOMY, gamma=2.0, dim=21)
    with pytest.raises(hf.FrameError, match="no tree gives.*method='eigen'"):
        hf.build_frame(point_distances(5), gamma=2.0)


@pytest.mark.parametrize(
    "context",
    [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")],
    ids=["inference", "autocast", "default-device"],
)
@pytest.mark.parametrize(
    "build",
    [
        lambda: eigen_frame(synthetic.ragged_taxonomy(20), dtype=torch.float32, device="cpu"),
        lambda: eigen_frame(point_distances(20), dtype=torch.float32, device="cpu"),
        lambda: simplex_etf(20, device="cpu"),
    ],
    ids=["tree", "matrix", "etf"],
)
def test_the_callers_context_does_not_change_a_frame(context, build):
    with context():
        frame = build()
    assert torch.equal(frame.vectors(), build().vectors())
    assert torch.equal(frame.similarity(), build().similarity())
    features = torch.randn(3, 20, requires_grad=True)
    frame(features).sum().backward()
    assert relative_error(features.grad[0] + 1, frame.vectors().sum(0) + 1) < 1e-5


class TestBatches:
    @pytest.fixture
    def calls(self, monkeypatch):
        """The shapes that reach the two solvers."""
        shapes = {"eigh": [], "geqrf": []}
        for owner, name in ((torch.linalg, "eigh"), (torch, "geqrf")):

            def spy(matrix, name=name, solver=getattr(owner, name)):  # noqa: B008
                shapes[name].append(tuple(matrix.shape))
                return solver(matrix)

            monkeypatch.setattr(owner, name, spy)
        return shapes

    @METHODS
    @pytest.mark.parametrize(
        "gammas", [[3, 1.0, 3], (3, 1, 3), np.array([3, 1, 3]), torch.tensor([3.0, 1, 3])]
    )
    def test_several_gammas(self, method, gammas):
        frames = build_frames(TAXONOMY, gamma=gammas, method=method, dtype=torch.float64)
        assert [frame.gamma for frame in frames] == [3, 1, 3]
        for frame in frames:
            alone = eigen_frame(TAXONOMY, frame.gamma, method=method)
            assert relative_error(frame.vectors(), alone.vectors()) < 1e-13

    def test_lists_are_taken_in_step_and_keep_their_order(self):
        sources = [point_distances(9), TAXONOMY, point_distances(5).tolist(), point_distances(9, 1), TAXONOMY]
        gammas, floors, seeds = [1, 2, 3, 4, 5], [None, 0.1, None, 0.0, None], [7, 0, 0, 2, 1]
        frames = build_frames(
            sources, gamma=gammas, s_min=floors, seed=seeds, method="eigen", dim=32, dtype=torch.float64
        )
        assert len(frames) == 5
        for frame, source, gamma, s_min, seed in zip(frames, sources, gammas, floors, seeds):
            alone = eigen_frame(source, gamma, s_min=s_min, seed=seed, dim=32)
            assert frame.s_min == alone.s_min
            assert relative_error(frame.vectors(), alone.vectors()) < 1e-13

    def test_what_counts_as_one_taxonomy(self):
        matrix = TAXONOMY.distance_matrix()
        lengths = [
            len(build_frames(source, gamma=2.0, method="eigen"))
            for source in (TAXONOMY, matrix, matrix.tolist(), [matrix], matrix.expand(3, -1, -1), [])
        ]
        assert lengths == [1, 1, 1, 1, 3, 0]

    def test_one_solver_call_for_each_size(self, calls):
        build_frames(
            [point_distances(count, seed) for seed in range(3) for count in (9, 5)], gamma=2, method="eigen"
        )
        assert calls == {"eigh": [(3, 5, 5), (3, 9, 9)], "geqrf": [(5, 5), (9, 9)]}

    def test_batches_are_split_to_fit_memory(self, calls, monkeypatch):
        options = {"gamma": [1, 2, 3, 4, 5], "method": "eigen"}
        whole = build_frames(point_distances(30), **options)
        least = limits.bytes_needed([limits.Size(30, 30, 30)] * 5, limits.HOST, torch.float32)[limits.HOST]
        monkeypatch.setattr(limits, "free_memory", lambda device: least + 3e6)
        split = build_frames(point_distances(30), **options)
        assert [shape[0] for shape in calls["eigh"]] == [5, 2, 2, 1]
        assert len(calls["geqrf"]) == 2
        assert all(relative_error(a.vectors(), b.vectors()) < 1e-7 for a, b in zip(split, whole))

    @METHODS
    def test_an_error_says_which_frame(self, method):
        with pytest.raises(hf.FrameError, match="^frame 2 of 3: s_min=-0.9"):
            build_frames(TAXONOMY, gamma=2.0, s_min=[0.0, -0.9, 0.0], method=method)
        with pytest.raises(TypeError, match="^frame 3 of 3: .*Taxonomy.read"):
            build_frames([TAXONOMY, TAXONOMY, "tree.csv"], gamma=2.0, method=method)

    def test_an_error_of_a_matrix_says_which_frame_and_comes_before_the_solvers(self, calls):
        with pytest.raises(hf.FrameError, match="^frame 2 of 2: s_min=-0.9"):
            build_frames(point_distances(20), gamma=2.0, s_min=[0.0, -0.9], method="eigen")
        assert calls == {"eigh": [], "geqrf": []}

    def test_lists_of_unequal_length(self):
        with pytest.raises(hf.FrameError, match="3 for gamma, 2 for taxonomy"):
            build_frames([TAXONOMY, TAXONOMY], gamma=[1, 2, 3])
