import math

import pytest
import torch
from hypothesis import given

import haframe_fast as hf
from haframe_fast import metrics, synthetic
from tests.classifier.trees import NO_TREE, node_paths, ragged_trees, small_tree


def test_a_worked_example():
    tree = small_tree()
    target = torch.tensor([0, 0, 0, 1])  # cat, cat, cat, fern
    predicted = torch.tensor([0, 3, 2, 4])  # cat, dog, owl, fish: at distances 0, 1, 2, 3
    assert metrics.summary(predicted, target, tree, ks=[1]) == {
        "top1": 0.25,
        "severity": 2,
        "distance@1": 1.5,
    }
    assert metrics.level_accuracy(predicted, target, tree) == [0.75, 0.5, 0.25]


@given(ragged_trees)
def test_metrics_equal_their_dense_definitions(tree):
    count = tree.num_classes
    target = torch.randint(count, (40,))
    scores = torch.randn(40, count) + 2 * torch.eye(count)[target]
    order = scores.argsort(1, descending=True)
    distances = tree.distance_matrix()[target].gather(1, order)
    for predictions in (scores, order):
        for k in (1, 2, count):
            assert metrics.top_k_accuracy(predictions, target, k) == (distances[:, :k] == 0).sum().item() / 40
            assert metrics.distance_at_k(predictions, target, tree, k) == pytest.approx(
                distances[:, :k].mean()
            )
    wrong = distances[:, 0][distances[:, 0] > 0]
    assert metrics.mistake_severity(scores, target, tree) == pytest.approx(wrong.mean() if len(wrong) else 0)
    paths = node_paths(tree)
    assert metrics.level_accuracy(scores, target, tree) == [
        sum(paths[a][: level + 1] == paths[b][: level + 1] for a, b in zip(order[:, 0], target)) / 40
        for level in range(1, max(map(len, paths)))
    ]


def test_k_is_clamped_and_no_mistakes_have_severity_zero():
    tree, scores, target = small_tree(), torch.eye(5), torch.arange(5)
    assert metrics.top_k_accuracy(-scores, target, 99) == 1
    assert metrics.distance_at_k(scores, target, tree, 99) == pytest.approx(tree.distance_matrix().mean())
    assert metrics.mistake_severity(scores, target, tree) == 0


def test_ignored_rows_and_leading_dimensions():
    tree, scores, target = small_tree(), torch.randn(4, 6, 5), torch.randint(5, (4, 6))
    target[:, 4:] = -1
    expected = metrics.summary(scores[:, :4].flatten(0, 1), target[:, :4].flatten(), tree)
    assert metrics.summary(scores, target, tree, ignore_index=-1) == expected


@pytest.mark.parametrize("target", [[], [-100]])
def test_no_rows_give_nan(target):
    scores, target = torch.zeros(len(target), 5), torch.tensor(target, dtype=torch.int64)
    values = [*metrics.summary(scores, target, small_tree()).values()]
    assert all(map(math.isnan, values + metrics.level_accuracy(scores, target, small_tree())))


def test_distances_that_no_tree_gives():
    taxonomy, predicted, target = (
        hf.Taxonomy.from_distances(NO_TREE),
        torch.tensor([1, 2]),
        torch.tensor([2, 2]),
    )
    assert metrics.mistake_severity(predicted, target, taxonomy) == 1.5
    with pytest.raises(hf.TaxonomyError):
        metrics.level_accuracy(predicted, target, taxonomy)


def test_100_000_classes():
    tree, scores, target = synthetic.ranked_taxonomy(100_000), torch.randn(4, 100_000), torch.arange(4)
    expected = tree.distance_matrix(target).gather(1, scores.topk(20).indices).mean()
    assert metrics.summary(scores, target, tree)["distance@20"] == pytest.approx(expected)
    assert metrics.level_accuracy(target, target, tree) == [1] * 7


@pytest.mark.parametrize(
    ("predictions", "target", "k", "error", "message"),
    [
        (torch.zeros(2, 4), torch.tensor([0, 1]), 1, ValueError, r"\(\.\.\., 5\), got \(2, 4\)"),
        (torch.zeros(3, 5), torch.tensor([0, 1]), 1, ValueError, r"target of shape \(2,\)"),
        (torch.zeros(2, 5), torch.tensor([0, 5]), 1, IndexError, "label 5"),
        (torch.tensor([0, -1]), torch.tensor([0, 1]), 1, IndexError, "label -1"),
        (torch.zeros(2, 5), torch.zeros(2), 1, TypeError, "integer labels"),
        (torch.zeros(2, 5), torch.tensor([0, 1]), 0, ValueError, "k of at least 1"),
        (torch.tensor([0, 1]), torch.tensor([0, 1]), 3, ValueError, "at least 3 ranked labels"),
        ([0, 1], torch.tensor([0, 1]), 1, TypeError, "got list"),
    ],
)
def test_bad_input_is_named(predictions, target, k, error, message):
    with pytest.raises(error, match=message):
        metrics.distance_at_k(predictions, target, small_tree(), k)


@pytest.mark.parametrize("call", ["update", "forward"])
def test_a_torchmetrics_collection_accumulates_like_the_functions(call):
    torchmetrics = pytest.importorskip("torchmetrics")
    from haframe_fast import torchmetrics as classes

    tree, flat = small_tree(), synthetic.flat_taxonomy(5)
    collection = torchmetrics.MetricCollection(
        {
            "top1": classes.TopKAccuracy(),
            "top3": classes.TopKAccuracy(3),
            "severity": classes.MistakeSeverity(tree),
            "flat": classes.MistakeSeverity(flat),
            "distance@1": classes.DistanceAtK(tree),
            "distance@20": classes.DistanceAtK(tree, 20),
            "levels": classes.LevelAccuracy(tree),
        }
    )
    scores, target = torch.randn(50, 5), torch.randint(5, (50,))
    scores[0, target[0]] = 9  # after this batch several states are equal, and they must not be merged
    target[7] = -100
    for _ in range(2):
        collection.reset()
        for part in zip(scores.split([1, 19, 30]), target.split([1, 19, 30])):
            getattr(collection, call)(*part)
    values = {name: value.tolist() for name, value in collection.compute().items()}
    assert values.pop("levels") == metrics.level_accuracy(scores, target, tree)
    expected = metrics.summary(scores, target, tree, ks=(1, 20))
    assert values == pytest.approx({**expected, "top3": metrics.top_k_accuracy(scores, target, 3), "flat": 1})
