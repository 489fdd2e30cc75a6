import pytest
import torch
from torch.utils.checkpoint import checkpoint

import haframe_fast as hf
from haframe_fast import backends
from haframe_fast.interface.backend import LossOptions
from haframe_fast.loss.functional import term_weights_tensor
from haframe_fast.ops.loss import Call, launch
from tests.contract.cases import above_the_back_ends
from tests.support import assert_same_results, dense_loss, loss_and_grad, relative_error


@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
def test_gradcheck(case, soft):
    features, target = case.require(torch.float64).batch(3, 7, torch.float64, soft)
    options = {"weight": torch.rand(7) + 0.5, "label_smoothing": 0.1, "reduction": "none"}
    criterion = case.criterion(7, **options).double()
    assert torch.autograd.gradcheck(
        lambda x: criterion(x, target), features.requires_grad_(), fast_mode=case.kind == "wide"
    )
    exact = dense_loss(features.cpu(), target.cpu(), case.vectors(7), **options)
    assert relative_error(criterion(features, target), exact) < 1e-12


def test_the_input_is_kept_and_serves_two_losses(case):
    features, target = case.batch()
    before, first, second = features.clone(), case.criterion(), case.criterion(alpha=0.9)
    both = loss_and_grad(lambda x: first(x, target) + 2 * second(x, target), features)[1]
    apart = [loss_and_grad(lambda x, one=one: one(x, target), features)[1] for one in (first, second)]
    assert torch.equal(features, before)
    assert relative_error(both, apart[0] + 2 * apart[1]) < 1e-6


@pytest.mark.parametrize("reentrant", [False, True])
@above_the_back_ends
def test_activation_checkpointing(case, reentrant):
    features, target = case.batch()
    criterion = case.criterion()
    expected = loss_and_grad(lambda x: 3 * criterion(x, target), features)
    actual = loss_and_grad(lambda x: 3 * checkpoint(criterion, x, target, use_reentrant=reentrant), features)
    assert_same_results(actual, expected, 0)


@pytest.mark.parametrize("factor", [1.0, 3.0])
def test_backward_again_with_retain_graph(case, factor):
    features, target = case.batch()
    loss = factor * case.criterion()(features.requires_grad_(), target)
    (first,) = torch.autograd.grad(loss, features, retain_graph=True)
    expected = first.clone()
    first.zero_()  # what the caller got is the caller's
    loss.backward(retain_graph=True)
    loss.backward()
    assert torch.equal(features.grad, 2 * expected)


def test_the_loss_can_be_changed_in_place(case):
    features, target = case.batch()
    expected = loss_and_grad(lambda x: case.criterion()(x, target), features)[1] / 4
    loss = case.criterion()(features.requires_grad_(), target)
    loss /= 4
    loss.backward()
    assert torch.equal(features.grad, expected)


def test_the_gradient_goes_into_a_given_buffer(case):
    (features, target), options = case.batch(), LossOptions(-100, "mean", 0.0, True, backend=case.backend)
    term_weights, out = term_weights_tensor(0.4, None, features.device), torch.full_like(features, torch.nan)
    result = launch(features, Call(case.frame().tables, target, None, term_weights, options), out)
    expected = loss_and_grad(lambda x: dense_loss(x, target.cpu(), case.vectors()), features.cpu().double())[
        1
    ]
    assert result.grad is out
    assert (
        relative_error(out if result.grad_scale is None else out * result.grad_scale[:, None], expected)
        < 1e-5
    )


@above_the_back_ends
def test_backward_only_scales(case, monkeypatch):
    features, target = case.batch()
    loss = case.criterion()(features.requires_grad_(), target)
    for name in ("tree_loss", "dense_loss", "tree_product"):
        monkeypatch.setattr(backends.load(case.backend), name, None, raising=False)
    loss.backward()
    assert features.grad.any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_no_gradient_where_none_is_wanted(case, mode, monkeypatch):
    features, target = case.batch()
    expected = loss_and_grad(lambda x: case.criterion()(x, target), features)[0]
    backend, name = backends.load(case.backend), "tree_loss" if case.kind == "tree" else "dense_loss"
    launch, results = getattr(backend, name), []
    monkeypatch.setattr(backend, name, lambda *args: results.append(launch(*args)) or results[-1])
    features.requires_grad_(mode is not torch.enable_grad)
    with mode():
        loss = case.criterion()(features, target)
    assert results[0].grad is None
    assert not loss.requires_grad
    assert relative_error(loss, expected) < 1e-6


@above_the_back_ends
def test_first_use_in_inference_mode_does_not_spoil_training(case):
    features, target = case.batch()
    with torch.inference_mode():
        criterion = case.criterion()
        criterion(features, target)
    criterion.alpha = 0.2
    grad = loss_and_grad(lambda x: criterion(x, target) + criterion.frame(x).sum(), features)[1]
    assert grad.isfinite().all()


@above_the_back_ends
def test_a_second_derivative_raises(case):
    features, target = case.batch()
    loss = case.criterion()(features.requires_grad_(), target)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(loss, features, create_graph=True)


@above_the_back_ends
def test_forward_mode_raises(case):
    features, target = case.batch()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        case.criterion()(torch.autograd.forward_ad.make_dual(features, features), target)


@above_the_back_ends
def test_logits_have_second_derivatives(case):
    features, _ = case.require(torch.float64).batch(2, 7, torch.float64)
    frame = case.frame(7)
    assert torch.autograd.gradgradcheck(lambda x: frame(x).sin(), features.requires_grad_())


@above_the_back_ends
def test_logits_under_torch_func(case):
    features, _ = case.batch(3, 7)
    frame, vectors = case.frame(7), case.vectors(7)
    assert relative_error(torch.vmap(frame, in_dims=1)(features.T), frame(features)) < 1e-6
    assert relative_error(torch.func.jacrev(frame)(features[0]), vectors) < 1e-6
    assert relative_error(torch.func.jacfwd(frame)(features[0]), vectors) < 1e-6


@above_the_back_ends
def test_the_loss_refuses_torch_func(case):
    features, target = case.batch()
    criterion = case.criterion()
    with pytest.raises(RuntimeError, match="torch.func"):
        torch.func.grad(lambda x: criterion(x, target))(features)


def test_nothing_else_may_require_grad():
    vectors, features, labels = torch.randn(5, 4), torch.randn(3, 4), torch.arange(3)
    with pytest.raises(ValueError, match="requires grad"):
        hf.FixedFrameLoss(torch.nn.Parameter(vectors))
    with pytest.raises(ValueError, match="requires grad"):
        hf.fixed_frame_loss(features, labels, torch.nn.Parameter(vectors))
    with pytest.raises(ValueError, match="target.*requires grad"):
        hf.fixed_frame_loss(features, torch.rand(3, 5, requires_grad=True), vectors)
    with pytest.raises(ValueError, match="weight.*requires grad"):
        hf.fixed_frame_loss(features, labels, vectors, weight=torch.ones(5, requires_grad=True))
    with pytest.raises(ValueError, match="alpha.*requires grad"):
        hf.FixedFrameLoss(vectors, torch.nn.Parameter(torch.tensor(0.4)))
