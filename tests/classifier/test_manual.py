import re

import pytest

from tests.support import ROOT


def test_the_code_in_the_manual_runs(tmp_path, monkeypatch):
    for extra in ("matplotlib", "torchmetrics", "onnxscript"):
        pytest.importorskip(extra)
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs/classifier.md").read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["model"](names["embeddings"]).argmax(1).tolist() == names["labels"].tolist()
    assert len(list(tmp_path.glob("*.png"))) == 4
