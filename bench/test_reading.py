"""From a file to a frame's first logits, each in a fresh process."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import pytest

import haframe_fast as hf
from bench.harness import Report, in_fresh_process
from haframe_fast import synthetic
from haframe_fast.taxonomy import Tree
from tests.support import shared_file

SETUP = "import torch, haframe_fast as hf"
TO_LOGITS = "frame = hf.build_frame({}, gamma=5.0); frame(torch.ones(frame.dim))"
PATHS = f"""{SETUP}
from bench.test_reading import paths, ranked_tree
rows = list(paths(ranked_tree.__wrapped__(1_000_000)))
"""


@cache
def ranked_tree(num_classes: int) -> Tree:
    return synthetic.ranked_taxonomy(num_classes).tree


def paths(tree: Tree) -> Iterator[tuple[Any, ...]]:
    path: list[Any] = []
    for name, depth, height in zip(tree.names, tree.depths.tolist(), tree.heights.tolist()):
        path[depth:] = [name]
        if not height:
            yield tuple(path)


def edge_list(tree: Tree) -> str:
    return "".join(
        f"{tree.names[up]},{name}\n" for up, name in zip(tree.parents.tolist()[1:], tree.names[1:])
    )


def rank_table(tree: Tree) -> str:
    return "kingdom,phylum,class,order,family,genus,species\n" + "\n".join(
        ",".join(p[1:]) for p in paths(tree)
    )


def json_records(tree: Tree) -> str:
    nodes = enumerate(zip(tree.parents.tolist(), tree.names))
    return json.dumps([{"id": node, "parent_id": up, "name": name} for node, (up, name) in nodes])


WRITERS: dict[str, Callable[[Tree], str]] = {
    "edge list": edge_list,
    "paths": lambda tree: "\n".join(" > ".join(path) for path in paths(tree)),
    "rank table": rank_table,
    "JSON records": json_records,
    "nodes.dmp": lambda tree: "".join(
        f"{i + 1}\t|\t{max(up, 0) + 1}\t|\n" for i, up in enumerate(tree.parents)
    ),
}


def to_first_logits(
    benchmark: Any, report: Report, case: str, setup: str, taxonomy: str, seconds: int | None
) -> None:
    taken, peak = benchmark.pedantic(in_fresh_process, (setup, TO_LOGITS.format(taxonomy)))
    report.figure(case, "to the first logits", taken, "s", at_most=seconds)
    report.figure(case, "peak of the whole process", peak / 1e6, "MB", at_most=1000)


def test_greengenes(benchmark: Any, report: Report) -> None:
    path = str(shared_file("taxonomies/greengenes2011.nwk.gz"))
    to_first_logits(benchmark, report, "Greengenes, Newick", SETUP, f"hf.Taxonomy.read({path!r})", 10)


def test_a_million_paths(benchmark: Any, report: Report) -> None:
    to_first_logits(
        benchmark, report, "from_paths, K = 1,000,000", PATHS, "hf.Taxonomy.from_paths(rows)", None
    )


def test_a_million_classes_in_a_file(benchmark: Any, report: Report, tmp_path: Path) -> None:
    (path := tmp_path / "edges.csv").write_text(edge_list(ranked_tree.__wrapped__(1_000_000)))
    read = f"hf.Taxonomy.read({str(path)!r})"
    to_first_logits(benchmark, report, "edge list, K = 1,000,000", SETUP, read, None)


@pytest.mark.parametrize("form", WRITERS)
def test_time_grows_linearly(benchmark: Any, report: Report, tmp_path: Path, form: str) -> None:
    def seconds_a_class(num_classes: int) -> float:
        (path := tmp_path / "taxonomy").write_text(WRITERS[form](ranked_tree(num_classes)))
        start = time.process_time()
        assert hf.Taxonomy.read(path).num_classes == num_classes
        return (time.process_time() - start) / num_classes

    small, large = seconds_a_class(20_000), benchmark.pedantic(seconds_a_class, (200_000,))
    report.cost(f"{form}, a class at K = 200,000", "a class at K = 20,000", large, small, at_most=2)
