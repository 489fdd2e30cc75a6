"""The manual's code on adoption runs. The README and the tutorial each download a pretrained model."""

import pytest
import torch

import haframe_fast as hf
from tests.examples.libraries import require
from tests.examples.texts import write_texts
from tests.support import run_page


def test_the_readme():
    require("timm")
    names = run_page("README.md")
    images = names["images"]
    assert type(names["plain"].fc) is torch.nn.Linear
    torch.testing.assert_close(names["plain"].eval()(images), names["model"].eval()(images))


def test_the_page_on_existing_models():
    require("timm")
    names = run_page("docs/frameworks.md")
    assert names["plain"](names["images"]).shape == (8, 4)
    assert isinstance(names["model"].fc, hf.FrameLinear)


@pytest.mark.slow
def test_the_tutorial(tmp_path, monkeypatch):
    require("transformers")
    require("accelerate")
    monkeypatch.chdir(tmp_path)
    write_texts(tmp_path, ["a", "my", "the", "one", "that", "your", "a small", "an old"])
    names = run_page("docs/tutorial.md")
    assert (names["logits"].argmax(1) == names["labels"][: names["held"]]).float().mean() > 0.9
    assert names["classify"]("a young poodle")[0]["label"] == "dog"
    assert names["answers"].names[0] == "dog"
