"""Building dense frames, and the loss with the authors' signature."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytest
import torch

import haframe_fast as hf
from bench import baselines
from bench.baselines import ALPHA, forward_backward
from bench.harness import Report, in_fresh_process
from haframe_fast import compat, synthetic

Race = Callable[..., dict[str, float]]

LARGE = 10_000


@pytest.mark.parametrize("source", ["tree", "matrix"])
def test_beside_eigendecompositions(race: Race, report: Report, source: str) -> None:
    taxonomy = synthetic.ranked_taxonomy(1010)
    if source == "matrix":  # the same tree, blurred so that no tree gives it
        points = torch.rand(1010, 8, dtype=torch.float64)
        blur = torch.cdist(points, points).fill_diagonal_(0)
        taxonomy = hf.Taxonomy.from_distances(taxonomy.distance_matrix() + (blur + blur.T) / 10)
    similarity = hf.build_frame(taxonomy, gamma=5.0, method="eigen", dtype=torch.float64).similarity()
    seconds = race(
        {
            "ours": lambda: hf.build_frame(taxonomy, gamma=5.0, method="eigen"),
            "values": lambda: torch.linalg.eigvalsh(similarity),
            "vectors": lambda: torch.linalg.eigh(similarity),
        },
        2.0,
    )
    case, ours, target = f"eigen frame of a {source}, K = 1,010", seconds["ours"], {"tree": 40}.get(source)
    report.speedup(case, "101 eigendecompositions", ours, 101 * seconds["vectors"], at_least=target)
    report.speedup(case, "the same, 100 without vectors", ours, 100 * seconds["values"] + seconds["vectors"])


def test_a_batch_of_gammas(race: Race, report: Report) -> None:
    taxonomy, gammas = synthetic.ranked_taxonomy(1010), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]
    seconds = race(
        {
            "batch": lambda: hf.build_frames(taxonomy, gamma=gammas, method="eigen"),
            "loop": lambda: [hf.build_frame(taxonomy, gamma=gamma, method="eigen") for gamma in gammas],
        }
    )
    report.speedup("8 eigen frames, K = 1,010", "one at a time", seconds["batch"], seconds["loop"])


def test_ten_thousand_classes(benchmark: Any, report: Report, pytestconfig: pytest.Config) -> None:
    """On the first --taxonomy of this size, such as iNaturalist 2021, or else on a generated one."""
    name, source = "generated", f"synthetic.ranked_taxonomy({LARGE})"
    for path in pytestconfig.getoption("--taxonomy", []):
        if hf.Taxonomy.read(path).num_classes == LARGE:
            name, source = path.name, f"hf.Taxonomy.read({str(path.resolve())!r})"
            break
    setup = (
        "import torch, haframe_fast as hf\nfrom haframe_fast import synthetic\n"
        f"torch.set_num_threads({torch.get_num_threads()})\ntaxonomy = {source}"
    )
    build = "hf.build_frame(taxonomy, gamma=5.0, method='eigen')"
    seconds, peak = benchmark.pedantic(in_fresh_process, (setup, build))
    case = f"eigen frame, {name}, K = {LARGE:,}"
    report.figure(case, "time to build", seconds, "s")
    report.figure(case, "peak of the whole process", peak / 1e9, "GB", at_most=6)


@pytest.mark.parametrize(("rows", "classes"), [(64, 100), (256, 1010)])
def test_the_compat_loss(race: Race, report: Report, rows: int, classes: int) -> None:
    frame = hf.build_frame(synthetic.ranked_taxonomy(classes), gamma=5.0, method="eigen")
    vectors, similarity = frame.vectors(), frame.similarity()
    features, labels = torch.randn(rows, classes), torch.randint(classes, (rows,))
    criterion = compat.MixedLoss_CEandGeneralSCSL(classes, backend="cpu")

    def ours(leaf: torch.Tensor) -> torch.Tensor:
        return criterion(1 - ALPHA, ALPHA, vectors, leaf, labels, similarity[labels])

    torch.testing.assert_close(
        ours(features), baselines.class_loop_loss(features, labels, vectors, similarity)
    )
    seconds = race(
        {
            "ours": forward_backward(ours, features),
            "loop": forward_backward(baselines.class_loop_loss, features, labels, vectors, similarity),
        }
    )
    case, target = f"compat {rows} x {classes:,}", 50 if classes == 1010 else None
    report.speedup(case, "a loop over classes", seconds["ours"], seconds["loop"], at_least=target)
