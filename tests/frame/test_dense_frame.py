"""DenseFrame as a module: casts, copies, storage and its linear maps."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.frame import dense, simplex_etf
from tests.frame.eigen_cases import eigen_frame, point_distances
from tests.support import assert_same_frame, assert_within_contract, dense_loss, loss_and_grad, relative_error

TAXONOMY = synthetic.ragged_taxonomy(30)
BUILDERS = {
    "eigen": lambda dtype: eigen_frame(TAXONOMY, dtype=dtype),
    "wide": lambda dtype: eigen_frame(TAXONOMY, dim=45, dtype=dtype),
    "matrix": lambda dtype: eigen_frame(point_distances(30), dtype=dtype),
    "linear": lambda dtype: eigen_frame(TAXONOMY, None, mapping="linear", dtype=dtype),
    "etf": lambda dtype: simplex_etf(30, dim=29, dtype=dtype),
    "narrow": lambda dtype: hf.DenseFrame.from_vectors(
        torch.randn(30, 8, generator=torch.Generator().manual_seed(0)).to(dtype)
    ),
}


@pytest.fixture(params=BUILDERS)
def build(request):
    return lambda dtype=torch.float32: BUILDERS[request.param](dtype)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_loss_follows_the_definition(build, dtype, soft):
    frame = build(dtype)
    features = torch.randn(7, frame.dim, dtype=dtype)
    target = torch.randn(7, 30, dtype=dtype).softmax(1) if soft else torch.randint(30, (7,))
    actual = loss_and_grad(lambda x: hf.FixedFrameLoss(frame, 0.4)(x, target), features)
    expected = loss_and_grad(lambda x: dense_loss(x, target, frame.vectors().double()), features.double())
    for pair in zip(actual, expected):
        assert_within_contract(*pair, dtype)


def test_double_keeps_the_values_and_computes_in_float64(build):
    single, exact = build(), build(torch.float64)
    frame = build().double()
    assert frame.vectors().dtype == frame.similarity().dtype == torch.float64
    assert torch.equal(frame.vectors(), single.vectors().double())
    assert relative_error(frame.similarity(), exact.similarity()) < 1e-14
    features, labels = torch.randn(3, frame.dim, dtype=torch.float64, requires_grad=True), torch.arange(3)
    assert relative_error(frame(features), features @ frame.vectors().T) < 1e-14
    criterion = hf.FixedFrameLoss(frame)
    assert relative_error(criterion(features, labels), hf.FixedFrameLoss(exact)(features, labels)) < 1e-7
    assert torch.autograd.gradcheck(lambda x: criterion(x, labels), features)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_casts_lose_nothing(build, dtype):
    frame = build(dtype).half()
    assert frame.vectors().dtype == torch.float16
    assert frame.tables.vectors.dtype == torch.float32  # else each call of the loss would convert them
    assert_same_frame(frame.to("meta").to_empty(device="cpu").to(dtype), build(dtype))


def test_tables_of_the_other_precision_are_made_once(build):
    frame = build()
    wide = frame.tables_for(torch.float64)
    assert wide is frame.tables_for(torch.float64)
    assert frame.tables_for(torch.bfloat16) is frame.tables
    assert relative_error(wide.similarity, build(torch.float64).similarity()) < 1e-14


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_it_survives_saving_and_copying(build, dtype, tmp_path):
    frame = build(dtype)
    frame.save(tmp_path / "frame")
    for other in (hf.load_frame(tmp_path / "frame"), copy.deepcopy(frame), pickle.loads(pickle.dumps(frame))):
        assert_same_frame(other, frame)


def test_a_pickle_holds_nothing_derived(build):
    frame = build()
    size = len(pickle.dumps(frame))
    frame.inverse(frame(torch.ones(frame.dim, dtype=torch.float64)))
    assert len(pickle.dumps(frame)) == size


def test_a_state_dict_replaces_the_frame_and_its_inverse():
    frame, other, logits = eigen_frame(TAXONOMY), eigen_frame(TAXONOMY, 4.0, seed=1), torch.randn(2, 30)
    frame.inverse(logits)
    frame.load_state_dict(other.state_dict())
    assert_same_frame(frame, other)
    assert torch.equal(frame.inverse(logits), other.inverse(logits))


def test_the_linear_maps(build):
    frame = build(torch.float64)
    vectors, values = frame.vectors(), torch.randn(2, 3, 30, dtype=torch.float64)
    assert relative_error(frame.transpose(values), values @ vectors) < 1e-14
    assert relative_error(frame.inverse(values), values @ torch.linalg.pinv(vectors).T) < 1e-12
    assert relative_error(frame.similarity([[4], [2]]), frame.similarity()[[4, 2], None]) == 0
    singular = torch.linalg.svdvals(vectors).square().tolist()
    assert frame.bounds() == pytest.approx((singular[-1], singular[0]), rel=1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logits_compile_and_export(dtype):
    frame, features = BUILDERS["wide"](torch.float32), torch.randn(3, 45, dtype=dtype)
    compiled = torch.compile(frame, fullgraph=True, backend="aot_eager")(features)
    exported = torch.export.export(frame, (features,)).module()(features)
    assert torch.equal(compiled, frame(features))
    assert torch.equal(exported, frame(features))


def test_results_are_copies(build):
    frame = build()
    frame.vectors().zero_(), frame.similarity().zero_()
    assert_same_frame(frame, build())


def test_a_large_narrow_frame_does_not_keep_its_cosines(monkeypatch):
    monkeypatch.setattr(dense, "KEPT_SIMILARITY", 100)
    frame = BUILDERS["narrow"](torch.float64)
    assert frame.tables.similarity is None
    units = F.normalize(frame.vectors(), dim=1)
    assert relative_error(frame.similarity(), units @ units.T) < 1e-14


def test_kept_cosines_do_not_follow_the_precision_of_products(monkeypatch):
    multiply = torch.Tensor.__matmul__

    def as_in_tf32(left, right):
        return multiply(*(x.half().float() if x.dtype == torch.float32 else x for x in (left, right)))

    monkeypatch.setattr(torch.Tensor, "__matmul__", as_in_tf32)
    frame = BUILDERS["narrow"](torch.float32)
    units = F.normalize(frame.vectors().double())
    assert relative_error(frame.tables.similarity, units @ units.T) < 1e-7


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        ({"classes": ["a", "b"]}, hf.FrameError, "3 classes, one a vector, got 2"),
        ({"classes": ["a", "b", "a"]}, hf.FrameError, "'a' is repeated"),
        ({"classes": "abc"}, TypeError, "in the vectors' order"),
        ({"classes": {"a", "b", "c"}}, TypeError, "in the vectors' order"),
        ({"classes": ["a", "b", None]}, TypeError, "text or integers, got None"),
        ({"taxonomy": TAXONOMY}, hf.FrameError, "3 classes, one a vector, got 30"),
        ({"taxonomy": "tree.csv"}, TypeError, "Taxonomy, got str"),
        ({"taxonomy": TAXONOMY, "classes": ["a", "b", "c"]}, TypeError, "got both"),
    ],
)
def test_bad_names(names, error, message):
    with pytest.raises(error, match=message):
        hf.DenseFrame.from_vectors(torch.eye(3), **names)


def test_from_vectors_copies_a_frozen_parameter():
    weight = torch.nn.Parameter(torch.randn(5, 4), requires_grad=False)
    frame, before = hf.DenseFrame.from_vectors(weight), weight.clone()
    weight.zero_()
    assert torch.equal(frame.vectors(), before)
    assert (frame.classes, frame.taxonomy, list(frame.parameters())) == ([0, 1, 2, 3, 4], None, [])


@pytest.mark.parametrize(
    ("vectors", "error", "message"),
    [
        (torch.eye(3).numpy(), TypeError, "got ndarray"),
        (torch.eye(3).long(), TypeError, "got torch.int64"),
        (torch.eye(3).to_sparse(), TypeError, "layout"),
        (torch.eye(3, device="meta"), ValueError, "meta device"),
        (torch.ones(3), ValueError, r"got \(3,\)"),
        (torch.ones(0, 3), ValueError, r"got \(0, 3\)"),
        (torch.eye(3).requires_grad_(), ValueError, "requires grad"),
        (torch.eye(3)[:, :2], hf.FrameError, "class vector 2 is zero"),
        (torch.tensor([[1.0], [torch.nan]]), hf.FrameError, "class vector 1 .* not finite"),
    ],
)
def test_bad_vectors(vectors, error, message):
    with pytest.raises(error, match=message):
        hf.DenseFrame.from_vectors(vectors)
