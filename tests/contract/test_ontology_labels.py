"""Ancestor labels where nodes have several parents, compared with the dense formula."""

import pytest
import torch

import haframe_fast as hf
from haframe_fast._core.tensors import sum_type
from tests.classifier.trees import membership, random_ontology
from tests.contract.cases import above_the_back_ends
from tests.support import assert_within_contract, dense_loss, loss_and_grad

TAXONOMY = random_ontology(40, 2, inner_classes=True)
K = TAXONOMY.num_classes
NAMED = membership(TAXONOMY).T[TAXONOMY.tree.label_nodes]  # [labels, K]
TARGET = torch.cat([torch.tensor([3, -100, 0]), torch.arange(K, TAXONOMY.num_nodes), torch.tensor([K - 1])])


def frame_of(case):
    """The case's kind of frame, and its vectors."""
    if case.kind == "tree":
        frame = hf.build_frame(TAXONOMY, gamma=2.0)
        vectors = frame(torch.eye(K, dtype=torch.float64), backend="reference").T
    else:
        vectors = case.vectors(K)
        frame = hf.DenseFrame.from_vectors(vectors.float(), taxonomy=TAXONOMY)
    return frame.to(case.device), vectors


def exact_loss(x, vectors, weight=None, label_smoothing=0.0, reduction="mean"):
    weight = torch.ones(K, dtype=x.dtype) if weight is None else weight.double().cpu()
    options = {"weight": weight, "reduction": "none", "label_smoothing": label_smoothing}
    rows = dense_loss(x, TARGET.where(TARGET < K, -100), vectors, **options)
    log_p, named = (x @ vectors.T).log_softmax(1), NAMED[TARGET.clamp_min(0)]
    weights = named @ weight / named.sum(1) * (TARGET >= 0)
    own = -weights * log_p.masked_fill(named == 0, -torch.inf).logsumexp(1)
    rows = rows.where(TARGET < K, 0.6 * ((1 - label_smoothing) * own - label_smoothing * log_p @ weight / K))
    return rows if reduction == "none" else rows.sum() / weights.sum()


@pytest.mark.parametrize(
    ("dtype", "weighted", "scale"),
    [
        (torch.float32, False, 1),
        (torch.float32, True, 1),
        (torch.float32, False, 60),
        (torch.float16, True, 1),
        (torch.bfloat16, False, 1),
        (torch.float64, True, 1),
    ],
    ids=str,
)
def test_a_label_stands_for_all_its_classes(case, dtype, weighted, scale):
    frame, vectors = frame_of(case.require(dtype))
    assert frame.tables.ancestor_runs is not None and TAXONOMY.num_nodes > TAXONOMY.tree.num_nodes
    weight = (torch.rand(K) + 0.2).to(case.device, sum_type(dtype))
    options = {"weight": weight, "label_smoothing": 0.2} if weighted else {}
    criterion = hf.FixedFrameLoss(frame, 0.4, partial_labels=True, backend=case.backend, **options)
    features, target = (scale * torch.randn(len(TARGET), frame.dim)).to(dtype), TARGET.to(case.device)
    actual = loss_and_grad(lambda x: criterion(x, target), features.to(case.device))
    for found, expected in zip(
        actual, loss_and_grad(lambda x: exact_loss(x, vectors, **options), features.double())
    ):
        assert_within_contract(found, expected, dtype)


@above_the_back_ends
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_layer_in_chunks(case, reduction):
    frame, vectors = frame_of(case.require())
    options = {"weight": torch.rand(K, device=case.device) + 0.2, "reduction": reduction}
    layer = hf.FrameLinear(6, frame, alpha=0.4, partial_labels=True, chunk_size=7, **options).to(case.device)
    hidden, target = torch.randn(len(TARGET), 6), TARGET.to(case.device)
    matrix, bias = (each.detach().cpu().double() for each in (layer.feature_weight, layer.feature_bias))
    factors = torch.rand(len(TARGET) if reduction == "none" else ())
    exact = loss_and_grad(
        lambda h: (exact_loss(h @ matrix.T + bias, vectors, **options) * factors).sum(), hidden.double()
    )
    actual = loss_and_grad(lambda h: (layer(h, target).cpu() * factors).sum(), hidden.to(case.device))
    for found, expected in zip(actual, exact):
        assert_within_contract(found, expected, torch.float32)


@above_the_back_ends
def test_under_compile(case):
    frame, vectors = frame_of(case.require())
    criterion = hf.FixedFrameLoss(frame, 0.4, partial_labels=True)
    compiled, features = (
        torch.compile(criterion, fullgraph=True, backend="aot_eager"),
        torch.randn(len(TARGET), frame.dim),
    )
    loss = compiled(features.to(case.device), TARGET.to(case.device))
    assert_within_contract(loss, exact_loss(features.double(), vectors), torch.float32)


@pytest.mark.parametrize("options", [{}, {"margin": 3.0}, {"draws": 4}], ids=str)
def test_the_layers_other_routes(options):
    layer = hf.FrameLinear(3, hf.build_frame(TAXONOMY, gamma=2.0), alpha=0.4, partial_labels=True, **options)
    hidden, groups = torch.randn(TAXONOMY.num_nodes - K, 3), torch.arange(K, TAXONOMY.num_nodes)
    expected = -0.6 * (layer(hidden).softmax(1) * NAMED[K:]).sum(1).log().mean().item()
    assert layer(hidden, groups).item() == pytest.approx(expected, rel=1e-5)
    assert layer.loss_from_logits(layer(hidden), groups).item() == pytest.approx(expected, rel=1e-5)


def test_a_label_past_the_last_group_is_named():
    frame, last = hf.build_frame(TAXONOMY, gamma=2.0), TAXONOMY.num_nodes - 1
    with pytest.raises(IndexError, match=f"label {last + 1} is out of range: expected 0 to {last}"):
        hf.FixedFrameLoss(frame, partial_labels=True)(torch.randn(1, K), torch.tensor([last + 1]))
    with pytest.raises(IndexError, match=f"partial_labels=True if {K} to {last}"):
        hf.FixedFrameLoss(frame)(torch.randn(1, K), torch.tensor([last]))
