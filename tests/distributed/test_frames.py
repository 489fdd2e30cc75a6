"""Two gloo processes against one. They start once, run every scenario, and leave their results in files."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import haframe_fast as hf
from haframe_fast import synthetic
from tests.distributed.launch import launch
from tests.support import relative_error

CLASSES, ROWS, WIDTH = 37, 24, 10
METHODS = ("tree", "eigen")


def taxonomy():
    return synthetic.ragged_taxonomy(CLASSES)


def batch(rank=None):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(ROWS, WIDTH, generator=generator, dtype=torch.float64)
    labels = torch.randint(CLASSES, (ROWS,), generator=generator)
    return (inputs, labels) if rank is None else (inputs.chunk(2)[rank], labels.chunk(2)[rank])


class Model(nn.Module):
    """It holds the loss, and so the frame. In eval mode, BatchNorm does not depend on the split."""

    def __init__(self, method="tree", seed=0):
        super().__init__()
        torch.manual_seed(0)
        self.head = hf.NarrowHead(WIDTH, CLASSES, width=8).double()
        frame = hf.build_frame(taxonomy(), gamma=2, method=method, seed=seed, dtype=torch.float64)
        self.criterion = hf.FixedFrameLoss(frame)
        self.eval()

    def forward(self, inputs, labels):
        return self.criterion(self.head(inputs), labels)


def gradients(model, rank=None):
    model.zero_grad()
    model(*batch(rank)).backward()
    grads = [parameter.grad for parameter in model.parameters()]
    return torch.cat(
        [(grad.full_tensor() if hasattr(grad, "full_tensor") else grad).flatten() for grad in grads]
    )


def scored_rows(rank=None):
    generator = torch.Generator().manual_seed(2)
    labels = torch.randint(CLASSES, (101,), generator=generator)
    values = torch.randn(101, CLASSES, generator=generator) + 2 * torch.eye(CLASSES)[labels]
    rows = slice(None) if rank is None else (slice(None, 30), slice(30, None))[rank]  # unequal shares
    return values[rows], labels[rows]


def error_of(call, *arguments):
    try:
        call(*arguments)
    except ValueError as error:
        return f"{type(error).__name__}: {error}"
    return None


def frames_scenario(rank):
    results = {}
    for method in METHODS:
        model = Model(method, seed=rank)
        frame = model.criterion.frame
        wrapped = DistributedDataParallel(model)
        before = error_of(hf.distributed.check_frame, frame)
        hf.distributed.sync_frame(frame, src=1)
        after = error_of(hf.distributed.check_frame, frame)
        results[method] = {"before": before, "after": after, "grad": gradients(wrapped, rank)}
        results[method]["vectors"] = frame.vectors()
    reordered = hf.Taxonomy.from_edges([("r", "a"), ("r", "b")], classes=list(["ab", "ba"][rank]))
    results["reordered"] = error_of(hf.distributed.sync_frame, hf.build_frame(reordered, gamma=1))
    results["kinds"] = error_of(hf.distributed.sync_frame, Model(METHODS[rank]).criterion.frame)
    results["src"] = error_of(hf.distributed.sync_frame, frame, 2)
    return results


def traffic_scenario(rank):
    """The sizes of all that DDP broadcasts in three training steps."""
    model, sent, broadcast = Model("eigen").train(), [], dist._broadcast_coalesced
    wrapped = DistributedDataParallel(model)

    def spy(group, tensors, *rest):
        sent.extend(tensor.numel() for tensor in tensors)
        broadcast(group, tensors, *rest)

    dist._broadcast_coalesced = spy
    for _ in range(3):
        gradients(wrapped, rank)
    dist._broadcast_coalesced = broadcast
    return sent


def metrics_scenario(rank):
    from haframe_fast import torchmetrics as classes

    tree, results = taxonomy(), []
    for metric in (
        classes.TopKAccuracy(3),
        classes.MistakeSeverity(tree),
        classes.DistanceAtK(tree, 5),
        classes.LevelAccuracy(tree),
    ):
        for part in zip(*(column.split(16) for column in scored_rows(rank))):
            metric.update(*part)
        results.append(metric.compute().tolist())
    return results


def collapse_scenario(rank=None):
    stats = hf.CollapseStats(hf.build_frame(taxonomy(), gamma=2), max_classes=20)
    stats.update(*scored_rows(rank))
    stats.compute(all_ranks=rank is not None)  # must leave the sums as they were
    return stats.compute(all_ranks=rank is not None)


def fsdp_scenario(rank):
    from torch.distributed.checkpoint import state_dict as sd
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh, full = init_device_mesh("cpu", (2,)), sd.StateDictOptions(full_state_dict=True)
    model, other, mixed = Model(), Model(seed=5), Model()
    fully_shard(model.head, mesh=mesh)
    fully_shard(model, mesh=mesh)
    fully_shard(other, mesh=mesh)
    sd.set_model_state_dict(other, sd.get_model_state_dict(model, options=full), options=full)
    for module in mixed.head.float().modules():
        if isinstance(module, nn.BatchNorm1d):  # its weights must keep the type of its statistics
            fully_shard(module, mesh=mesh)
    fully_shard(mixed, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return {
        "grad": gradients(model, rank),
        "restored": gradients(other, rank),
        "mixed": gradients(mixed, rank),
        "mixed_vectors": mixed.criterion.frame.vectors(),
    }


def worker(rank, folder):
    scenarios = (frames_scenario, traffic_scenario, metrics_scenario, collapse_scenario, fsdp_scenario)
    return {scenario.__name__: scenario(rank) for scenario in scenarios}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pytest.importorskip("torchmetrics")
    return launch(worker, 2, tmp_path_factory.mktemp("ranks"))


pytestmark = pytest.mark.xdist_group("frames")


def results(ranks, scenario):
    return [rank[scenario.__name__] for rank in ranks]


@pytest.mark.parametrize("method", METHODS)
def test_ddp_gives_one_process_gradients_once_the_frames_are_synced(ranks, method):
    model = Model(method, seed=1)
    for result in results(ranks, frames_scenario):
        assert "FrameError: ranks 0 and 1 have different frames" in result[method]["before"]
        assert result[method]["after"] is None
        assert relative_error(result[method]["vectors"], model.criterion.frame.vectors()) < 1e-12
        assert relative_error(result[method]["grad"], gradients(model)) < 1e-11


def test_every_rank_refuses_a_sync_that_cannot_be_right(ranks):
    for result in results(ranks, frames_scenario):
        assert "their classes differ" in result["reordered"]
        assert "kind or shape" in result["kinds"]
        assert "one of the ranks [0, 1], got 2" in result["src"]


def test_ddp_broadcasts_only_the_batch_norm_statistics(ranks):
    for sent in results(ranks, traffic_scenario):
        assert sorted(sent) == sorted(3 * [buffer.numel() for buffer in Model().head.buffers()])


def test_metrics_equal_those_of_one_process(ranks):
    scores, labels, tree = *scored_rows(), taxonomy()
    for top3, severity, distance, levels in results(ranks, metrics_scenario):
        assert top3 == pytest.approx(hf.metrics.top_k_accuracy(scores, labels, 3))
        assert severity == pytest.approx(hf.metrics.mistake_severity(scores, labels, tree))
        assert distance == pytest.approx(hf.metrics.distance_at_k(scores, labels, tree, 5))
        assert levels == pytest.approx(hf.metrics.level_accuracy(scores, labels, tree))


def test_collapse_equals_that_of_one_process(ranks):
    assert results(ranks, collapse_scenario) == [pytest.approx(collapse_scenario())] * 2


def test_fsdp_gives_one_process_gradients_and_its_state_dict_holds_the_frame(ranks):
    model = Model()
    for result in results(ranks, fsdp_scenario):
        assert relative_error(result["grad"], gradients(model)) < 1e-11
        assert relative_error(result["restored"], gradients(model)) < 1e-11
        assert relative_error(result["mixed"], gradients(model)) < 0.05  # ten layers in bfloat16
        assert torch.equal(result["mixed_vectors"], model.criterion.frame.vectors())


def test_one_process_needs_no_group():
    frame = hf.build_frame(taxonomy(), gamma=2)
    before = copy.deepcopy(frame)
    hf.distributed.check_frame(frame)
    hf.distributed.sync_frame(frame)
    assert torch.equal(frame.vectors(), before.vectors())
    with pytest.raises(TypeError, match="expected a frame, got FixedFrameLoss"):
        hf.distributed.check_frame(hf.FixedFrameLoss(frame))
