"""The launches of the back end, replayed under the thread, address and alignment sanitizers."""

import functools
import os
import re
import subprocess

import pytest
import torch

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.backends import cuda
from haframe_fast.backends.cuda import plan as cuda_plan
from tests.contract.cases import Case
from tests.contract.test_shards import sharded
from tests.cuda import host
from tests.cuda.variants import VARIANTS, use_variant

pytestmark = pytest.mark.slow

THREAD, ADDRESS = "thread", "address,alignment,bounds,shift"


@pytest.fixture
def recording(emulator, tmp_path, monkeypatch):
    monkeypatch.setattr(cuda_plan, "HELPER_THREADS", 64)  # the thread sanitizer takes long to start a thread
    with (tmp_path / "launches").open("wb", buffering=0) as emulator.recording:
        yield tmp_path / "launches"


def replay(build_folder, sanitizer, recording, *barrier):
    command = [host.build(build_folder, sanitizer), recording, *map(str, barrier)]
    options = {
        "TSAN_OPTIONS": "halt_on_error=1 symbolize=0 atexit_sleep_ms=0",
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | options)
    if "unexpected memory mapping" in result.stderr:
        pytest.skip("this thread sanitizer does not support the kernel's address space randomisation")
    return result


def exercise(variant, dtype, rows, offset=1):
    """Every path of the kernels, with wide and narrow levels and rows that are not aligned."""
    # The deeper tree gives a tile more pieces than a warp has lanes.
    classes, depth_bias = 602, 0.95 if variant == "streamed" else 0.5
    frame = hf.build_frame(synthetic.ragged_taxonomy(classes, depth_bias=depth_bias), gamma=2.0)
    features = torch.randn(rows * classes + offset).to(dtype)[offset:].view(rows, classes)
    features[0] *= 60  # large logits
    labels, weight = torch.randint(classes, (rows,)), torch.rand(classes)
    labels[1] = -100
    x = features.requires_grad_()
    hf.fixed_frame_loss(x, labels, frame, backend="cuda", details=True).loss.backward(torch.tensor(2.0))
    hf.fixed_frame_loss(x, labels, frame, weight=weight, backend="cuda").backward()
    hf.fixed_frame_loss(x.detach(), labels, frame, reduction="none", backend="cuda", details=True)
    soft = {"weight": weight, "label_smoothing": 0.1, "backend": "cuda"}
    hf.fixed_frame_loss(x[:2], torch.rand(2, classes), frame, **soft).backward()
    frame(x, backend="cuda").backward(torch.randn_like(x))
    ancestors = classes + torch.randint(len(frame.tables.ancestor_spans), (rows,))
    hf.fixed_frame_loss(x, ancestors, frame, partial_labels=True, backend="cuda").backward()
    if variant == "streamed" and dtype != torch.float16:
        for target in (labels[:2], torch.rand(2, classes)):
            sharded(Case("cuda", "tree"), frame, 2, features[:2].detach(), target)


@pytest.mark.parametrize("dtype", list(cuda.TYPE_NAMES), ids=cuda.TYPE_NAMES.get)
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("sanitizer", [THREAD, ADDRESS], ids=["thread", "address"])
def test_clean(emulator, recording, build_folder, monkeypatch, sanitizer, variant, dtype):
    use_variant(variant, monkeypatch, tile_classes=250)
    emulator.limits = emulator.limits._replace(blocks=1, threads=64)
    monkeypatch.setattr(cuda, "LABELS_PER_THREAD", 0 if dtype == torch.float16 else 32)
    rows = 3 if (sanitizer, variant) == (THREAD, "streamed") else 9
    exercise(variant, dtype, rows, offset=dtype != torch.bfloat16)
    result = replay(build_folder, sanitizer, recording)
    assert (result.returncode, result.stdout) == (0, f"{len(emulator.launched)} launches\n"), result.stderr


def barriers():
    for path in sorted(host.KERNELS.glob("*.cuh")):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if re.search(r"__sync(threads|warp)\(\);", line):
                yield path.name, number


def test_the_loss_of_any_one_barrier_is_caught(emulator, recording, build_folder, monkeypatch):
    """So the harness sees races, and the recorded launches reach every barrier."""
    for variant in ("one_row", "streamed"):
        use_variant(variant, monkeypatch, tile_classes=250)
        emulator.limits = emulator.limits._replace(blocks=1, threads=64)
        monkeypatch.setattr(cuda, "prepare_tree", functools.partial(cuda.prepare_tree))  # a new layout
        exercise(variant, torch.float32, rows=3)
    use_variant("streamed", monkeypatch, tile_classes=12)  # so that a level of the top has several nodes
    frame = hf.build_frame(synthetic.ranked_taxonomy(200), gamma=2.0)
    hf.fixed_frame_loss(torch.randn(1, 200, requires_grad=True), torch.tensor([3]), frame, backend="cuda")
    assert replay(build_folder, THREAD, recording).returncode == 0
    found = list(barriers())
    assert len(found) > 10
    reports = {site: replay(build_folder, THREAD, recording, *site).stderr for site in found}
    # A thread that reads a header before it is written can crash before the race shows.
    assert [site for site in found if not re.search("Sanitizer: (data race|SEGV)", reports[site])] == []


@pytest.mark.parametrize("fault", ["shared", "global"])
def test_an_access_out_of_bounds_is_caught(emulator, recording, build_folder, monkeypatch, fault):
    frame = hf.build_frame(synthetic.ragged_taxonomy(64), gamma=2.0)
    emulator.paused, launch = True, emulator.launch
    features = torch.randn(2, 64 if fault == "shared" else 60)
    if fault == "shared":
        monkeypatch.setattr(emulator, "launch", lambda *call: launch(*call[:3], call[3] - 16, call[4]))
    cuda.tree_product(cuda.prepare_tree(frame.tables, features.device), features, False)
    assert "heap-buffer-overflow" in replay(build_folder, ADDRESS, recording).stderr


@pytest.mark.parametrize("label", [-1, 64, 2**32 + 5])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("variant", ["four_rows", "streamed"])
def test_a_bad_label_trips_an_assertion(
    emulator, recording, build_folder, monkeypatch, variant, smoothing, label
):
    use_variant(variant, monkeypatch)
    frame = hf.build_frame(synthetic.ragged_taxonomy(64), gamma=2.0)
    emulator.paused = True
    options = {"weight": torch.rand(64), "label_smoothing": smoothing, "backend": "cuda"}
    hf.fixed_frame_loss(torch.randn(2, 64, requires_grad=True), torch.tensor([3, label]), frame, **options)
    error = replay(build_folder, ADDRESS, recording).stderr
    assert "label_is_in_range_or_ignored" in error
    assert "Sanitizer" not in error
