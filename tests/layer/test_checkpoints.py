"""Loading a `state_dict`: a layer's weights and frame change together, and no other layer's change."""

import pytest
import torch
from torch import nn

import haframe_fast as hf
from tests.layer.layers import CLASSES, FRAMES, PATHS, WIDTH, frame_of

HIDDEN = torch.arange(3.0 * WIDTH).view(3, WIDTH).cos()


def network(frame, width=WIDTH, **options):
    return nn.Sequential(nn.Linear(WIDTH, width), hf.FrameLinear(width, frame, **options))


@pytest.mark.parametrize("kind", FRAMES)
def test_layers_on_one_frame_are_loaded_and_moved_apart(kind):
    frame = frame_of(**FRAMES[kind])
    first, second = hf.FrameLinear(WIDTH, frame), hf.FrameLinear.from_linear(nn.Linear(WIDTH, CLASSES), frame)
    saved, before = hf.FrameLinear(WIDTH, frame_of(gamma=4.0, seed=5, **FRAMES[kind])), second(HIDDEN)
    assert first.frame.tables is frame.tables  # a copy costs no memory
    first.load_state_dict(saved.state_dict())
    assert torch.equal(first(HIDDEN), saved(HIDDEN))
    first.to("meta")
    assert torch.equal(second(HIDDEN), before)
    assert (frame.seed, frame.device.type) == (0, "cpu")


def without(state, name):
    return {key: value for key, value in state.items() if key != name}


FAILURES = {
    "another width": lambda frame: network(frame, width=4).state_dict(),
    "no bias": lambda frame: network(frame, bias=False).state_dict(),
    "class weights": lambda frame: network(frame, weight=torch.ones(CLASSES)).state_dict(),
    "the body's shape": lambda frame: network(frame).state_dict() | {"0.bias": torch.ones(2)},
    "a missing key": lambda frame: without(network(frame).state_dict(), "0.bias"),
    "an unexpected key": lambda frame: network(frame).state_dict() | {"2.bias": torch.ones(2)},
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failed_load_leaves_the_layer_as_it_was(name):
    model = network(frame_of())
    before = model[1](HIDDEN)
    with pytest.raises(RuntimeError, match="keeps its own weights and frame"):
        model.load_state_dict(FAILURES[name](frame_of(seed=1)))
    assert model[1].frame.seed == 0 and torch.equal(model[1](HIDDEN), before)


def test_a_load_that_fails_after_the_layer_loads_it_whole_as_it_does_a_linear():
    model, saved = (network(frame_of(seed=width)).append(nn.Linear(CLASSES, width)) for width in (2, 3))
    with pytest.raises(RuntimeError, match="size mismatch for 2.weight"):
        model.load_state_dict(saved.state_dict())
    assert model[1].frame.seed == 3 and torch.equal(model[:2](HIDDEN), saved[:2](HIDDEN))


def test_a_failed_load_leaves_a_frame_on_its_own_as_it_was():
    model, saved = (nn.Sequential(nn.Linear(width, CLASSES), frame_of(seed=width)) for width in (2, 3))
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict(saved.state_dict())
    assert model[1].seed == 2


def test_a_lenient_load_takes_the_weights_and_the_frame_together():
    model, saved = network(frame_of()), network(frame_of(seed=1), weight=torch.ones(CLASSES))
    with pytest.raises(RuntimeError, match="1.feature_weight is missing"):
        model.load_state_dict(without(saved.state_dict(), "1.feature_weight"), strict=False)
    with pytest.raises(RuntimeError, match="_extra_state was taken out"):
        model.load_state_dict(without(saved.state_dict(), "1.criterion.frame._extra_state"), strict=False)
    assert model[1].frame.seed == 0
    result = model.load_state_dict(without(saved.state_dict(), "0.bias"), strict=False)
    assert tuple(result) == (["0.bias"], ["1.criterion.weight"])
    assert torch.equal(model[1](HIDDEN), saved[1](HIDDEN))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (PATHS[::-1], "another order: 6 of 7 labels.*0 is 'fern' there and 'cat' here"),
        ([*PATHS[:-1], "plant > moss"], "other classes: 1 of 7 labels.*6 is 'moss' there and 'fern' here"),
        (PATHS[:-1], r"shape \(7, 7\) in the state_dict, got a tree frame of shape \(6, 6\)"),
    ],
)
def test_other_classes_are_refused_with_a_remedy_that_works(paths, message, strict):
    layer, saved = hf.FrameLinear(WIDTH, frame_of()), hf.FrameLinear(WIDTH, frame_of(paths))
    state, before = saved.state_dict(), layer(HIDDEN)
    with pytest.raises(hf.FrameError, match=f"{message}.*with_frame"):
        layer.load_state_dict(state, strict=strict)
    assert torch.equal(layer(HIDDEN), before)

    old = hf.FrameLinear(WIDTH, hf.load_frame(state["criterion.frame._extra_state"]))
    old.load_state_dict(state)
    cat = saved.frame.classes.index("cat")
    torch.testing.assert_close(old.with_frame(layer.frame)(HIDDEN)[:, 0], saved(HIDDEN)[:, cat])


@pytest.mark.gpu
def test_a_captured_frame_is_not_replaced():
    layer, hidden = hf.FrameLinear(WIDTH, frame_of(), device="cuda"), HIDDEN.cuda()
    layer(hidden)
    with torch.no_grad(), torch.cuda.graph(torch.cuda.CUDAGraph()):
        layer(hidden)
    layer.load_state_dict(hf.FrameLinear(WIDTH, frame_of()).state_dict())
    with pytest.raises(hf.FrameError, match="CUDA graph"):
        layer.load_state_dict(hf.FrameLinear(WIDTH, frame_of(seed=1)).state_dict())


def test_vectors_without_names_fit_any_names():
    def named(*classes):
        return hf.DenseFrame.from_vectors(torch.randn(4, 5), classes=classes or None)

    frame, bare = named(*"abcd"), named()
    frame.load_state_dict(bare.state_dict())
    assert frame.classes == list("abcd") and torch.equal(frame.vectors(), bare.vectors())
    bare.load_state_dict(frame.state_dict())
    assert bare.classes == list("abcd")
    with pytest.raises(hf.FrameError, match="another order: 2 of 4 labels"):
        frame.load_state_dict(named(*"acbd").state_dict())


@pytest.mark.parametrize("kind", FRAMES)
@pytest.mark.parametrize("gamma", [2.0, 5.0])
def test_a_frame_on_the_meta_device_takes_the_checkpoints(kind, gamma):
    saved, frame = frame_of(gamma=gamma, **FRAMES[kind]), frame_of(**FRAMES[kind]).to("meta")
    frame.load_state_dict(saved.state_dict(), assign=True)
    assert frame.gamma == gamma and torch.equal(frame.vectors(), saved.vectors())
