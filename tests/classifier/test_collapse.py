import itertools
import math

import numpy as np
import pytest
import torch

import haframe_fast as hf
from haframe_fast import synthetic


def frame_of(count, **settings):
    return hf.build_frame(synthetic.ragged_taxonomy(count), gamma=2, **settings)


@pytest.mark.parametrize("max_classes", [None, 6])
@pytest.mark.parametrize("settings", [{}, {"method": "eigen", "dim": 20}], ids=["tree", "wide"])
def test_batches_add_up_to_the_definition(settings, max_classes):
    frame = frame_of(15, **settings)
    labels = torch.randint(1, 15, (200,))  # class 0 is never seen
    features = frame.vectors(labels) + torch.randn(200, frame.dim) + 0.5
    stats = hf.CollapseStats(frame, max_classes=max_classes)
    stats.update(features[:50].reshape(5, 10, -1), labels[:50].reshape(5, 10))
    stats.update(features[50:], labels[50:])
    stats.update(features[:3] * 99, torch.full((3,), -100))

    seen = [label for label in stats.labels.tolist() if label]
    assert len(stats.labels) == (max_classes or 15)
    vectors, expected = frame.vectors(seen), {}
    for prefix, center in {"": 0, "centered_": features.mean(0)}.items():
        means = torch.stack([features[labels == label].mean(0) - center for label in seen])
        gaps = [
            float(torch.cosine_similarity(means[i], means[j], dim=0) - vectors[i] @ vectors[j])
            for i, j in itertools.combinations(range(len(seen)), 2)
        ]
        expected[f"{prefix}angle_mean"], expected[f"{prefix}angle_std"] = np.abs(gaps).mean(), np.std(gaps)
        expected[f"{prefix}self_duality"] = float(
            (means / means.norm() - vectors / vectors.norm()).square().sum()
        )
    assert stats.compute() == pytest.approx(expected, rel=1e-5)


def test_features_on_the_frame_have_collapsed_at_100_000_classes():
    frame = hf.build_frame(synthetic.ranked_taxonomy(100_000), gamma=3)
    stats = hf.CollapseStats(frame)
    assert len(stats.labels) == 83
    stats.update(7 * frame.vectors(stats.labels[:12]), stats.labels[:12])
    values = stats.compute()
    assert max(values["angle_mean"], values["angle_std"], values["self_duality"]) < 1e-5


def test_fewer_than_two_classes_give_nan_and_reset_forgets():
    stats = hf.CollapseStats(frame_of(4))
    stats.update(torch.randn(4, 4), torch.arange(4))
    with torch.inference_mode():
        stats.reset()
    stats.update(torch.randn(2, 4), torch.tensor([1, 1]))
    assert [math.isnan(value) for value in stats.compute().values()] == [True] * 6


def test_bad_input_is_named():
    stats = hf.CollapseStats(frame_of(4))
    with pytest.raises(ValueError, match=r"target of shape \(2,\), got \(3,\)"):
        stats.update(torch.zeros(2, 4), torch.arange(3))
    with pytest.raises(IndexError, match="label 4"):
        stats.update(torch.zeros(1, 4), torch.tensor([4]))
    with pytest.raises(ValueError, match="max_classes of at least 2"):
        hf.CollapseStats(frame_of(4), max_classes=1)


def test_logits_are_not_taken_for_features():
    frame = hf.build_frame(synthetic.ranked_taxonomy(20), gamma=2.0)
    stats, logits, labels = hf.CollapseStats(frame), frame(torch.randn(20, 20)), torch.arange(20)
    with pytest.raises(ValueError, match="got the logits"):
        stats.update(logits, labels)
    stats.update(frame.inverse(frame(frame.vectors())), labels)
    assert stats.compute()["angle_mean"] < 1e-5
