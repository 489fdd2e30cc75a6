"""The blocks and launch plans of a GPU. In the interpreter, every memory access is watched too."""

import pytest
import torch

import haframe_fast as hf
from haframe_fast import synthetic
from tests.contract.cases import GPU, Case
from tests.contract.test_shards import sharded
from tests.support import assert_within_contract, compare_products_with_reference, compare_with_reference
from tests.triton_kernels.batches import batch, compare_plain_loss

pytestmark = pytest.mark.usefixtures("gpu_blocks")
interpreter_only = pytest.mark.skipif(GPU == "cuda", reason="watches the interpreter")
KINDS = [
    pytest.param(torch.float32, False, id="float32-labels"),
    pytest.param(torch.float16, True, id="float16-probabilities"),
]


def start_watch(monkeypatch, **options):
    from tests.triton_kernels.memory_watch import MemoryWatch

    return MemoryWatch(monkeypatch, **options)


@pytest.fixture
def watch(monkeypatch):
    if GPU == "cuda":
        yield None
        return
    watching = start_watch(monkeypatch)
    yield watching
    assert watching.launches
    assert not watching.faults


def tree_frame(classes):
    return hf.build_frame(synthetic.ranked_taxonomy(classes), gamma=3.0, device=GPU)


def all_options(classes):
    return {"weight": torch.rand(classes, device=GPU) + 0.5, "label_smoothing": 0.1}


@pytest.mark.parametrize(("dtype", "soft"), KINDS)
@pytest.mark.parametrize("classes", [72, pytest.param(2100, marks=pytest.mark.slow)])
def test_whole_rows(watch, classes, dtype, soft):
    frame = tree_frame(classes)
    features, target = batch(frame, 9, dtype, soft)  # the interpreter's two programs take three blocks
    if soft:
        compare_with_reference("triton", frame, features[:5], target[:5], **all_options(classes))
    else:
        compare_plain_loss("triton", frame, features, target)
    if watch:
        assert watch.launches[soft:] == ["tree_loss_kernel", "reduce_rows", "scale_rows"]
    compare_products_with_reference("triton", frame, features[:2])


@pytest.mark.parametrize(
    ("dtype", "soft"), [KINDS[0], pytest.param(torch.float16, True, marks=pytest.mark.slow)]
)
def test_rows_in_sections(watch, small_sections, dtype, soft):
    frame = hf.build_frame(synthetic.ragged_taxonomy(300, depth_bias=0.9), gamma=3.0, device=GPU)
    features, target = batch(frame, 2, dtype, soft)
    compare_with_reference("triton", frame, features, target, reduction="none", **all_options(300))
    if watch:
        assert watch.launches[soft:] == 6 * ["tree_loss_kernel"] + ["scale_rows"]
    compare_products_with_reference("triton", frame, features)


def test_groups_of_rows_in_sections_without_a_gradient(watch, small_sections):
    frame = tree_frame(257)
    features, target = batch(frame, 5)
    target[1], target[2:] = -100, 257 + torch.tensor([0, 1, 9])
    actual, expected = (
        hf.fixed_frame_loss(features, target, frame, partial_labels=True, backend=name)
        for name in ("triton", "reference")
    )
    assert_within_contract(actual, expected, torch.float32)


@pytest.mark.slow
def test_shards_in_sections(watch, small_sections):
    frame = hf.build_frame(synthetic.ragged_taxonomy(600, depth_bias=0.7), gamma=3.0)
    features, target = torch.randn(4, 600), torch.tensor([3, 599, 602, 700])
    actual, expected = (
        sharded(Case(name, "tree", GPU), frame, 2, features, target, smoothing=0.1)
        for name in ("triton", "reference")
    )
    for pair in zip(actual, expected):
        assert_within_contract(*pair, torch.float32)


@interpreter_only
def test_the_watch_catches_a_missing_barrier(monkeypatch):
    watching, frame = start_watch(monkeypatch, barriers=False), tree_frame(40)
    frame(torch.randn(1, 40), backend="triton")
    assert watching.faults == {"a barrier is missing"}


@interpreter_only
def test_the_watch_catches_sections_that_do_not_wait_for_each_other(monkeypatch, small_sections):
    from haframe_fast.kernels import sweeps, tree_product

    monkeypatch.setattr(
        tree_product, "plan_launches", lambda *given: sweeps.plan_launches(*given[:-1], [0, 2])
    )
    watching = start_watch(monkeypatch)
    tree_frame(300)(torch.randn(1, 300), backend="triton")
    assert "scratch is read before it is written" in watching.faults


@pytest.mark.parametrize(("dtype", "soft"), KINDS)
@pytest.mark.parametrize(
    ("classes", "dim"), [(70, 128), (140, 129), pytest.param(1030, 1100, marks=pytest.mark.slow)]
)
def test_dense_frames(watch, classes, dim, dtype, soft):
    frame = hf.DenseFrame.from_vectors(torch.randn(classes, dim, device=GPU) / dim**0.5)
    compare_with_reference("triton", frame, *batch(frame, 3, dtype, soft), **all_options(classes))
    if watch:
        assert watch.launches[0] == ("small_loss_kernel" if dim <= 128 and not soft else "row_loss_kernel")


@pytest.mark.parametrize("dim", [20, 130])
def test_a_bare_tensor_as_the_frame(watch, dim):
    vectors = torch.randn(35, dim, device=GPU) / dim**0.5
    compare_with_reference(
        "triton", vectors, *batch(hf.DenseFrame.from_vectors(vectors), 17 if dim == 20 else 2)
    )


def test_a_large_batch_is_counted_once(watch, monkeypatch):
    from haframe_fast.kernels import batch as batches

    monkeypatch.setattr(batches, "MOST_COUNTED_ROWS", 2)
    frame = tree_frame(20)
    features, target = batch(frame, 3)
    target[1] = -100
    compare_with_reference("triton", frame, features, target, **all_options(20))


def test_backward_scales_rows_that_straddle_blocks(watch):
    from haframe_fast.kernels.batch import scale_grad

    grad, scale, upstream = (torch.rand(shape, device=GPU) for shape in ((901, 7), (901,), (901,)))
    expected = grad * (scale * upstream)[:, None]
    assert torch.equal(scale_grad(grad, scale, upstream, False), expected)
    assert scale_grad(grad, scale, upstream, True) is grad
    assert torch.equal(grad, expected)
