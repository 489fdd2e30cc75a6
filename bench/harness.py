"""Timing, peak memory and the closing table. Targets are ratios within one run."""

from __future__ import annotations

import ctypes
import gc
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Step = Callable[[], Any]


def time_in_turn(variants: Mapping[str, Step], seconds: float = 1.0, rounds: int = 7) -> dict[str, float]:
    """The median seconds of each variant, given about `seconds` each.

    They take turns in short bursts, so that drift in the machine's speed falls on all alike. One
    too slow for that gets three calls after its warm-up.
    """
    for step in variants.values():
        step()
    samples: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(rounds):
        for name, step in variants.items():
            if len(samples[name]) >= 3 and sum(samples[name]) > 3 * seconds:
                continue
            stop = (start := time.perf_counter()) + seconds / rounds
            while start < stop:
                step()
                samples[name].append((end := time.perf_counter()) - start)
                start = end
    return {name: statistics.median(times) for name, times in samples.items()}


def _status(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(key))


def peak_memory(step: Step) -> float | None:
    """The bytes by which `step` raises resident memory, native allocations included. Linux only."""
    try:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _status("VmRSS")
    except (OSError, AttributeError, TypeError):
        return None
    step()
    return max(_status("VmHWM") - before, 0)


def in_fresh_process(setup: str, statement: str) -> tuple[float, float]:
    """The seconds of `statement` after `setup`, and the peak resident bytes of that whole process."""
    program = (
        f"import json, time\n{setup}\n_start = time.perf_counter()\n{statement}\n"
        "_seconds = time.perf_counter() - _start\nfrom bench.harness import process_peak\n"
        "print(json.dumps([_seconds, process_peak()]))"
    )
    root = Path(__file__).parents[1]
    output = subprocess.run([sys.executable, "-c", program], cwd=root, check=True, stdout=subprocess.PIPE)
    seconds, peak = json.loads(output.stdout.splitlines()[-1])
    return seconds, peak


def process_peak() -> float:
    if sys.platform == "linux":  # getrusage would carry the parent's peak over
        return _status("VmHWM")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def show_seconds(seconds: float) -> str:
    unit, size = next((pair for pair in (("s", 1.0), ("ms", 1e-3)) if seconds >= pair[1]), ("us", 1e-6))
    return f"{show_number(seconds / size)} {unit}"


def show_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


@dataclass
class Report:
    """Collects the rows of the closing table."""

    rows: list[tuple[str, str, str, str, str]] = field(default_factory=list)

    def figure(
        self,
        case: str,
        what: str,
        value: float,
        unit: str = "",
        *,
        at_least: float | None = None,
        at_most: float | None = None,
        note: str = "",
    ) -> None:
        target = ""
        if at_least is not None:
            target = f">= {at_least:g} {'met' if value >= at_least else 'MISSED'}"
        elif at_most is not None:
            target = f"<= {at_most:g} {'met' if value <= at_most else 'MISSED'}"
        self.rows.append((case, what, f"{show_number(value)} {unit}".strip(), target, note))

    def speedup(
        self,
        case: str,
        baseline: str,
        ours: float,
        theirs: float,
        *,
        at_least: float | None = None,
        note: str = "",
    ) -> None:
        """How many times faster we are, from two times in seconds."""
        times = f"{show_seconds(ours)} against {show_seconds(theirs)}{note}"
        self.figure(case, f"speed-up over {baseline}", theirs / ours, "x", at_least=at_least, note=times)

    def cost(
        self,
        case: str,
        baseline: str,
        ours: float,
        theirs: float,
        *,
        at_most: float | None = None,
        note: str = "",
    ) -> None:
        """Our time as a multiple of the baseline's."""
        times = f"{show_seconds(ours)} against {show_seconds(theirs)}{note}"
        self.figure(case, f"time over {baseline}", ours / theirs, "x", at_most=at_most, note=times)

    def lines(self) -> list[str]:
        table = [("case", "measure", "value", "target", ""), *self.rows]
        widths = [max(len(row[column]) for row in table) for column in range(5)]
        return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
