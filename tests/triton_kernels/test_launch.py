"""The look-up that stands in for Triton's own launch, with a stand-in for the compiler."""

import contextlib
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")
from haframe_fast.kernels import batch, launch


def test_only_a_new_type_or_constant_goes_through_triton(monkeypatch):
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(batch.reduce_rows, "binaries", {})
    monkeypatch.setattr(batch.reduce_rows, "function", function := mock.MagicMock())
    through_triton = function.__getitem__.return_value
    binary, block, floats = through_triton.return_value, batch.REDUCE_BLOCK, torch.ones(2)

    def run(rows, target=floats, soft=True):
        arguments = floats, floats, floats, target, floats, floats, rows, 5, 5, -100, 0.0, 0, soft
        batch.reduce_rows.launch((rows, 1), block, *arguments)
        return arguments

    run(1)
    arguments = run(7)
    assert through_triton.call_count == 1
    binary.__getitem__.assert_called_once_with((7, 1, 1))
    binary.__getitem__.return_value.assert_called_once_with(*arguments, block.rows, block.columns)
    run(1, target=floats.long())
    run(1, soft=False)
    assert through_triton.call_count == 3
