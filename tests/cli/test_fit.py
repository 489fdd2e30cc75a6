import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import haframe_fast as hf
from haframe_fast.cli import main
from haframe_fast.training.units import input_scale
from tests.cli.fitting import CLASSES, QUICK, arrays, error_of, fit_json, write_files
from tests.support import shared_file

MODELS = ["frame", "cross_entropy", "frame_reranked", "cross_entropy_reranked"]
METRICS = ["top1", "severity", "distance@1", "distance@5", "distance@20"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    write_files(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--head", "paper", "--method", "eigen"],
        ["--width", "16", "--blocks", "2", "--precision", "bfloat16"],
    ],
)
def test_the_report_is_that_of_the_saved_model(capsys, options):
    report = fit_json(capsys, "--test", "test.npz", "--save", "model.safetensors", *options)
    assert [list(report[name]) for name in MODELS] == [METRICS] * 4
    assert min(report[name]["top1"] for name in MODELS) > 75
    model, test = hf.load_classifier("model.safetensors"), np.load("test.npz")
    logits, taxonomy = model(torch.tensor(test["features"]).float()), model.frame.taxonomy
    assert taxonomy.classes == CLASSES
    for name, ranking in {
        "frame": logits,
        "frame_reranked": hf.prediction.rerank(logits, taxonomy, 6).labels,
    }.items():
        scores = hf.metrics.summary(ranking, torch.tensor(test["labels"]), taxonomy)
        assert report[name] == pytest.approx({**scores, "top1": 100 * scores["top1"]})


def test_seeds_repeat_and_are_averaged(capsys):
    both, one = (fit_json(capsys, "--test", "test.npz", "--seed", seeds) for seeds in ("0,1", "1"))
    assert both["runs"][1] == one["runs"][0]
    assert both["runs"][0]["frame"] != both["runs"][1]["frame"]
    for name in MODELS:
        assert both[name]["distance@5"] == pytest.approx(
            np.mean([run[name]["distance@5"] for run in both["runs"]])
        )


@pytest.mark.parametrize(("select", "best"), [("top1", max), ("distance@5", min)])
def test_a_sweep_chooses_on_validation_rows_and_trains_again_on_all(capsys, select, best):
    sweep = ["--gamma", "1,4", "--alpha", "0,2", "--select", select]
    alone, tested = fit_json(capsys, *sweep), fit_json(capsys, *sweep, "--test", "test.npz")
    assert alone["sweep"] == tested["sweep"] and len(alone["sweep"]) == 4
    winner = best(alone["sweep"], key=lambda entry: entry["frame"][select])
    assert alone["frame"] == winner["frame"]
    assert [alone["settings"][key] for key in ("scored_on", "train_rows", "scored_rows")] == [
        "validation",
        260,
        29,
    ]
    direct = fit_json(
        capsys, "--gamma", str(winner["gamma"]), "--alpha", str(winner["alpha"]), "--test", "test.npz"
    )
    assert tested["runs"] == direct["runs"]


def test_the_rivals_are_chosen_on_validation_rows(capsys):
    grids = ["--hxe-alpha", "0.1,8", "--soft-beta", "0.01,20", "--select", "top1"]
    report = fit_json(capsys, "--compare", "--test", "test.npz", *grids)
    assert report["rival_sweeps"] == fit_json(capsys, "--compare", *grids)["rival_sweeps"]
    for name, option in {"hxe": "hxe_alpha", "soft_labels": "soft_beta"}.items():
        best = max(report["rival_sweeps"][name], key=lambda entry: entry[name]["top1"])
        assert report["settings"][option] == best[option]
    assert min(report[f"{name}_reranked"]["top1"] for name in ("hxe", "soft_labels", "conditional")) > 75
    assert report["frame"] == fit_json(capsys, "--test", "test.npz")["frame"]


def test_the_temperature_mends_the_confidence_and_changes_no_ranking(capsys):
    np.savez("noisy.npz", **arrays(3000, noise=0.7))
    np.savez("test.npz", **arrays(3000, seed=1, noise=0.7))
    options = ["--test", "test.npz", "--margin", "5", "--batch-size", "128"]
    fitted, raw = (
        fit_json(capsys, *options, *more, train="noisy.npz") for more in ([], ["--temperature", "1"])
    )
    assert fitted["frame"] == raw["frame"]
    assert abs(fitted["confidence"]["frame"] - fitted["frame"]["top1"]) < 5
    assert raw["confidence"]["frame"] - raw["frame"]["top1"] > 15


def test_no_model_trains_on_the_calibration_share(capsys):
    settings = fit_json(capsys, "--test", "test.npz", "--calibration", "0.2")["settings"]
    assert (settings["train_rows"], settings["calibration_rows"]) == (231, 58)


def test_draws_reach_the_layer_and_repeat(capsys, monkeypatch):
    monkeypatch.setattr("haframe_fast.ops.drawn.draws_are_faster", lambda *_: True)
    first, second, exact = (
        fit_json(capsys, *options) for options in (["--draws", "2"], ["--draws", "2"], [])
    )
    assert first == second and first["confidence"]["frame"] != exact["confidence"]["frame"]
    assert first["frame"]["top1"] > 75


def test_a_validation_file_is_scored_like_a_test_file(capsys):
    validated, tested = (fit_json(capsys, role, "test.npz") for role in ("--validation", "--test"))
    assert validated["frame"] == tested["frame"]


def test_classes_are_matched_by_name(capsys):
    expected, test = fit_json(capsys, "--test", "test.npz")["runs"], arrays(120, seed=1)
    np.savez(
        "turned.npz", **{**test, "labels": 5 - test["labels"], "classes": test["classes"][::-1].astype("S")}
    )
    np.savez("named.npz", features=test["features"], labels=test["classes"][test["labels"]])
    np.savez("bare.npz", features=test["features"], labels=test["labels"].astype(np.uint8))
    for name in ("turned.npz", "named.npz", "bare.npz"):
        assert fit_json(capsys, "--test", name)["runs"] == expected


def test_bare_integers_need_a_stated_order(capsys):
    expected = fit_json(capsys)["runs"]
    np.savez("bare.npz", **{name: value for name, value in arrays(289).items() if name != "classes"})
    Path("classes.txt").write_text("\n".join(CLASSES))
    assert fit_json(capsys, "--classes", "classes.txt", train="bare.npz")["runs"] == expected
    assert "bare.npz holds bare integers" in error_of(capsys, "fit", "tree.csv", "bare.npz")
    hf.Taxonomy.read("tree.csv", classes=CLASSES).write("tree.csv")
    assert fit_json(capsys, train="bare.npz")["runs"] == expected


def test_integer_test_labels_beside_named_training_labels_are_refused(capsys):
    train, test = arrays(289), arrays(120, seed=1)
    np.savez("named.npz", features=train["features"], labels=train["classes"][train["labels"]])
    np.savez("bare.npz", features=test["features"], labels=test["labels"])
    assert "--classes" in error_of(capsys, "fit", "tree.csv", "named.npz", "--test", "bare.npz")


def test_integers_in_a_taxonomy_of_numbered_nodes(capsys):
    Path("tree.csv").write_text("child,parent\n1,0\n2,0\n3,1\n4,1\n5,2\n10,2\n11,2\n12,2\n")
    leaves, rows = np.array([3, 4, 5, 10, 11, 12]), arrays(60)
    np.savez("ids.npz", features=rows["features"], labels=leaves[rows["labels"]])
    fit_json(capsys, "--save", "model", train="ids.npz")
    assert hf.load_classifier("model").frame.classes == leaves.tolist()
    np.savez("bare.npz", features=rows["features"], labels=rows["labels"])
    assert "some would be groups" in error_of(capsys, "fit", "tree.csv", "bare.npz")
    Path("classes.txt").write_text("\n".join(map(str, leaves)))
    assert "could be positions" in error_of(capsys, "fit", "tree.csv", "bare.npz", "--classes", "classes.txt")


def test_ancestor_labels_in_every_form_train_the_same_model(capsys):
    train, taxonomy = arrays(289), hf.Taxonomy.read("tree.csv", classes=sorted(CLASSES))
    names = train["classes"][train["labels"]].astype("U8")
    names[:60] = ["bird", "animal", "tree", "pet", "life", "bird"] * 10
    listed, places = np.unique(names, return_inverse=True)
    forms = {
        "named.npz": {"labels": names},
        "with_classes.npz": {"labels": names, "classes": taxonomy.classes},
        "groups_listed.npz": {"labels": places, "classes": listed},
        "encoded.npz": {"labels": taxonomy.encode(names), "classes": taxonomy.classes},
    }
    reports = []
    for name, labels in forms.items():
        np.savez(name, features=train["features"], **labels)
        reports.append(fit_json(capsys, "--partial-labels", "--test", name, train=name))
    assert all(report == reports[0] for report in reports)
    assert [reports[0]["settings"][key] for key in ("num_classes", "ancestor_rows", "scored_rows")] == [
        6,
        60,
        229,
    ]
    assert min(reports[0][name]["top1"] for name in MODELS) > 90

    assert "pass --partial-labels" in error_of(capsys, "fit", "tree.csv", "with_classes.npz")
    assert "but expected 0 to 5" in error_of(capsys, "fit", "tree.csv", "encoded.npz")
    assert main(["fit", "tree.csv", "named.npz", "--epochs", "1"]) == 0
    output = capsys.readouterr()
    assert "become classes of their own" in output.err and "11 classes" in output.out


def test_the_table_and_the_pictures(capsys):
    pytest.importorskip("matplotlib")
    options = ["--gamma", "1,2", "--calibration", "test.npz", "--plots", "out/pictures"]
    assert main(["fit", "tree.csv", "train.npz", *QUICK, *options]) == 0
    output = capsys.readouterr().out
    assert "On 29 validation rows" in output and "cross-entropy, re-ranked" in output
    assert output.count(" *") == 1
    assert [path.read_bytes()[:4] for path in Path("out/pictures").iterdir()] == [b"\x89PNG"] * 5


def test_the_progress_bar_goes_to_standard_error_unless_quiet(capsys):
    for quiet in ([], ["--quiet"]):
        assert main(["fit", "tree.csv", "train.npz", "--epochs", "1", "--json", *quiet]) == 0
        output = capsys.readouterr()
        assert json.loads(output.out)["settings"]["epochs"] == 1
        assert ("step" in output.err) == (not quiet)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": None}, "no array named 'labels'"),
        ({"labels": np.arange(11)}, "labels of shape (12,)"),
        ({"labels": np.arange(12)}, "row 6 has label 6, but expected 0 to 5"),
        ({"labels": np.zeros(12)}, "integers or names as labels, got float64"),
        ({"labels": np.array(["yak"] * 12)}, "the class 'yak', which is not among the model's"),
        ({"classes": np.array([*CLASSES[:5], "yak"])}, "the class 'yak'"),
        ({"classes": np.array(CLASSES, dtype=object)}, "Python objects"),
        ({"features": np.zeros((12, 9))}, "width 8, as in train.npz, got 9"),
        ({"features": np.zeros(12)}, "shape (rows, width)"),
        ({"features": np.where(np.arange(96).reshape(12, 8) == 30, np.nan, 0)}, "row 3 of the features"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(capsys, changes, message):
    np.savez(
        "bad.npz", **{name: value for name, value in (arrays(12) | changes).items() if value is not None}
    )
    error = error_of(capsys, "fit", "tree.csv", "train.npz", "--test", "bad.npz")
    assert "bad.npz" in error and message in error


@pytest.mark.parametrize("size", [0, 3, 500])
def test_a_cut_file(capsys, size):
    Path("cut.npz").write_bytes(Path("train.npz").read_bytes()[:size])
    assert "cut.npz is damaged" in error_of(capsys, "fit", "tree.csv", "cut.npz")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--gamma 2,0", "a number above 0, got '0'"),
        ("--alpha nan", "a number of at least 0"),
        ("--epochs 0", "an integer of at least 1"),
        ("--validation 1.5", "a share between 0 and 1"),
        ("--validation 0.001", "too few"),
        ("--head paper --width 8", "do not go with"),
        ("--width 1000000000000", "lower the width"),
        ("--width 3000000 --blocks 0", "lower the width"),
        ("--test-labels test.npz", "needs --test"),
        ("--calibration 0.05", "needs at least 19 calibration rows, got 14"),
        ("--calibration train.npz", "also the train file"),
        ("--accuracy 0.9", "pass --calibration"),
        ("--calibration 0.5 --accuracy 95", "above 0 and below 1"),
        ("--draws 8 --margin 2", "does not go with --draws"),
        ("--save loop", "Too many levels of symbolic links"),
        ("--device abacus", "cannot use 'abacus'"),
        ("--save nowhere/model", "folder does not exist"),
        ("--save train.npz", "one of the inputs"),
        ("--learning-rate 1e30 --epochs 3", "not finite"),
    ],
)
def test_bad_options_are_named(capsys, options, message):
    Path("loop").symlink_to("loop")
    assert message in error_of(capsys, "fit", "tree.csv", "train.npz", *options.split()).splitlines()[-1]


def test_missing_matplotlib_is_found_before_training(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "haframe_fast.plots", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    assert "pip install matplotlib" in error_of(capsys, "fit", "tree.csv", "train.npz", "--plots", "out")


@pytest.mark.slow
def test_the_defaults_on_cifar100(capsys):
    train, test = (str(shared_file(f"features/cifar100_{part}.npz")) for part in ("train", "test"))
    assert main(["fit", str(shared_file("taxonomies/cifar100.csv")), train, "--test", test, "--json"]) == 0
    frame = json.loads(capsys.readouterr().out)["frame"]
    assert frame["top1"] >= 65 and frame["severity"] <= 2.34


@pytest.mark.parametrize(
    "options", [["--compare"], ["--width", "16", "--start", "random"], ["--head", "paper"]]
)
def test_features_in_small_units_train_as_well(capsys, options):
    plain = fit_json(capsys, "--test", "test.npz", *options)
    for name in ("train.npz", "test.npz"):
        stored = dict(np.load(name))
        np.savez(name, **stored | {"features": stored["features"].astype(np.float32) * 1e-6})
    small = fit_json(capsys, "--test", "test.npz", *options)
    for name in plain["confidence"]:
        assert plain[name]["top1"] > 75
        assert small[name]["top1"] == pytest.approx(plain[name]["top1"], abs=4)


def test_only_small_columns_are_raised_and_no_dead_ones():
    embedding = 0.05 * torch.randn(200, 384)
    embedding[:, :3] *= torch.tensor([0, 1e-32, 1e-7])
    assert input_scale(embedding).eq(1).all()
    table = torch.randn(200, 4) * torch.tensor([0, 1e-9, 1, 1e3])
    spread = (table * input_scale(table)).std(0)
    torch.testing.assert_close(spread, table.std(0).index_fill(0, torch.tensor(1), 0.01))
