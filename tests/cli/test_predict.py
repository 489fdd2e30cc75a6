import csv
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import haframe_fast as hf
from haframe_fast.cli import main
from tests.cli.fitting import CLASSES, EDGES, arrays, error_of, fit_json, write_files


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    write_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    return fit_json(capsys, "--test", "test.npz", "--save", "model")


def predict(capsys, *options, features="test.npz"):
    assert main(["predict", "model", features, *options]) == 0
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out, newline="")))


def save_untrained(taxonomy):
    hf.Classifier(hf.NarrowHead(8, taxonomy.num_classes), hf.build_frame(taxonomy, gamma=1)).save("model")


@pytest.mark.parametrize(("name", "options"), [("frame", []), ("frame_reranked", ["--rerank"])])
def test_predictions_score_as_fit_reported(report, capsys, name, options):
    rows, taxonomy = predict(capsys, "--top", "5", *options), hf.load_classifier("model").frame.taxonomy
    assert [(row["row"], row["rank"]) for row in rows[4:6]] == [("0", "5"), ("1", "1")]
    assert all(row["name"] == CLASSES[int(row["label"])] for row in rows)
    ranking = torch.tensor([int(row["label"]) for row in rows]).reshape(120, 5)
    distance = hf.metrics.distance_at_k(ranking, torch.arange(120) % 6, taxonomy, 5)
    assert distance == pytest.approx(report[name]["distance@5"])


def test_levels_and_backing_off(report, capsys):
    rows = predict(capsys, "--level", "1", "--top", "9")
    assert {(row["name"], row["label"], row["level"]) for row in rows} == {
        ("animal", "", "1"),
        ("tree", "", "1"),
    }
    assert sum(float(row["probability"]) for row in rows) == pytest.approx(120, abs=1e-3)
    rows = predict(capsys, "--threshold", "0.8")
    assert len(rows) == 120 and min(float(row["probability"]) for row in rows) >= 0.8
    assert len({row["level"] for row in rows}) > 1


@pytest.mark.parametrize(("option", "max_nodes"), [("1", 1), ("3", 3), ("classes", None)])
def test_answers_reach_the_accuracy_that_fit_reported(report, capsys, option, max_nodes):
    for seed, name in enumerate(["train.npz", "held.npz", "test.npz"]):
        np.savez(name, **arrays(1000, seed, noise=0.6))
    options = ["--calibration", "held.npz", "--accuracy", "0.9", "--batch-size", "128", "--temperature", "1"]
    answers = fit_json(capsys, "--test", "test.npz", "--save", "model", *options)["answers"]
    (reported,) = (answer for answer in answers if answer["max_nodes"] == max_nodes)
    rows, taxonomy = predict(capsys, "--accuracy", "0.9", "--max-nodes", option), hf.Taxonomy.read("tree.csv")
    true = taxonomy.encode([CLASSES[int(row["row"]) % 6] for row in rows])
    reached = taxonomy.holds(taxonomy.encode([row["name"] for row in rows]), true).sum().item() / 1000
    assert reached == pytest.approx(reported["reached"]) and 0.87 < reached < 0.93


def test_a_full_disk_is_a_failure(report):
    pytest.importorskip("resource")
    # A file that may not pass 1,000 bytes takes a part of one write, as a disk that fills up does.
    program = (
        "import resource, sys; from haframe_fast.cli import main; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)); sys.exit(main())"
    )
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    with open("out.csv", "w") as file:
        command = [sys.executable, "-B", "-c", program, "predict", "model", "test.npz"]
        done = subprocess.run(command, stdout=file, stderr=subprocess.PIPE, text=True, env=environment)
    assert done.returncode == 1 and done.stderr.endswith("File too large\n")


def test_limits(report, capsys):
    rows = predict(capsys, "--subtree", "animal", "--subtree", "bird", "--top", "3")
    assert len(rows) == 240 and {row["name"] for row in rows} == {"owl", "hen"}
    rows = predict(capsys, "--subtrees", "animal > bird", "tree", "--top", "9")
    assert {row["name"] for row in rows} == {"owl", "hen", "oak", "fir"}
    assert {row["name"] for row in predict(capsys, "--subtree", "animal > pet")} == {"cat", "dog"}
    Path("only.txt").write_text("cat\r\n\r\noak\r\n")
    assert {row["name"] for row in predict(capsys, "--only", "only.txt", "--rerank")} == {"cat", "oak"}


def test_a_level_by_its_rank_name(report, capsys):
    table = {"order": ["a", "a", "b"], "family": ["a1", "a2", "b1"], "species": ["x", "y", "z"]}
    save_untrained(hf.Taxonomy.from_table(table))
    assert {row["name"] for row in predict(capsys, "--level", "family", "-k", "9")} == {"a1", "a2", "b1"}


def test_an_ontologys_group_that_is_not_in_the_tree(report, capsys):
    Path("tree.csv").write_text(EDGES + "life,farm\nfarm,hen\nfarm,dog\n")
    fit_json(capsys, "--save", "model", "--compare", "--epochs", "1", "--calibration", "0.2")
    rows = predict(capsys, "--level", "1", "--top", "9")
    assert {(row["name"], row["level"]) for row in rows} == {("animal", "1"), ("tree", "1"), ("farm", "1")}
    assert len(predict(capsys, "--accuracy", "0.9")) == 120


def test_a_terminal_gets_no_control_characters(report, capsys, monkeypatch):
    names = ["a\x1b[2Jb", "c\x9b1m\u202ed", "caf\xe9"]
    save_untrained(hf.Taxonomy.from_paths([name] for name in names))
    assert {row["name"] for row in predict(capsys, "-k", "3")} == set(names)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert {row["name"] for row in predict(capsys, "-k", "3")} == {r"a\x1b[2Jb", r"c\x9b1m\u202ed", "caf\xe9"}


def test_integer_names_and_rows_in_several_blocks(report, capsys):
    save_untrained(hf.Taxonomy.from_edges([(1, 2), (1, 3), (2, 20), (2, 21)]))
    np.save("many.npy", arrays(5000)["features"])
    rows = predict(capsys, "--subtree", "2", features="many.npy")
    assert [int(row["row"]) for row in rows] == list(range(5000))
    assert {row["name"] for row in rows} <= {"20", "21"}


def test_no_name_can_act_as_a_formula(report):
    risky = ["=1+1", "+1", "-1", "@SUM(A1)", "  =1", "\tx", "\r=1", "\n=1", "\uff1d1", '"=1"']
    written = {name: f"'{name}" for name in risky} | {"\r=1": "'\r'=1", "\n=1": "'\n'=1", "a;=1": "a;'=1"}
    written |= {name: name for name in ["x-ray", 'a, "b"', "caf\xe9 + tea"]}
    save_untrained(hf.Taxonomy.from_paths([name] for name in written))
    assert main(["predict", "model", "test.npz", "--top", "99", "--output", "out.csv"]) == 0
    with open("out.csv", newline="", encoding="utf-8") as file:
        names = {int(row["label"]): row["name"] for row in csv.DictReader(file)}
    assert names == dict(enumerate(written.values()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("test.npz model", "test.npz is damaged, or is not a classifier file"),
        ("model wide.npy", "width 8, got 9"),
        ("model test.npz --level 7", "level from 1 to 3"),
        ("model test.npz --threshold 0.5 --top 2", "does not go with --top"),
        ("model test.npz --threshold 0.5 --rerank", "not allowed with"),
        ("model test.npz --subtree fungus", "unknown class or node 'fungus'"),
        ("model test.npz --accuracy 0.9", "fit it with --calibration"),
        ("model test.npz --accuracy 0.9 --subtree pet", "holds for all classes"),
        ("model test.npz --accuracy 0.9 --top 2", "does not go with --top"),
        ("model test.npz --max-nodes 3", "needs --accuracy"),
        ("model test.npz --output model", "one of the inputs"),
    ],
)
def test_a_failure_is_named_and_keeps_the_old_output(report, capsys, arguments, message):
    np.save("wide.npy", np.zeros((2, 9)))
    Path("out.csv").write_text("old")
    assert message in error_of(capsys, "predict", "--output", "out.csv", *arguments.split())
    assert Path("out.csv").read_text() == "old"
