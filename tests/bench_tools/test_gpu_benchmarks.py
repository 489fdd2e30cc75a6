"""The GPU benchmarks' own code, run on the CPU with a made-up clock, so that it cannot spoil a first run."""

import contextlib
import time
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import haframe_fast as hf
from bench import baselines, gpu_timer
from bench import test_gpu as benchmarks
from bench import test_gpu_draws as draws_benchmarks
from bench.harness import Report
from haframe_fast import synthetic

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="here the benchmarks themselves can run")


class Event:
    clock = staticmethod(time.perf_counter)

    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.time = self.clock()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda other: None)
    stand_ins = {
        "Event": Event,
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": contextlib.nullcontext,
        "graph": contextlib.nullcontext,
        "CUDAGraph": lambda: SimpleNamespace(replay=lambda: None),
        "synchronize": lambda: None,
        "get_device_properties": lambda device: SimpleNamespace(L2_cache_size=2**14, name="no GPU"),
        "reset_peak_memory_stats": lambda: None,
        "memory_allocated": lambda: 100,
        "max_memory_allocated": lambda: 1100,
    }
    monkeypatch.setattr(gpu_timer, "cuda", SimpleNamespace(**stand_ins))
    monkeypatch.setattr(benchmarks, "DEVICE", torch.device("cpu"))
    monkeypatch.setattr(benchmarks, "BACKENDS", ("reference",))
    monkeypatch.setattr(baselines, "compiled_dense_loss", lambda: baselines.dense_loss)


@pytest.fixture
def recorder():
    return SimpleNamespace(pedantic=lambda step, rounds: step(), extra_info={})


def test_the_timer_gives_seconds_a_call(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(Event, "clock", staticmethod(lambda: now[0]))

    def lasting(seconds):
        return lambda: now.__setitem__(0, now[0] + seconds)

    found = gpu_timer.time_with_events({"quick": lasting(2e-5), "slow": lasting(3.0)})
    assert found == pytest.approx({"quick": 2e-5, "slow": 3.0})


def test_inputs_rotate_past_the_cache():
    inputs, seen = gpu_timer.past_the_cache((3, 10), torch.float32, torch.device("cpu")), []
    assert sum(each.nbytes for each in inputs) >= 2 * 2**14
    step = gpu_timer.rotating([lambda each=each: seen.append(each.data_ptr()) for each in inputs])
    for _ in range(len(inputs) + 1):
        step()
    assert len(set(seen)) == len(inputs)
    assert seen[-1] == seen[0]
    assert all(address % 16 == 0 for address in seen)


def taking(monkeypatch, seconds):
    """Each variant runs once. Those named in `seconds` take that long, and the others a millisecond."""

    def time_with_events(variants):
        for step in variants.values():
            step()
        return {name: seconds.get(name, 1e-3) for name in variants}

    monkeypatch.setattr(gpu_timer, "time_with_events", time_with_events)


def figures(report, case):
    return {measure: (value, target) for name, measure, value, target, _ in report.rows if name == case}


def test_the_tree_benchmark_works_out_its_figures(recorder, monkeypatch):
    report, shape = Report(), (64, 64, torch.bfloat16)  # four inputs of 8,192 bytes fill the cache twice
    monkeypatch.setattr(benchmarks, "TARGET_SHAPE", shape)
    taking(monkeypatch, {"reference": 4e-6, "copy": 2e-6, "dense torch.compile": 80e-6})
    benchmarks.test_tree_loss(recorder, report, *shape)
    found = figures(report, "tree 64 x 64 bfloat16, reference")
    assert found["bandwidth"] == ("16.4 GB/s", "")  # a read and a write, in a quarter of a graph's time
    assert found["share of a copy kernel"] == ("50 %", ">= 55 MISSED")
    assert found["speed-up over dense torch.compile"] == ("20 x", ">= 15 met")


def test_the_other_benchmarks_work_out_their_ratios(recorder, monkeypatch):
    report = Report()
    taking(monkeypatch, {"reference": 5e-4, "ours": 2.5e-4, "chunk_size=None": 8e-4})
    benchmarks.test_dense_loss(recorder, report, 8, 20, torch.bfloat16)
    benchmarks.test_eigen_frame(recorder, report, 20)
    problem = benchmarks.Problem(synthetic.ranked_taxonomy(50), 16, 8, torch.bfloat16)
    benchmarks.compare_layer(recorder, report, problem, True)
    assert figures(report, "eigen 8 x 20 bfloat16, reference")["speed-up over dense eager"] == ("2 x", "")
    assert figures(report, "eigen frame on cuSOLVER, K = 20")["speed-up over the CPU"] == ("4 x", "")
    assert figures(report, "layer 16 x 8 x 50 bfloat16")["time over Linear and cross-entropy"] == (
        "0.8 x",
        "",
    )


def test_the_benchmark_of_draws_holds_them_against_the_fastest_peer(recorder, monkeypatch):
    report = Report()
    taking(monkeypatch, {"drawn": 2e-4, "Linear and cross-entropy": 5e-4})
    draws_benchmarks.test_draws(recorder, report, 16, 8, 50, torch.bfloat16, 0.35)
    found = figures(report, "layer 16 x 8 x 50 bfloat16, 32 draws")
    assert found["time over Linear and cross-entropy"] == ("0.4 x", "<= 0.35 MISSED")
    assert found["time over exact"] == ("0.2 x", "")


def test_the_baselines_compute_what_they_are_timed_against():
    frame = hf.build_frame(synthetic.ranked_taxonomy(50), gamma=5.0)
    features, labels = torch.randn(16, 50), torch.randint(50, (16,))
    ours = hf.fixed_frame_loss(features, labels, frame, baselines.ALPHA, backend="reference")
    torch.testing.assert_close(
        benchmarks.baseline_losses(frame, labels, torch.float32)["dense eager"](features), ours
    )

    weight, bias, hidden = torch.randn(50, 8), torch.randn(50), torch.randn(16, 8)
    for name, loss in benchmarks.linear_baselines(weight, bias, labels).items():
        torch.testing.assert_close(loss(hidden), F.cross_entropy(hidden @ weight.T + bias, labels), msg=name)
