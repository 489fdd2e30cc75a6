import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given

import haframe_fast as hf
from haframe_fast import metrics, prediction, synthetic
from tests.classifier.trees import NO_TREE, node_paths, ragged_trees, small_tree
from tests.support import ROOT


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
    values += overlaps(scores, target, small_tree())
    values += metrics.back_off_curve(scores, target, small_tree(), 2).correctness.tolist()
    assert len(metrics.back_off_curve(scores, target, small_tree()).thresholds) == 0
    assert all(map(math.isnan, values + metrics.level_accuracy(scores, target, small_tree())))


def test_distances_that_no_tree_gives():
    taxonomy, predicted, target = (
        hf.Taxonomy.from_distances(NO_TREE),
        torch.tensor([1, 2]),
        torch.tensor([2, 2]),
    )
    assert metrics.mistake_severity(predicted, target, taxonomy) == 1.5
    with pytest.raises(hf.TaxonomyError, match="no tree gives"):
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
        (np.array(["cat", "dog"]), torch.tensor([0, 1]), 1, TypeError, "taxonomy.encode turns names"),
        (torch.zeros(2, 5, 3, 5), torch.zeros(2, 3, 5).long(), 1, ValueError, "pass class_dim=1"),
        ([0, 1], torch.tensor([0, 1]), 1, TypeError, "got list"),
    ],
)
def test_bad_input_is_named(predictions, target, k, error, message):
    with pytest.raises(error, match=message):
        metrics.distance_at_k(predictions, target, small_tree(), k)


def path_of(tree, label):
    """The node of a label and its ancestors, without the root."""
    nodes = [*tree.tree.class_nodes, *np.flatnonzero(tree.tree.heights > 0)]
    path, node = set(), nodes[label]
    while node:
        path, node = path | {node}, tree.tree.parents[node]
    return path


def overlaps(*arguments, **options):
    scores = metrics.hierarchical_precision, metrics.hierarchical_recall, metrics.hierarchical_f1
    return [score(*arguments, **options) for score in scores]


@given(ragged_trees)
def test_precision_recall_and_f1_equal_their_definition_by_sets(tree):
    predicted, target = torch.randint(tree.tree.num_nodes, (2, 30))
    pairs = [(path_of(tree, a), path_of(tree, b)) for a, b in zip(predicted, target)]
    shared, named, true = np.sum([(len(a & b), len(a), len(b)) for a, b in pairs], axis=0)
    expected = [shared / named, shared / true, 2 * shared / (named + true)]
    assert overlaps(predicted, target, tree) == pytest.approx(expected, rel=1e-12)


def test_a_prediction_is_scored_as_it_is():
    tree, logits = small_tree(), torch.tensor([[0.3, 0.34, 0.06, 0.28, 0.02], [math.nan] * 5]).log()
    target, backed = tree.encode(["cat", "fern"]), prediction.back_off(logits, tree, 0.5)  # mammal, nothing
    assert overlaps(backed, target, tree) == pytest.approx([1, 2 / 4, 4 / 6])
    assert overlaps(prediction.back_off(logits, tree, 1), target, tree) == [0, 0, 0]
    assert metrics.top_k_accuracy(prediction.rerank(logits[:1], tree, 2), target[:1]) == 1
    with pytest.raises(IndexError, match="give the Prediction itself"):
        metrics.hierarchical_f1(backed.labels, target, tree)
    with pytest.raises(IndexError, match="label 9 .* 0 to 8"):
        metrics.hierarchical_f1(target, torch.tensor([0, 9]), tree)
    assert metrics.back_off_curve(logits, target, tree, [0.5, 1]).correctness.tolist() == [0.5, 0.5]


@given(ragged_trees)
def test_the_curve_is_back_off_at_each_threshold(tree):
    logits, target = 2 * torch.randn(7, tree.num_classes), torch.randint(tree.tree.num_nodes, (7,))
    sizes = tree.tree.ends - tree.tree.begins

    def point(threshold):
        found = prediction.back_off(logits, tree, threshold)
        pairs = [(path_of(tree, a), path_of(tree, b)) for a, b in zip(found.encoded, target)]
        specificity = 1 - np.log(sizes[found.nodes.numpy()]) / np.log(tree.num_classes)
        return np.mean([a <= b or b <= a for a, b in pairs]), specificity.mean()

    exact, fixed = (metrics.back_off_curve(logits, target, tree, each) for each in (None, 4))
    assert fixed.thresholds.tolist() == [0.25, 0.5, 0.75, 1]
    for curve in (exact, fixed):
        for place in torch.randint(len(curve.thresholds), (3,)).tolist():
            threshold, *values = (float(each[place]) for each in curve)
            assert values == pytest.approx(point(threshold), abs=1e-12)
            if curve is exact and place:  # nothing changes between two of its thresholds
                lower = math.nextafter(curve.thresholds[place - 1], 1)
                assert values == pytest.approx(point(lower), abs=1e-12)


@pytest.mark.parametrize("thresholds", [0, 0.5, [], [0, 0.5], [80], [math.nan]])
def test_bad_thresholds_are_named(thresholds):
    with pytest.raises(ValueError, match="expected thresholds"):
        metrics.back_off_curve(torch.zeros(1, 5), torch.tensor([0]), small_tree(), thresholds)


def every_metric(scores, target, **options):
    tree = small_tree()
    return [
        metrics.top_k_accuracy(scores, target, 2, **options),
        metrics.mistake_severity(scores, target, tree, **options),
        metrics.distance_at_k(scores, target, tree, 2, **options),
        *metrics.level_accuracy(scores, target, tree, **options),
        *metrics.summary(scores, target, tree, **options).values(),
        *overlaps(scores, target, tree, **options),
        *torch.cat(metrics.back_off_curve(scores, target, tree, 3, **options)[1:]).tolist(),
    ]


@pytest.mark.filterwarnings("error")
def test_numpy_arrays_however_they_lie():
    scores, target = torch.randn(20, 5), torch.randint(5, (20,))
    frozen = scores.numpy().copy()
    frozen.flags.writeable = False
    for arrays in (
        (frozen, target.numpy().astype(np.uint16)),
        (frozen.astype(">f8")[::-1], target.numpy()[::-1]),
        (scores, target.numpy().astype(np.int32)),
    ):
        assert every_metric(*arrays) == pytest.approx(every_metric(scores, target))


@pytest.mark.parametrize("size", [(3, 4), (5, 5)])
def test_classes_in_dimension_1(size):
    scores, target = torch.randn(2, 5, *size), torch.randint(5, (2, *size))
    target[0, 1] = -100
    expected = every_metric(scores.movedim(1, -1).reshape(-1, 5), target.reshape(-1))
    assert every_metric(scores, target, class_dim=1) == pytest.approx(expected)
    assert metrics.top_k_accuracy(scores.topk(2, dim=1).indices, target, 2, class_dim=1) == expected[0]
    assert metrics.mistake_severity(scores.argmax(1), target, small_tree(), class_dim=1) == expected[1]
    with pytest.raises(ValueError, match="class_dim=1"):
        metrics.top_k_accuracy(scores, target)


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
            "precision": classes.HierarchicalPrecision(tree),
            "recall": classes.HierarchicalRecall(tree),
            "f1": classes.HierarchicalF1(tree),
            "curve": classes.BackOffCurve(tree, 10),
        }
    )
    scores, target = torch.randn(50, 5), torch.randint(5, (50,))
    scores[0, target[0]] = 9  # after this batch several states are equal, and they must not be merged
    target[7] = -100
    for _ in range(2):
        collection.reset()
        for part in zip(scores.split([1, 19, 30]), target.split([1, 19, 30])):
            getattr(collection, call)(*part)
    values = collection.compute()
    torch.testing.assert_close(values.pop("curve"), metrics.back_off_curve(scores, target, tree, 10))
    values = {name: value.tolist() for name, value in values.items()}
    assert [values.pop(name) for name in ("precision", "recall", "f1")] == overlaps(scores, target, tree)
    states = [state for metric in collection.values() for state in metric.metric_state.values()]
    assert {state.dtype for state in states} == {torch.int64}
    assert values.pop("levels") == metrics.level_accuracy(scores, target, tree)
    expected = metrics.summary(scores, target, tree, ks=(1, 20))
    assert values == pytest.approx({**expected, "top3": metrics.top_k_accuracy(scores, target, 3), "flat": 1})


@pytest.mark.parametrize("scale", [1e-9, 0.1, 1e15])
def test_a_long_run_keeps_its_digits(scale):
    classes = pytest.importorskip("haframe_fast.torchmetrics", exc_type=ImportError)
    tree = hf.Taxonomy.from_distances(scale * small_tree().distance_matrix())
    metric = classes.DistanceAtK(tree, class_dim=1).to(torch.bfloat16)
    scores, target = torch.randn(3, 5, 7), torch.randint(5, (3, 7))
    metric.update(scores, target)
    for name in ("total", "count", "rows"):  # as after 2^30 such batches
        getattr(metric, name).mul_(2**30)
    metric.update(scores, target)
    expected = metrics.distance_at_k(scores, target, tree, class_dim=1)
    assert float(metric.compute()) == pytest.approx(expected, rel=1e-11, abs=0)


def test_metrics_that_the_release_stored_go_on_counting():
    classes = pytest.importorskip("haframe_fast.torchmetrics", exc_type=ImportError)
    stored = torch.load(ROOT / "tests/releases/c5fcfa8/metrics.pt", weights_only=False)
    tree, predicted, target = small_tree(), torch.tensor([0, 3, 2, 4]), torch.tensor([0, 0, 0, 1])
    new = [classes.TopKAccuracy(), classes.MistakeSeverity(tree), classes.LevelAccuracy(tree)]
    for old, fresh, expected in zip(stored["metrics"], new, [0.25, 2, [0.75, 0.5, 0.25]], strict=True):
        fresh.load_state_dict(stored["states"].pop(0))
        for metric in (old, fresh):  # each has counted the first two rows
            metric.update(predicted[2:], target[2:])
            assert metric.compute().tolist() == expected
            metric.reset()
            assert metric(predicted, target).tolist() == expected


@pytest.mark.parametrize("shape", [(40, 5), (40, 9), (40, 3), (8, 5, 6), (8, 6, 5)])
def test_two_matrices_of_0_and_1_are_not_taken_for_labels(shape):
    classes = pytest.importorskip("haframe_fast.torchmetrics", exc_type=ImportError)
    tree, dim = small_tree(), 1 if shape[1] == 5 else -1
    target = torch.zeros(shape, dtype=torch.int64)
    target.select(dim, 0).fill_(1)
    predicted = target.roll(1, dim)  # wrong in every row
    calls = [
        metrics.top_k_accuracy,
        classes.TopKAccuracy(),
        classes.HierarchicalF1(tree),
        classes.LevelAccuracy(tree),
    ]
    for metric in (
        metrics.hierarchical_f1,
        metrics.level_accuracy,
        metrics.mistake_severity,
        metrics.summary,
    ):
        calls.append(functools.partial(metric, taxonomy=tree))
    for call in calls:
        with pytest.raises(ValueError, match="two 0/1 matrices.*argmax"):
            call(predicted, target)
        with pytest.raises(TypeError, match="integer labels"):
            call(predicted.bool(), target.bool())
    with pytest.raises(ValueError, match="argmax"):
        metrics.hierarchical_f1(predicted.float(), target, tree)
    assert metrics.top_k_accuracy(predicted.flatten(), target.flatten()) == pytest.approx(1 - 2 / shape[dim])


def test_one_hot_rows_and_votes_are_not_taken_for_rankings():
    target = torch.tensor([0, 2, 4])
    for votes in (torch.eye(5, dtype=torch.int64)[target], 3 * torch.eye(5, dtype=torch.int64)[target] + 1):
        with pytest.raises(ValueError, match="a row repeats one.*as floats"):
            metrics.mistake_severity(votes, target, small_tree())
        assert metrics.top_k_accuracy(votes.float(), target) == 1


def test_masks_that_hold_only_the_labels_0_and_1_still_count():
    masks = torch.randint(2, (3, 8, 8))
    assert metrics.top_k_accuracy(masks, masks) == metrics.hierarchical_f1(masks, masks, small_tree()) == 1
    assert metrics.hierarchical_f1(masks[0], masks[0], synthetic.flat_taxonomy(2)) == 1


def test_a_nan_score_is_not_taken_for_the_best():
    scores = torch.tensor([[math.nan, 0, 5, 0, 0], [0, 5, 0, 0, 0]])
    for metric in (metrics.summary, metrics.hierarchical_f1, metrics.level_accuracy):
        with pytest.raises(ValueError, match="scores without NaN"):
            metric(scores, torch.tensor([0, 1]), small_tree())
    assert metrics.top_k_accuracy(scores, torch.tensor([-100, 1])) == 1


def test_the_groups_of_one_taxonomy_are_not_scored_as_those_of_another():
    logits, target = torch.tensor([[0.3, 0.34, 0.06, 0.28, 0.02]]).log(), torch.tensor([0])
    mammal, other = prediction.back_off(logits, small_tree(), 0.5), synthetic.chain_taxonomy(4)
    with pytest.raises(ValueError, match="groups of another taxonomy"):
        metrics.hierarchical_recall(mammal, target, other)
    assert metrics.hierarchical_recall(mammal, target, small_tree()) == 2 / 3
    assert metrics.hierarchical_recall(prediction.rerank(logits, small_tree()), target, other) == 1


def test_an_ignore_index_that_is_a_groups_label_is_refused():
    logits, target = torch.randn(2, 5), torch.tensor([0, 6])
    for metric in (metrics.hierarchical_f1, metrics.back_off_curve):
        with pytest.raises(ValueError, match="ignore_index=6 is also the label of a group"):
            metric(logits, target, small_tree(), ignore_index=6)


@pytest.mark.parametrize("shape", [(), (200,), (4, 50)])
def test_equal_scores_rank_by_label_whatever_the_k(shape):
    tree = synthetic.ranked_taxonomy(30)
    scores, target = torch.randint(6, (*shape, 30)).bfloat16(), torch.randint(30, shape)
    if shape:
        target.view(-1)[::7] = -100
    order = scores.argsort(dim=-1, descending=True, stable=True)
    table = metrics.summary(scores, target, tree)
    assert table == metrics.summary(order, target, tree)
    assert table["top1"] == metrics.top_k_accuracy(scores, target)
    for k in (1, 5, 30):
        assert metrics.distance_at_k(scores, target, tree, k) == metrics.distance_at_k(order, target, tree, k)
