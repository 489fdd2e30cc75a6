"""The fused layer against a float64 Linear in front of the loss's definition."""

import pytest
import torch
import torch.nn.functional as F

import haframe_fast as hf
from tests.contract.cases import CASES, Case
from tests.support import assert_within_contract, dense_loss

CLASSES, WIDTH, ROWS = 37, 6, 11
CPU_TREE = Case("cpu", "tree")


def make(case=CPU_TREE, **options):
    options = {"alpha": 0.3, "chunk_size": 4} | options
    return hf.FrameLinear(WIDTH, case.frame(CLASSES), backend=case.backend, **options)


def batch(case=CPU_TREE, soft=False, rows=ROWS):
    target = (3 * torch.randn(rows, CLASSES)).softmax(1) if soft else torch.randint(CLASSES, (rows,))
    if not soft:
        target[2::5] = -100
    return 2 * torch.randn(rows, WIDTH, device=case.device), target.to(case.device)


def results(loss_of, hidden, parameters, upstream=None):
    hidden = hidden.detach().requires_grad_()
    loss = loss_of(hidden)
    upstream = torch.ones_like(loss) if upstream is None else upstream.to(loss)
    return loss.detach(), *torch.autograd.grad(loss, [hidden, *parameters], upstream)


def exact(layer, case, hidden, target, upstream=None, **options):
    parameters = [value.detach().cpu().double().requires_grad_() for value in layer.parameters()]
    vectors, options = case.vectors(CLASSES), {"alpha": layer.alpha} | options
    return results(
        lambda rows: dense_loss(F.linear(rows, *parameters), target.cpu(), vectors, **options),
        hidden.cpu().double(),
        parameters,
        upstream,
    )


OPTIONS = {
    "plain": {},
    "sum": {"reduction": "sum", "beta": 0.5, "label_smoothing": 0.1},
    "weighted": {"weight": torch.linspace(0.2, 3, CLASSES), "label_smoothing": 0.2},
    "none": {"reduction": "none", "weight": torch.linspace(0.2, 3, CLASSES)},
}


@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradients_equal_the_definition(case, name, soft):
    if (case.backend, case.device) == ("triton", "cpu") and (name, soft) != ("none", False):
        pytest.skip("Triton's interpreter is slow, and one setting reaches all of the layer's code")
    options = OPTIONS[name]
    layer, (hidden, target) = make(case.require(), bias=name != "sum", **options), batch(case, soft)
    upstream = torch.randn(ROWS) if name == "none" else torch.tensor(1.7)
    actual = results(lambda rows: layer(rows, target), hidden, layer.parameters(), upstream)
    for value, expected in zip(actual, exact(layer, case, hidden, target, upstream, **options), strict=True):
        assert_within_contract(value, expected, torch.float32)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_it_compiles_into_one_graph(reduction):
    layer, (hidden, target) = make(reduction=reduction), batch()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    upstream = torch.randn(ROWS if reduction == "none" else ())
    for alpha in (0.3, 0.1):
        layer.alpha = alpha
        with torch._dynamo.config.patch(error_on_recompile=alpha == 0.1):
            actual = results(lambda rows: compiled(rows, target), hidden, layer.parameters(), upstream)
        expected = exact(layer, CPU_TREE, hidden, target, upstream, reduction=reduction)
        for value, wanted in zip(actual, expected):
            assert_within_contract(value, wanted, torch.float32)
    torch.testing.assert_close(compiled(hidden), layer(hidden))
    torch._dynamo.reset()


def test_top_k_gives_the_best_of_the_softmax():
    layer, hidden = make(), torch.randn(3, 5, WIDTH)
    labels, probabilities = layer.top_k(hidden, 4)
    expected = layer.to_linear()(hidden).softmax(-1).topk(4)
    assert torch.equal(labels, expected.indices)
    torch.testing.assert_close(probabilities, expected.values)
