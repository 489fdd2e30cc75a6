import pytest

from tests.support import run_page


@pytest.mark.slow
def test_the_classifier_in_the_manual_learns(tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    monkeypatch.chdir(tmp_path)
    names = run_page("docs/classifier.md")
    assert names["model"](names["embeddings"]).argmax(1).tolist() == names["labels"].tolist()


def test_the_layer_in_the_manual_learns():
    names = run_page("docs/layer.md")
    assert names["best"][:, 0].tolist() == names["labels"].tolist()
    assert repr(names["layer"].class_changes) == "kept 4, added 1 ('fox'), dropped 1 ('fir')"
