"""Settings that the layer and the loss work out, follow or refuse."""

import copy
import pickle

import pytest
import torch
from torch import nn

import haframe_fast as hf
from haframe_fast import synthetic
from tests.layer.layers import CLASSES, FRAMES, WIDTH, frame_of
from tests.support import dense_loss, relative_error

LABELS = torch.tensor([0, 3, 6, 2])


def flat_frame(count):
    return frame_of([f"group {label % 10} > class {label}" for label in range(count)])


@pytest.mark.parametrize(("count", "alpha"), [(37, 0.5), (1000, 0.05)])
def test_the_default_alpha_falls_with_the_classes(count, alpha):
    frame, features = flat_frame(count), torch.randn(4, count)
    expected, criterion = dense_loss(features, LABELS, frame.vectors(), alpha), hf.FixedFrameLoss(frame)
    assert hf.FrameLinear(2, frame).alpha == criterion.alpha == alpha
    assert relative_error(criterion(features, LABELS), expected) < 1e-5
    for given in (frame, frame.vectors()):
        assert relative_error(hf.fixed_frame_loss(features, LABELS, given), expected) < 1e-5


def test_with_frame_works_out_a_default_alpha_again_and_keeps_a_chosen_one():
    layer, larger = pickle.loads(pickle.dumps(hf.FrameLinear(WIDTH, flat_frame(50)))), flat_frame(500)
    changed, hidden = layer.with_frame(larger), torch.randn(4, WIDTH)
    assert (changed.alpha, changed.beta) == (0.1, 0.9)
    assert torch.equal(changed(hidden, LABELS), layer.with_frame(larger, alpha=0.1)(hidden, LABELS))
    layer.alpha = 0.5
    assert layer.with_frame(larger).alpha == 0.5
    layer.alpha = None
    assert layer.with_frame(larger).alpha == 0.1


def test_an_assigned_frame_brings_its_default_alpha_and_ends_the_following_of_a_tensor():
    vectors, frame, features = torch.randn(CLASSES, WIDTH), flat_frame(500), torch.randn(4, 500)
    criterion = hf.FixedFrameLoss(vectors)
    criterion.frame = frame
    vectors.add_(1)
    assert (
        relative_error(criterion(features, LABELS), dense_loss(features, LABELS, frame.vectors(), 0.1)) < 1e-5
    )


def test_a_shape_that_fits_two_dimensions_is_refused():
    layer, hidden = hf.FrameLinear(WIDTH, frame_of()), torch.randn(2, WIDTH, WIDTH)
    labels = torch.zeros(2, WIDTH).long()
    for call in (
        lambda: layer(hidden),
        lambda: layer(hidden, labels),
        lambda: layer.top_k(hidden),
        lambda: layer.loss_from_logits(torch.randn(2, CLASSES, CLASSES), torch.zeros(2, CLASSES).long()),
    ):
        with pytest.raises(ValueError, match="dimension 1 or in the last.*class_dim=-1"):
            call()
    linear = nn.Linear(WIDTH, CLASSES)  # which leaves no doubt
    torch.testing.assert_close(hf.FrameLinear.from_linear(linear, frame_of())(hidden), linear(hidden))


@pytest.mark.parametrize("kind", ["tree", "eigen"])
def test_ignore_index_cannot_be_an_inner_nodes_label(kind):
    frame, features = frame_of(**FRAMES[kind]), torch.randn(4, CLASSES)
    bird, options = int(frame.taxonomy.encode(["bird"])), {"partial_labels": True}
    assigned = hf.FrameLinear(CLASSES, frame, ignore_index=bird)  # fine, while it takes no ancestor labels
    assigned.partial_labels = True
    for call in (
        lambda: hf.FrameLinear(WIDTH, frame, ignore_index=bird, **options),
        lambda: hf.fixed_frame_loss(features, LABELS, frame, ignore_index=bird, **options),
        lambda: assigned(features, LABELS),
    ):
        with pytest.raises(
            ValueError, match=f"ignore_index={bird} is also the label of the inner node 'bird'"
        ):
            call()
    criterion = hf.FixedFrameLoss(frame, ignore_index=255, **options)
    compiled = torch.compile(criterion, fullgraph=True, backend="eager")
    torch.testing.assert_close(
        compiled(features[:2], torch.tensor([bird, 255])), criterion(features[:1], torch.tensor([bird]))
    )
    torch._dynamo.reset()


CHANGES = {
    "loaded": lambda linear, values: linear.load_state_dict({"weight": values}),
    "through data": lambda linear, values: linear.weight.data.copy_(values),
    "new data": lambda linear, values: setattr(linear.weight, "data", values.clone()),
    "through numpy": lambda linear, values: linear.weight.numpy().__setitem__(..., values.numpy()),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_loss_follows_the_tensor_that_it_was_given(change, compiled):
    linear = nn.Linear(WIDTH, CLASSES, bias=False).requires_grad_(False)
    linear, criterion = copy.deepcopy((linear, hf.FixedFrameLoss(linear.weight, 0.4)))
    run = torch.compile(criterion, fullgraph=True, backend="aot_eager") if compiled else criterion
    features = torch.randn(4, WIDTH)
    for values in torch.randn(2, CLASSES, WIDTH):
        CHANGES[change](linear, values)
        assert relative_error(run(features, LABELS), dense_loss(features, LABELS, values)) < 1e-5
    CHANGES[change](linear, 2 * values)
    assert torch.equal(hf.load_frame(criterion.state_dict()["frame._extra_state"]).vectors(), 2 * values)
    CHANGES[change](linear, 3 * values)
    assert torch.equal(criterion.frame.vectors(), 3 * values)
    assert not list(criterion.parameters())
    torch._dynamo.reset()


def test_loaded_vectors_hold_until_the_tensor_changes_again():
    vectors, saved = torch.randn(2, CLASSES, WIDTH)
    criterion, before = hf.FixedFrameLoss(vectors), vectors.mul_(2).clone()
    criterion.load_state_dict(hf.FixedFrameLoss(saved).state_dict())
    assert torch.equal(criterion.frame.vectors(), saved) and torch.equal(vectors, before)
    vectors.add_(1)
    assert torch.equal(criterion.frame.vectors(), vectors)


def test_a_tree_frame_follows_its_inputs_device():
    """With no GPU, the meta device stands for the one that the frame was left on."""
    frame, features = hf.build_frame(synthetic.ragged_taxonomy(12), gamma=2.0), torch.randn(4, 12)
    away = copy.copy(frame).to("meta")
    for method in ("forward", "transpose", "inverse"):
        assert torch.equal(getattr(away, method)(features), getattr(frame, method)(features))
    assert torch.equal(hf.FixedFrameLoss(away)(features, LABELS), hf.FixedFrameLoss(frame)(features, LABELS))
    assert away.device.type == "meta"


@pytest.mark.parametrize(("kind", "compiled"), [("tree", False), ("tree", True), ("wide", False)])
def test_a_layers_frame_follows_its_parameters(kind, compiled):
    layer, hidden = hf.FrameLinear(WIDTH, frame_of(**FRAMES[kind])), torch.randn(4, WIDTH)
    expected = layer(hidden, LABELS)
    layer.criterion.to("meta")  # as `fully_shard` leaves it behind
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    assert torch.equal(run(hidden, LABELS), expected)
    torch._dynamo.reset()


def test_draws_is_an_option_like_the_others():
    layer = hf.FrameLinear(WIDTH, frame_of(), draws=8)
    assert "draws=8" in repr(layer)
    assert layer.with_frame(frame_of(seed=1)).draws == pickle.loads(pickle.dumps(layer)).draws == 8
    with pytest.raises(ValueError, match="draws of at least 1"):
        layer.draws = 0
