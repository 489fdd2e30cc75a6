"""The authors' signatures, compared with the loss written with torch.nn.functional."""

import inspect
from argparse import Namespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import haframe_fast as hf
from haframe_fast import compat, synthetic
from haframe_fast.interface import dense
from tests.contract.cases import CASES
from tests.frame.eigen_cases import OFFICIAL, official_taxonomy, point_distances, searched_floor, similarity
from tests.support import assert_within_contract, loss_and_grad, official_values, relative_error

K, D, ROWS = 13, 9, 6
REDUCTIONS = pytest.mark.parametrize("reduction", ["batchmean", "sum"])


def batch(dtype=torch.float32, device="cpu"):
    """Vectors of many lengths, and cosine targets that have nothing to do with them or with the labels."""
    fixed_cls = nn.Parameter((torch.randn(K, D) * torch.rand(K, 1)).to(device), requires_grad=False)
    return {
        "fixed_cls": fixed_cls,
        "x": torch.randn(ROWS, D).to(device, dtype),
        "y_scaler": torch.randint(K, (ROWS,)).to(device),
        "y_simlabel": (2 * torch.rand(ROWS, K) - 1).to(device),
    }


def definition(beta, alpha, fixed_cls, x, y_scaler, y_simlabel, reduction="batchmean", **options):
    vectors, mean = fixed_cls.double(), reduction == "batchmean"
    cosine = (F.cosine_similarity(x[:, None], vectors, dim=2) - y_simlabel).square().sum()
    target = y_scaler.double() if y_scaler.is_floating_point() else y_scaler
    cross_entropy = F.cross_entropy(x @ vectors.T, target, reduction="mean" if mean else "sum", **options)
    return beta * cross_entropy + alpha * cosine / (len(x) if mean else 1)


def assert_matches(criterion, given, beta=0.7, alpha=0.5, **options):
    x = given["x"]
    actual = loss_and_grad(lambda x: criterion(beta, alpha, **given | {"x": x}), x)
    expected = loss_and_grad(lambda x: definition(beta, alpha, **given | {"x": x}, **options), x.double())
    for pair in zip(actual, expected):
        assert_within_contract(*pair, x.dtype)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (compat.MixedLoss_CEandGeneralSCSL, "num_classes reduction"),
        (compat.MixedLoss_CEandGeneralSCSL(K).forward, "beta alpha fixed_cls x y_scaler y_simlabel"),
        (compat.GeneralSquareCosineSimilarityLoss, "num_classes reduction"),
        (compat.GeneralSquareCosineSimilarityLoss(K).forward, "fixed_cls x y"),
        (compat.distance_matrix_to_haf_cls_weights, "hdist classes num_features gamma"),
        (compat.hdistance_to_similarity_matrix, "hd_mat gamma num_classes"),
        (compat.mixing_ratio_scheduler, "sargs epoch"),
    ],
)
def test_argument_names(function, names):
    parameters = inspect.signature(function).parameters.values()
    assert [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] == names.split()


@REDUCTIONS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", [case for case in CASES if case.values[0].kind == "narrow"])
def test_cosine_targets_are_honoured_as_given(case, dtype, reduction, monkeypatch):
    case.require(dtype)
    monkeypatch.setitem(dense.CHUNK_ELEMENTS, case.device, 4 * K)  # two chunks of rows
    given = batch(dtype, case.device)
    mixed = compat.MixedLoss_CEandGeneralSCSL(K, reduction, backend=case.backend)
    assert_matches(mixed, given, reduction=reduction)

    def cosine_alone(beta, alpha, fixed_cls, x, y_scaler, y_simlabel):
        return mixed.GSCSL(fixed_cls, x, y_simlabel)

    assert_matches(cosine_alone, given, 0.0, 1.0, reduction=reduction)


@pytest.mark.parametrize("wrap", [np.float64, np.float32, torch.tensor, int])
def test_the_mixing_weights_may_be_any_number(wrap):
    assert_matches(compat.MixedLoss_CEandGeneralSCSL(K), batch(), wrap(1.0), wrap(3.0))


@REDUCTIONS
def test_an_ignored_label_leaves_cross_entropy_only(reduction):
    given = batch()
    given["y_scaler"][2] = -100
    assert_matches(compat.MixedLoss_CEandGeneralSCSL(K, reduction), given, reduction=reduction)


def test_probabilities_in_place_of_labels():
    assert_matches(
        compat.MixedLoss_CEandGeneralSCSL(K), batch() | {"y_scaler": torch.randn(ROWS, K).softmax(1)}
    )


def test_a_replaced_cross_entropy_is_used():
    criterion = compat.MixedLoss_CEandGeneralSCSL(K)
    criterion.CE = nn.CrossEntropyLoss(label_smoothing=0.2)
    assert_matches(criterion, batch(), label_smoothing=0.2)


def test_inputs_are_read_afresh_and_left_alone():
    criterion, given = compat.MixedLoss_CEandGeneralSCSL(K), batch()
    given["y_simlabel"] = torch.rand(K, ROWS, dtype=torch.float64).T
    assert_matches(criterion, given)
    given["fixed_cls"].data.mul_(torch.rand(K, D))
    before = {name: tensor.clone() for name, tensor in given.items()}
    assert_matches(criterion, given)
    assert all(torch.equal(given[name], before[name]) for name in given)
    assert not criterion.state_dict()


def test_autocast():
    with torch.autocast("cpu"):
        assert_matches(compat.MixedLoss_CEandGeneralSCSL(K), batch(torch.bfloat16))


def test_a_learnable_classifier_can_be_evaluated():
    given = batch()
    expected = compat.MixedLoss_CEandGeneralSCSL(K)(0.6, 0.4, **given)
    given["fixed_cls"].requires_grad_()
    with torch.no_grad():
        assert compat.MixedLoss_CEandGeneralSCSL(K)(0.6, 0.4, **given) == expected


def test_it_compiles_and_a_schedule_does_not_recompile():
    torch.compiler.reset()
    criterion = torch.compile(compat.MixedLoss_CEandGeneralSCSL(K), fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=2):
        for alpha in (0.1, 0.2, 0.3, 0.4):
            assert_matches(criterion, batch(), 1 - alpha, alpha)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"fixed_cls": torch.ones(K + 1, D)}, ValueError, r"fixed_cls of shape \(13, dim\), got \(14, 9\)"),
        ({"fixed_cls": nn.Parameter(torch.ones(K, D))}, ValueError, "requires grad"),
        ({"fixed_cls": np.ones((K, D))}, TypeError, "got ndarray"),
        ({"x": torch.ones(ROWS, D + 1)}, ValueError, r"x of shape .*got \(6, 10\)"),
        ({"x": torch.ones(2, 3, D)}, ValueError, r"x of shape \(rows, 9\)"),
        ({"x": torch.ones(ROWS, D, device="meta")}, ValueError, "cpu, got meta"),
        ({"y_scaler": torch.zeros(ROWS + 1).long()}, ValueError, r"labels of shape \(6,\)"),
        ({"y_scaler": torch.full((ROWS,), K)}, IndexError, "label 13 is out of range"),
        ({"y_scaler": torch.full((ROWS,), -1)}, IndexError, "label -1 is out of range"),
        ({"y_scaler": [0] * ROWS}, TypeError, "got list"),
        ({"y_simlabel": torch.ones(K, K)}, ValueError, r"y_simlabel of shape \(6, 13\), got \(13, 13\)"),
        ({"y_simlabel": torch.ones(ROWS, K, requires_grad=True)}, ValueError, "no gradient for y_simlabel"),
        ({"y_simlabel": torch.ones(ROWS, K, device="meta")}, ValueError, "y_simlabel on .* cpu, got meta"),
        ({"y_simlabel": torch.ones(ROWS, K, dtype=torch.cfloat)}, TypeError, "real"),
        ({"y_simlabel": None}, TypeError, "y_simlabel to be a tensor"),
        ({"alpha": -1.0}, ValueError, "alpha to be finite and at least 0"),
        ({"alpha": torch.tensor(0.4, requires_grad=True)}, ValueError, "no gradient for alpha"),
        ({"beta": None}, TypeError, "beta to be a number"),
    ],
)
def test_bad_calls(change, error, message):
    with pytest.raises(error, match=message):
        compat.MixedLoss_CEandGeneralSCSL(K)(**{"beta": 0.6, "alpha": 0.4} | batch() | change)


@pytest.mark.parametrize(
    "loss", [compat.MixedLoss_CEandGeneralSCSL, compat.GeneralSquareCosineSimilarityLoss]
)
def test_bad_settings(loss):
    with pytest.raises(ValueError, match="'batchmean' or 'sum', got 'mean'"):
        loss(K, "mean")
    with pytest.raises(TypeError, match="num_classes to be an integer"):
        loss("13")


@pytest.mark.parametrize(
    "hdist",
    [synthetic.ragged_taxonomy(20).distance_matrix().long().numpy(), point_distances(20)],
    ids=["tree", "points"],
)
def test_the_solver(hdist):
    weights, cosines, s_min = compat.distance_matrix_to_haf_cls_weights(hdist, None, 32, 2)
    assert (weights.shape, weights.dtype, cosines.dtype, type(s_min)) == (
        (20, 32),
        "float64",
        "float64",
        np.float64,
    )
    assert s_min == searched_floor(hdist, 2)
    np.testing.assert_allclose(cosines, similarity(hdist, 2, s_min), rtol=0, atol=1e-15)
    np.testing.assert_allclose(weights @ weights.T, cosines, rtol=0, atol=1e-13)
    np.testing.assert_array_equal(compat.hdistance_to_similarity_matrix(hdist, 2, 20), cosines)
    np.testing.assert_array_equal(compat.hdistance_to_similarity_matrix(hdist, 2), cosines)
    assert not np.allclose(compat.distance_matrix_to_haf_cls_weights(hdist, None, 32, 2, seed=1)[0], weights)
    with pytest.raises(ValueError, match="num_classes=20, the size of hd_mat, got 10"):
        compat.hdistance_to_similarity_matrix(hdist, 2, 10)
    with pytest.raises(hf.FrameError, match="linear layer"):
        compat.distance_matrix_to_haf_cls_weights(hdist, None, 19, 2)


@pytest.mark.parametrize("name", OFFICIAL)
def test_the_authors_pipeline_gives_their_values(name):
    values, taxonomy = official_values(name), official_taxonomy(name)
    count, hdist = values["num_classes"], taxonomy.distance_matrix().numpy()
    weights, _, s_min = compat.distance_matrix_to_haf_cls_weights(
        hdist, taxonomy.classes, count, values["gamma"]
    )
    cosines = torch.tensor(compat.hdistance_to_similarity_matrix(hdist, values["gamma"], count))
    beta, alpha = compat.mixing_ratio_scheduler(Namespace(loss_schedule=str(values["alpha"])), 0)
    fixed_cls, labels = torch.tensor(weights), (37 * torch.arange(16) + 11) % count
    features = torch.tensor(np.sin(0.7 * np.outer(np.arange(1, 17), np.arange(1, count + 1))) @ weights)
    criterion = compat.MixedLoss_CEandGeneralSCSL(count)
    loss, grad = loss_and_grad(
        lambda x: criterion(beta, alpha, fixed_cls, x, labels, cosines[labels]), features
    )
    expected = [values["s_min"], values["loss"], values["grad_norm"], *values["grad_logits_row0"]]
    assert [s_min, loss.item(), grad.norm().item(), *(fixed_cls @ grad[0])[:5].tolist()] == pytest.approx(
        expected, rel=1e-9
    )


def test_the_frame_of_a_checkpoint_gives_the_same_loss(tmp_path):
    weights, cosines, _ = compat.distance_matrix_to_haf_cls_weights(point_distances(K), None, K, 3.0)
    torch.save(
        {"epoch": 9, "state_dict": {"classifier_3.weight": torch.Tensor(weights)}}, tmp_path / "best.pth.tar"
    )
    weight = torch.load(tmp_path / "best.pth.tar", map_location="cpu")["state_dict"]["classifier_3.weight"]
    features, labels = torch.randn(ROWS, K), torch.randint(K, (ROWS,))
    theirs = compat.MixedLoss_CEandGeneralSCSL(K)(
        0.6, 0.4, weight, features, labels, torch.Tensor(cosines)[labels]
    )
    assert (
        relative_error(hf.FixedFrameLoss(hf.DenseFrame.from_vectors(weight), 0.4)(features, labels), theirs)
        < 1e-6
    )


@pytest.mark.parametrize(
    ("schedule", "period", "expected"),
    [
        ("0.4", None, (0.6, 0.4)),
        ("2.5", None, (1, 2.5)),
        ("linear-decrease", None, (0.25, 0.75)),
        ("cosine-linear-decrease", "8", (0.125, 0.875)),
    ],
)
def test_the_scheduler_reads_their_options(schedule, period, expected):
    options = Namespace(loss_schedule=schedule, loss_schedule_period=period, epochs=8)
    assert compat.mixing_ratio_scheduler(options, 2) == pytest.approx(expected)
