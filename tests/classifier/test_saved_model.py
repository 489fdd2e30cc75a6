import json
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn

import haframe_fast as hf
from tests.classifier.trees import small_tree

# Written by release 0.1.0 from `model_of(hf.NarrowHead, width=4, blocks=1)`. Never write it again.
VERSION_1 = Path(__file__).with_name("classifier_v1.safetensors")
VERSION_1_LOGITS = [0.149612, 0.590061, 0.123054, -0.494949, -0.715231]


def model_of(head=hf.NarrowHead, method="tree", **settings):
    frame = hf.build_frame(small_tree(), gamma=2, seed=3, method=method)
    model = hf.Classifier(head(3, frame.dim, **settings), frame)
    model(torch.randn(8, 3) + 1)  # moves the BatchNorm statistics
    return model.eval()


@pytest.fixture
def path(tmp_path):
    model_of().save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def rewrite(path, **changes):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() | changes
    path.write_bytes(safetensors.torch.save(safetensors.torch.load(path.read_bytes()), metadata))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "settings", [{}, {"width": 6, "blocks": 0}, {"head": hf.PaperHead, "method": "eigen"}]
)
def test_a_loaded_model_gives_the_same_logits(path, settings, dtype):
    model, inputs = model_of(**settings).to(dtype), torch.randn(4, 3).to(dtype)
    model.save(path)
    loaded = hf.load_classifier(path)
    path.write_bytes(b"")  # the loaded model no longer needs its file
    assert torch.equal(loaded(inputs), model(inputs))
    assert loaded.frame.classes == ["cat", "fern", "owl", "dog", "fish"]
    assert all(parameter.requires_grad for parameter in loaded.parameters())


def test_a_model_opens_from_the_home_folder_that_it_was_saved_to(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model, inputs = model_of(), torch.randn(4, 3)
    model.save("~/model")
    assert torch.equal(hf.load_classifier("~/model")(inputs), model(inputs))


def test_version_1_still_loads():
    model = hf.load_classifier(VERSION_1)
    assert model(torch.tensor([1.0, -2.0, 0.5])).tolist() == pytest.approx(VERSION_1_LOGITS, abs=1e-5)
    assert (model.frame.classes, model.frame.gamma) == (small_tree().classes, 2)


@pytest.mark.parametrize(("names", "version"), [(None, "1"), (["größe", "b", "a"], "2")])
def test_only_input_names_need_version_2(path, names, version):
    model = model_of()
    model.input_names = names
    model.with_frame(model.frame).save(path)
    assert hf.load_classifier(path).input_names == names
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata()["format_version"] == version


def test_no_damage_goes_unnoticed(path):
    data, inputs = path.read_bytes(), torch.randn(2, 3)
    expected, noticed = hf.load_classifier(path)(inputs), 0
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(0, len(data), 37)]
    for damaged in [b"", data[:5], data[:100], data[:-1], b"PK\3\4" + data, *flipped]:
        path.write_bytes(damaged)
        try:
            assert torch.equal(hf.load_classifier(path)(inputs), expected)
        except ValueError as error:
            assert path.name in str(error)
            noticed += 1
    assert noticed > len(flipped)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": "4"}, "version 4, which is newer.*upgrade"),
        ({"input_names": '["a", "b", "c"]'}, "checksum"),
        ({"format": "pt"}, "not a haframe_fast classifier"),
        ({"head": json.dumps({"kind": "paper", "in_features": 3, "out_features": 5})}, "checksum"),
    ],
)
def test_newer_foreign_and_edited_files(path, changes, message):
    rewrite(path, **changes)
    with pytest.raises(ValueError, match=message):
        hf.load_classifier(path)


def test_a_frame_file_and_a_missing_file(path):
    model_of().frame.save(path)
    with pytest.raises(ValueError, match="holds a frame, so open it with load_frame"):
        hf.load_classifier(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        hf.load_classifier(path.with_name("absent"))


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(3, affine=False), nn.LayerNorm(3)])
def test_a_head_that_could_not_be_loaded_is_not_saved(path, layer):
    model, before = model_of(), path.read_bytes()
    model.body.norm = layer
    with pytest.raises(ValueError, match="layers were changed"):
        model.save(path)
    assert path.read_bytes() == before


def shift_the_logits(model):
    with torch.no_grad():
        model.layer.bias.add_(torch.arange(5.0))


def drop_a_class(model):
    smaller = hf.Taxonomy.from_paths(["mammal > cat", "mammal > dog", "owl", "fern"])
    model.layer = model.layer.with_frame(hf.build_frame(smaller, gamma=2))


@pytest.mark.parametrize(
    ("head", "change"),
    [
        (hf.PaperHead, shift_the_logits),
        (hf.PaperHead, lambda model: setattr(model, "layer", hf.FrameLinear(5, model.frame))),
        (hf.NarrowHead, drop_a_class),
        (hf.NarrowHead, lambda model: setattr(model.body, "output", nn.ReLU())),
        (hf.NarrowHead, lambda model: setattr(model, "body", nn.Sequential(model.body, nn.ReLU()))),
    ],
)
def test_a_change_that_a_file_would_lose_is_refused(path, head, change):
    model, before = model_of(head), path.read_bytes()
    change(model)
    with pytest.raises(ValueError, match="layers were changed"):
        model.save(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("head", [hf.NarrowHead, hf.PaperHead])
def test_a_calibration_ends_when_the_logits_are_shifted(head):
    model = model_of(head)
    model.calibrate(torch.randn(60, 3), torch.arange(60) % 5)
    assert len(model.calibration().scores) == 60
    shift_the_logits(model)
    with pytest.raises(ValueError, match="has changed since"):
        model.calibration()
    model.calibrate(torch.randn(40, 3), torch.arange(40) % 5)
    assert len(model.calibration().scores) == 40


def test_the_head_must_fit():
    frame = model_of().frame
    with pytest.raises(TypeError, match="got Linear"):
        hf.Classifier(nn.Linear(3, 5), frame)
    with pytest.raises(ValueError, match="5 features, got 4"):
        hf.Classifier(hf.PaperHead(3, 4), frame)
    with pytest.raises(AttributeError, match="cannot be assigned"):
        model_of().frame = frame


@pytest.mark.parametrize("head", [hf.NarrowHead, hf.PaperHead])
def test_the_layer_trains_the_head_that_was_given(head):
    frame, inputs, labels = model_of().frame, torch.randn(10, 3), torch.arange(10) % 5
    given = head(3, frame.dim)
    model = hf.Classifier(given, frame, alpha=0.2)
    assert list(map(id, model.parameters())) == list(map(id, given.parameters()))
    loss = model(inputs, labels)
    torch.testing.assert_close(loss, hf.fixed_frame_loss(given(inputs), labels, frame, 0.2))
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    logits = model.eval()(inputs)
    torch.testing.assert_close(frame(given(inputs)), logits)
    torch.testing.assert_close(hf.fold_frame(model)(inputs), logits)
    torch.testing.assert_close(hf.fold_frame(model.head, model.frame)(inputs), logits)


@pytest.mark.parametrize("head", [hf.NarrowHead, hf.PaperHead])
def test_state_dicts_of_both_shapes_bring_their_frame(head):
    source, inputs = model_of(head), torch.randn(4, 3)
    older = nn.ModuleDict({"head": source.head, "frame": source.frame})
    for stored in (source, older):
        model = hf.Classifier(head(3, 5), hf.build_frame(small_tree(), gamma=4)).eval()
        nn.Sequential(model).load_state_dict(nn.Sequential(stored).state_dict())
        assert torch.equal(model(inputs), source(inputs))


@pytest.mark.parametrize("max_nodes", [1, 2, 3, None])
def test_a_calibration_is_stored(path, max_nodes):
    model, inputs, labels = model_of(), torch.randn(60, 3), torch.arange(60) % 5
    model.calibrate(inputs, labels)
    model.save(path)
    expected = hf.prediction.calibrate(model(inputs), labels, small_tree(), 0.8, max_nodes)
    assert torch.equal(hf.load_classifier(path).calibration(0.8, max_nodes).scores, expected.scores)


def test_a_calibration_ends_when_the_model_changes(path):
    model = model_of()
    model.calibrate(torch.randn(60, 3), torch.arange(60) % 5)
    with pytest.raises(ValueError, match=r"max_nodes in \[1, 2, 3, None\], got 4"):
        model.calibration(max_nodes=4)
    carried = model.with_frame(model.frame)
    model.layer.feature_bias.data[0] += 1
    model.save(path)
    for changed in (model, carried, hf.load_classifier(path)):
        with pytest.raises(ValueError, match="not calibrated, or has changed"):
            changed.calibration()


@pytest.mark.parametrize("ignored", [-1, 6, 255])
def test_calibration_leaves_out_the_rows_that_the_layer_ignores(ignored):
    model, inputs, labels = model_of(), torch.randn(60, 3), torch.arange(60) % 5
    model.calibrate(inputs[:40], labels[:40])
    expected = model.calibration(0.9).scores
    model.layer.ignore_index = labels[40:] = ignored
    model.calibrate(inputs, labels)
    torch.testing.assert_close(model.calibration(0.9).scores, expected)


@pytest.mark.parametrize("head", [hf.NarrowHead, hf.PaperHead])
def test_a_loader_may_pass_its_arguments_by_name(head):
    """As Lightning's does under DeepSpeed."""
    source, inputs = model_of(head), torch.randn(4, 3)
    frame = hf.build_frame(small_tree(), gamma=2, seed=4)
    model, state = hf.Classifier(head(3, frame.dim), frame).eval(), source.state_dict()
    faults = {"missing_keys": [], "unexpected_keys": [], "error_msgs": []}
    for name, module in model.named_modules():
        prefix = f"{name}." if name else ""
        module._load_from_state_dict(
            state_dict=state, prefix=prefix, local_metadata={}, strict=True, **faults
        )
    assert not any(faults.values())
    assert torch.equal(model(inputs), source(inputs))
