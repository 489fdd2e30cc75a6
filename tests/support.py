"""What the tests share: the real data files, and the loss written densely with autograd."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import haframe_fast as hf

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("HAFRAME_FAST_DATA", ROOT.parent / "shared"))


def shared_file(name):
    """The path of a third-party data file. Skips the test where it is absent."""
    path = SHARED / name
    if not path.exists():
        pytest.skip(f"needs the third-party file {name}; set HAFRAME_FAST_DATA to its folder")
    return path


def run_page(page):
    """Run the Python blocks of a page of the manual, and give the names that they define."""
    text, names = (ROOT / page).read_text(encoding="utf-8"), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(block, page, "exec"), names)
    return names


def relative_error(actual, expected):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-300))


def assert_same_results(actual, expected, tolerance=1e-6):
    """Two runs' tensors, such as a loss and its gradient, agree pair by pair. 0 asks for equal values."""
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        error = relative_error(*pair)
        assert error <= tolerance, f"result {index}: relative error {error:.3g} is above {tolerance:.3g}"


def assert_same_frame(frame, other):
    assert type(frame) is type(other)
    for name in ("method", "gamma", "s_min", "seed", "classes", "taxonomy", "dtype"):
        assert getattr(frame, name) == getattr(other, name)
    assert torch.equal(frame.vectors(), other.vectors())
    assert torch.equal(frame.similarity(), other.similarity())
    assert frame.bounds() == other.bounds()


def assert_within_contract(actual, expected, dtype):
    """1e-5 in float32, 1e-11 in float64, and twice the error of rounding in the half types."""
    limit = {torch.float32: 1e-5, torch.float64: 1e-11}.get(dtype)
    if limit is None:
        limit = 1e-5 if actual.dtype == torch.float32 else 2 * relative_error(expected.to(dtype), expected)
    error = relative_error(actual, expected)
    assert error <= limit, f"relative error {error:.3g} is above {limit:.3g}"


def dense_loss(
    x,
    target,
    vectors,
    alpha=0.4,
    beta=None,
    weight=None,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
):
    """The definition, for [rows, D] float64 features. It shares no code with the package."""
    beta = (1 - alpha if alpha <= 1 else 1) if beta is None else beta
    weight = torch.ones(len(vectors), dtype=x.dtype) if weight is None else weight.to(x)
    units = F.normalize(vectors, dim=1)
    norm = x.norm(dim=1, keepdim=True)
    cos = torch.where(norm < 1e-8, 0, x @ units.T / norm.clamp_min(1e-30))
    if target.is_floating_point():
        target = target.to(x)
        similarity = units @ units.T
        squares = cos.square().sum(1, keepdim=True) - 2 * cos @ similarity + similarity.square().sum(1)
        cosine, divisor = (target * weight * squares).sum(1), len(x)
    else:
        labels = torch.where(target == ignore_index, 0, target)
        row_weight = weight[labels] * (target != ignore_index)
        cosine, divisor = row_weight * (cos - units[labels] @ units.T).square().sum(1), row_weight.sum()
    ignore = {} if target.is_floating_point() else {"ignore_index": ignore_index}
    cross_entropy = F.cross_entropy(
        x @ vectors.T, target, weight, reduction="none", label_smoothing=label_smoothing, **ignore
    )
    rows = beta * cross_entropy + alpha * cosine
    return {"none": rows, "sum": rows.sum(), "mean": rows.sum() / divisor}[reduction]


def loss_and_grad(loss_of, x, upstream=None):
    x = x.detach().requires_grad_()
    loss = loss_of(x)
    loss.backward(torch.ones_like(loss) if upstream is None else upstream.to(loss))
    return loss.detach(), x.grad


def compare_with_reference(backend, frame, features, target, **options):
    """A back end's loss, terms, logits and gradient are within the contract of the float64 reference's."""

    def run(backend, x):
        x = x.detach().requires_grad_()
        details = hf.fixed_frame_loss(x, target, frame, backend=backend, details=True, **options)
        details.loss.sum().backward()
        return *details, x.grad

    for actual, exact in zip(run(backend, features), run("reference", features.double())):
        assert_within_contract(actual, exact, features.dtype)


def compare_products_with_reference(backend, frame, values):
    """The same for a tree frame's logits and their transpose."""
    for product in (frame, frame.transpose):
        exact = product(values.double(), backend="reference")
        assert_within_contract(product(values, backend=backend), exact, values.dtype)


def official_values(name):
    return json.loads(shared_file("official/values.json").read_text())[name]


def assert_official(frame, values, tolerance=1e-9, backend="auto"):
    """Compare a frame with the figures computed with the authors' code."""
    count = values["num_classes"]
    assert frame.num_classes == count
    assert frame.classes[:3] == values["first_classes"]
    assert frame.s_min == pytest.approx(values["s_min"], rel=1e-12)
    assert list(frame.bounds()) == pytest.approx(values["bounds"], rel=1e-9)
    vectors = frame.vectors()
    rows, columns = torch.arange(16), torch.arange(count)
    mixing = torch.sin(0.7 * ((rows[:, None] + 1) * (columns + 1)).double()).to(vectors)
    labels = ((37 * rows + 11) % count).to(vectors.device)
    criterion = hf.FixedFrameLoss(frame, values["alpha"], backend=backend)
    loss, grad = loss_and_grad(lambda x: criterion(x, labels), mixing @ vectors)
    assert loss.item() == pytest.approx(values["loss"], rel=tolerance)
    assert grad.norm().item() == pytest.approx(values["grad_norm"], rel=tolerance)
    assert (
        relative_error(
            (grad @ vectors.T)[0, :5], torch.tensor(values["grad_logits_row0"], dtype=torch.float64)
        )
        < tolerance
    )
