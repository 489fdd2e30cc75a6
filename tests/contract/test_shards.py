"""Each back end's shard passes, joined in one process, compared with the definition.

A module that imports these tests gives them its own `case` fixture.
"""

import pytest
import torch

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast._core.tensors import sum_type
from haframe_fast.distributed import top
from haframe_fast.distributed.shard import Shard, Steps, split_positions
from haframe_fast.distributed.trial import sharded_in_one_process
from haframe_fast.interface.backend import Call, LossOptions
from tests.contract.test_ancestors import ancestor_loss, label_weights
from tests.support import assert_within_contract, dense_loss, loss_and_grad, relative_error

TREES = {
    "ragged": lambda: synthetic.ragged_taxonomy(37, seed=37),
    "deep": lambda: synthetic.chain_taxonomy(40),
    "ranked": lambda: synthetic.ranked_taxonomy(300),
    "flat": lambda: hf.Taxonomy.from_paths([["all", str(number)] for number in range(5)]),
}


@pytest.fixture(autouse=True)
def _tree_frames_only(case):
    if case.kind != "tree":
        pytest.skip("only a tree frame is sharded")


def frame_and_vectors(tree):
    frame = hf.build_frame(TREES[tree](), gamma=2.0)
    return frame, frame(torch.eye(frame.dim, dtype=torch.float64), backend="reference").T


def sharded(case, frame, ranks, features, target, weight=None, smoothing=0.0, upstream=None):
    """Each row's loss at alpha 0.4, and the gradient."""
    features, dtype = features.to(case.device), sum_type(features.dtype)
    target = target.to(case.device, dtype if target.is_floating_point() else None)
    weight = None if weight is None else weight.to(case.device, dtype)
    term_weights = torch.tensor([0.4, 0.6], dtype=torch.float64, device=case.device)
    options = LossOptions(label_smoothing=smoothing, backend=case.backend)
    loss, grad = sharded_in_one_process(
        features, Call(frame.tables, target, weight, term_weights, options), ranks
    )
    return loss.float(), grad if upstream is None else grad * upstream.to(grad)[:, None]


@pytest.mark.parametrize("options", [False, True], ids=["plain", "options"])
@pytest.mark.parametrize(
    ("tree", "ranks"), [("ragged", 1), ("ragged", 3), ("deep", 2), ("ranked", 2), ("flat", 4)]
)
def test_shards_with_labels_of_every_kind(case, tree, ranks, options):
    frame, vectors = frame_and_vectors(tree)
    inner = len(frame.tables.ancestor_spans)
    target = torch.cat(
        [torch.randint(frame.dim, (5,)), frame.dim + torch.randperm(inner)[:9], torch.tensor([-100])]
    )
    features, upstream = 2 * torch.randn(len(target), frame.dim), torch.rand(len(target))
    features[1] = 0
    weight = label_weights(frame, torch.rand(frame.dim) + 0.2) if options else None
    smoothing = 0.2 * options
    exact = loss_and_grad(
        lambda x: ancestor_loss(x, target, frame, vectors, weight, smoothing), features.double(), upstream
    )
    features[-1] = torch.nan
    for actual, expected in zip(
        sharded(case, frame, ranks, features, target, weight, smoothing, upstream), exact
    ):
        assert_within_contract(actual, expected, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
def test_shards_in_each_type(case, soft, dtype):
    case.require(dtype)
    frame, vectors = frame_and_vectors("ragged")
    features, weight = torch.randn(11, 37).to(dtype), torch.linspace(0.2, 2, 37, dtype=torch.float64)
    target = (3 * torch.randn(11, 37)).softmax(1) if soft else torch.randint(37, (11,))
    options = {"weight": weight, "label_smoothing": 0.1, "reduction": "none"}
    exact = loss_and_grad(lambda x: dense_loss(x, target, vectors, **options), features.double())
    loss, grad = sharded(case, frame, 2, features, target, weight, 0.1)
    assert grad.dtype == dtype
    assert_within_contract(loss, exact[0], torch.float32)
    assert_within_contract(grad, exact[1], dtype)


@pytest.mark.parametrize("scale", [1e-6, 1e4])
def test_shards_at_extreme_norms(case, scale):
    frame, vectors = frame_and_vectors("ragged")
    features, target = scale * torch.randn(6, 37) / 6, torch.randint(37, (6,))
    exact = loss_and_grad(lambda x: dense_loss(x, target, vectors, reduction="none"), features.double())
    loss, grad = sharded(case, frame, 3, features, target)
    assert_within_contract(loss, exact[0], torch.float32)
    assert relative_error(grad, exact[1]) < 1e-5


def test_shards_give_log_probabilities(case):
    frame, vectors = frame_and_vectors("ragged")
    features, messages = torch.randn(5, 37, device=case.device), []
    shards = [Shard(frame.tables, split_positions(37, 3), index, features.device) for index in range(3)]
    call = Call(frame.tables, torch.arange(0), None, torch.zeros(2), LossOptions(backend=case.backend))
    steps = [Steps(shard, call) for shard in shards]

    class Sent(Exception):
        pass

    def send(message):
        messages.append(message)
        raise Sent

    runs = [features[:, shard.begin : shard.end].contiguous() for shard in shards]
    for each, run in zip(steps, runs):
        with pytest.raises(Sent):
            each.log_probabilities(run, send)
    expected = (features.cpu().double() @ vectors.T).log_softmax(1)
    for each, run in zip(steps, runs):
        actual = each.log_probabilities(run, lambda _: torch.cat(messages))
        assert_within_contract(actual, expected[:, each.shard.labels.cpu()], torch.float32)


@pytest.mark.parametrize("dense_parts", [0, top.DENSE_PARTS], ids=["jumps", "matrices"])
def test_shards_with_more_parts_than_a_block_holds(case, dense_parts, monkeypatch):
    monkeypatch.setattr(top, "DENSE_PARTS", dense_parts)
    frame = hf.build_frame(synthetic.chain_taxonomy(300), gamma=2.0)
    vectors = frame(torch.eye(frame.dim, dtype=torch.float64), backend="reference").T
    features, target = torch.randn(3, frame.dim), torch.tensor([0, 150, 299])
    assert len(top.Top(frame.tables, split_positions(frame.dim, 2), features.device).sizes) > 128
    exact = loss_and_grad(lambda x: dense_loss(x, target, vectors, reduction="none"), features.double())
    for actual, expected in zip(sharded(case, frame, 2, features, target), exact):
        assert_within_contract(actual, expected, torch.float32)


@pytest.mark.parametrize(("classes", "ranks"), [(2, 1), (2, 2), (3, 2)])
def test_shards_give_each_rows_loss_for_blends_of_few_classes(case, classes, ranks):
    frame = hf.build_frame(synthetic.flat_taxonomy(classes), gamma=2.0)
    vectors = frame(torch.eye(classes, dtype=torch.float64), backend="reference").T
    features, target = 2 * torch.randn(40, classes), torch.randn(40, classes).softmax(1)
    expected = dense_loss(features.double(), target, vectors, reduction="none")
    loss, _ = sharded(case, frame, ranks, features, target)
    torch.testing.assert_close(loss.cpu().double(), expected, rtol=1e-5, atol=1e-6)


def test_shards_near_collapse(case):
    frame, vectors = frame_and_vectors("ranked")
    target = torch.randint(300, (8,))
    features = (100 * (vectors[target] + 1e-4 * torch.randn(8, 300))).float()
    exact, eager = (
        loss_and_grad(lambda x: dense_loss(x, target, vectors.to(x), reduction="none"), features.to(dtype))
        for dtype in (torch.float64, torch.float32)
    )
    loss, grad = sharded(case, frame, 3, features, target)
    assert (loss.cpu() - exact[0]).abs().max() <= max(1e-7, 2 * (eager[0] - exact[0]).abs().max())
    assert relative_error(grad, exact[1]) <= max(1e-5, 2 * relative_error(eager[1], exact[1]))


def test_shards_with_negative_class_weights(case):
    frame, vectors = frame_and_vectors("ragged")
    features, target, weight = torch.randn(8, 37), torch.arange(0, 37, 5), torch.linspace(-2, 1, 37)
    options = {"weight": weight.double(), "label_smoothing": 0.2, "reduction": "none"}
    expected = dense_loss(features.double(), target, vectors, **options)
    assert expected.min() < -1
    assert_within_contract(sharded(case, frame, 2, features, target, weight, 0.2)[0], expected, torch.float32)
