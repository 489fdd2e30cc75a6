"""The loss on the CPU, forward plus backward."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import haframe_fast as hf
from bench import baselines
from bench.baselines import ALPHA, forward_backward
from bench.harness import Report, Step, peak_memory
from haframe_fast import synthetic
from tests.support import shared_file

Race = Callable[..., dict[str, float]]

OURS, BARE, COMPILED = "ours", "bare F.cross_entropy", "dense torch.compile"
LARGEST_DENSE = 12_000  # classes; the two K x K matrices of 100,000 would take 80 GB
LARGEST_LOOP = 1_100  # the loop keeps rows x K x K values for backward
# By classes and rows: the least speed-up over torch.compile, and the most time over cross-entropy.
TARGETS = {(100, 64): (2, None), (1010, 256): (25, 1), (10_000, 256): (150, 1)}
# The most time over the faster of eager and compiled cross-entropy, at 256 rows.
REAL_TREES = {
    "taxonomies/inaturalist19_isa.txt": 0.7,
    "taxonomies/inat21.csv": 0.5,
    "features/hpo_edges.txt": 0.5,
    "taxonomies/wordnet.parent-child.txt": 0.7,
    "taxonomies/google_with_ids.en-US.txt": None,
    "taxonomies/ebird_2024_taxonomy.csv": None,
    "taxonomies/wol_nodes.dmp": None,
}


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "source" in metafunc.fixturenames:
        files = metafunc.config.getoption("--taxonomy", [])
        metafunc.parametrize(
            "source", [100, 1010, 10_000, 100_000, 1_000_000, *files], ids=lambda s: getattr(s, "name", s)
        )


@functools.cache
def frame_of(source: int | Path) -> hf.Frame:
    taxonomy = hf.Taxonomy.read(source) if isinstance(source, Path) else synthetic.ranked_taxonomy(source)
    return hf.build_frame(taxonomy, gamma=5.0)


@functools.cache
def real_frame(name: str) -> hf.Frame:
    classes = np.load(shared_file("features/hpo_test.npz"))["classes"].tolist() if "hpo" in name else None
    form = "parent-child" if "parent-child" in name else None
    taxonomy = hf.Taxonomy.read(shared_file(name), format=form, classes=classes, multiple_parents="first")
    return hf.build_frame(taxonomy, gamma=5.0)


def batch(rows: int, classes: int, dtype: torch.dtype = torch.float32) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(rows, classes).to(dtype), torch.randint(classes, (rows,))


def beside_cross_entropy(
    frame: hf.Frame, features: torch.Tensor, target: torch.Tensor, smoothing: float = 0.0
) -> dict[str, Step]:
    criterion = hf.FixedFrameLoss(frame, ALPHA, label_smoothing=smoothing, backend="cpu")
    return {
        OURS: forward_backward(criterion, features, target),
        BARE: forward_backward(
            functools.partial(F.cross_entropy, label_smoothing=smoothing), features, target
        ),
    }


def race_cross_entropy(
    race: Race,
    report: Report,
    case: str,
    frame: hf.Frame,
    rows: int,
    dtype: torch.dtype,
    at_most: float | None,
) -> None:
    features, labels = batch(rows, frame.num_classes, dtype)
    steps = beside_cross_entropy(frame, features, labels)
    steps["compiled"] = forward_backward(baselines.compiled(F.cross_entropy), features, labels)
    seconds = race(steps | {"copy": features.clone})
    faster = min(BARE, "compiled", key=seconds.__getitem__)
    note = f" ({faster}); {seconds[OURS] / seconds['copy']:.1f} times a copy of the features"
    case = f"{case} {rows:,} x {frame.num_classes:,}, {str(dtype).removeprefix('torch.')}"
    report.cost(case, "the faster cross-entropy", seconds[OURS], seconds[faster], at_most=at_most, note=note)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", REAL_TREES)
def test_real_trees(race: Race, report: Report, name: str, dtype: torch.dtype) -> None:
    race_cross_entropy(race, report, Path(name).name, real_frame(name), 256, dtype, REAL_TREES[name])


def test_ancestor_labels(race: Race, report: Report) -> None:
    frame = real_frame("taxonomies/inat21.csv")
    features, labels = batch(256, frame.num_classes)
    begin, end = torch.tensor(frame.tables.ancestor_spans).T
    chosen = torch.rand(256) < 0.3
    # A node's chance is its share of the classes, so each rank of the taxonomy is drawn as often.
    ancestors = frame.num_classes + torch.multinomial((end - begin).float(), 256, replacement=True)
    criterion = hf.FixedFrameLoss(frame, ALPHA, partial_labels=True, backend="cpu")
    seconds = race(
        {
            OURS: forward_backward(criterion, features, torch.where(chosen, ancestors, labels)),
            "plain": beside_cross_entropy(frame, features, labels)[OURS],
        }
    )
    case = "inat21.csv 256 x 10,000, 30% ancestor labels"
    report.cost(case, "plain labels", seconds[OURS], seconds["plain"], at_most=1.5)


def test_tree_loss(race: Race, report: Report, source: int | Path) -> None:
    frame = frame_of(source)
    classes = frame.num_classes
    rows = 64 if classes <= 100 or classes > 100_000 else 256
    features, labels = batch(rows, classes)
    steps = beside_cross_entropy(frame, features, labels) | {"a copy of the features": features.clone}
    if classes <= LARGEST_DENSE:
        dense = (features, labels, frame.vectors(), frame.similarity())
        torch.testing.assert_close(
            hf.fixed_frame_loss(features, labels, frame, ALPHA), baselines.dense_loss(*dense)
        )
        steps[COMPILED] = forward_backward(baselines.compiled_dense_loss(), *dense)
        steps["dense eager"] = forward_backward(baselines.dense_loss, *dense)
        if classes <= LARGEST_LOOP:
            steps["a loop over classes"] = forward_backward(baselines.class_loop_loss, *dense)

    seconds = race(steps)
    peaks = {name: peak_memory(step) for name, step in steps.items()}
    case = f"{source.name if isinstance(source, Path) else 'tree'} {rows} x {classes:,}"
    over_compiled, of_bare = TARGETS.get((classes, rows), (None, None))
    for name in list(steps)[1:]:
        ours, theirs = peaks[OURS], peaks[name]
        note = (
            "" if ours is None or theirs is None else f"; peak {ours / 1e6:.1f} against {theirs / 1e6:.1f} MB"
        )
        if "dense" in name or "loop" in name:
            report.speedup(
                case,
                name,
                seconds[OURS],
                seconds[name],
                at_least=over_compiled if name == COMPILED else None,
                note=note,
            )
        else:
            report.cost(
                case, name, seconds[OURS], seconds[name], at_most=of_bare if name == BARE else None, note=note
            )


def test_time_for_each_element(race: Race, report: Report) -> None:
    shapes = {"large": (64, 1_000_000), "small": (256, 10_000)}
    seconds = race(
        {
            name: beside_cross_entropy(frame_of(k), *batch(rows, k))[OURS]
            for name, (rows, k) in shapes.items()
        },
        2.0,
    )
    large, small = (1e9 * seconds[name] / (rows * classes) for name, (rows, classes) in shapes.items())
    note = f"{large:.2f} against {small:.2f} ns"
    report.figure(
        "tree 64 x 1,000,000", "time an element over 256 x 10,000", large / small, "x", at_most=3, note=note
    )


@pytest.mark.parametrize(("rows", "classes", "at_most"), [(1, 1_000_000, 2), (1_000_000, 10, None)])
def test_extreme_shapes(race: Race, report: Report, rows: int, classes: int, at_most: float | None) -> None:
    race_cross_entropy(race, report, "tree", frame_of(classes), rows, torch.float32, at_most)


def test_a_deep_tree(race: Race, report: Report) -> None:
    frame = hf.build_frame(synthetic.chain_taxonomy(5000), gamma=5.0)
    race_cross_entropy(race, report, "5,000 levels", frame, 256, torch.float32, 2)


@pytest.mark.parametrize("variant", ["bfloat16", "float16", "float64", "smoothing", "probabilities"])
def test_types_and_options(race: Race, report: Report, variant: str) -> None:
    features, target = batch(256, 10_000, getattr(torch, variant, torch.float32))
    if variant == "probabilities":
        target = torch.randn(256, 10_000).softmax(1)
    seconds = race(
        beside_cross_entropy(frame_of(10_000), features, target, 0.1 if variant == "smoothing" else 0.0)
    )
    report.cost(f"tree 256 x 10,000, {variant}", BARE, seconds[OURS], seconds[BARE])


def test_logits(race: Race, report: Report) -> None:
    frame, (features, _) = frame_of(10_000), batch(256, 10_000)
    seconds = race({OURS: lambda: frame(features), "copy": features.clone})
    report.cost("frame(x) 256 x 10,000", "a copy of the features", seconds[OURS], seconds["copy"])


def test_dense_loss(race: Race, report: Report) -> None:
    frame = hf.build_frame(synthetic.ranked_taxonomy(1010), gamma=5.0, method="eigen")
    vectors, (features, labels) = frame.vectors(), batch(256, 1010)
    steps = {
        OURS: forward_backward(hf.FixedFrameLoss(frame, ALPHA, backend="cpu"), features, labels),
        COMPILED: forward_backward(
            baselines.compiled_dense_loss(), features, labels, vectors, frame.similarity()
        ),
        "products": lambda: features @ vectors.T @ vectors,
    }
    seconds, case = race(steps, 2.0), "dense 256 x 1,010"
    report.speedup(case, COMPILED, seconds[OURS], seconds[COMPILED], at_least=1)
    report.cost(case, "its two matrix products", seconds[OURS], seconds["products"], at_most=1.15)
