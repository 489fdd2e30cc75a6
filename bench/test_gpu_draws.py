"""`FrameLinear` with draws on a GPU, beside its exact gradient and the fused losses that are installed."""

from __future__ import annotations

import importlib.util
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

from bench.harness import Report, Step
from bench.test_gpu import Losses, Problem, linear_baselines, timed
from haframe_fast import synthetic

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

DRAWS = 32


def peers_of(weight: Tensor, bias: Tensor, labels: Tensor) -> Losses:
    peers = linear_baselines(weight, bias, labels)
    if weight.element_size() == 2 and importlib.util.find_spec("cut_cross_entropy"):
        cut = importlib.import_module("cut_cross_entropy").linear_cross_entropy
        # Without the bias, which not all its releases take, and with its default filter of small gradients.
        peers["Cut Cross-Entropy"] = lambda hidden: cut(hidden, weight, labels)
    return peers


def fits(step: Step) -> bool:
    try:
        step()
    except torch.OutOfMemoryError:
        return False
    return True


@pytest.mark.parametrize(
    ("rows", "width", "classes", "dtype", "target"),
    [
        pytest.param(4096, 512, 1_000_000, torch.bfloat16, 0.35, id="headline"),
        (16_384, 256, 100_000, torch.bfloat16, None),
        (4096, 256, 100_000, torch.float32, None),
    ],
    ids=str,
)
def test_draws(
    benchmark: Any,
    report: Report,
    rows: int,
    width: int,
    classes: int,
    dtype: torch.dtype,
    target: float | None,
) -> None:
    problem = Problem(synthetic.ranked_taxonomy(classes), rows, width, dtype)
    drawn = partial(problem.loss, draws=DRAWS)
    torch.testing.assert_close(drawn(problem.hidden), problem.loss(problem.hidden), rtol=1e-3, atol=0)
    steps = problem.steps({"drawn": drawn, "exact": problem.loss})
    peers = problem.steps(peers_of(problem.weight, problem.bias, problem.labels))
    peers = {name: step for name, step in peers.items() if fits(step)}
    seconds = timed(benchmark, steps | peers)

    case = f"{problem.case}, {DRAWS} draws"
    best = min(peers, key=seconds.__getitem__, default=None)
    for name in ("exact", *peers):
        report.cost(case, name, seconds["drawn"], seconds[name], at_most=target if name == best else None)
    problem.report_memory(report, case, steps["drawn"])
