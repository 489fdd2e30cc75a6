"""`margin` against the dense formula: cross-entropy on ``z - margin * S[label]``."""

import pytest
import torch
import torch.nn.functional as F

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.ops import margin
from tests.support import loss_and_grad, relative_error

CLASSES, ROWS, MARGIN, ALPHA = 37, 11, 2.5, 0.3
TAXONOMY = synthetic.ragged_taxonomy(CLASSES)


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(margin, "CPU_ELEMENTS", 4 * CLASSES)


def frame_of(**settings):
    return hf.build_frame(TAXONOMY, gamma=2.0, dtype=torch.float64, **settings)


def expected_loss(frame, x, target, **options):
    shares = target if target.is_floating_point() else F.one_hot(target.clamp_min(0), CLASSES).double()
    entropy = F.cross_entropy(frame(x) - MARGIN * shares @ frame.similarity(), target, **options)
    return (1 - ALPHA) * entropy + hf.fixed_frame_loss(x, target, frame, ALPHA, beta=0.0, **options)


@pytest.mark.parametrize("settings", [{}, {"method": "eigen", "dim": 40}], ids=["tree", "dense"])
@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("kind", ["labels", "all options", "probabilities"])
def test_the_loss_and_its_gradient(settings, backend, reduction, kind):
    frame, options = frame_of(**settings), {"reduction": reduction}
    x, target = torch.randn(ROWS, frame.dim, dtype=torch.float64), torch.randint(CLASSES, (ROWS,))
    if kind == "all options":
        target[3] = -100
        options |= {"weight": torch.rand(CLASSES, dtype=torch.float64), "label_smoothing": 0.1}
    elif kind == "probabilities":
        target = torch.randn(ROWS, CLASSES, dtype=torch.float64).softmax(1)
    criterion = hf.FixedFrameLoss(frame, ALPHA, margin=MARGIN, backend=backend, **options)
    upstream = torch.rand(ROWS, dtype=torch.float64) if reduction == "none" else None
    actual = loss_and_grad(lambda x: criterion(x, target), x, upstream)
    expected = loss_and_grad(lambda x: expected_loss(frame, x, target, **options), x, upstream)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-12)
    torch.testing.assert_close(criterion(x, target, details=True).logits, frame(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("chunk_size", [None, 5])
def test_the_layer(dtype, chunk_size):
    frame, target = frame_of(), torch.randint(CLASSES, (ROWS,))
    layer = hf.FrameLinear(8, frame, alpha=ALPHA, chunk_size=chunk_size, dtype=dtype)
    layer.margin = MARGIN
    hidden, limit = torch.randn(ROWS, 8).to(dtype), max(1e-5, 2 * torch.finfo(dtype).eps)
    exact = [parameter.detach().double().requires_grad_() for parameter in layer.parameters()]
    loss, expected = layer(hidden, target), expected_loss(frame, F.linear(hidden.double(), *exact), target)
    (loss + expected).backward()
    assert relative_error(loss, expected) < limit
    assert relative_error(layer.loss_from_logits(layer(hidden), target), expected) < limit
    assert relative_error(layer.feature_weight.grad, exact[0].grad) < limit
    assert layer.with_frame(frame).margin == MARGIN


def test_an_ancestor_label_has_no_margin():
    frame, x = frame_of(), torch.randn(TAXONOMY.num_nodes, CLASSES, dtype=torch.float64)
    labels, options = torch.arange(len(x)), {"partial_labels": True, "reduction": "none"}
    plain, wider = (hf.fixed_frame_loss(x, labels, frame, margin=each, **options) for each in (0, MARGIN))
    torch.testing.assert_close(wider[CLASSES:], plain[CLASSES:])
    assert (wider[:CLASSES] > plain[:CLASSES]).all()


def test_under_compile():
    layer, hidden, target = hf.FrameLinear(8, frame_of(), margin=MARGIN), torch.randn(4, 8), torch.arange(4)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(hidden, target), layer(hidden, target))


def test_bad_input():
    for value in (-1, float("inf"), float("nan")):
        with pytest.raises(ValueError, match="finite margin of at least 0"):
            hf.FixedFrameLoss(frame_of(), margin=value)
    with pytest.raises(ValueError, match="a margin needs the exact gradient"):
        hf.FrameLinear(8, frame_of(), margin=1, draws=8)
    with pytest.raises(IndexError, match="37"):
        hf.FixedFrameLoss(frame_of(), margin=1)(torch.randn(1, CLASSES), torch.tensor([CLASSES]))
