"""The contract's values. A module that imports these tests gives them its own `case` fixture."""

import pytest
import torch
import torch.nn.functional as F

from tests.contract.cases import HALF_TYPES
from tests.support import (
    assert_same_results,
    assert_within_contract,
    dense_loss,
    loss_and_grad,
    relative_error,
)

TYPES = [torch.float32, *HALF_TYPES, torch.float64]
WEIGHT = torch.linspace(0.2, 2.0, 37)
OPTIONS = {
    "plain": {},
    "sum": {"reduction": "sum", "alpha": 1.5},
    "none": {"reduction": "none", "alpha": 0.3, "beta": 0.9},
    "weight": {"weight": WEIGHT},
    "smoothing": {"label_smoothing": 0.1},
    "all": {"weight": WEIGHT, "label_smoothing": 0.2, "ignore_index": 3},
}


def type_name(dtype):
    return str(dtype).removeprefix("torch.")


def compare(case, features, target, num_classes=37, upstream=None, **options):
    """Compare loss and gradient with the float64 definition, on the same rounded input."""
    criterion, vectors = case.criterion(num_classes, **options), case.vectors(num_classes)
    loss, grad = loss_and_grad(lambda x: criterion(x, target), features, upstream)
    exact = loss_and_grad(
        lambda x: dense_loss(x, target.cpu(), vectors, **options), features.cpu().double(), upstream
    )
    assert loss.dtype == (torch.float64 if features.dtype == torch.float64 else torch.float32)
    assert grad.dtype == features.dtype
    # A dense frame keeps its cosines in the float32 of its vectors.
    dtype = torch.float32 if features.dtype == torch.float64 and case.kind != "tree" else features.dtype
    assert_within_contract(loss, exact[0], dtype)
    assert_within_contract(grad, exact[1], dtype)
    return loss, grad


@pytest.mark.parametrize("dtype", TYPES, ids=type_name)
@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
@pytest.mark.parametrize("name", OPTIONS)
def test_matches_the_definition(case, name, soft, dtype):
    # An upstream factor rounds a half gradient a second time, for 1.4 times the error of one
    # rounding. That ratio of two random errors needs more than a few large entries to show.
    rows = 67 if name == "none" else 11
    features, target = case.require(dtype).batch(rows, dtype=dtype, soft=soft)
    options = OPTIONS[name]
    if not soft:
        target[2] = options.get("ignore_index", -100)
    compare(case, features, target, upstream=torch.rand(rows) if name == "none" else None, **options)


@pytest.mark.parametrize("num_classes", [2, 3, 16, 33, 129, 257])
@pytest.mark.parametrize("rows", [1, 19])
def test_any_number_of_classes(case, num_classes, rows):
    features, target = case.batch(rows, num_classes)
    # Logits far below zero: a padding column at zero would win the softmax.
    lower = torch.linalg.pinv(case.vectors(num_classes)).sum(1)
    compare(case, features - (5 * lower / lower.abs().max()).to(features), target, num_classes)


@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
@pytest.mark.parametrize("name", OPTIONS)
def test_alpha_zero_is_cross_entropy(case, name, soft):
    options = {key: value for key, value in OPTIONS[name].items() if key not in ("alpha", "beta")}
    if soft:
        options.pop("ignore_index", None)
    features, target = case.batch(soft=soft)
    criterion = case.criterion(alpha=0, **options)
    if "weight" in options:
        options["weight"] = criterion.weight
    actual = loss_and_grad(lambda x: criterion(x, target), features)
    expected = loss_and_grad(lambda x: F.cross_entropy(criterion.frame(x), target, **options), features)
    assert_same_results(actual, expected, 1e-5)


def test_mixup_is_the_expected_loss(case):
    features, first = case.batch()
    second, criterion = first.roll(1), case.criterion(weight=WEIGHT, reduction="none", label_smoothing=0.1)
    mixed = 0.3 * F.one_hot(first, 37) + 0.7 * F.one_hot(second, 37)
    actual = loss_and_grad(lambda x: criterion(x, mixed), features)
    expected = loss_and_grad(lambda x: 0.3 * criterion(x, first) + 0.7 * criterion(x, second), features)
    assert_same_results(actual, expected, 1e-5)


def test_probabilities_need_not_sum_to_one(case):
    features, target = case.batch(soft=True)
    target[0], target[1] = 0, 3 * target[1]
    compare(case, features, target)


@pytest.mark.parametrize("dtype", TYPES, ids=type_name)
def test_details_come_from_the_same_pass(case, dtype):
    features, target = case.require(dtype).batch(dtype=dtype)
    target[4] = -100
    vectors, exact = case.vectors(), features.cpu().double()
    details = case.criterion()(features.requires_grad_(), target, details=True)
    assert [part.requires_grad for part in details] == [True, False, False, False]
    assert details.logits.dtype == dtype
    assert_within_contract(details.logits, exact @ vectors.T, dtype)
    assert relative_error(details.cross_entropy, dense_loss(exact, target.cpu(), vectors, 0, 1)) < 1e-5
    assert relative_error(details.cosine, dense_loss(exact, target.cpu(), vectors, 1, 0)) < 1e-5
    assert relative_error(details.loss, 0.6 * details.cross_entropy + 0.4 * details.cosine) < 1e-6


@pytest.mark.parametrize("dtype", TYPES, ids=type_name)
def test_logits_and_their_backward(case, dtype):
    features, _ = case.require(dtype).batch(dtype=dtype)
    frame, vectors, upstream = case.frame(), case.vectors(), torch.randn(11, 37).to(dtype)
    named = {"backend": case.backend} if case.kind == "tree" else {}
    logits, grad = loss_and_grad(lambda x: frame(x, **named), features, upstream)
    assert_within_contract(logits, features.cpu().double() @ vectors.T, dtype)
    assert_within_contract(grad, upstream.double() @ vectors, dtype)


@pytest.mark.parametrize("rows", [0, 5], ids=["empty", "ignored"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_nothing_to_count(case, rows, reduction):
    features, target = case.batch(rows)
    target[:] = -100
    loss, grad = loss_and_grad(lambda x: case.criterion(reduction=reduction)(x, target), features)
    expected = F.cross_entropy(torch.zeros(rows, 37), target.cpu(), reduction=reduction)
    torch.testing.assert_close(loss.cpu(), expected, equal_nan=True)
    assert torch.equal(grad, torch.zeros_like(features))


@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
def test_confident_rows(case, soft):
    if case.kind == "narrow":
        pytest.skip("with D < K the logits cannot be chosen")
    vectors, labels = case.vectors(), torch.arange(0, 37, 4)
    picks = F.one_hot(labels, 37)
    features = ((torch.randn(10, 37) + 22 * picks).double() @ torch.linalg.pinv(vectors).T).float()
    target = (picks.float() if soft else labels).to(case.device)
    criterion = case.criterion(alpha=0, reduction="none")
    loss, grad = loss_and_grad(lambda x: criterion(x, target), features.to(case.device))
    logits = features.double() @ vectors.T
    others = (logits - logits.gather(1, labels[:, None])).exp() * (1 - picks)
    rest = others.sum(1, keepdim=True)
    assert rest.max() < 1e-6  # in float32, 1 - p would keep a few bits at most
    assert relative_error(loss, rest[:, 0].log1p()) < 1e-5
    assert relative_error(grad, (others - picks * rest) / (1 + rest) @ vectors) < 1e-5


def test_nearly_collapsed_rows(case):
    vectors, labels = case.vectors(), torch.arange(0, 37, 4)
    features = 4 * F.normalize(vectors[labels]) + 0.6 * F.normalize(torch.randn(10, vectors.shape[1]))
    compare(case, features.float().to(case.device), labels.to(case.device), alpha=1.0)


@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
def test_collapsed_rows(case, soft):
    """Float32 cannot give five digits here, so the dense formulas in float32 set the bound."""
    vectors, labels = case.vectors(257), torch.arange(0, 256, 4)
    noise = torch.tensor([0, 1e-4, 1e-3, 1e-2]).repeat_interleave(16)[:, None]
    features = (
        30 * (F.normalize(vectors[labels]) + noise * F.normalize(torch.randn(64, vectors.shape[1]))).float()
    )
    shares = F.one_hot(labels, 257).float()
    if soft:  # every other row is mixed with a trace of another class
        shares[::2] = (1 - 2**-14) * shares[::2] + 2**-14 * shares[1::2]

    def formulas(x):
        units = F.normalize(vectors.to(x))
        cos = x @ vectors.to(x).T / vectors.to(x).norm(dim=1) / x.norm(dim=1, keepdim=True)
        rows, classes = shares.nonzero().T
        squares = (cos[rows] - units[classes] @ units.T).square().sum(1)
        return x.new_zeros(64).index_add(0, rows, shares[rows, classes] * squares)

    criterion, target = case.criterion(257, alpha=1.0, reduction="none"), shares if soft else labels
    actual = loss_and_grad(lambda x: criterion(x, target.to(case.device)), features.to(case.device))
    exact, eager = loss_and_grad(formulas, features.double()), loss_and_grad(formulas, features)
    assert (actual[0] >= 0).all()
    for ours, theirs, right, least in zip(actual, eager, exact, (1e-7 * 16**0.5, 0)):
        error, eager_error, size = (
            values.reshape(4, -1).norm(dim=1) for values in (ours.cpu() - right, theirs - right, right)
        )
        limit = torch.maximum(2 * eager_error, 1e-5 * size).clamp_min(least)
        assert (error <= limit).all(), f"errors of {(error / limit).tolist()} times the limit"


def test_small_and_large_norms(case):
    features, target = case.batch(4 * 11)
    features = F.normalize(features) * torch.tensor([1e-6, 1e-2, 30.0, 1e4]).repeat_interleave(11)[
        :, None
    ].to(features)
    criterion = case.criterion(reduction="none")
    actual = loss_and_grad(lambda x: criterion(x, target), features)
    exact = loss_and_grad(
        lambda x: dense_loss(x, target.cpu(), case.vectors(), reduction="none"), features.cpu().double()
    )
    for ours, right in zip(actual, exact):
        assert_same_results(ours.split(11), right.split(11), 1e-5)


def test_a_tiny_row_has_cosine_zero(case):
    features, target = case.batch()
    features[3], features[4] = 0, features[4] * 5e-9 / features[4].norm()
    compare(case, features, target)
    _, grad = loss_and_grad(lambda x: case.criterion(alpha=1.0)(x, target), features)
    assert not grad[3:5].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=type_name)
def test_a_nan_stays_in_its_row(case, dtype):
    features, target = case.batch(dtype=dtype)
    target[7] = target[8] = -100
    criterion = case.criterion(reduction="none")
    clean = loss_and_grad(lambda x: criterion(x, target), features)
    features[3, 1] = features[7, 0] = torch.nan
    features[5, 1] = features[8, 0] = torch.inf
    loss, grad = loss_and_grad(lambda x: criterion(x, target), features)
    assert not loss[[3, 5]].isfinite().any()
    assert not grad[[3, 5]].isfinite().all(1).any()
    others = [0, 1, 2, 4, 6, 7, 8, 9, 10]  # the ignored rows too
    assert torch.equal(loss[others], clean[0][others])
    assert torch.equal(grad[others], clean[1][others])


def test_results_repeat_bit_for_bit(case):
    features, target = case.batch(23)
    criterion = case.criterion(weight=WEIGHT)
    first, second = (loss_and_grad(lambda x: criterion(x, target), features) for _ in range(2))
    assert_same_results(first, second, 0)


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_TYPES], ids=type_name)
def test_upstream_factors(case, dtype):
    features, target = case.batch(dtype=dtype)
    compare(case, features, target, upstream=torch.tensor(65536.0))
    _, grad = loss_and_grad(lambda x: case.criterion()(x, target), features, torch.tensor(0.0))
    assert not grad.any()


@pytest.mark.parametrize(("size", "upstream"), [(1e-7, 65536.0), (1e7, 1e-4)], ids=["underflow", "overflow"])
def test_float16_gradient_survives_until_the_scale_reaches_it(case, size, upstream):
    features, target = case.batch(dtype=torch.float16)
    compare(case, features, target, upstream=torch.tensor(upstream), alpha=size, beta=size)
