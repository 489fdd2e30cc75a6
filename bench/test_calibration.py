"""Answers at a stated accuracy, and ancestor labels on an ontology."""

from __future__ import annotations

from collections.abc import Callable

import pytest
import torch

import haframe_fast as hf
from bench.harness import Report
from tests.support import shared_file

Race = Callable[..., dict[str, float]]


@pytest.fixture(scope="module")
def hpo() -> hf.Taxonomy:
    return hf.Taxonomy.read(shared_file("taxonomies/hp.obo.gz"))


def test_answers_beside_node_probabilities(hpo: hf.Taxonomy, race: Race, report: Report) -> None:
    logits = 4 * torch.randn(128, hpo.num_classes)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    one, three, sets = (hf.prediction.calibrate(logits, labels, hpo, max_nodes=n) for n in (1, 3, None))
    seconds = race(
        {
            "one node": lambda: one.predict(logits),
            "three nodes": lambda: three.predict(logits),
            "a set of classes": lambda: sets.predict(logits),
            "sums": lambda: hf.prediction.node_probabilities(logits, hpo),
        }
    )
    for name in ("one node", "three nodes", "a set of classes"):
        report.cost(f"HPO, 128 answers of {name}", "node_probabilities", seconds[name], seconds["sums"])


def test_labels_that_the_kernel_cannot_serve(hpo: hf.Taxonomy, race: Race, report: Report) -> None:
    frame = hf.build_frame(hpo, gamma=3.0)
    criterion = hf.FixedFrameLoss(frame, partial_labels=True)
    features = torch.randn(256, frame.dim, requires_grad=True)
    groups = torch.tensor(frame.tables.ancestor_runs[:, 0]).unique()
    scattered, classes = groups[torch.randint(len(groups), (256,))], torch.randint(frame.dim, (256,))
    seconds = race(
        {
            "groups": lambda: torch.autograd.grad(criterion(features, scattered), features),
            "classes": lambda: torch.autograd.grad(criterion(features, classes), features),
        }
    )
    report.cost("HPO, loss of groups that are no subtree", "classes", seconds["groups"], seconds["classes"])
