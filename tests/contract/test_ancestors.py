"""Ancestor labels on each back end, compared with the dense formula.

A module that imports these tests gives them its own `case` fixture.
"""

import pytest
import torch

import haframe_fast as hf
from haframe_fast import backends, synthetic
from haframe_fast._core.tensors import sum_type
from haframe_fast.interface.backend import Call, LossOptions
from tests.support import assert_within_contract, dense_loss, loss_and_grad


def members(frame):
    """[labels, K]: the classes that each label names, found by climbing the taxonomy."""
    tree = frame.taxonomy.tree
    below = torch.zeros(tree.num_nodes, frame.num_classes, dtype=torch.bool)
    for label, node in enumerate(tree.class_nodes):
        while node >= 0:
            below[node, label], node = True, tree.parents[node]
    return torch.cat([below[tree.class_nodes], below[tree.heights > 0]])


def label_weights(frame, weight):
    named = members(frame).double()
    return named @ weight.double() / named.sum(1)


def ancestor_loss(x, target, frame, vectors, weight=None, smoothing=0.0):
    """Each row's loss at alpha 0.4. `weight` has an entry for every label."""
    named, count = members(frame), frame.num_classes
    weight = torch.ones(len(named), dtype=x.dtype) if weight is None else weight
    plain = torch.where(target >= count, -100, target)
    rows = dense_loss(x, plain, vectors, weight=weight[:count], reduction="none", label_smoothing=smoothing)
    log_p, labels = (x @ vectors.T).log_softmax(1), target.clamp_min(0)
    own = -weight[labels] * log_p.masked_fill(~named[labels], -torch.inf).logsumexp(1)
    smooth = -log_p @ weight[:count] / count
    return torch.where(target >= count, 0.6 * ((1 - smoothing) * own + smoothing * smooth), rows)


def run(case, frame, features, target, weight, options):
    device, dtype = torch.empty(0, device=case.device).device, sum_type(features.dtype)
    backend, term_weights = backends.load(case.backend), torch.tensor([0.4, 0.6], dtype=torch.float64)
    weight = None if weight is None else weight.to(device, dtype)
    arguments = (
        features.to(device),
        Call(frame.tables, target.to(device), weight, term_weights.to(device), options),
    )
    if case.kind == "tree":
        result = backend.tree_loss(backend.prepare_tree(frame.tables, device), *arguments)
    else:
        tables = hf.DenseFrame.from_vectors(vectors_of(case, frame).to(device, dtype)).tables._replace(
            positions=torch.tensor(frame.tables.positions, device=device),
            ancestor_spans=torch.tensor(frame.tables.ancestor_spans, device=device),
        )
        result = backend.dense_loss(tables, *arguments)
    return result.loss, backend.scale_grad(result.grad, result.grad_scale, result.loss.new_ones(()), False)


def vectors_of(case, frame):
    if case.kind != "tree":
        return case.vectors(frame.num_classes)
    return frame(torch.eye(frame.dim, dtype=torch.float64), backend="reference").T


def compare(case, taxonomy, dtype=torch.float32, options=False, scale=1.0):
    frame = hf.build_frame(taxonomy, gamma=2.0)
    vectors, count = vectors_of(case, frame), frame.num_classes
    ancestors = count + torch.randperm(len(frame.tables.ancestor_spans))[:24]
    target = torch.cat([torch.randint(count, (6,)), ancestors, torch.tensor([count, -100])])
    target = target[torch.randperm(len(target))]
    features = (scale * torch.randn(len(target), vectors.shape[1])).to(dtype)
    weight = label_weights(frame, torch.rand(count) + 0.2) if options else None
    counted = target[target >= 0]
    divisor = weight[counted].sum() if options else len(counted)
    exact = loss_and_grad(
        lambda x: ancestor_loss(x, target, frame, vectors, weight, 0.2 * options).sum() / divisor,
        features.double(),
    )
    result = run(
        case, frame, features, target, weight, LossOptions(-100, "mean", 0.2 * options, True, False, True)
    )
    for actual, expected in zip(result, exact):
        assert_within_contract(actual, expected, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("options", [False, True], ids=["plain", "options"])
def test_ancestor_labels_match_the_definition(case, options, dtype):
    compare(case.require(dtype), synthetic.ragged_taxonomy(37, seed=37), dtype, options)


@pytest.mark.parametrize("taxonomy", [synthetic.chain_taxonomy(40), synthetic.ranked_taxonomy(300)], ids=repr)
def test_ancestor_labels_on_other_trees(case, taxonomy):
    compare(case, taxonomy)


def test_an_ancestor_whose_probability_underflows(case):
    compare(case, synthetic.ragged_taxonomy(37, seed=37), scale=60.0)
