import pytest

from tests.support import run_page


def test_the_code_in_the_manual_runs(tmp_path, monkeypatch):
    for extra in ("matplotlib", "torchmetrics", "onnxscript"):
        pytest.importorskip(extra)
    monkeypatch.chdir(tmp_path)
    names = run_page("docs/classifier.md")
    assert names["model"](names["embeddings"]).argmax(1).tolist() == names["labels"].tolist()
    assert len(list(tmp_path.glob("*.png"))) == 4
