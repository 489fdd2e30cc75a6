"""What each release stored opens whole. A folder beside this file holds the files of that commit."""

import pickle
from pathlib import Path

import pytest
import torch

import haframe_fast as hf

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/objects.pt"))
CLASSES = ["cat", "dog", "fir", "pine", "oak", "granite"]

every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
since_the_layer = pytest.mark.parametrize(
    "release", [path for path in RELEASES if path.name != "c5fcfa8"], ids=lambda path: path.name
)


def stored(release):
    return torch.load(release / "objects.pt", weights_only=False), torch.load(release / "expected.pt")


def output(name, module, expected):
    features = expected["features"]
    if "loss" in name:
        return module(features, expected["labels"])
    return module(features[:, :4] if name == "matrix" else features)


@every_release
def test_whole_modules_give_what_they_gave(release):
    objects, expected = stored(release)
    for name, module in objects["modules"].items():
        torch.testing.assert_close(output(name, module, expected), expected["outputs"][name], msg=name)
        assert repr(module)
    assert objects["modules"]["narrow_classifier"].frame.classes == CLASSES
    assert objects["taxonomy"].distance(2, [3, 4, 5]).tolist() == [1, 2, 3]
    assert isinstance(objects["compat"], hf.compat.MixedLoss_CEandGeneralSCSL)


@every_release
def test_state_dicts_load_into_new_modules(release):
    expected = torch.load(release / "expected.pt")
    frame = hf.build_frame(hf.Taxonomy.read(release / "taxonomy.json"), gamma=1.0)
    modules = {
        "narrow_classifier": hf.Classifier(hf.NarrowHead(6, 6, width=4, blocks=1), frame).eval(),
        "loss": hf.FixedFrameLoss(frame, 0.3, weight=torch.ones(6), label_smoothing=0.1, ignore_index=2),
    }
    for name, module in modules.items():
        module.load_state_dict(expected["states"][name])
        torch.testing.assert_close(output(name, module, expected), expected["outputs"][name])


@pytest.mark.parametrize("suffix", ["json", "csv", "tsv"])
@every_release
def test_written_taxonomies(release, suffix, recwarn):
    taxonomy = hf.Taxonomy.read(release / f"taxonomy.{suffix}")
    assert taxonomy.classes == CLASSES
    assert taxonomy.distance(2, [3, 4, 5]).tolist() == [1, 2, 3]
    assert not recwarn.list


def layer_outputs(layer, expected):
    return layer(expected["features"]), layer(expected["features"], expected["labels"])


@since_the_layer
def test_whole_layers_give_what_they_gave_and_are_stored_again(release):
    objects, expected = stored(release)
    for name, layer in objects["layers"].items():
        layer.load_state_dict(layer.state_dict())
        for each in (layer, pickle.loads(pickle.dumps(layer))):
            torch.testing.assert_close(layer_outputs(each, expected), expected["layers"][name], msg=name)
        carried = layer.with_frame(layer.frame)
        torch.testing.assert_close(carried(expected["features"]), expected["layers"][name][0], msg=name)
        assert repr(layer)
    assert objects["layers"]["carried"].class_changes.dropped == ["fox"]


@since_the_layer
def test_state_dicts_load_into_new_layers(release):
    objects, expected = stored(release)
    tree = hf.build_frame(objects["taxonomy"], gamma=1.0)
    options = {"alpha": 0.2, "beta": 0.7, "ignore_index": 2, "reduction": "sum", "label_smoothing": 0.1}
    layers = {
        "plain": hf.FrameLinear(6, tree),
        "options": hf.FrameLinear(6, tree, bias=False, weight=torch.ones(6), **options),
        "dense": hf.FrameLinear(6, hf.build_frame(objects["taxonomy"], gamma=1.0, method="eigen", dim=8)),
    }
    for name, layer in layers.items():
        layer.load_state_dict(expected["layer_states"][name])
        torch.testing.assert_close(layer_outputs(layer, expected), expected["layers"][name], msg=name)


@since_the_layer
def test_state_dicts_load_into_new_heads(release):
    objects, expected = stored(release)
    frame = hf.build_frame(objects["taxonomy"], gamma=1.0, method="eigen")
    modules = {
        "narrow_head": hf.NarrowHead(6, 6, width=4, blocks=1),
        "paper_classifier": hf.Classifier(hf.PaperHead(6, 6), frame),
    }
    for name, module in modules.items():
        module.eval().load_state_dict(expected["states"][name])
        torch.testing.assert_close(module(expected["features"]), expected["outputs"][name], msg=name)


@since_the_layer
def test_classifiers_open_from_their_files_and_are_saved_again(release, tmp_path):
    objects, expected = stored(release)
    for name in ("narrow_classifier", "paper_classifier"):
        objects["modules"][name].save(tmp_path / name)
        for path in (release / f"{name}.safetensors", tmp_path / name):
            model = hf.load_classifier(path)
            torch.testing.assert_close(model(expected["features"]), expected["outputs"][name], msg=name)
            assert model.frame.taxonomy.ranks == ["kingdom", "family", "species"]
            assert model.input_names == (list("abcdef") if name == "narrow_classifier" else None)


@since_the_layer
def test_metrics_keep_their_sums(release):
    pytest.importorskip("torchmetrics")
    objects, expected = stored(release)
    assert dict(objects["collapse"].compute()) == pytest.approx(expected["collapse"], rel=1e-5)
    for name, metric in torch.load(release / "metrics.pt", weights_only=False).items():
        torch.testing.assert_close(metric.compute(), expected["metrics"][name], equal_nan=True, msg=name)
        metric.update(expected["outputs"]["narrow_classifier"], expected["labels"])  # the same rows again
        if name != "BackOffCurve":  # which counts new rows by nested answers
            torch.testing.assert_close(metric.compute(), expected["metrics"][name], equal_nan=True, msg=name)


@since_the_layer
@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
def test_fitted_estimators_predict_what_they_did(release):
    clone = pytest.importorskip("sklearn.base").clone
    expected = torch.load(release / "expected.pt")
    inputs = expected["features"].numpy()
    for name, estimator in pickle.loads((release / "estimators.pkl").read_bytes()).items():
        classes, probabilities = expected["estimators"][name]
        assert estimator.predict(inputs).tolist() == classes
        torch.testing.assert_close(torch.from_numpy(estimator.predict_proba(inputs)), probabilities)
        assert clone(estimator).epochs == 2
