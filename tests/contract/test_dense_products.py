"""The dense loss's steps around its row kernel, with the arithmetic of a GPU's products on the CPU."""

import pytest
import torch
import torch.nn.functional as F

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.interface import products
from tests.contract.cases import GPU, HALF_TYPES
from tests.support import assert_within_contract, dense_loss, loss_and_grad, relative_error

CLASSES = 200
BACKEND = "triton" if GPU == "cuda" else "cpu"


@pytest.fixture(scope="module")
def frame():
    return hf.build_frame(synthetic.ranked_taxonomy(CLASSES), gamma=2.0, method="eigen", device=GPU)


@pytest.fixture
def split_calls(monkeypatch):
    """The operands' types in each product. A product of two half-type numbers is exact in float32."""
    calls, on_gpu = [], products._product

    def product(left, right):
        calls.append({left.dtype, right.dtype})
        return on_gpu(left, right) if left.is_cuda else left.float() @ right.float()

    monkeypatch.setattr(products, "_repays_split", lambda *_: True)
    monkeypatch.setattr(products, "_product", product)
    return calls


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize(
    ("length", "noise", "alpha"), [(1, 20, 0.4), (1, 0.02, 1.0), (1e-6, 20, 0.4), (1e5, 1e-4, 0.4)]
)
def test_split_products_keep_the_contract(frame, split_calls, dtype, length, noise, alpha):
    vectors, labels = length * frame.vectors(), torch.randint(CLASSES, (64,), device=GPU)
    near = frame.vectors()[labels] if alpha == 1 else 0
    features = (near + noise * F.normalize(torch.randn(64, CLASSES, device=GPU))).to(dtype)
    options = {"alpha": alpha, "reduction": "sum" if length == 1 else "mean"}
    actual = loss_and_grad(
        lambda x: hf.fixed_frame_loss(x, labels, vectors, backend=BACKEND, **options), features
    )
    expected = loss_and_grad(
        lambda x: dense_loss(x, labels.cpu(), vectors.cpu().double(), **options), features.cpu().double()
    )
    assert split_calls == 5 * [{dtype}]
    assert_within_contract(actual[0], expected[0], dtype)
    assert_within_contract(actual[1], expected[1], dtype)


@pytest.mark.parametrize("owner", [torch.backends, torch.backends.cuda.matmul], ids=["all", "matmul"])
def test_tf32_is_off_within_and_back_after(owner):
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision, torch.backends.fp32_precision
    try:
        settings.fp32_precision, owner.fp32_precision = "none", "tf32"
        with products.full_float32(torch.device("cuda")):
            assert settings.fp32_precision == "ieee"
        assert settings.fp32_precision == "tf32"
        owner.fp32_precision = "ieee"
        assert settings.fp32_precision == "ieee"
    finally:
        settings.fp32_precision, torch.backends.fp32_precision = before


@pytest.mark.parametrize("other", [0.0, 1e-5, 0.3])
def test_probabilities_near_collapse(frame, other):
    labels = torch.arange(0, CLASSES, 5, device=GPU)
    siblings = frame.similarity(labels).topk(2).indices[:, 1]
    target = (1 - other) * F.one_hot(labels, CLASSES) + other * F.one_hot(siblings, CLASSES)
    features = 5 * target @ frame.vectors() + 1e-4 * torch.randn(len(labels), CLASSES, device=GPU)

    cos = F.normalize(features.double()) @ frame.vectors().double().T
    exact = (target * (cos[:, None] - frame.similarity()).square().sum(2)).sum(1)
    loss = hf.fixed_frame_loss(features, target, frame, alpha=1.0, reduction="none", backend=BACKEND)
    assert loss.min() >= 0
    assert (loss - exact).abs().max() < 1e-7 or relative_error(loss, exact) < 1e-5
