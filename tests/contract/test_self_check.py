"""The check on first use, with the CPU's kernels standing in for a GPU's and made wrong on purpose."""

import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

import haframe_fast as hf
from haframe_fast import backends
from haframe_fast.backends import cpu, reference
from haframe_fast.distributed.shard import Shard, split_positions
from haframe_fast.distributed.trial import checked_steps
from haframe_fast.errors import BackendError, SlowPathWarning
from haframe_fast.interface.backend import Call, LossOptions
from haframe_fast.ops import self_check
from tests.contract.cases import Case
from tests.support import assert_same_results, dense_loss, loss_and_grad, relative_error

TREE, DENSE = Case("cpu", "tree"), Case("cpu", "narrow")


@pytest.fixture(autouse=True)
def _checked_anew(monkeypatch):
    TREE.require()
    monkeypatch.setattr(self_check, "CHECKED_DEVICES", {"cpu", "cuda"})
    monkeypatch.setattr(self_check, "_faults", {})
    monkeypatch.setattr(backends, "_warned", set())
    backends.fall_back.cache_clear()


def spoil(monkeypatch, function, change, module=cpu):
    """Pass the function's results through `change`. It gives the list of its calls."""
    right, calls = getattr(module, function), []
    monkeypatch.setattr(module, function, lambda *given: calls.append(given) or change(right(*given)))
    return calls


def one_row_off(values):
    values[-1] *= 1.05
    return values


def no_compiler(result):
    raise RuntimeError("ptxas failed")


FAULTS = {
    "gradient": lambda result: result._replace(grad=one_row_off(result.grad)),
    "loss": lambda result: result._replace(loss=result.loss * torch.nan),
    "ptxas failed": no_compiler,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("case", "function"), [(TREE, "tree_loss"), (DENSE, "dense_loss")], ids=["tree", "dense"]
)
def test_auto_passes_over_a_wrong_kernel_and_a_named_one_raises(case, function, fault, monkeypatch):
    spoil(monkeypatch, function, FAULTS[fault])
    frame, (features, labels) = case.frame(), case.batch()
    expected = loss_and_grad(lambda x: dense_loss(x, labels, case.vectors()), features.double())
    with pytest.warns(SlowPathWarning, match=f"'cpu' kernel failed its self-check.*{fault}") as said:
        for reduction in ("mean", "mean", "sum"):
            criterion = hf.FixedFrameLoss(frame, 0.4, reduction=reduction)
            scale = len(labels) if reduction == "sum" else 1
            actual = loss_and_grad(lambda x, loss=criterion, scale=scale: loss(x, labels) / scale, features)
            assert max(map(relative_error, actual, expected)) < 1e-5
    assert len(said) == 1
    with pytest.raises(BackendError, match=f"'cpu' failed its self-check.*{fault}"):
        case.criterion()(features.requires_grad_(), labels)


@pytest.mark.parametrize("function", ["tree_loss", "scale_grad", "tree_product"])
@pytest.mark.parametrize("how", ["whole", "chunks", "compiled"])
def test_the_layer_is_right_with_a_wrong_kernel(how, function, monkeypatch):
    layer = hf.FrameLinear(4, TREE.frame(), chunk_size=None if how == "whole" else 3)
    hidden, labels = torch.randn(7, 4), torch.arange(7)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if how == "compiled" else layer

    def results(run):
        return loss_and_grad(lambda x: 3 * run(x, labels) + F.cross_entropy(run(x), labels), hidden)

    expected = results(layer)
    self_check._faults.clear()
    spoil(monkeypatch, function, FAULTS["gradient"] if function == "tree_loss" else one_row_off)
    with pytest.warns(SlowPathWarning, match="self-check"):
        assert_same_results(results(run), expected, 1e-5)
    torch._dynamo.reset()


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(
    ("function", "change", "names"),
    [
        ("shard_pass", lambda values: values, ("cpu", "cpu")),
        (
            "shard_pass",
            lambda values: one_row_off(values) if values.dim() == 2 else values,
            ("reference", "cpu"),
        ),
        ("shard_pass", lambda values: 1.01 * values if values.dim() == 3 else values, ("reference", "cpu")),
        ("shard_top", lambda pair: (one_row_off(pair[0]), pair[1]), ("cpu", "reference")),
    ],
)
@pytest.mark.filterwarnings("ignore::haframe_fast.errors.SlowPathWarning")
def test_a_shards_steps_are_checked(function, change, names, soft, monkeypatch):
    spoil(monkeypatch, function, change)
    tables, (_, target) = TREE.frame().tables, TREE.batch(soft=soft)
    shard = Shard(tables, split_positions(37, 3), 1, torch.device("cpu"))
    options = LossOptions(label_smoothing=0.1, backend="cpu", may_fall_back=True)
    steps = checked_steps(
        shard,
        Call(tables, target, torch.ones(37), torch.ones(2), options),
        torch.bfloat16 if soft else torch.float32,
    )
    assert (steps.backend, steps.top_backend) == names


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("classes", [2, 37])
def test_a_right_kernel_passes(case, classes, dtype):
    if case.backend == "reference" or (case.is_interpreted and (classes, dtype) != (37, torch.float32)):
        pytest.skip("the reference is not checked, and the interpreter is slow")
    plain = case.criterion(classes)
    everything = case.criterion(
        classes,
        weight=torch.ones(classes),
        label_smoothing=0.1,
        reduction="none",
        partial_labels=case.kind == "tree",
    )
    for criterion, soft in [(plain, False), (everything, False), (everything, True)]:
        features, target = case.batch(3, classes, dtype, soft)
        criterion(features.requires_grad_(), target, details=True)
    assert len(self_check._faults) >= 3 and not any(self_check._faults.values())


def test_a_dense_frames_own_values_and_size_do_not_count(monkeypatch):
    monkeypatch.setattr(self_check, "LARGEST_DENSE", 9)
    calls = spoil(monkeypatch, "dense_loss", lambda result: result, reference)
    features, labels = DENSE.batch()
    loss = hf.fixed_frame_loss(features, labels, torch.nan * DENSE.vectors().float(), backend="cpu")
    assert loss.isnan() and {tables.vectors.shape for tables, *_ in calls} == {(9, 9)}


def test_it_runs_once_and_leaves_random_states_alone(monkeypatch):
    calls = spoil(monkeypatch, "tree_loss", lambda result: result, reference)
    criterion, (features, labels) = TREE.criterion(label_smoothing=0.1), TREE.batch()
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    criterion(features, labels)
    assert torch.equal(states[0], torch.get_rng_state()) and states[2] == random.getstate()
    assert (states[1] == np.random.get_state()[1]).all()
    assert calls
    calls.clear()
    criterion.alpha, criterion.label_smoothing = 0.1, 0.2
    criterion(features[:3], labels[:3])
    assert not calls


def test_it_waits_until_tracing_or_capture_is_over(monkeypatch):
    with FakeTensorMode(allow_non_fake_inputs=True):
        TREE.criterion()(torch.randn(3, 37), torch.arange(3))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert (
            self_check.sound_backend((), "cuda", True, torch.device("cuda", 0), torch.float32, no_compiler)
            == "cuda"
        )
    assert not self_check._faults


def test_on_a_gpu_triton_follows_cuda(monkeypatch):
    monkeypatch.setattr(backends.load("triton"), "why_not", lambda *given: None)
    with pytest.warns(SlowPathWarning, match="slower 'triton' kernels"):
        assert backends.fall_back("cuda", torch.device("cuda", 0), torch.float32, "wrong") == "triton"


def test_given_cosine_targets_are_checked(monkeypatch):
    criterion, given = hf.compat.GeneralSquareCosineSimilarityLoss(3, backend="cpu"), torch.randn(3, 3, 3)
    assert criterion(*given) > 0
    self_check._faults.clear()
    spoil(monkeypatch, "dense_loss", FAULTS["loss"])
    with pytest.raises(BackendError, match="self-check"):
        criterion(*given)
