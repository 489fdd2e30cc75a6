"""Weights going into and out of the layer: folding, checkpoints and changed taxonomies."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

import haframe_fast as hf
from haframe_fast import synthetic
from tests.layer.layers import FRAMES, PATHS, WIDTH, frame_of
from tests.support import relative_error


def named_logits(layer, hidden):
    return dict(zip(layer.frame.classes, layer(hidden).detach().T))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", FRAMES)
def test_a_linear_goes_in_and_out_with_the_same_logits(kind, bias):
    linear, hidden = nn.Linear(WIDTH, len(PATHS), bias=bias), torch.randn(5, WIDTH)
    with torch.autocast("cpu"):
        layer = hf.FrameLinear.from_linear(linear, frame_of(**FRAMES[kind]), alpha=0.2)
        folded = hf.fold_frame(layer)
    assert layer.alpha == 0.2 and type(folded) is nn.Linear and (folded.bias is not None) == bias
    assert relative_error(layer(hidden), linear(hidden)) < 1e-5
    assert relative_error(folded.weight, linear.weight) < 1e-5


def test_a_simplex_keeps_the_probabilities():
    linear, hidden = nn.Linear(WIDTH, 9), torch.randn(5, WIDTH)
    layer = hf.FrameLinear.from_linear(linear, hf.simplex_etf(9))
    assert relative_error(layer(hidden).softmax(1), linear(hidden).softmax(1)) < 1e-5


def test_a_frame_that_cannot_give_the_logits_is_refused():
    with pytest.raises(ValueError, match="3 features are too few for 9 classes"):
        hf.FrameLinear.from_linear(nn.Linear(WIDTH, 9), hf.DenseFrame.from_vectors(torch.randn(9, 3)))
    with pytest.raises(ValueError, match="7 classes, got 9"):
        hf.FrameLinear.from_linear(nn.Linear(WIDTH, 9), frame_of())
    with pytest.raises(TypeError, match="got Conv2d"):
        hf.FrameLinear.from_linear(nn.Conv2d(WIDTH, 7, 3), frame_of())


def test_a_subclass_is_taken_over_only_with_its_own_logits():
    class Scaled(nn.Linear):
        scale = 1.0

        def forward(self, rows):
            return self.scale * super().forward(rows)

    linear, hidden = Scaled(WIDTH, len(PATHS)), torch.randn(5, WIDTH)
    assert relative_error(hf.FrameLinear.from_linear(linear, frame_of())(hidden), linear(hidden)) < 1e-5
    linear.scale = 16.0
    with pytest.raises(TypeError, match="Scaled are not those of its weight and bias"):
        hf.FrameLinear.from_linear(linear, frame_of())


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        shared = hf.FrameLinear(WIDTH, frame_of())
        self.heads = nn.ModuleDict({"a": shared, "b": nn.Sequential(hf.FrameLinear(WIDTH, frame_of(seed=1)))})
        self.again = shared

    def forward(self, x):
        return self.heads["a"](x) + self.heads["b"](x.tanh()) + self.again(-2 * x)


def test_every_layer_is_folded_wherever_it_sits():
    model, hidden = Branching(), torch.randn(5, WIDTH)
    folded = hf.fold_frame(model)
    assert folded.again is folded.heads["a"] and isinstance(model.again, hf.FrameLinear)
    assert not any(type(module).__module__.startswith("haframe_fast") for module in folded.modules())
    assert relative_error(folded(hidden), model(hidden)) < 1e-5
    with pytest.raises(ValueError, match="holds no FrameLinear"):
        hf.fold_frame(folded)
    with pytest.raises(TypeError, match="has its own frame"):
        hf.fold_frame(model.again, frame_of())


def test_a_convolution_goes_in_and_out_along_dimension_1():
    conv, images = nn.Conv2d(WIDTH, len(PATHS), 1), torch.randn(2, WIDTH, 3, WIDTH)
    layer = hf.FrameLinear.from_linear(conv, frame_of())
    assert relative_error(layer(images), conv(images)) < 1e-5
    folded = hf.fold_frame(layer.with_frame(frame_of(seed=1)))
    assert type(folded) is nn.Conv2d and relative_error(folded(images), conv(images)) < 1e-5


@pytest.mark.parametrize("strict", [True, False])
def test_an_unfolded_checkpoint_never_loads_into_a_linear(strict):
    layer, linear = hf.FrameLinear(WIDTH, frame_of()), nn.Linear(WIDTH, len(PATHS))
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        linear.load_state_dict(layer.state_dict(), strict=strict)
    with pytest.raises(RuntimeError, match="plain Linear.*from_linear"):
        layer.load_state_dict(linear.state_dict(), strict=strict)


def test_a_checkpoint_brings_its_frame():
    saved, layer = hf.FrameLinear(WIDTH, frame_of()), hf.FrameLinear(WIDTH, frame_of(gamma=4.0, seed=5))
    hidden = torch.randn(3, WIDTH)
    layer.load_state_dict(saved.state_dict())
    for other in (layer, copy.deepcopy(saved), pickle.loads(pickle.dumps(saved))):
        assert torch.equal(other(hidden), saved(hidden))


@pytest.mark.parametrize("old", FRAMES)
@pytest.mark.parametrize("new", FRAMES)
def test_kept_classes_keep_their_logits_and_new_ones_follow_their_relatives(old, new):
    layer, hidden = hf.FrameLinear(WIDTH, frame_of(**FRAMES[old])), torch.randn(5, WIDTH)
    paths = ["animal > mammal > fox", "animal > fish > cod", *reversed(PATHS[:-1])]
    changed = layer.with_frame(frame_of(paths, gamma=4.0, seed=3, **FRAMES[new]))
    before, after = named_logits(layer, hidden), named_logits(changed, hidden)
    kept = ["fir", "oak", "hen", "owl", "dog", "cat"]
    assert changed.class_changes == (kept, ["fox", "cod"], ["fern"])
    assert repr(changed.class_changes) == "kept 6, added 2 ('fox', 'cod'), dropped 1 ('fern')"
    expected = {name: before[name] for name in kept}
    expected["fox"] = (before["cat"] + before["dog"]) / 2 - math.log(2)
    expected["cod"] = sum(before[name] for name in kept[2:]) / 4 - math.log(2)
    torch.testing.assert_close(after, expected)


def test_split_and_merged_classes_start_from_what_they_were():
    layer, hidden = hf.FrameLinear(WIDTH, frame_of(), bias=False), torch.randn(5, WIDTH)
    paths = [
        PATHS[0],
        "animal > mammal > dog > pug",
        "animal > mammal > dog > collie",
        "animal > bird",
        *PATHS[4:],
    ]
    before, after = named_logits(layer, hidden), named_logits(layer.with_frame(frame_of(paths)), hidden)
    torch.testing.assert_close([after["pug"], after["collie"]], [before["dog"]] * 2)
    torch.testing.assert_close(after["bird"], (before["owl"] + before["hen"]) / 2)


def test_without_a_tree_a_new_class_follows_the_most_similar():
    layer, hidden = hf.FrameLinear(WIDTH, frame_of(), bias=False), torch.randn(5, WIDTH)
    taxonomy = hf.Taxonomy.from_distances(
        [[0, 2, 1], [2, 0, 1.5], [1, 1.5, 0]], classes=["fox", "oak", "cat"]
    )
    after = named_logits(layer.with_frame(hf.build_frame(taxonomy, gamma=2.0, method="eigen")), hidden)
    torch.testing.assert_close(after["fox"], named_logits(layer, hidden)["cat"])


def test_the_options_move_with_the_layer():
    options = {"reduction": "sum", "label_smoothing": 0.1, "chunk_size": 3, "alpha": 0.25}
    layer = hf.FrameLinear(WIDTH, frame_of(), weight=torch.arange(7.0), **options).double().eval()
    layer.feature_bias.requires_grad_(False)
    changed = layer.with_frame(
        frame_of([PATHS[3], PATHS[2], "animal > bird > jay", PATHS[5]]), ignore_index=-1
    )
    assert {name: getattr(changed, name) for name in options} == options
    assert (changed.ignore_index, changed.training, changed.feature_weight.dtype) == (
        -1,
        False,
        torch.float64,
    )
    assert [parameter.requires_grad for parameter in changed.parameters()] == [True, False]
    assert changed.criterion.weight.tolist() == [3, 2, 2.5, 5]
    changed.alpha = 0.5
    assert (changed.beta, layer.alpha) == (0.5, 0.25)


def test_frames_with_no_name_in_common_are_refused():
    layer = hf.FrameLinear(WIDTH, frame_of())
    for frame in (frame_of(["a > x", "a > y", "z"]), hf.simplex_etf(7)):
        with pytest.raises(ValueError, match="share no class name.*cat"):
            layer.with_frame(frame)
    with pytest.raises(AttributeError, match="with_frame"):
        layer.frame = frame_of(seed=1)


def test_a_deep_tree_is_carried_to_another_gamma_and_seed():
    taxonomy, hidden = synthetic.ragged_taxonomy(2000, depth_bias=0.9), torch.randn(4, WIDTH)
    layer = hf.FrameLinear(WIDTH, hf.build_frame(taxonomy, gamma=5.0))
    changed = layer.with_frame(hf.build_frame(taxonomy, gamma=2.0, seed=1))
    assert relative_error(changed(hidden), layer(hidden)) < 1e-5


@pytest.mark.parametrize("head", [hf.NarrowHead, hf.PaperHead])
def test_a_saved_classifier_changes_its_taxonomy(head, tmp_path):
    model, inputs = hf.Classifier(head(WIDTH, len(PATHS)), frame_of()), torch.randn(9, WIDTH)
    model(inputs)  # moves the BatchNorm statistics
    changed = model.eval().with_frame(frame_of([*PATHS[:0:-1], "plant > moss", "plant > ivy"], seed=2))
    assert changed.class_changes[1:] == (["moss", "ivy"], ["cat"]) and not changed.training
    changed.save(tmp_path / "model.safetensors")
    logits = hf.load_classifier(tmp_path / "model.safetensors")(inputs)
    assert relative_error(logits[:, :6], model(inputs)[:, 1:].flip(1)) < 1e-5
    assert not {id(value) for value in model.parameters()} & {id(value) for value in changed.parameters()}


def test_a_classifier_trains_through_its_last_layer():
    model = hf.Classifier(hf.NarrowHead(WIDTH, len(PATHS), blocks=1), frame_of())
    inputs, labels = torch.randn(9, WIDTH), torch.randint(len(PATHS), (9,))
    fused = model.last_layer(alpha=0.4)(model.head.hidden(inputs), labels)
    unfused = hf.fixed_frame_loss(model.head(inputs), labels, model.frame, 0.4)
    torch.testing.assert_close(*(torch.autograd.grad(loss, model.parameters()) for loss in (fused, unfused)))
