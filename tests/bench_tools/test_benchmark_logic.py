"""Runs the GPU benchmarks on the CPU with stand-ins for `torch.cuda`. No figure means anything here."""

import contextlib
import importlib.machinery
import sys
import time
from types import SimpleNamespace

import pytest
import torch

from bench import baselines, gpu_timer
from bench import test_gpu as benchmarks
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
        "CUDAGraph": lambda: SimpleNamespace(replay=lambda: time.sleep(1e-4)),
        "synchronize": lambda: None,
        "get_device_properties": lambda device: SimpleNamespace(L2_cache_size=2**14, name="no GPU"),
        "reset_peak_memory_stats": lambda: None,
        "memory_allocated": lambda: 100,
        "max_memory_allocated": lambda: 1100,
    }
    monkeypatch.setattr(gpu_timer, "cuda", SimpleNamespace(**stand_ins))
    monkeypatch.setattr(gpu_timer, "SECONDS", 0.01)
    monkeypatch.setattr(benchmarks, "DEVICE", torch.device("cpu"))
    monkeypatch.setattr(benchmarks, "BACKENDS", ("cpu", "reference"))
    monkeypatch.setattr(baselines, "compiled_dense_loss", lambda: baselines.dense_loss)


@pytest.fixture
def recorder():
    return SimpleNamespace(pedantic=lambda step, rounds: step(), extra_info={})


def test_the_timer_gives_seconds_a_call(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(Event, "clock", staticmethod(lambda: now[0]))

    def taking(seconds):
        return lambda: now.__setitem__(0, now[0] + seconds)

    found = gpu_timer.time_with_events({"quick": taking(2e-5), "slow": taking(3.0)})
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


@pytest.mark.parametrize("dense_baselines", [True, False])
def test_the_tree_benchmark_fills_its_table(recorder, monkeypatch, dense_baselines):
    report, shape = Report(), (16, 50, torch.bfloat16)
    monkeypatch.setattr(benchmarks, "TARGET_SHAPE", shape)
    monkeypatch.setattr(benchmarks, "MOST_DENSE_CLASSES", 100 if dense_baselines else 10)
    benchmarks.test_tree_loss(recorder, report, *shape)
    table = "\n".join(report.lines())
    for measure in ("GB/s", "share of a copy kernel", "peak memory", "F.cross_entropy", ">= 55"):
        assert measure in table
    assert (
        ("dense torch.compile" in table) == ("dense eager" in table) == (">= 15" in table) == dense_baselines
    )


def test_the_other_benchmarks_fill_their_tables(recorder):
    report = Report()
    benchmarks.test_dense_loss(recorder, report, 8, 20, torch.bfloat16)
    benchmarks.test_eigen_frame(recorder, report, 20)
    table = "\n".join(report.lines())
    assert "dense torch.compile" in table
    assert "cuSOLVER" in table


def test_the_layer_benchmark_takes_liger_where_it_is_installed(recorder, monkeypatch):
    def liger(weight, hidden, labels, bias):
        return torch.nn.functional.cross_entropy(hidden @ weight.T + bias, labels)

    module = SimpleNamespace(LigerFusedLinearCrossEntropyLoss=lambda: liger)
    module.__spec__ = importlib.machinery.ModuleSpec("liger_kernel", None)
    for name in ("liger_kernel", "liger_kernel.transformers"):
        monkeypatch.setitem(sys.modules, name, module)
    report = Report()
    benchmarks.compare_layer(recorder, report, synthetic.ranked_taxonomy(50), 16, 8, torch.bfloat16, True)
    table = "\n".join(report.lines())
    for measure in (
        "time over Liger-Kernel",
        "time over Linear and cross-entropy",
        "chunk_size=512",
        "peak memory",
    ):
        assert measure in table
