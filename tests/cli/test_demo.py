import json

import pytest

from haframe_fast.cli import demo, main


@pytest.fixture(autouse=True)
def short_timing(monkeypatch):
    monkeypatch.setattr(demo, "TIMED_CLASSES", (50, 200))
    monkeypatch.setattr(demo, "TIMED_SECONDS", 0)
    monkeypatch.setattr(demo, "TEST_ROWS", 1000)


def test_the_frame_makes_milder_mistakes(capsys):
    assert main(["demo", "--json", "--temperature", "1"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["data"] == "generated"
    assert report["frame"]["top1"] > 30
    assert all(answer["reached"] > 0.92 for answer in report["answers"]) and report["answers"]
    assert report["frame"]["severity"] < report["cross_entropy"]["severity"]
    assert report["frame"]["distance@5"] < report["cross_entropy"]["distance@5"]
    assert [row["num_classes"] for row in report["speed"]] == [50, 200]


def test_it_calls_its_data_generated_and_shows_the_speed(capsys):
    assert main(["demo", "--epochs", "1", "--temperature", "1", "--gamma", "5"]) == 0
    output = capsys.readouterr().out
    assert "2,000 classes, 8,000 training rows" in output
    guesses = output.split("answer at 95%\n")[1].splitlines()[: demo.SHOWN_ROWS]
    taxonomy = demo.demo_taxonomy()
    best, answers = (taxonomy.encode([row[a:b].strip() for row in guesses]) for a, b in ((20, 40), (40, 99)))
    assert taxonomy.holds(answers, best).all()
    for text in ("generated features", "gamma 5", "cross-entropy", "answer at 95%", "dense PyTorch"):
        assert text in output
