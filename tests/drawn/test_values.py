"""The loss is exact, and the mean of drawn gradients nears the exact one."""

import math

import pytest
import torch

from haframe_fast.backends import drawn
from tests.drawn.cases import CPU, exact_step, make_layer, on_every_back_end, step
from tests.support import assert_same_results, relative_error

pytestmark = pytest.mark.usefixtures("drawing")

CLASSES = 37
OPTIONS = {
    "plain": {},
    "all": {"weight": 0.2 + torch.arange(CLASSES) % 5, "label_smoothing": 0.2, "ignore_index": 3},
    "none": {"reduction": "none", "bias": False, "label_smoothing": 0.1, "alpha": 2.0, "beta": 0.5},
    "sum": {"reduction": "sum", "alpha": 0.0, "weight": torch.arange(CLASSES) % 3 * 1.0},
}


def batch(layer, rows=11):
    device, labels = layer.feature_weight.device, torch.randint(layer.out_features, (rows,))
    labels[1] = layer.ignore_index
    upstream = torch.randn(rows, device=device) if layer.reduction == "none" else None
    return 2 * torch.randn(rows, layer.in_features).to(layer.feature_weight), labels.to(device), upstream


@on_every_back_end
@pytest.mark.parametrize("name", OPTIONS)
def test_a_draw_for_each_class_gives_the_exact_gradient(case, name):
    layer = make_layer(case, draws=CLASSES, **OPTIONS[name])
    inputs = batch(layer)
    assert_same_results(step(layer, *inputs), exact_step(case, layer, *inputs), 1e-5)


@pytest.mark.parametrize("name", OPTIONS)
def test_float64_is_computed_in_float64(name):
    layer = make_layer(CPU, draws=CLASSES, dtype=torch.float64, **OPTIONS[name])
    inputs = batch(layer)
    assert_same_results(step(layer, *inputs), exact_step(CPU, layer, *inputs), 1e-11)


@on_every_back_end
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "cast"])
def test_half_types_are_about_as_close_as_on_the_exact_path(case, dtype, autocast):
    if case.is_interpreted and autocast != (dtype == torch.bfloat16):
        pytest.skip("the interpreter takes each type once")
    layer = make_layer(case, width=24, label_smoothing=0.1, dtype=None if autocast else dtype)
    hidden, labels, _ = batch(layer, 40)
    scale = torch.tensor(1024.0)
    expected = exact_step(case, layer, hidden, labels, scale)

    def errors(draws, backend):
        layer.draws, layer.backend = draws, backend
        with torch.autocast(case.device, dtype, enabled=autocast):
            results = step(layer, hidden, labels, scale)
        assert [result.dtype for result in results] == [torch.float32] + [hidden.dtype] * 3
        return torch.tensor([relative_error(*pair) for pair in zip(results, expected)])

    limit = 2 * errors(None, "reference").max()
    assert errors(CLASSES, case.backend).max() <= limit


def ancestor_batch(layer):
    """Every label once, the root's included."""
    labels = torch.arange(layer.out_features + len(layer.frame.tables.ancestor_spans))
    hidden = 2 * torch.randn(len(labels), layer.in_features).to(layer.feature_weight)
    return hidden, labels.to(hidden.device)


@on_every_back_end
@pytest.mark.parametrize("name", ["plain", "all"])
def test_ancestor_labels_with_a_draw_for_each_class(case, name):
    layer = make_layer(case, draws=CLASSES, partial_labels=True, **OPTIONS[name])
    inputs = ancestor_batch(layer)
    actual = step(layer, *inputs)
    layer.draws, layer.backend = None, "reference"
    assert_same_results(actual, step(layer, *inputs), 1e-5)


def test_ancestor_labels_are_drawn_without_bias():
    layer = make_layer(CPU, draws=None, partial_labels=True, label_smoothing=0.1)
    hidden, labels = ancestor_batch(layer)
    expected = step(layer, hidden, labels)[2]
    layer.draws = 2
    few, many = (
        relative_error(step(layer, hidden.repeat(n, 1), labels.repeat(n))[2], expected) for n in (1, 900)
    )
    assert few > 0.05 and many < 2 * few / 30


@torch.no_grad()
def logits_of(layer, hidden):
    features = torch.nn.functional.linear(hidden, layer.feature_weight, layer.feature_bias)
    return layer.frame(features, backend="reference")


def confident_rows(layer, kind, count):
    """`count` rows of one kind, and their labels. The logits of a uniform row are all 0."""
    hidden = torch.randn(count, layer.in_features).to(layer.feature_weight)
    logits = logits_of(layer, hidden)
    if kind == "uniform":
        return 0 * hidden, logits.argmin(1)
    hidden = hidden * 4 / logits.std(1, keepdim=True)
    return hidden, logits.argmax(1) if kind == "right" else logits.argmin(1)


def mean_errors(case, kind, counts):
    """For each count n, how far the mean of n drawn gradients of some rows lies from the exact one."""
    layer = make_layer(case, classes=400, width=16, draws=2, bias=kind == "uniform", label_smoothing=0.05)
    layer.alpha = 0.0 if kind == "uniform" else 0.01
    if kind == "uniform":
        torch.nn.init.zeros_(layer.feature_bias)
    hidden, labels = confident_rows(layer, kind, 8)
    expected = exact_step(case, layer, hidden, labels)
    errors = []
    for count in counts:
        loss, of_hidden, *of_parameters = step(layer, hidden.repeat(count, 1), labels.repeat(count))
        assert relative_error(loss, expected[0]) < 1e-5
        grads = [of_hidden.view(count, *hidden.shape).sum(0), of_parameters[-1]]
        errors.append([relative_error(*pair) for pair in zip(grads, [expected[1], expected[-1]])])
    return torch.tensor(errors)


def falls_as_the_root(case, kind):
    few, many = (4, 256) if case.is_interpreted else (8, 8192)
    errors = mean_errors(case, kind, [few, many])
    assert errors[0].min() > 1e-3  # it was drawn
    return bool((errors[1] < 2.5 * errors[0] * math.sqrt(few / many)).all())


@on_every_back_end
@pytest.mark.parametrize("kind", ["right", "wrong", "uniform"])
def test_the_mean_of_n_gradients_nears_the_exact_one_as_the_root_of_n(case, kind):
    assert falls_as_the_root(case, kind)


@on_every_back_end
def test_a_biased_draw_fails_that_test(case, monkeypatch):
    backend = drawn.load(case.backend)
    fair = backend.draw

    def from_a_flatter_softmax(hidden, classes, *rest):
        return fair(hidden, classes, *rest)._replace(classes=fair(0.5 * hidden, classes, *rest).classes)

    monkeypatch.setattr(backend, "draw", from_a_flatter_softmax)
    assert not falls_as_the_root(case, "wrong")


@on_every_back_end
def test_a_confident_row_keeps_its_small_loss_and_gradient(case):
    layer = make_layer(case, alpha=0.0, bias=False, draws=CLASSES, reduction="none")
    hidden, labels = confident_rows(layer, "right", 30)
    best, second = logits_of(layer, hidden).topk(2).values.T
    row = (best - second).argmax()
    inputs = hidden[row, None] * 20 / (best - second)[row], labels[row, None]
    expected = exact_step(case, layer, *inputs)
    assert expected[0] < 1e-7
    assert_same_results(step(layer, *inputs), expected, 1e-4)


@on_every_back_end
def test_a_nan_stays_in_its_row_and_an_ignored_one_counts_for_nothing(case):
    layer = make_layer(case, reduction="none")
    hidden, labels, _ = batch(layer)
    hidden[1] = torch.nan
    assert all(result.isfinite().all() for result in step(layer, hidden, labels))
    hidden[4, 2] = torch.nan
    loss, hidden_grad, *_ = step(layer, hidden, labels)
    assert loss.isnan().nonzero().tolist() == hidden_grad.isnan().any(1).nonzero().tolist() == [[4]]
    assert loss[1] == 0 and not hidden_grad[1].any()


def test_a_batch_of_ignored_rows_has_no_mean_and_no_gradient():
    loss, *grads = step(make_layer(CPU), torch.randn(3, 5), torch.full((3,), -100))
    assert loss.isnan() and not any(grad.any() for grad in grads)


@pytest.mark.parametrize("scale", [0.0, 1e-6, 1e4])
def test_rows_of_any_length(scale):
    layer = make_layer(CPU, draws=CLASSES, bias=False)
    hidden, labels, _ = batch(layer)
    assert_same_results(
        step(layer, scale * hidden, labels), exact_step(CPU, layer, scale * hidden, labels), 1e-5
    )


def test_two_classes():
    layer = make_layer(CPU, classes=2, draws=1)
    inputs = batch(layer)
    assert_same_results(step(layer, *inputs), exact_step(CPU, layer, *inputs), 1e-5)


def test_class_dim():
    layer = make_layer(CPU, draws=CLASSES, class_dim=1, reduction="none")
    hidden, labels, upstream = (
        torch.randn(2, 5, 3, 4),
        torch.randint(CLASSES, (2, 3, 4)),
        torch.randn(2, 3, 4),
    )
    actual = step(layer, hidden, labels, upstream)
    layer.draws = None
    assert_same_results(actual, step(layer, hidden, labels, upstream), 1e-5)


def test_a_label_out_of_range_is_named():
    with pytest.raises(IndexError, match="label 38 is out of range.*partial_labels=True"):
        step(make_layer(CPU), torch.randn(2, 5), torch.tensor([0, 38]))
