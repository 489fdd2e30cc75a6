"""The blocks and launch plans of a GPU. In the interpreter, every memory access is watched too."""

import pytest
import torch
import torch.nn.functional as F

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.backends import triton as backend
from haframe_fast.interface.backend import Call, LossOptions
from tests.contract.cases import GPU, Case
from tests.contract.test_shards import sharded
from tests.support import (
    assert_same_results,
    assert_within_contract,
    compare_products_with_reference,
    compare_with_reference,
)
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
        first = ["find_pivots", "tree_loss_kernel", "tree_product_kernel"] if soft else ["tree_loss_kernel"]
        assert watch.launches == [*first, "reduce_rows", "scale_rows"]
    compare_products_with_reference("triton", frame, features[:2])


@pytest.mark.parametrize(
    ("dtype", "soft"), [KINDS[0], pytest.param(torch.float16, True, marks=pytest.mark.slow)]
)
def test_rows_in_tiles(watch, small_tiles, dtype, soft):
    frame = hf.build_frame(synthetic.ragged_taxonomy(300, depth_bias=0.9), gamma=3.0, device=GPU)
    features, target = batch(frame, 2, dtype, soft)
    compare_with_reference("triton", frame, features, target, reduction="none", **all_options(300))
    if watch:
        assert watch.launches[soft:] == 6 * ["tree_loss_kernel"] + 3 * ["tree_product_kernel"] + [
            "scale_rows"
        ]
    compare_products_with_reference("triton", frame, features)


def test_groups_of_rows_in_tiles_without_a_gradient(watch, small_tiles):
    frame = tree_frame(257)
    features, target = batch(frame, 5)
    target[1], target[2:] = -100, 257 + torch.tensor([0, 1, 9])
    actual, expected = (
        hf.fixed_frame_loss(features, target, frame, partial_labels=True, backend=name)
        for name in ("triton", "reference")
    )
    assert_within_contract(actual, expected, torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("runs", [2, 3], ids=["in-tiles", "whole"])
def test_shards(watch, small_tiles, runs):
    frame = hf.build_frame(synthetic.ragged_taxonomy(600, depth_bias=0.7), gamma=3.0)
    features, target = torch.randn(4, 600), torch.tensor([3, 599, 602, 700])
    actual, expected = (
        sharded(Case(name, "tree", GPU), frame, runs, features, target, smoothing=0.1)
        for name in ("triton", "reference")
    )
    for pair in zip(actual, expected):
        assert_within_contract(*pair, torch.float32)


@pytest.mark.parametrize(("classes", "stride"), [(37, 40), (1032, 1040)])
def test_padded_rows(watch, classes, stride):
    frame, options = tree_frame(classes), LossOptions(reduction="sum", need_grad=True, need_logits=True)
    features, target = batch(frame, 3)
    padded, out = F.pad(features, (0, stride - classes)), torch.full((3, stride), 7.0, device=GPU)
    layout = backend.prepare_tree(frame.tables, features.device)
    call = Call(
        frame.tables, target, None, torch.tensor([0.4, 0.6], dtype=torch.float64, device=GPU), options
    )
    expected = backend.tree_loss(layout, features, call)
    actual = backend.tree_loss(layout, padded[:, :classes], call, out[:, :classes])
    assert_same_results(
        (actual.loss, out[:, :classes], actual.logits), (expected.loss, expected.grad, expected.logits), 0
    )
    assert (out[:, classes:] == 7).all()


@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
def test_negative_class_weights_give_a_negative_loss(soft):
    frame = tree_frame(20)
    features, target = batch(frame, 4, soft=soft)
    weight = -0.5 - torch.rand(20, device=GPU)
    compare_with_reference(
        "triton", frame, features, target, weight=weight, label_smoothing=0.1, reduction="none"
    )


@interpreter_only
def test_the_watch_catches_a_missing_barrier(monkeypatch):
    watching, frame = start_watch(monkeypatch, barriers=False), tree_frame(40)
    frame(torch.randn(1, 40), backend="triton")
    assert watching.faults == {"a barrier is missing"}


@interpreter_only
def test_the_watch_catches_tiles_that_do_not_wait_for_each_other(monkeypatch, small_tiles):
    from haframe_fast.kernels import steps, tree_product

    def without_the_join(*given):
        return [(grid, launch) for grid, launch in steps.plan_launches(*given) if launch.first_step != 1]

    monkeypatch.setattr(tree_product, "plan_launches", without_the_join)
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
        expected = ["find_pivots", "dense_loss_kernel"] if soft else ["dense_loss_kernel"]
        if dim <= 128 and not soft:  # the kernel takes the whole batch
            expected.append("reduce_rows")
        assert watch.launches == [*expected, "scale_rows"]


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
