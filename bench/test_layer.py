"""`FrameLinear`, forward and backward, exact and with draws, beside a Linear with cross-entropy."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import haframe_fast as hf
from bench.harness import Report, Step, peak_memory, show_seconds, time_in_turn
from haframe_fast import synthetic
from tests.support import shared_file

Loss = Callable[[], Tensor]

DRAWS = 32
PLAIN = "Linear and cross-entropy"


def measure(
    benchmark: Any, variants: dict[str, Loss], leaves: list[Tensor], rounds: int
) -> tuple[dict[str, float], dict[str, float]]:
    """The least seconds and the greatest rise in memory of each variant, which take turns.

    A step takes seconds and makes its buffers afresh, so each call counts for both, with no warm-up.
    Of the variants named "... chunks of N", only the fastest goes on after the first round.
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


@cache
def wordnet() -> hf.Frame:
    path = shared_file("taxonomies/wordnet.parent-child.txt")
    return hf.build_frame(hf.Taxonomy.read(path, format="parent-child", multiple_parents="first"), gamma=3.0)


class Problem:
    """A layer and a batch. Its `variants` are the layer's two gradients, with the default alpha."""

    def __init__(self, frame: hf.Frame, rows: int, width: int) -> None:
        self.layer = hf.FrameLinear(width, frame)
        self.hidden = torch.randn(rows, width, requires_grad=True)
        self.labels = torch.randint(frame.num_classes, (rows,))
        self.weight, self.bias = self.layer.parameters()
        self.leaves = [self.hidden, self.weight, self.bias]
        self.case = f"layer, K = {frame.num_classes:,}, {rows:,} x {width}"
        self.variants: dict[str, Loss] = {
            "exact": partial(self.loss, None),
            "drawn": partial(self.loss, DRAWS),
        }
        # These lay out the frame's tables, once for all steps.
        self.layer(self.hidden[:2], self.labels[:2]).backward()
        self.loss(DRAWS).backward()

    def loss(self, draws: int | None) -> Tensor:
        self.layer.draws = draws
        return self.layer(self.hidden, self.labels)

    def peers(self, chunk_sizes: tuple[int, ...]) -> dict[str, Loss]:
        hidden, weight, bias, labels = *self.leaves, self.labels
        peers: dict[str, Loss] = {PLAIN: lambda: F.cross_entropy(F.linear(hidden, weight, bias), labels)}
        for size in chunk_sizes if hasattr(F, "linear_cross_entropy") else ():
            options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=size, chunking_method=None)
            peers[f"linear_cross_entropy in chunks of {size}"] = partial(
                F.linear_cross_entropy, hidden, weight, labels, linear_bias=bias, options=options
            )
        return peers


def test_wordnet(benchmark: Any, report: Report) -> None:
    problem = Problem(wordnet(), 4096, 256)
    peers, case = problem.peers((128, 512, 2048)), problem.case
    seconds, rises = measure(benchmark, problem.variants | peers, problem.leaves, rounds=3)

    report.cost(case, PLAIN, seconds["exact"], seconds[PLAIN], at_most=0.9)
    note = f"{rises['exact'] / 1e6:,.0f} MB against {rises[PLAIN] / 1e6:,.0f} MB"
    report.figure(
        case, f"memory rise over {PLAIN}", rises["exact"] / rises[PLAIN], "x", at_most=0.1, note=note
    )
    best = min(peers, key=seconds.__getitem__)
    note = f" for {best}, with {rises[best] / 1e6:,.0f} MB"
    report.cost(case, "the fastest peer", seconds["exact"], seconds[best], at_most=1.0, note=note)
    case, note = f"{case}, {DRAWS} draws", f"{note} against our {rises['drawn'] / 1e6:,.0f} MB"
    report.cost(case, "the fastest peer", seconds["drawn"], seconds[best], at_most=0.45, note=note)
    report.cost(case, "the exact gradient", seconds["drawn"], seconds["exact"])


def test_draws_beside_a_peer_with_the_fastest_product(benchmark: Any, report: Report) -> None:
    """The peers multiply in torch's BLAS, and draws in their own kernel, which on some processors is faster.

    Three bare products in the better of the BLAS and oneDNN are what no exact loss here can beat.
    """
    problem = Problem(wordnet(), 4096, 256)
    hidden, weight = problem.hidden.detach(), problem.weight.detach()
    tiles = [(rows, classes) for rows in hidden.split(1024) for classes in weight.split(2048)]
    steps: dict[str, Step] = {
        "drawn": lambda: (problem.layer.zero_grad(), problem.loss(DRAWS).backward()),
        "the BLAS": lambda: deque((rows @ classes.T for rows, classes in tiles), 0),
    }
    if torch.backends.mkldnn.is_available():
        product = torch.ops.mkldnn._linear_pointwise
        steps["oneDNN"] = lambda: deque((product(*tile, None, "none", [], "") for tile in tiles), 0)
    seconds = benchmark.pedantic(time_in_turn, (steps,), {"rounds": 3})
    drawn = seconds.pop("drawn")
    for name, product_seconds in seconds.items():
        report.cost(
            f"{problem.case}, {DRAWS} draws", f"three bare products in {name}", drawn, 3 * product_seconds
        )


@pytest.mark.parametrize(("rows", "of_peer", "of_exact"), [(1024, 0.65, None), (256, None, 1.05)])
def test_draws_with_fewer_rows(
    benchmark: Any, report: Report, rows: int, of_peer: float | None, of_exact: float | None
) -> None:
    problem = Problem(wordnet(), rows, 256)
    peers, case = problem.peers((64, 128, rows // 2, rows)), f"{problem.case}, {DRAWS} draws"
    seconds, _ = measure(benchmark, problem.variants | peers, problem.leaves, rounds=4096 // rows)
    best = min(peers, key=seconds.__getitem__)
    report.cost(
        case, "the fastest peer", seconds["drawn"], seconds[best], at_most=of_peer, note=f" for {best}"
    )
    report.cost(case, "the exact gradient", seconds["drawn"], seconds["exact"], at_most=of_exact)


def test_draws_in_bfloat16(benchmark: Any, report: Report) -> None:
    """Here all take their large products from the same library."""
    problem = Problem(wordnet(), 4096, 256)
    problem.layer.bfloat16()
    problem.hidden.data = problem.hidden.data.bfloat16()
    peers, case = problem.peers((128, 512, 2048)), f"{problem.case}, bfloat16, {DRAWS} draws"
    seconds, _ = measure(benchmark, problem.variants | peers, problem.leaves, rounds=3)
    best = min(peers, key=seconds.__getitem__)
    report.cost(case, "the fastest peer", seconds["drawn"], seconds[best], note=f" for {best}")
    report.cost(case, "the exact gradient", seconds["drawn"], seconds["exact"], at_most=1.0)


def test_a_million_classes(benchmark: Any, report: Report) -> None:
    problem = Problem(hf.build_frame(synthetic.ranked_taxonomy(1_000_000), gamma=3.0), 2048, 128)
    seconds, rises = measure(benchmark, problem.variants, problem.leaves, rounds=2)

    weights, what = (
        (problem.weight.nbytes + problem.bias.nbytes) / 1e9,
        "memory beyond the weights and gradient",
    )
    note = f"in {show_seconds(seconds['exact'])}"
    report.figure(problem.case, what, rises["exact"] / 1e9 - weights, "GB", at_most=1.0, note=note)
    case = f"{problem.case}, {DRAWS} draws"
    report.cost(case, "the exact gradient", seconds["drawn"], seconds["exact"], at_most=0.5)
    report.figure(case, what, rises["drawn"] / 1e9 - weights, "GB", at_most=round(weights + 0.5, 2))
