"""Options and fixtures of `pytest bench/ --benchmark-only`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pytest
import torch

from bench.harness import Report, Step, time_in_turn

_REPORT = pytest.StashKey[Report]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("haframe_fast")
    group.addoption("--threads", type=int, default=2, help="CPU threads (default 2, as in the targets)")
    group.addoption(
        "--taxonomy",
        action="append",
        default=[],
        type=Path,
        help="also time this file (repeatable; write --taxonomy=FILE)",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("benchmark_only", False):
        config.option.dist = "no"  # pytest-benchmark would take the tests' --dist for a parallel run


@pytest.fixture(autouse=True)
def _steady(request: pytest.FixtureRequest) -> None:
    torch.set_num_threads(request.config.getoption("--threads", 2))
    torch.manual_seed(0)


@pytest.fixture
def report(request: pytest.FixtureRequest) -> Report:
    return request.config.stash.setdefault(_REPORT, Report())


@pytest.fixture
def race(benchmark: Any) -> Callable[..., dict[str, float]]:
    """`time_in_turn`, once a test. pytest-benchmark records the first variant, which is ours."""

    def run(variants: Mapping[str, Step], seconds: float = 1.0) -> dict[str, float]:
        medians = time_in_turn(variants, seconds)
        first = next(iter(variants))
        benchmark.pedantic(variants[first], rounds=max(1, min(100, int(0.2 / medians[first]))))
        benchmark.extra_info.update(medians)
        return medians

    return run


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> Any:
    yield
    if found := config.stash.get(_REPORT, None):
        terminalreporter.section(
            f"ratios ({config.getoption('--threads', 2)} CPU threads, torch {torch.__version__})"
        )
        for line in found.lines():
            terminalreporter.line(line, red="MISSED" in line)
