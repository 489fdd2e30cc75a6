"""The GPU back ends beside a device copy and the dense loss, and the frame's construction on cuSOLVER."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import haframe_fast as hf
from bench import baselines, gpu_timer
from bench.baselines import ALPHA, forward_backward
from bench.harness import Report, Step, show_seconds
from haframe_fast import backends, synthetic

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

DEVICE = torch.device("cuda", 0)
BACKENDS: tuple[str, ...] = ("cuda", "triton")
TARGET_SHAPE = (4096, 10_000, torch.bfloat16)
MOST_DENSE_CLASSES = 10_000
MOST_GRAPH_STEPS = 256  # a batch that needs more to rotate is too small to say anything about bandwidth

Losses = dict[str, Callable[[Tensor], Tensor]]


def fused_losses(report: Report, case: str, frame: hf.Frame, labels: Tensor, dtype: torch.dtype) -> Losses:
    losses: Losses = {}
    dense = isinstance(frame, hf.DenseFrame)
    for name in BACKENDS:
        if (reason := backends.load(name).why_not(DEVICE, dtype, dense)) is None:
            losses[name] = partial(hf.FixedFrameLoss(frame, ALPHA, backend=name), target=labels)
        elif not dense:
            report.figure(f"{case}, {name}", "not timed", torch.nan, note=reason)
    if not losses:
        pytest.skip(f"no fused back end runs here: {reason}")
    return losses


def baseline_losses(frame: hf.Frame, labels: Tensor, dtype: torch.dtype) -> Losses:
    losses: Losses = {"F.cross_entropy alone": partial(F.cross_entropy, target=labels)}
    if frame.num_classes <= MOST_DENSE_CLASSES:
        tables = {"vectors": frame.vectors().to(dtype), "similarity": frame.similarity().to(dtype)}
        losses["dense eager"] = partial(baselines.dense_loss, labels=labels, **tables)
        losses["dense torch.compile"] = partial(baselines.compiled_dense_loss(), labels=labels, **tables)
    return losses


def timed(benchmark: Any, variants: Mapping[str, Step]) -> dict[str, float]:
    seconds = gpu_timer.time_with_events(variants)
    first = next(iter(variants.values()))
    benchmark.pedantic(lambda: (first(), gpu_timer.cuda.synchronize()), rounds=3)
    benchmark.extra_info.update(seconds, gpu=gpu_timer.gpu_name(DEVICE))
    return seconds


def compare(benchmark: Any, report: Report, frame: hf.Frame, rows: int, dtype: torch.dtype) -> None:
    classes = frame.num_classes
    case = f"{frame.method} {rows:,} x {classes:,} {str(dtype).removeprefix('torch.')}"
    has_targets = frame.method == "tree" and (rows, classes, dtype) == TARGET_SHAPE
    labels = torch.randint(classes, (rows,), device=DEVICE)
    inputs = gpu_timer.past_the_cache((rows, classes), dtype, DEVICE)
    ours, theirs = fused_losses(report, case, frame, labels, dtype), baseline_losses(frame, labels, dtype)
    expected = hf.fixed_frame_loss(inputs[0], labels, frame, ALPHA, backend="reference")
    for loss in ours.values():
        torch.testing.assert_close(loss(inputs[0]), expected, rtol=1e-5, atol=0)

    steps = {
        name: gpu_timer.rotating([forward_backward(loss, features) for features in inputs])
        for name, loss in (ours | theirs).items()
    }
    seconds = timed(benchmark, steps)
    for name, step in steps.items():
        report.figure(f"{case}, {name}", "forward and backward", 1e6 * seconds[name], "us")
        report.figure(f"{case}, {name}", "peak memory", gpu_timer.peak_memory(step) / 1e6, "MB")
        for other in theirs if name in ours else ():
            target = 10 if has_targets and other == "dense torch.compile" else None
            report.speedup(f"{case}, {name}", other, seconds[name], seconds[other], at_least=target)
    if frame.method == "tree" and len(inputs) <= MOST_GRAPH_STEPS:
        report_bandwidth(report, case, ours, inputs, 50 if has_targets else None)


def report_bandwidth(
    report: Report, case: str, losses: Losses, inputs: list[Tensor], target: int | None
) -> None:
    """Forward alone reads the features and writes the gradient: the same bytes as a copy."""
    leaves = [features.detach().requires_grad_() for features in inputs]
    variants = {name: [partial(loss, leaf) for leaf in leaves] for name, loss in losses.items()}
    seconds = gpu_timer.time_on_device({**variants, "copy": [features.clone for features in inputs]})
    for name, time in seconds.items():
        note = f"{show_seconds(time)} on {gpu_timer.gpu_name(DEVICE)}"
        report.figure(f"{case}, {name}", "bandwidth", 2 * inputs[0].nbytes / time / 1e9, "GB/s", note=note)
        if name in losses:
            share = 100 * seconds["copy"] / time
            report.figure(f"{case}, {name}", "share of a device copy", share, "%", at_least=target)


@pytest.mark.parametrize(
    ("rows", "classes", "dtype"),
    [
        TARGET_SHAPE,
        (64, 100, torch.float32),
        (256, 1010, torch.bfloat16),
        (4096, 10_000, torch.float32),
        (256, 100_000, torch.bfloat16),
        (32, 1_000_000, torch.bfloat16),
    ],
    ids=str,
)
def test_tree_loss(benchmark: Any, report: Report, rows: int, classes: int, dtype: torch.dtype) -> None:
    frame = hf.build_frame(synthetic.ranked_taxonomy(classes), gamma=5.0, device=DEVICE)
    compare(benchmark, report, frame, rows, dtype)


@pytest.mark.parametrize(("rows", "classes"), [(64, 100), (256, 1010)])
def test_dense_loss(benchmark: Any, report: Report, rows: int, classes: int) -> None:
    frame = hf.build_frame(synthetic.ranked_taxonomy(classes), gamma=5.0, method="eigen", device=DEVICE)
    compare(benchmark, report, frame, rows, torch.float32)


@pytest.mark.parametrize("classes", [1010, 10_000])
def test_eigen_frame(benchmark: Any, report: Report, classes: int) -> None:
    build = partial(hf.build_frame, synthetic.ranked_taxonomy(classes), gamma=5.0, method="eigen")
    variants: dict[str, Step] = {"ours": partial(build, device=DEVICE)}
    if classes <= 2000:  # beyond that, the baselines take minutes
        similarity = build(device=DEVICE, dtype=torch.float64).similarity()
        variants["the CPU"] = partial(build, device="cpu")
        variants["one torch.linalg.eigh of S"] = partial(torch.linalg.eigh, similarity)
    seconds, case = timed(benchmark, variants), f"eigen frame on cuSOLVER, K = {classes:,}"
    report.figure(case, "time to build", 1000 * seconds["ours"], "ms")
    report.figure(case, "peak memory", gpu_timer.peak_memory(variants["ours"]) / 1e6, "MB")
    for other in list(variants)[1:]:
        report.speedup(case, other, seconds["ours"], seconds[other])
