"""Fake tensors, subclasses, export and the lifetime of tables: what stands between a call and a launch."""

import gc
import itertools
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import haframe_fast as hf
from haframe_fast._core import private, table_cache
from tests.support import assert_same_results, dense_loss, loss_and_grad, relative_error

TAXONOMY = hf.Taxonomy.from_paths([(f"group {label % 3}", label) for label in range(12)])
LABELS, SEEDS = torch.tensor([3, 0, 11]), itertools.count(1000)


def new_frame(method="tree"):
    """Equal frames share their tables, so only a new seed starts with nothing kept."""
    return hf.build_frame(TAXONOMY, gamma=2.0, method=method, seed=next(SEEDS))


@pytest.fixture(params=["tree", "eigen"])
def frame(request):
    return new_frame(request.param)


class Maps(torch.nn.Module):
    def __init__(self, *frames):
        super().__init__()
        self.frames = torch.nn.ModuleList(frames)

    def forward(self, x):
        for frame in self.frames:
            x = frame.transpose(frame.inverse(frame(x).sin()))
        return x


def use_everything(frame, x):
    loss = hf.fixed_frame_loss(x, LABELS, frame, weight=torch.ones(12), partial_labels=True)
    return Maps(frame)(x).sum() + loss + frame.taxonomy.distance_matrix().sum()


def under_fake_mode(frame, x):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        for features in (x, mode.from_tensor(x)):
            assert loss_and_grad(lambda x: use_everything(frame, x), features.clone())[1].shape == x.shape
        assert hf.fixed_frame_loss(x, LABELS, frame).shape == ()


def under_meta_default(frame, x):
    with torch.device("meta"):
        Maps(frame)(x), hf.fixed_frame_loss(x, LABELS, frame), frame.taxonomy.distance(LABELS, LABELS)


FIRST_USES = {
    "fake": under_fake_mode,
    "export": lambda frame, x: torch.export.export(Maps(frame), (x,)),
    "func": lambda frame, x: torch.func.jacrev(Maps(frame))(x),
    "inference": torch.inference_mode()(use_everything),
    "meta": under_meta_default,
}


@pytest.mark.parametrize("first", FIRST_USES)
def test_a_first_use_leaves_only_ordinary_tables_behind(frame, first):
    x = torch.randn(3, 12, dtype=torch.float64)  # a dense frame makes tables for this type on first use
    FIRST_USES[first](frame, x)
    vectors = frame(torch.eye(12, dtype=torch.float64)).T
    assert relative_error(vectors @ vectors.T, frame.similarity()) < 1e-6
    expected = loss_and_grad(lambda x: dense_loss(x, LABELS, vectors), x)
    for backend in ("reference", "auto"):
        criterion = hf.FixedFrameLoss(frame, 0.4, weight=torch.ones(12), partial_labels=True, backend=backend)
        assert_same_results(loss_and_grad(lambda x, loss=criterion: loss(x, LABELS), x), expected)
    assert relative_error(loss_and_grad(lambda x: frame.inverse(frame(x)), x)[0], x) < 1e-9


def test_a_recorded_graph_holds_the_launches(frame):
    def step(x):
        return loss_and_grad(lambda x: hf.fixed_frame_loss(x, LABELS, frame) + frame(x).sin().sum(), x)

    graph, x = make_fx(lambda x: step(x.clone()))(torch.randn(3, 12)), torch.randn(3, 12)
    assert_same_results(graph(x), step(x))


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_tensors_that_wait_for_a_collective(frame, process_group):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor as Waiting

    def step(wrap):
        criterion = hf.FixedFrameLoss(frame, weight=wrap(torch.linspace(1, 2, 12)), reduction="none")
        x = wrap(torch.arange(36.0).view(3, 12).sin())
        return (
            *loss_and_grad(lambda x: criterion(x, wrap(LABELS)), x, wrap(torch.arange(3.0))),
            *loss_and_grad(frame, x, wrap(torch.ones(3, 12))),
            hf.fixed_frame_loss(x + 0, wrap(LABELS), frame),
            hf.fixed_frame_loss(x + 0, LABELS, wrap(frame.vectors())),
        )

    assert_same_results([result + 0 for result in step(Waiting)], step(lambda tensor: tensor))


def test_dtensors_are_refused(process_group):
    from torch.distributed.tensor import DTensor, init_device_mesh

    mesh, frame, x = init_device_mesh("cpu", (1,)), new_frame(), torch.randn(3, 12)
    for call in (
        lambda: frame(DTensor.from_local(x, mesh)),
        lambda: hf.fixed_frame_loss(DTensor.from_local(x, mesh).requires_grad_(), LABELS, frame),
        lambda: hf.fixed_frame_loss(x, DTensor.from_local(LABELS, mesh), frame),
    ):
        with pytest.raises(TypeError, match="DTensor.*to_local"):
            call()


def test_a_subclass_with_memory_of_its_own(frame):
    class Tagged(torch.Tensor):
        pass

    def step(x):
        return hf.fixed_frame_loss(x, LABELS, frame) + frame(x).sin().sum()

    x = torch.randn(3, 12)
    assert_same_results(loss_and_grad(lambda x: step(x.as_subclass(Tagged)), x), loss_and_grad(step, x))


def test_upstream_zeros_that_have_no_memory(frame):
    def step(x):  # the backward of `sgn` gives such zeros
        return hf.fixed_frame_loss(x, LABELS, frame, reduction="none").sgn().sum() + frame(x).sgn().sum()

    assert not loss_and_grad(step, torch.randn(3, 12))[1].any()


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("rows", [4, pytest.param(3, marks=pytest.mark.slow)], ids=["fixed", "dynamic"])
def test_exported_frames_hold_only_plain_operators(strict, rows):
    maps, x = Maps(new_frame(), new_frame(), new_frame("eigen")), torch.randn(4, 12)
    shapes = None if rows == len(x) else ({0: torch.export.Dim("rows")},)
    program = torch.export.export(maps, (x,), dynamic_shapes=shapes, strict=strict)
    assert not any("haframe_fast" in str(node.target) for node in program.graph.nodes)
    assert relative_error(program.module()(x[:rows]), maps(x[:rows])) < 1e-5


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("how", ["export", "strict", "trace"])
def test_the_loss_refuses_export(frame, how):
    criterion, batch = hf.FixedFrameLoss(frame), (torch.randn(3, 12), LABELS)
    with pytest.raises(RuntimeError, match="cannot be exported.*frame\\(x\\)"):
        if how == "trace":
            torch.jit.trace(criterion, batch)
        else:
            torch.export.export(criterion, batch, strict=how == "strict")


def test_a_compiled_inverse_follows_a_loaded_frame(frame):
    inverse, x = torch.compile(frame.inverse, fullgraph=True, backend="eager"), torch.randn(3, 12)
    assert relative_error(inverse(frame(x)), x) < 1e-5
    frame.load_state_dict(new_frame(frame.method).state_dict())
    assert relative_error(inverse(frame(x)), x) < 1e-5


@pytest.mark.parametrize("compiled", [False, True])
def test_tree_tables_outlive_their_frame_only_for_a_graph(compiled):
    criterion = hf.FixedFrameLoss(new_frame())
    tables = weakref.ref(criterion.frame.tables)
    (torch.compile(criterion, backend="eager") if compiled else criterion)(torch.randn(3, 12), LABELS)
    del criterion
    torch._dynamo.reset()
    gc.collect()
    assert (tables() is not None) == compiled


def test_a_cast_that_changes_no_table_keeps_them():
    frame = new_frame("eigen")
    tables = frame.tables
    assert frame.bfloat16().tables is frame.float().tables is tables


@pytest.mark.parametrize("method", ["tree", "eigen"])
@pytest.mark.parametrize("capturing", [False, True])
def test_gpu_tables_outlive_other_streams_and_captured_graphs(method, capturing, monkeypatch):
    """With a stand-in for CUDA's streams, on tensors that pass for a GPU's."""
    recorded, stream = [], SimpleNamespace(synchronize=lambda: None, handle=0, capturing=False)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda self, _: recorded.append(weakref.ref(self)))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: stream.capturing)
    monkeypatch.setattr(private, "current_stream", lambda index: stream.handle)
    monkeypatch.setattr(table_cache, "_read_by_graphs", {})
    criterion, x = hf.FixedFrameLoss(new_frame(method), backend="reference"), torch.randn(3, 12)
    criterion(x, LABELS)
    recorded.clear()
    criterion(x, LABELS)
    assert not recorded
    stream.handle = 1
    criterion(x, LABELS)
    tables = recorded.copy()
    assert len(tables) > 2
    stream.capturing = capturing
    criterion(x, LABELS)
    if capturing:
        with pytest.raises(hf.FrameError, match="load before the capture"):
            criterion.frame.load_state_dict(new_frame(method).state_dict())
    del criterion
    gc.collect()
    assert {tensor() is not None for tensor in tables} == {capturing}
