"""The way from the layer to a kernel stays short, and an option is named only at its two ends."""

import re
import traceback

import pytest
import torch

import haframe_fast as hf
from haframe_fast.backends import cpu
from tests.contract.cases import Case
from tests.support import ROOT

SOURCES = [*(ROOT / "haframe_fast").rglob("*.py"), *(ROOT / "kernels").glob("*.py")]


@pytest.mark.parametrize("chunk_size", [2, None], ids=["chunks", "whole"])
@pytest.mark.parametrize(("kind", "function"), [("tree", "tree_loss"), ("narrow", "dense_loss")])
def test_the_layer_reaches_a_back_end_in_five_calls(kind, function, chunk_size, monkeypatch):
    case, stacks, kernel = Case("cpu", kind).require(), [], getattr(cpu, function)

    def spy(*arguments):
        stacks.append(traceback.extract_stack())
        return kernel(*arguments)

    monkeypatch.setattr(cpu, function, spy)
    hf.FrameLinear(4, case.frame(), chunk_size=chunk_size)(torch.randn(3, 4), torch.arange(3))
    stack = stacks[-1]
    start = next(index for index, frame in enumerate(stack) if frame.name == "forward")
    calls = [frame.name for frame in stack[start + 1 :]]  # torch's own frames count too
    assert stack[start].filename.endswith("linear.py") and len(calls) <= 5, calls


def test_one_module_holds_the_names_that_are_private_to_torch():
    pattern = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|(?<!self)\._version\b|\._dynamo")
    assert [path.name for path in SOURCES if pattern.search(path.read_text())] == ["private.py"]


def test_an_option_is_named_by_few_files():
    """The public signatures, the record, and what hands it to a kernel."""
    names = [path.name for path in SOURCES if "label_smoothing" in path.read_text()]
    assert len(names) <= 8, names
