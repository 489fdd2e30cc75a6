"""Which calls share a binary, and the look-up that stands in for Triton's own launch."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")
from haframe_fast.kernels import batch, launch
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
