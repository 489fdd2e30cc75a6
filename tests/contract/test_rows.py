"""Each row's loss, over small trees and all options. A mean over many rows would hide one wrong row.

A module that imports these tests gives them its own `case` fixture.
"""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import haframe_fast as hf
from tests.support import dense_loss

ROWS = 24


def draw_target(kind, num_classes, generator):
    first, second = torch.randint(num_classes, (2, ROWS), generator=generator)
    if kind == "labels":
        return first.index_fill(0, torch.tensor(1), -100)
    if kind == "mixup":
        share = torch.rand(ROWS, 1, generator=generator)
        return share * F.one_hot(first, num_classes) + (1 - share) * F.one_hot(second, num_classes)
    return (2 * torch.randn(ROWS, num_classes, generator=generator)).softmax(1)


def test_a_target_whose_likeliest_class_has_the_lower_logit(case):
    if case.kind != "tree":
        frame = hf.DenseFrame.from_vectors(torch.eye(2, device=case.device))
    else:
        frame = hf.build_frame(hf.Taxonomy.from_paths(["a", "b"]), gamma=2.0, device=case.device)
    logits, target = torch.tensor([[[0.0, 1.0]], [[0.6, 0.4]]], device=case.device)
    loss = hf.fixed_frame_loss(frame.inverse(logits), target, frame, alpha=0.0, backend=case.backend)
    assert loss.item() == pytest.approx(0.913262, rel=1e-5)


@pytest.mark.parametrize("kind", ["labels", "mixup", "probabilities"])
def test_each_row_has_the_right_loss(case, kind):
    is_quick = case.backend in ("reference", "cpu") or case.device == "cuda"

    @settings(max_examples=60 if is_quick else 8)
    @given(
        num_classes=st.sampled_from([2, 3, 4, 5, 7, 12]),
        scale=st.sampled_from([1.0, 0.1, 3.0]),
        alpha=st.sampled_from([0.0, 0.4, 1.5]),
        smoothing=st.sampled_from([0.5, 0.0, 0.1, 1.0]),
        weighted=st.sampled_from([True, False]),
        seed=st.integers(0, 2**16),
    )
    def check(num_classes, scale, alpha, smoothing, weighted, seed):
        generator, vectors = torch.Generator().manual_seed(seed), case.vectors(num_classes)
        features = scale * torch.randn(ROWS, vectors.shape[1], generator=generator)
        target = draw_target(kind, num_classes, generator)
        options = {"alpha": alpha, "label_smoothing": smoothing, "reduction": "none"}
        if weighted:
            options["weight"] = (1.5 * torch.randn(num_classes, generator=generator)).exp()

        actual = case.criterion(num_classes, **options)(features.to(case.device), target.to(case.device))
        exact = dense_loss(features.double(), target, vectors, **options)
        eager_error = (dense_loss(features, target, vectors.float(), **options) - exact).abs()
        limit = torch.maximum(1e-5 * exact, 2 * eager_error).clamp_min(1e-7)
        errors = (actual.cpu() - exact).abs() / limit
        assert errors.max() <= 1, f"row {errors.argmax()} is off by {errors.max():.3g} times the limit"

    check()
