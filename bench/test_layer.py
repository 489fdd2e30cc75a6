"""`FrameLinear`, forward and backward in float32, beside a Linear with cross-entropy."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import haframe_fast as hf
from bench.harness import Report, peak_memory
from haframe_fast import synthetic
from tests.support import shared_file

Loss = Callable[[], Tensor]


def measure(
    benchmark: Any, variants: dict[str, Loss], leaves: list[Tensor], rounds: int
) -> tuple[dict[str, float], dict[str, float]]:
    """The least seconds and the greatest rise in memory of each variant, which take turns.

    A step takes seconds and makes its buffers afresh, so each call counts for both, with no warm-up.
    Of the variants named "chunks of N", only the fastest goes on after the first round.
    """
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    rises = dict.fromkeys(variants, 0.0)

    def step(name: str) -> None:
        start = time.perf_counter()
        variants[name]().backward()
        seconds[name].append(time.perf_counter() - start)

    def take_turns() -> None:
        tried = sorted(
            (name for name in variants if "chunks" in name and seconds[name]), key=seconds.__getitem__
        )
        for name in (name for name in variants if name not in tried[1:]):
            for leaf in leaves:
                leaf.grad = None
            rises[name] = max(rises[name], peak_memory(partial(step, name)) or float("nan"))

    benchmark.pedantic(take_turns, rounds=rounds)
    return {name: min(times) for name, times in seconds.items()}, rises


def problem(taxonomy: hf.Taxonomy, rows: int, width: int) -> tuple[hf.FrameLinear, Tensor, Tensor]:
    layer = hf.FrameLinear(width, hf.build_frame(taxonomy, gamma=3.0))
    hidden, labels = (
        torch.randn(rows, width, requires_grad=True),
        torch.randint(taxonomy.num_classes, (rows,)),
    )
    layer(hidden[:2], labels[:2]).backward()  # lays out the frame's tables, once for all steps
    return layer, hidden, labels


def test_wordnet(benchmark: Any, report: Report) -> None:
    path = shared_file("taxonomies/wordnet.parent-child.txt")
    layer, hidden, labels = problem(
        hf.Taxonomy.read(path, format="parent-child", multiple_parents="first"), 4096, 256
    )
    weight, bias = layer.parameters()
    variants: dict[str, Loss] = {
        "ours": lambda: layer(hidden, labels),
        "plain": lambda: F.cross_entropy(F.linear(hidden, weight, bias), labels),
    }
    for size in (128, 512, 2048) if hasattr(F, "linear_cross_entropy") else ():
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=size, chunking_method=None)
        variants[f"chunks of {size}"] = partial(
            F.linear_cross_entropy, hidden, weight, labels, linear_bias=bias, options=options
        )
    seconds, rises = measure(benchmark, variants, [hidden, weight, bias], rounds=4)

    case, plain = f"layer, K = {layer.out_features:,}, 4,096 x 256", "Linear and cross-entropy"
    report.cost(case, plain, seconds["ours"], seconds["plain"], at_most=0.9)
    note = f"{rises['ours'] / 1e6:,.0f} MB against {rises['plain'] / 1e6:,.0f} MB"
    report.figure(
        case, f"memory rise over {plain}", rises["ours"] / rises["plain"], "x", at_most=0.1, note=note
    )
    if chunked := [name for name in variants if name.startswith("chunks")]:
        best = min(chunked, key=seconds.__getitem__)
        note = f", in {best}, with {rises[best] / 1e6:,.0f} MB"
        report.cost(case, "linear_cross_entropy", seconds["ours"], seconds[best], at_most=1.0, note=note)


def test_a_million_classes(benchmark: Any, report: Report) -> None:
    layer, hidden, labels = problem(synthetic.ranked_taxonomy(1_000_000), 1024, 128)
    weight, bias = layer.parameters()
    variants: dict[str, Loss] = {
        "ours": lambda: layer(hidden, labels),
        "unfused": lambda: layer.criterion(F.linear(hidden, weight, bias), labels),
    }
    seconds, rises = measure(benchmark, variants, [hidden, weight, bias], rounds=2)

    case = "layer, K = 1,000,000, 1,024 x 128"
    report.cost(case, "Linear and FixedFrameLoss", seconds["ours"], seconds["unfused"], at_most=1.15)
    beyond = {name: (rise - weight.nbytes - bias.nbytes) / 1e9 for name, rise in rises.items()}
    note = f"against {beyond['unfused']:.3g} GB"
    report.figure(
        case, "memory beyond the weights and gradient", beyond["ours"], "GB", at_most=1.0, note=note
    )
