"""Which calls share a binary, and the look-up that stands in for Triton's own launch."""

import contextlib
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")
from haframe_fast.cli import trials
from haframe_fast.kernels import batch, launch
from haframe_fast.ops import self_check
from haframe_fast.tables.tree import TreeTables
from tests.contract.cases import GPU
from tests.support import ROOT
from tests.triton_kernels import variants

pytestmark = pytest.mark.usefixtures("gpu_blocks")


def test_no_option_of_a_labelled_batch_compiles_anything():
    weight = torch.ones(2 * 10_000)
    options = [
        {},
        {"need_grad": False},
        {"reduction": "none"},
        {"reduction": "sum", "ignore_index": 1},
        {"label_smoothing": 0.1},
        {"weight": weight[1:]},
        {"partial_labels": True},
        {"rows": 1},
        {"rows": 16},
        {"classes": 40_000},
    ]
    found = variants.variants_of(*(partial(variants.tree_loss, **each) for each in options))
    assert [variant.kernel.name for variant in found] == ["tree_loss_kernel", "reduce_rows"]


def kernel_names():
    source = "".join(path.read_text() for path in (ROOT / "kernels").glob("*.py"))
    return set(re.findall(r"@(?:Kernel|unfused_kernel)\ndef (\w+)", source))


def test_the_rehearsal_reaches_every_kernel():
    assert {variant.kernel.name for variant in variants.variants_of(variants.every_variant)} == kernel_names()


def test_check_compiles_twelve_binaries(monkeypatch):
    def run_unjudged(trial, name, tolerance):
        trial(name)

    device = torch.empty(0, device=GPU).device
    monkeypatch.setattr(self_check, "CHECKED_DEVICES", {device.type})  # whose launches count too
    monkeypatch.setattr(self_check, "_find_fault", run_unjudged)
    monkeypatch.setattr(self_check, "_faults", {})
    monkeypatch.setattr(batch, "INTERPRETED", False)
    # Equal frames share their tables, and those of an earlier test have the interpreter's blocks.
    monkeypatch.setattr(TreeTables, "_by_key", {})
    monkeypatch.setattr(trials, "_frame", trials._frame.__wrapped__)
    calls = [
        partial(trials._outputs, each, "triton", device, each.dtype)
        for each in trials.trials_for("triton", device)
    ]
    found = variants.variants_of(*calls)
    assert len(found) == 12, "\n".join(map(str, found))
    assert kernel_names() - {variant.kernel.name for variant in found} == {"gather_kernel", "scatter_kernel"}


def test_threads_compile_a_variant_once_and_launch_it_with_their_own_values(monkeypatch):
    binary, compiled = mock.MagicMock(), []

    def compile_slowly(block, arguments):
        compiled.append(block)
        time.sleep(0.1)
        return binary

    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(batch.scale_rows, "binaries", {})
    monkeypatch.setattr(batch.scale_rows, "compile", compile_slowly)
    binary.__getitem__.return_value = lambda grad, *rest: grad.zero_()
    grads = [torch.ones(3, 5, dtype=dtype) for dtype in variants.TYPES]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda grad: batch.scale_grad(grad, None, torch.ones(()), True), grads))
    assert len(compiled) == 1
    assert not any(grad.any() for grad in grads)
