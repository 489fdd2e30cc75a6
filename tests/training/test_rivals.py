"""Each rival against its formula, written with a loop over the label's path."""

import math

import pytest
import torch

from haframe_fast import synthetic
from haframe_fast.training import rivals
from tests.support import relative_error

TAXONOMIES = {
    "ragged": synthetic.ragged_taxonomy(30),
    "single children": synthetic.ranked_taxonomy(40),
    "chain": synthetic.chain_taxonomy(25),
    "flat": synthetic.flat_taxonomy(2),
}
pytestmark = pytest.mark.parametrize("taxonomy", TAXONOMIES.values(), ids=TAXONOMIES)


def model_of(kind, taxonomy, *settings):
    return kind(torch.nn.Linear(4, taxonomy.num_classes), taxonomy, *settings)


def steps_down(tree, label):
    node = tree.class_nodes[label]
    while node:
        yield node, tree.parents[node]
        node = tree.parents[node]


def assert_same(model, outputs, row_loss):
    labels = torch.arange(len(outputs))
    actual, exact = outputs.requires_grad_(), outputs.detach().double().requires_grad_()
    losses, expected = model.losses(actual, labels), torch.stack(list(map(row_loss, exact, labels.tolist())))
    torch.testing.assert_close(losses.double(), expected, rtol=1e-5, atol=1e-5)
    upstream = torch.rand(len(labels))
    losses.backward(upstream)
    expected.backward(upstream.double())
    torch.testing.assert_close(actual.grad.double(), exact.grad, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("alpha", "scale"), [(0.0, 1), (0.4, 1), (0.4, 300)])
def test_hxe(taxonomy, alpha, scale):
    tree, count = taxonomy.tree, taxonomy.num_classes

    def row_loss(logits, label):
        def log_sum(node):
            return logits[tree.labels[tree.begins[node] : tree.ends[node]]].logsumexp(0)

        return sum(
            math.exp(-alpha * (tree.depths[node] - 1)) * (log_sum(parent) - log_sum(node))
            for node, parent in steps_down(tree, label)
        )

    assert_same(model_of(rivals.HXE, taxonomy, alpha), scale * torch.randn(count, count), row_loss)


def test_soft_labels(taxonomy):
    targets = (-5 * taxonomy.distance_matrix() / taxonomy.height).softmax(1)
    model = model_of(rivals.SoftLabels, taxonomy, 5.0)
    assert_same(
        model, torch.randn(targets.shape), lambda logits, label: -logits.log_softmax(0) @ targets[label]
    )


def test_the_conditional_softmax(taxonomy):
    tree, model = taxonomy.tree, model_of(rivals.ConditionalSoftmax, taxonomy)
    outputs = 3 * torch.randn(taxonomy.num_classes, tree.num_nodes)

    def row_loss(row, label):
        return sum(
            row[tree.parents == parent].logsumexp(0) - row[node] for node, parent in steps_down(tree, label)
        )

    assert_same(model, outputs, row_loss)
    log_probabilities = model.logits(outputs)
    assert (
        relative_error(-log_probabilities.diagonal(), model.losses(outputs, torch.arange(len(outputs))))
        < 1e-5
    )
    assert log_probabilities.logsumexp(1).abs().max() < 1e-5


@pytest.mark.parametrize("arguments", [[rivals.CrossEntropy], [rivals.HXE, 0.3], [rivals.ConditionalSoftmax]])
def test_an_ancestor_label_scores_its_groups_probability(taxonomy, arguments):
    model, count = model_of(arguments[0], taxonomy, *arguments[1:]), taxonomy.num_classes
    inputs, labels = torch.randn(taxonomy.num_nodes, 4), torch.arange(taxonomy.num_nodes)
    groups = (model(inputs).softmax(1) * taxonomy.class_mask(labels)).sum(1)[count:]
    losses = model(inputs, labels)
    torch.testing.assert_close(losses[count:], -groups.log(), rtol=1e-4, atol=1e-5)
    losses.sum().backward()
    assert model.linear.weight.grad.isfinite().all()
