"""What the chunk loop does on a GPU: its default size, padded rows, and float16 without large temporaries."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import haframe_fast as hf
from haframe_fast.backends import reference
from haframe_fast.ops import chunks, linear
from tests.contract.cases import Case
from tests.support import relative_error

CLASSES, WIDTH, ROWS = 37, 8, 11


def results(layer, hidden, target):
    hidden = hidden.detach().requires_grad_()
    loss = layer(hidden, target)
    upstream = torch.linspace(1, 2, loss.numel(), device=loss.device).reshape(loss.shape)
    return loss, *torch.autograd.grad(loss, [hidden, *layer.parameters()], upstream)


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.calls.append((operator.overloadpacket.__name__, args, result))
        return result


def watched_loop(layer, hidden, target):
    with torch.no_grad():
        given = layer._job(hidden, target)
        chunks.run_chunks(*given, chunks.Wanted(True, True, True), None)  # it makes the tables
        with Watch() as watch:
            chunks.run_chunks(*given, chunks.Wanted(True, True, True), None)
    return watch.calls


@pytest.mark.parametrize(
    ("gigabytes", "classes", "dtype", "rows"),
    [
        (80, 10**6, torch.bfloat16, 1250),
        (80, 156_250, torch.float32, 4000),
        (80, 50_000, torch.bfloat16, 4096),
        (24, 10**6, torch.bfloat16, 375),
        (8, 10**6, torch.bfloat16, 192),
        (8, 1024, torch.float32, 16_384),
    ],
)
def test_the_default_chunk_follows_the_gpus_memory(gigabytes, classes, dtype, rows, monkeypatch):
    monkeypatch.setattr(chunks, "_gpu_memory", lambda device: gigabytes * 10**9)
    assert chunks.default_chunk_size(classes, dtype, torch.device("cuda", 0)) == rows


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_padded_rows_change_no_result(case, dtype, reduction, monkeypatch):
    if case.is_interpreted and (case.kind, dtype, reduction) != ("tree", torch.float32, "mean"):
        pytest.skip("the interpreter is slow")
    options = {"reduction": reduction, "chunk_size": 4, "backend": case.backend, "dtype": dtype}
    layer = hf.FrameLinear(WIDTH, case.frame(CLASSES), **options)
    batch = torch.randn(ROWS, WIDTH, dtype=dtype, device=case.device), case.batch(ROWS)[1]
    monkeypatch.setattr(chunks, "ROW_ALIGNMENT", {})
    expected = results(layer, *batch)
    monkeypatch.setattr(chunks, "ROW_ALIGNMENT", {case.device: 32})
    for actual, plain in zip(results(layer, *batch), expected, strict=True):
        assert actual.shape == plain.shape and relative_error(actual, plain) <= 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("strided", [False, True])
def test_every_product_gets_rows_of_16_bytes(strided, monkeypatch):
    monkeypatch.setattr(reference, "STRIDED_ROWS", strided, raising=False)
    layer = hf.FrameLinear(WIDTH, Case("reference", "tree").frame(CLASSES), chunk_size=4, backend="reference")
    hidden, target = torch.randn(ROWS, WIDTH), torch.arange(ROWS)
    expected = results(layer, hidden, target)
    monkeypatch.setattr(chunks, "ROW_ALIGNMENT", {"cpu": 16})
    assert max(map(relative_error, results(layer, hidden, target), expected)) < 1e-6
    calls = watched_loop(layer, hidden, target)
    products = [(*args[1:], result) for name, args, result in calls if name in ("addmm", "addmm_")]
    assert len(products) == 9
    for matrix in (matrix for product in products for matrix in product):
        assert matrix.data_ptr() % 16 == 0 and max(matrix.stride()) * 4 % 16 == 0


def test_one_large_chunk_of_a_half_type_is_padded_too(monkeypatch):
    layer = hf.FrameLinear(WIDTH, Case("cpu", "tree").frame(CLASSES), dtype=torch.bfloat16)
    hidden, target = torch.randn(ROWS, WIDTH, dtype=torch.bfloat16), torch.arange(ROWS)
    monkeypatch.setattr(chunks, "ROW_ALIGNMENT", {"cpu": 16})
    monkeypatch.setattr(linear, "PADDING_PAYS", ROWS * WIDTH * CLASSES)
    assert "LinearLoss" in layer(hidden, target).grad_fn.name()
    assert "FusedLoss" in layer(hidden[1:], target[1:]).grad_fn.name()


def test_float16_makes_no_tensor_of_the_weights_size_for_each_chunk():
    layer, counts = hf.FrameLinear(WIDTH, Case("cpu", "tree").frame(CLASSES), dtype=torch.float16), []
    for layer.chunk_size in (6, 2):
        calls = watched_loop(layer, torch.randn(12, WIDTH).half(), torch.arange(12))
        large = [result for _, _, result in calls if getattr(result, "shape", None) == (CLASSES, WIDTH)]
        counts.append(len({result.data_ptr() for result in large}))
    assert counts[0] == counts[1] > 0


def test_float16_adds_up_chunks_of_very_different_sizes():
    weight = torch.tensor([1e-6, 1e4, 1e-3]).repeat_interleave(4)
    layer = hf.FrameLinear(WIDTH, Case("cpu", "tree").frame(12), weight=weight, reduction="sum", chunk_size=4)
    hidden, target = torch.randn(12, WIDTH), torch.arange(12)
    expected = results(layer, hidden, target)
    with torch.autocast("cpu", torch.float16):
        actual = results(layer, hidden, target)
    assert max(map(relative_error, actual, expected)) < 2e-3
    assert relative_error(actual[1][:4], expected[1][:4]) < 2e-3
