"""The GPU back ends beside a copy and the dense loss, `FrameLinear`, and the eigen frame on cuSOLVER.

run_gpu.sh times those with "headline" in their names first.
"""

from __future__ import annotations

import importlib.util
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
from tests.support import SHARED

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

DEVICE = torch.device("cuda", 0)
BACKENDS: tuple[str, ...] = ("cuda", "triton")
TARGET_SHAPE = (4096, 10_000, torch.bfloat16)
MOST_DENSE_CLASSES = 10_000
MOST_GRAPH_STEPS = 256  # a batch that needs more to rotate is too small to say anything about bandwidth
WORDNET = SHARED / "taxonomies/wordnet.parent-child.txt"
CHUNK_SIZES = (512, 2048)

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
            target = 15 if has_targets and other == "dense torch.compile" else None
            report.speedup(f"{case}, {name}", other, seconds[name], seconds[other], at_least=target)
    if frame.method == "tree" and len(inputs) <= MOST_GRAPH_STEPS:
        report_bandwidth(report, case, ours, inputs, 55 if has_targets else None)


def report_bandwidth(
    report: Report, case: str, losses: Losses, inputs: list[Tensor], target: int | None
) -> None:
    """Forward alone reads the features and writes the gradient: the same bytes as a copy.

    The copy negates. A captured `clone` would be a memcpy node, which is no kernel and has another speed.
    """
    leaves = [features.detach().requires_grad_() for features in inputs]
    variants = {name: [partial(loss, leaf) for leaf in leaves] for name, loss in losses.items()}
    seconds = gpu_timer.time_on_device({**variants, "copy": [features.neg for features in inputs]})
    for name, time in seconds.items():
        note = f"{show_seconds(time)} on {gpu_timer.gpu_name(DEVICE)}"
        report.figure(f"{case}, {name}", "bandwidth", 2 * inputs[0].nbytes / time / 1e9, "GB/s", note=note)
        if name in losses:
            share = 100 * seconds["copy"] / time
            report.figure(f"{case}, {name}", "share of a copy kernel", share, "%", at_least=target)


@pytest.mark.parametrize(
    ("rows", "classes", "dtype"),
    [
        pytest.param(*TARGET_SHAPE, id="headline"),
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


@pytest.mark.parametrize(
    ("rows", "classes", "dtype"),
    [(64, 100, torch.float32), (256, 1010, torch.float32), TARGET_SHAPE],
    ids=str,
)
def test_dense_loss(benchmark: Any, report: Report, rows: int, classes: int, dtype: torch.dtype) -> None:
    frame = hf.build_frame(synthetic.ranked_taxonomy(classes), gamma=5.0, method="eigen", device=DEVICE)
    compare(benchmark, report, frame, rows, dtype)


def linear_baselines(weight: Tensor, bias: Tensor, labels: Tensor) -> Losses:
    losses: Losses = {
        "Linear and cross-entropy": lambda hidden: F.cross_entropy(F.linear(hidden, weight, bias), labels)
    }
    for size in CHUNK_SIZES if hasattr(F, "linear_cross_entropy") else ():
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=size, chunking_method=None)
        losses[f"linear_cross_entropy in chunks of {size}"] = lambda hidden, options=options: (
            F.linear_cross_entropy(hidden, weight, labels, linear_bias=bias, options=options)
        )
    if importlib.util.find_spec("liger_kernel"):
        liger = importlib.import_module("liger_kernel.transformers").LigerFusedLinearCrossEntropyLoss()
        losses["Liger-Kernel"] = lambda hidden: liger(weight, hidden, labels, bias)
    return losses


class Problem:
    """A layer and a batch on the GPU."""

    def __init__(self, taxonomy: hf.Taxonomy, rows: int, width: int, dtype: torch.dtype) -> None:
        frame = hf.build_frame(taxonomy, gamma=3.0, device=DEVICE)
        self.layer = hf.FrameLinear(width, frame).to(DEVICE, dtype)
        self.hidden = torch.randn(rows, width).to(DEVICE, dtype)
        self.labels = torch.randint(frame.num_classes, (rows,)).to(DEVICE)
        self.weight, self.bias = self.layer.parameters()
        self.case = f"layer {rows:,} x {width} x {frame.num_classes:,} {str(dtype).removeprefix('torch.')}"

    def loss(self, hidden: Tensor, chunk_size: int | None = None, draws: int | None = None) -> Tensor:
        self.layer.chunk_size, self.layer.draws = chunk_size, draws
        return self.layer(hidden, self.labels)

    def steps(self, losses: Losses) -> dict[str, Step]:
        """Forward and backward. A step that ran out of memory may have left a gradient."""

        def step_of(loss: Callable[[Tensor], Tensor]) -> Step:
            step = forward_backward(loss, self.hidden)
            return lambda: (self.layer.zero_grad(), step(), self.layer.zero_grad())

        return {name: step_of(loss) for name, loss in losses.items()}

    def report_memory(self, report: Report, case: str, step: Step) -> None:
        beyond = gpu_timer.peak_memory(step) - self.weight.nbytes - self.bias.nbytes
        report.figure(case, "peak memory beyond the weights and gradient", beyond / 1e6, "MB")


def compare_layer(benchmark: Any, report: Report, problem: Problem, rivals: bool) -> None:
    weight, bias, labels, case = problem.weight, problem.bias, problem.labels, problem.case
    ours: Losses = {
        f"chunk_size={size}": partial(problem.loss, chunk_size=size) for size in (None, *CHUNK_SIZES)
    }
    theirs: Losses = {
        "Linear and FixedFrameLoss": lambda x: problem.layer.criterion(F.linear(x, weight, bias), labels)
    }
    theirs |= linear_baselines(weight, bias, labels) if rivals else {}
    steps = problem.steps(ours | theirs)
    seconds = timed(benchmark, steps)
    for name, step in steps.items():
        report.figure(f"{case}, {name}", "forward and backward", 1000 * seconds[name], "ms")
        problem.report_memory(report, f"{case}, {name}", step)
    for name in theirs:
        report.cost(case, name, seconds["chunk_size=None"], seconds[name])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["headline", "float32"])
def test_layer(benchmark: Any, report: Report, dtype: torch.dtype) -> None:
    """On WordNet, or where that file is absent on a generated tree of its size."""
    if WORDNET.exists():
        taxonomy = hf.Taxonomy.read(WORDNET, format="parent-child", multiple_parents="first")
    else:
        taxonomy = synthetic.ranked_taxonomy(57_708)
    compare_layer(benchmark, report, Problem(taxonomy, 4096, 256, dtype), rivals=True)


def test_layer_with_a_million_classes(benchmark: Any, report: Report) -> None:
    problem = Problem(synthetic.ranked_taxonomy(1_000_000), 1024, 128, torch.float32)
    compare_layer(benchmark, report, problem, rivals=False)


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
