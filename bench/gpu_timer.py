"""Timing with CUDA events, on inputs that do not stay in the L2 cache."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, cuda

from bench.harness import Step

SECONDS = 0.5  # for each variant
ROUNDS = 7


def gpu_name(device: torch.device) -> str:
    return cuda.get_device_properties(device).name


def past_the_cache(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Random tensors, aligned like fresh ones, that together fill the L2 cache twice. At least two."""
    elements = math.prod(shape)
    count = max(
        2, math.ceil(2 * cuda.get_device_properties(device).L2_cache_size / (elements * dtype.itemsize))
    )
    pool = torch.randn(count, math.ceil(elements / 256) * 256, dtype=dtype, device=device)
    return [row[:elements].view(shape) for row in pool]


def rotating(steps: Sequence[Step]) -> Step:
    """Each call takes the next of `steps`."""
    cycle = itertools.cycle(steps)
    return lambda: next(cycle)()


def _burst(step: Step, calls: int) -> float:
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    start.record()
    for _ in range(calls):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / calls


def time_with_events(variants: Mapping[str, Step]) -> dict[str, float]:
    """The median seconds a call, with the variants taking turns.

    Calls are queued back to back, so this is the longer of the host's time and the device's.
    """
    calls = {}
    for name, step in variants.items():
        _burst(step, 2)  # compiles, and uploads tables
        calls[name] = max(1, round(SECONDS / ROUNDS / _burst(step, 2)))
    samples: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(ROUNDS):
        for name, step in variants.items():
            samples[name].append(_burst(step, calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def time_on_device(variants: Mapping[str, Sequence[Step]]) -> dict[str, float]:
    """The device's own seconds a step: each variant's steps are replayed as one CUDA graph."""
    graphs, side = {}, cuda.Stream()
    for name, steps in variants.items():
        side.wait_stream(cuda.current_stream())
        with cuda.stream(side):
            steps[0]()
        cuda.current_stream().wait_stream(side)
        graphs[name] = cuda.CUDAGraph()
        with cuda.graph(graphs[name]):
            for step in steps:
                step()
    seconds = time_with_events({name: graph.replay for name, graph in graphs.items()})
    return {name: seconds[name] / len(steps) for name, steps in variants.items()}


def peak_memory(step: Step) -> int:
    """The bytes by which `step` raises the memory that PyTorch has handed out."""
    cuda.synchronize()
    cuda.reset_peak_memory_stats()
    before = cuda.memory_allocated()
    step()
    return cuda.max_memory_allocated() - before
