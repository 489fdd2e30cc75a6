"""Graphs, streams, devices and assertions: how the kernels are launched."""

import re
import subprocess
import sys

import pytest
import torch

import haframe_fast as hf
from haframe_fast import backends, synthetic
from tests.support import ROOT, assert_same_results, loss_and_grad

pytestmark = pytest.mark.gpu


def assert_replays(criterion, features, labels):
    """Capture forward and backward, then replay with other features, labels and alpha."""
    classes, leaf = criterion.frame.num_classes, features.clone().requires_grad_()

    def step():
        loss = criterion(leaf, labels)
        return loss, *torch.autograd.grad(loss, leaf)

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        captured = step()
    for ignored in (0, 2):
        leaf.detach().normal_()
        labels.random_(classes)[:ignored] = -100
        criterion.alpha = 0.2 + ignored / 10
        graph.replay()
        assert_same_results(captured, loss_and_grad(lambda x: criterion(x, labels), leaf), 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_graph_replays_with_new_labels(case, dtype):
    assert_replays(case.criterion(weight=torch.linspace(0.5, 2, 37)), *case.batch(dtype=dtype))


@pytest.mark.parametrize(("rows", "classes"), [(4, 200_000), (40_000, 100)], ids=["long-rows", "many-rows"])
def test_a_graph_of_several_launches_replays(backend, rows, classes):
    frame = hf.build_frame(synthetic.ranked_taxonomy(classes), gamma=3.0, device="cuda")
    features, labels = (
        torch.randn(rows, classes, device="cuda"),
        torch.randint(classes, (rows,), device="cuda"),
    )
    assert_replays(hf.FixedFrameLoss(frame, backend=backend), features, labels)


@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_nothing_waits_for_the_host(case, reduction, soft):
    features, target = case.batch(soft=soft)
    criterion = case.criterion(weight=torch.linspace(0.5, 2, 37), label_smoothing=0.1, reduction=reduction)
    expected = loss_and_grad(lambda x: criterion(x, target), features)  # the first call uploads the tables
    torch.cuda.set_sync_debug_mode("error")
    try:
        criterion.alpha = criterion.alpha
        actual = loss_and_grad(lambda x: criterion(x, target), features)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_results(actual, expected, 0)


def test_kernels_run_in_the_current_stream(case):
    features, labels = case.batch()
    criterion, late, side = case.criterion(), torch.zeros_like(features), torch.cuda.Stream()
    expected = loss_and_grad(lambda x: criterion(x, labels), features, torch.tensor(3.0))
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)  # a kernel in any other stream would run now, and read zeros
        loss = criterion(late.copy_(features).requires_grad_(), labels)
        (grad,) = torch.autograd.grad(3 * loss, late)
    side.synchronize()
    assert_same_results((loss, grad), expected, 0)


def test_two_streams_share_no_scratch(backend):
    frame = hf.build_frame(synthetic.ranked_taxonomy(3000), gamma=3.0, device="cuda")
    criterion, labels = hf.FixedFrameLoss(frame, backend=backend), torch.randint(3000, (64,), device="cuda")
    batches, streams = torch.randn(2, 64, 3000, device="cuda"), [torch.cuda.Stream() for _ in range(2)]
    expected = [loss_and_grad(lambda x: criterion(x, labels), features) for features in batches]
    torch.cuda.synchronize()
    found = []
    for stream, features in zip(streams, batches):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)  # both queues fill up, and then run together
            found.append([loss_and_grad(lambda x: criterion(x, labels), features) for _ in range(10)])
    torch.cuda.synchronize()
    for results, right in zip(found, expected):
        for result in results:
            assert_same_results(result, right, 0)


def test_kernels_run_on_the_tensors_device(case):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    features, labels = case.batch()
    criterion = case.criterion()
    expected = loss_and_grad(lambda x: criterion(x, labels), features)
    criterion.to("cuda:1")
    actual = loss_and_grad(lambda x: criterion(x, labels.to("cuda:1")), features.to("cuda:1"))
    assert torch.cuda.current_device() == 0
    assert {part.device.index for part in actual} == {1}
    torch.testing.assert_close(actual, expected, check_device=False)


@pytest.mark.parametrize("label", [37, -1, 2**32 + 1])
def test_a_label_out_of_range_trips_a_device_assertion(case, label):
    """In a process of its own, since the assertion ends the CUDA context."""
    program = f"""
import torch
from tests.contract.cases import Case
case = Case({case.backend!r}, {case.kind!r}, "cuda")
criterion, (features, labels) = case.criterion(), case.batch()
print("finite", criterion(features, labels).isfinite().item(), flush=True)
labels[6] = {label}
criterion(features, labels)
torch.cuda.synchronize()
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert "finite True" in done.stdout, done.stderr
    assert done.returncode != 0
    assert re.search("device-side assert|Assertion .* failed", done.stdout + done.stderr)


def test_auto_takes_cuda_then_triton():
    device = torch.device("cuda", 0)
    usable = [
        name for name in ("cuda", "triton") if not backends.load(name).why_not(device, torch.float32, False)
    ]
    if "triton" not in usable:
        pytest.skip("needs Triton")
    assert backends.choose("auto", device, torch.float32, False) == usable[0]
    assert backends.choose("auto", device, torch.float32, True) == "triton"


def test_importing_starts_neither_cuda_nor_triton():
    program = "import sys, torch, haframe_fast; print(torch.cuda.is_initialized(), 'triton' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "False False\n"
