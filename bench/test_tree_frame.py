"""Building a tree frame, up to its first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import haframe_fast as hf
from bench.harness import Report, in_fresh_process
from haframe_fast import synthetic

EDGES = """
import torch, haframe_fast as hf
from haframe_fast import synthetic
tree = synthetic.ranked_taxonomy(1_000_000).tree
edges = [(tree.names[parent], name) for parent, name in zip(tree.parents.tolist()[1:], tree.names[1:])]
del tree
"""


def test_beside_eigendecompositions(race: Callable[..., dict[str, float]], report: Report) -> None:
    # Not the other benchmarks' tree: equal frames share their tables.
    taxonomy, row = synthetic.ranked_taxonomy(1010, seed=1), torch.ones(1010)
    similarity = hf.build_frame(taxonomy, gamma=5.0, dtype=torch.float64).similarity()
    seconds = race(
        {
            "ours": lambda: hf.build_frame(taxonomy, gamma=5.0)(row),
            "values": lambda: torch.linalg.eigvalsh(similarity),
            "vectors": lambda: torch.linalg.eigh(similarity),
        }
    )
    search = 100 * seconds["values"] + seconds["vectors"]  # only the last of the 101 needs eigenvectors
    report.speedup("tree frame, K = 1,010", "101 eigendecompositions", seconds["ours"], search, at_least=1000)


def test_a_million_classes(benchmark: Any, report: Report) -> None:
    build = "hf.build_frame(hf.Taxonomy.from_edges(edges), gamma=5.0)(torch.ones(1_000_000))"
    seconds, peak = benchmark.pedantic(in_fresh_process, (EDGES, build))
    report.figure("tree frame, K = 1,000,000", "from edges to the first logits", seconds, "s")
    report.figure("tree frame, K = 1,000,000", "peak of the whole process", peak / 1e6, "MB", at_most=1000)
