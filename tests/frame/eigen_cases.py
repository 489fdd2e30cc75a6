"""Distances that no tree gives, and the paper's construction done the slow way."""

import numpy as np
import pytest
import torch

import haframe_fast as hf
from tests.support import official_values, shared_file

OFFICIAL = ["cifar100", "fgvc_aircraft"]
OFFICIAL += [pytest.param(name, marks=pytest.mark.slow) for name in ("inat2019", "tiered_imagenet")]


def official_taxonomy(name):
    path, classes = shared_file(official_values(name)["file"]), None
    if name == "tiered_imagenet":  # its distance file also lists inner nodes
        classes = hf.Taxonomy.read(shared_file("taxonomies/tiered_imagenet_isa.txt")).classes
    return hf.Taxonomy.read(path, classes=classes)


def point_distances(count, seed=0, dim=4):
    points = np.random.default_rng(seed).normal(size=(count, dim))
    return np.linalg.norm(points[:, None] - points, axis=-1)


def bipartite_distances(side=3):
    """Hops in a complete bipartite graph: a metric whose S is indefinite at a small gamma."""
    in_first = np.arange(2 * side) < side
    return np.where(in_first[:, None] == in_first, 2.0, 1.0) * (1 - np.eye(2 * side))


def similarity(distances, gamma, s_min):
    relative = np.asarray(distances) / np.asarray(distances).max()
    return 1 - (1 - s_min) * relative if gamma is None else (1 - s_min) * np.exp(-gamma * relative) + s_min


def searched_floor(distances, gamma):
    """The lowest of the paper's candidates whose S has only positive eigenvalues, or None."""
    grid = np.linspace(-1 / (len(distances) - 1), -1, 100)
    return min(
        (s for s in grid if np.linalg.eigvalsh(similarity(distances, gamma, s))[0] > 1e-10), default=None
    )


def eigen_frame(taxonomy, gamma=2.0, **options):
    return hf.build_frame(taxonomy, gamma=gamma, **{"method": "eigen", "dtype": torch.float64} | options)


def assert_gram(frame, expected, tolerance=1e-12):
    vectors = frame.vectors().cpu().double().numpy()
    np.testing.assert_allclose(vectors @ vectors.T, expected, rtol=0, atol=tolerance)
    np.testing.assert_allclose(frame.similarity().cpu().numpy(), expected, rtol=0, atol=tolerance)
