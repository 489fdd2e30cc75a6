import warnings

import pytest
import torch

import haframe_fast as hf
from haframe_fast import backends
from tests.contract.cases import tree_frame

FEATURES, LABELS = torch.ones(4, 37), torch.arange(4)


@pytest.mark.parametrize(
    ("features", "target", "error", "message"),
    [
        (torch.ones(4, 36), LABELS, ValueError, r"\(\.\.\., 37\), got \(4, 36\)"),
        (torch.tensor(1.0), LABELS, ValueError, r"\(\.\.\., 37\), got \(\)"),
        (FEATURES.long(), LABELS, TypeError, "float32.*got torch.int64"),
        (FEATURES.numpy(), LABELS, TypeError, "tensor, got ndarray"),
        (FEATURES.to_sparse(), LABELS, TypeError, "dense tensor"),
        (FEATURES.to("meta"), LABELS, ValueError, "meta, got cpu"),
        (FEATURES, LABELS.to("meta"), ValueError, "cpu, got meta"),
        (FEATURES, LABELS[:3], ValueError, r"\(4,\), got \(3,\)"),
        (FEATURES, LABELS[:, None], ValueError, r"\(4,\), got \(4, 1\)"),
        (FEATURES, LABELS.float(), ValueError, r"\(4, 37\) or integer labels.*float32 of shape \(4,\)"),
        (FEATURES, LABELS.bool(), TypeError, "got torch.bool"),
        (FEATURES, [0, 1, 2, 3], TypeError, "tensor, got list"),
    ],
)
def test_wrong_tensors(features, target, error, message):
    with pytest.raises(error, match=message):
        hf.FixedFrameLoss(tree_frame(37))(features, target)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": -0.1}, "alpha.*-0.1"),
        ({"alpha": float("nan")}, "alpha.*nan"),
        ({"beta": float("inf")}, "beta.*inf"),
        ({"reduction": "batchmean"}, "'mean'.*'batchmean'"),
        ({"label_smoothing": 1.5}, "between 0 and 1, got 1.5"),
        ({"weight": torch.ones(36)}, r"\(37,\), got \(36,\)"),
        ({"backend": "gpu"}, "'cuda'.*'gpu'"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(ValueError, match=message):
        hf.FixedFrameLoss(tree_frame(37), **options)
    with pytest.raises(ValueError, match=message):
        hf.fixed_frame_loss(FEATURES, LABELS, tree_frame(37), **options)


def test_a_refused_alpha_changes_nothing():
    criterion = hf.FixedFrameLoss(tree_frame(37))
    before = criterion(FEATURES, LABELS)
    with pytest.raises(ValueError, match="alpha"):
        criterion.alpha = -1
    assert criterion.alpha == 0.5
    assert torch.equal(criterion(FEATURES, LABELS), before)


@pytest.mark.parametrize("label", [37, -1, 2**32 + 1])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_label_out_of_range_is_named(case, label, weighted):
    if case.device != "cpu":
        pytest.skip("on a GPU it trips a device assertion, which tests/gpu checks in a process of its own")
    features, target = case.batch()
    target[6] = label
    with pytest.raises(IndexError, match=f"label {label} is out of range"):
        case.criterion(weight=torch.ones(37) if weighted else None)(features, target)


def test_a_named_back_end_says_why_it_cannot_run():
    with pytest.raises(hf.BackendError, match="backend 'cuda' cannot run: .+"):
        hf.FixedFrameLoss(tree_frame(37), backend="cuda")(FEATURES, LABELS)


@pytest.fixture
def caught(monkeypatch):
    """The warnings of a process that has chosen no back end yet."""
    monkeypatch.setattr(backends, "_warned", set())
    backends.choose.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught
    backends.choose.cache_clear()


def test_the_slow_path_warns_once(caught, monkeypatch):
    monkeypatch.setattr(backends.load("cpu"), "why_not", lambda *_: "not built; install a compiler")
    for dtype in (torch.float32, torch.float32, torch.float64):
        hf.fixed_frame_loss(FEATURES.to(dtype), LABELS, tree_frame(37))
    assert [warning.category for warning in caught] == [hf.SlowPathWarning]
    assert "install a compiler" in str(caught[0].message)


@pytest.mark.parametrize("built", [False, True])
def test_a_cuda_extension_that_cannot_start_warns_once(built, caught, monkeypatch):
    monkeypatch.setattr(backends.load("cuda"), "why_not", lambda *_: "the driver is too old")
    monkeypatch.setattr(backends.load("triton"), "why_not", lambda *_: None)
    monkeypatch.setattr(backends, "find_spec", lambda name: built or None)
    for dtype, dense in ((torch.float32, True), (torch.float32, False), (torch.bfloat16, False)):
        assert backends.choose("auto", torch.device("cuda", 0), dtype, dense) == "triton"
    assert [warning.category for warning in caught] == [hf.SlowPathWarning] * built
    assert all("the driver is too old" in str(warning.message) for warning in caught)
