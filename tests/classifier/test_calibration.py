import functools
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import haframe_fast as hf
from haframe_fast import metrics, prediction, synthetic
from haframe_fast._core import blocks
from haframe_fast.prediction import Calibration, calibrate, fit_temperature
from haframe_fast.prediction.calibration import conformal_scores, rows_needed
from tests.classifier.trees import NO_TREE, membership, node_closure, ontologies, ragged_trees, small_tree

taxonomies = ragged_trees | ontologies
kinds = st.sampled_from([1, 2, 3, None])


def rows_of(taxonomy, count, scale=1.0, bias=0.0):
    """Labels drawn from true logits, and those logits as a classifier with these faults would give them."""
    truth = 2 * torch.randn(count, taxonomy.num_classes, dtype=torch.float64)
    labels = torch.multinomial(truth.softmax(1), 1)[:, 0]
    return scale * (truth + bias * torch.randn(taxonomy.num_classes)), labels


def classes_in(answers):
    """bool [rows, K], by brute force."""
    nodes = answers.nodes.reshape(len(answers.nodes), -1)
    return ((membership(answers.taxonomy).T[nodes] > 0) & (nodes >= 0)[..., None]).any(1)


@settings(max_examples=30)
@given(
    taxonomies,
    kinds,
    st.sampled_from([0.03, 1.0, 300.0]),
    st.sampled_from([0.0, 3.0]),
    st.sampled_from([0.9, 0.95]),
)
def test_the_guarantee_is_exact_however_wrong_the_logits(taxonomy, max_nodes, scale, bias, accuracy):
    """Each row in turn is the new one, so that the share that is right has no sampling error."""
    logits, labels = rows_of(taxonomy, 60, scale, bias)
    scores = conformal_scores(logits, labels, taxonomy, max_nodes)
    right = torch.zeros(60, dtype=torch.bool)
    # Leaving out any of the lowest scores gives one bound, and leaving out any of the others another.
    for rows in scores.argsort().tensor_split([round(60 * accuracy)]):
        others = scores[torch.arange(60) != rows[0]]
        answers = Calibration(taxonomy, others, accuracy, max_nodes).predict(logits[rows])
        right[rows] = classes_in(answers)[range(len(rows)), labels[rows]]
    bound = scores.sort().values[round(60 * accuracy) - 1]
    assert right.sum() >= 60 * accuracy
    assert right.sum() == (scores <= bound).sum()  # more only by ties, as where the best class is right


@pytest.mark.parametrize("max_nodes", [1, 3, None])
@pytest.mark.parametrize("scale", [0.1, 100.0])
def test_new_rows_are_right_as_often_as_stated(max_nodes, scale):
    taxonomy = synthetic.ranked_taxonomy(50)
    logits, labels = rows_of(taxonomy, 4000, scale, 1.0)
    calibration = calibrate(logits[:2000], labels[:2000], taxonomy, 0.8, max_nodes)
    assert metrics.coverage(calibration.predict(logits[2000:]), labels[2000:]) == pytest.approx(0.8, abs=0.04)


@settings(max_examples=25)
@given(taxonomies, kinds)
def test_answers_are_nested_and_measured_rightly(taxonomy, max_nodes):
    logits, labels = rows_of(taxonomy, 40)
    calibration, ancestors = calibrate(logits, labels, taxonomy, 0.9, max_nodes), node_closure(taxonomy)
    target = torch.randint(taxonomy.num_nodes, (40,))
    accuracies, before = (
        [0.05, 0.6, 0.8, 0.97],
        torch.eye(taxonomy.num_classes, dtype=torch.bool)[logits.argmax(1)],
    )
    curve = metrics.calibration_curve(calibration, logits, target, accuracies)
    for accuracy, reached, specificity in zip(*(each.tolist() for each in curve)):
        answers = calibration.predict(logits, accuracy)
        held, nodes = classes_in(answers), answers.nodes.reshape(40, -1)
        assert (held >= before).all() and nodes.shape[1] <= (max_nodes or taxonomy.num_classes)
        before = held
        assert torch.equal(answers.sizes, held.sum(1))
        assert torch.equal(answers.holds(target), (held >= taxonomy.class_mask(target)).all(1))
        assert metrics.coverage(answers, target) == pytest.approx(reached)
        expected = float(1 - held.sum(1).log().mean() / math.log(taxonomy.num_classes))
        assert [metrics.specificity(answers), specificity] == pytest.approx([expected] * 2, abs=1e-6)
        values = (logits.softmax(1) @ membership(taxonomy)).gather(1, nodes.clamp_min(0)) * (nodes >= 0)
        torch.testing.assert_close(answers.probabilities.reshape(40, -1), values)
        assert (values.diff() <= 1e-12).all()

        rows = [[node for node in row if node >= 0] for row in nodes.tolist()]
        assert not any(a in ancestors(b) for row in rows for a, b in itertools.permutations(row, 2))
        paths = [set().union(*map(ancestors, row)) - {0} for row in rows]
        shared = sum(
            len(path & ancestors(leaf)) for path, leaf in zip(paths, taxonomy.tree.class_nodes[labels])
        )
        precision = shared / max(1, sum(map(len, paths)))
        assert metrics.hierarchical_precision(answers, labels, taxonomy) == pytest.approx(precision)


@settings(max_examples=20)
@given(taxonomies, kinds)
def test_an_ancestor_label_counts_as_its_hardest_class(taxonomy, max_nodes):
    count, row = taxonomy.num_classes, 2 * torch.randn(taxonomy.num_classes)
    labels = torch.arange(taxonomy.num_nodes)
    scores = conformal_scores(row.expand(len(labels), -1), labels, taxonomy, max_nodes)
    torch.testing.assert_close(scores, scores[:count].where(taxonomy.class_mask(labels), -torch.inf).amax(1))


@pytest.mark.parametrize("max_nodes", [1, 3, None])
def test_scores_mean_what_stored_ones_do(max_nodes):
    """From the formula, for the dog, which is the best class's sibling and the runner-up."""
    logits, dog = torch.tensor([[0.5, 0.1, 0.05, 0.3, 0.05]]).log(), torch.tensor([3])
    sharpened = float((1.5 * logits).softmax(1)[0, 3])
    expected = {1: math.log(2) / sharpened, 3: math.log(4 / 3) / sharpened, None: 1 / 0.3}[max_nodes]
    assert conformal_scores(logits, dog, small_tree(), max_nodes).exp().item() == pytest.approx(expected)


def test_several_nodes_name_a_far_rival_without_the_root():
    taxonomy = hf.Taxonomy.from_paths(
        ["canid > wolf", "canid > fox", "canid > dog", "cat > lynx", "cat > lion", "oak"]
    )
    logits = torch.tensor([0.5, 0.001, 0.001, 0.2, 0.2, 0.001]).log().repeat(40, 1)
    labels = taxonomy.encode(["wolf", "wolf", "lynx", "lion"] * 10)
    names = [calibrate(logits, labels, taxonomy, 0.9, each).predict(logits[0]).names for each in (1, 2, None)]
    assert names[:2] == ["(root)", ["wolf", "cat"]]
    assert sorted(names[2]) == ["lion", "lynx", "wolf"]


@pytest.mark.parametrize(
    ("accuracy", "rows"), [(0.5, 1), (0.9, 9), (0.95, 19), (0.99, 99), (0.999, 999), (0.97, 33)]
)
def test_too_few_rows_give_the_number_needed(accuracy, rows):
    tree = small_tree()
    logits, labels = rows_of(tree, rows)
    assert rows_needed(accuracy) == rows
    calibration = calibrate(logits, labels, tree, accuracy)
    assert calibration.predict(logits).holds(labels).all()
    with pytest.raises(ValueError, match=f"needs at least 9,999 calibration rows, got {rows}"):
        calibration.predict(logits, 0.9999)
    labels[0] = -100
    with pytest.raises(ValueError, match=f"needs at least {rows} calibration rows, got {rows - 1}"):
        calibrate(logits, labels, tree, accuracy)


@pytest.mark.parametrize("max_nodes", [1, 3, None])
def test_shapes_types_and_chunks(max_nodes, monkeypatch):
    tree, logits, labels = small_tree(), 3 * torch.randn(2, 5, 6, 4), torch.randint(5, (2, 6, 4))
    flat = calibrate(logits.movedim(1, -1).reshape(-1, 5), labels.flatten().tolist(), tree, 0.6, max_nodes)
    expected = flat.predict(logits.movedim(1, -1))
    assert expected.nodes.shape[:3] == (2, 6, 4) and expected.nodes.dim() == (3 if max_nodes == 1 else 4)
    assert flat.predict(torch.zeros(0, 5)).sizes.shape == (0,)
    assert flat.predict(torch.zeros(5, dtype=torch.bfloat16)).probabilities.dtype == torch.float32
    monkeypatch.setattr(blocks, "CHUNK_ELEMENTS", 30)
    calibration = calibrate(
        2 * logits.numpy(), labels.numpy(), tree, 0.6, max_nodes, temperature=2, class_dim=1
    )
    torch.testing.assert_close(calibration.scores, flat.scores)
    answers = pickle.loads(pickle.dumps(calibration)).predict(2 * logits, class_dim=1)
    assert torch.equal(answers.nodes if max_nodes == 1 else answers.nodes.movedim(1, -1), expected.nodes)
    assert metrics.coverage(answers, labels) == metrics.coverage(expected, labels) >= 0.6
    assert metrics.hierarchical_f1(answers, labels, tree) == metrics.hierarchical_f1(expected, labels, tree)


@pytest.mark.parametrize("max_nodes", [1, 3, None])
def test_excluded_classes_and_nan(max_nodes):
    tree = small_tree()
    logits, labels = rows_of(tree, 200)
    calibration = calibrate(logits, labels, tree, 0.99, max_nodes)
    mammals = prediction.restrict(logits, tree, subtree="mammal")
    assert not classes_in(calibration.predict(mammals))[:, [1, 2, 4]].any()
    assert (calibration.predict(prediction.restrict(logits, tree, classes=["owl"])).sizes == 1).all()
    # Where the true class is often ruled out, only the widest answer is right often enough.
    assert classes_in(calibrate(mammals, labels, tree, 0.9, max_nodes).predict(mammals)).all()
    logits[7, 2] = torch.nan
    assert (calibration.predict(logits).sizes == 0).nonzero().tolist() == [[7]]
    with pytest.raises(ValueError, match="without NaN.*row 7"):
        calibrate(logits, labels, tree, 0.9, max_nodes)


def test_distances_that_no_tree_gives_have_sets_of_classes():
    taxonomy = hf.Taxonomy.from_distances(NO_TREE, classes=["a", "b", "c"])
    logits, labels = torch.tensor([[2.0, 1, 0]]).repeat(20, 1), torch.arange(20) % 2
    answers = calibrate(logits, labels, taxonomy, max_nodes=None).predict(logits)
    assert answers.names[0] == ["a", "b"] and metrics.coverage(answers, labels) == 1
    with pytest.raises(ValueError, match="pass max_nodes=None"):
        calibrate(logits, labels, taxonomy)


def test_a_tree_5000_deep_and_one_of_100_000_classes():
    for taxonomy in (synthetic.chain_taxonomy(5000), synthetic.ranked_taxonomy(100_000)):
        logits, labels = rows_of(taxonomy, 20, 3.0)
        assert calibrate(logits, labels, taxonomy, max_nodes=3).predict(logits).holds(labels).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"accuracy": 95}, ValueError, "above 0 and below 1, such as 0.95, got 95"),
        ({"accuracy": 1.0}, ValueError, "below 1"),
        ({"max_nodes": 0}, ValueError, "max_nodes of at least 1"),
        ({"max_nodes": 2.5}, TypeError, "max_nodes to be an integer"),
        ({"temperature": 0}, ValueError, "temperature above 0"),
        ({"labels": torch.full((30,), 9)}, IndexError, "label 9 .* 0 to 8"),
        ({"labels": torch.zeros(30, 5, dtype=torch.int64)}, ValueError, "one label a row"),
        ({"labels": np.array(["cat"] * 30)}, TypeError, "taxonomy.encode"),
        ({"ignore_index": 6}, ValueError, "also the label of a group"),
        ({"taxonomy": None}, TypeError, "expected a Taxonomy"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    call = functools.partial(
        calibrate, torch.zeros(30, 5), labels=torch.arange(30) % 5, taxonomy=small_tree()
    )
    with pytest.raises(error, match=message):
        call(**options)


@pytest.mark.parametrize("scale", [0.05, 1.0, 1.7, 200.0])
def test_the_temperature_undoes_a_scale(scale):
    tree = small_tree()
    logits, labels = rows_of(tree, 20_000, scale)
    assert fit_temperature(logits.float(), labels) == pytest.approx(scale, rel=0.03)
    is_mammal = tree.class_mask(tree.encode("mammal"))[labels]
    coarse = labels.masked_fill(is_mammal, int(tree.encode("mammal")))
    assert fit_temperature(logits, coarse, tree) == pytest.approx(scale, rel=0.03)


def test_the_temperature_from_batches_and_from_few_rows():
    logits, labels = rows_of(small_tree(), 500, 1.5)
    logits[:, 2], calls = -torch.inf, []

    def batches():
        calls.append(None)
        return zip(logits.split(64), labels.split(64))

    assert fit_temperature(batches) == pytest.approx(
        fit_temperature(logits[labels != 2], labels[labels != 2])
    )
    assert len(calls) <= 5
    assert 0.6 < fit_temperature(4 * torch.eye(12), torch.arange(12)) < 1
    with pytest.raises(ValueError, match="got none"):
        fit_temperature(logits[:0], labels[:0])
