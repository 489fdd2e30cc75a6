"""Ranks with different frames, in two processes: an error, with no call from the user and no collective."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import haframe_fast as hf
from tests.distributed.launch import launch
from tests.layer.layers import CLASSES, PATHS, WIDTH, frame_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("layer-ranks")]
HIDDEN, LABELS = torch.ones(3, WIDTH), torch.arange(3)


def outcome(model, *inputs, train=True):
    try:
        result = model(*inputs)
        if train:
            result.sum().backward()
    except Exception as error:
        return str(error)
    return "runs"


def scenarios(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def layer(frame):
        torch.manual_seed(0)  # so only their order tells the models apart
        return hf.FrameLinear(WIDTH, frame)

    def wrapped(frame, **options):
        return DistributedDataParallel(layer(frame), **options)

    def sharded(frame):
        return fully_shard(layer(frame), mesh=init_device_mesh("cpu", (2,)))

    head = DistributedDataParallel(nn.Sequential(nn.Linear(WIDTH, CLASSES), frame_of(seed=rank)))
    rounded = frame_of(method="eigen")
    rounded._record.vectors[0, 0] += 1e-7 * rank
    results = {
        "seed": outcome(wrapped(frame_of(seed=rank)), HIDDEN, LABELS),
        "order": outcome(wrapped(frame_of(PATHS[::-1] if rank else PATHS)), HIDDEN),
        "no buffers": outcome(wrapped(frame_of(gamma=2.0 + rank), broadcast_buffers=False), HIDDEN, LABELS),
        "dense": outcome(wrapped(frame_of(method="eigen", seed=rank)), HIDDEN, LABELS),
        "bare frame": outcome(head, HIDDEN),
        "compiled": outcome(torch.compile(wrapped(frame_of(seed=rank)), backend="eager"), HIDDEN, LABELS),
        "fsdp": outcome(sharded(frame_of(seed=rank)), HIDDEN, LABELS, train=False),
        "equal": outcome(wrapped(frame_of(seed=5)), HIDDEN, LABELS),
        "equal under fsdp": outcome(sharded(frame_of(seed=6)), HIDDEN, LABELS),
        "rounding": outcome(DistributedDataParallel(layer(rounded)), HIDDEN, LABELS),
        "apart": outcome(layer(frame_of(seed=rank)), HIDDEN, LABELS),
    }

    def outside(loss, last=None):
        body = DistributedDataParallel(nn.Linear(WIDTH, CLASSES))
        return outcome(lambda: loss((last or nn.Identity())(body(HIDDEN)).double(), LABELS))

    results["loss outside"] = outside(hf.FixedFrameLoss(frame_of(seed=rank)))
    results["function outside"] = outside(partial(hf.fixed_frame_loss, frame=frame_of(seed=rank)))
    results["frame outside"] = outside(lambda features, _: frame_of(seed=rank)(features))
    results["equal outside"] = outside(hf.FixedFrameLoss(frame_of(seed=8)))
    results["own heads"] = outside(hf.FixedFrameLoss(frame_of(seed=rank)), nn.Linear(CLASSES, CLASSES))
    model = wrapped(frame_of(seed=7))
    if rank == 0:
        with torch.no_grad():
            model(HIDDEN)
    results["one rank validates first"] = outcome(model, HIDDEN, LABELS)
    split = sharded(frame_of())
    results["sharded weight"] = tuple(split.weight.shape), outcome(lambda: split.weight.sum())
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launch(scenarios, 2, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", ["seed", "order", "no buffers", "dense", "bare frame", "compiled", "fsdp"])
def test_different_frames_raise_an_error(ranks, name):
    assert any("the ranks train one model with different frames" in each[name] for each in ranks)


@pytest.mark.parametrize("name", ["loss outside", "function outside", "frame outside"])
def test_different_frames_on_a_wrapped_models_output_raise_an_error(ranks, name):
    assert all("the ranks train one model with different frames" in each[name] for each in ranks)


@pytest.mark.parametrize(
    "name",
    [
        "equal",
        "equal under fsdp",
        "rounding",
        "apart",
        "one rank validates first",
        "equal outside",
        "own heads",
    ],
)
def test_all_else_runs(ranks, name):
    assert [each[name] for each in ranks] == ["runs", "runs"]


def test_a_sharded_weight_gives_its_shape_and_refuses_its_values(ranks):
    shape, error = ranks[0]["sharded weight"]
    assert shape == (CLASSES, WIDTH) and "to_linear()" in error
