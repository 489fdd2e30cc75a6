"""Signs in a finished forest that its file has a slip, or holds marks that were taken for names."""

import re
from collections.abc import Iterator

import numpy as np

from ..._core.names import fold, show
from ...inputs.forest import Forest
from ..tree import Name, pick
from .job import EDGE_FORMATS, Job


def find(forest: Forest, job: Job) -> Iterator[str]:
    names, roots, is_leaf = forest.names, forest.roots(), forest.is_leaf()
    if job.found in ("paths", "ranks", "outline", "nested"):
        # A slip in a group's name makes a second group, and so does a confidence, as in "Bacilli(98)".
        seen: dict[tuple[int, str], Name] = {}
        inner, above = np.flatnonzero(~is_leaf), np.full(len(names), -1)
        above[forest.below] = forest.above
        for parent, name in zip(above[inner].tolist(), pick(names, inner)):
            if (first := seen.setdefault((parent, re.sub(r"(?<=\S)\(\d+\)$", "", fold(name))), name)) != name:
                yield f"took {show(first)} and {show(name)} for two nodes"
    if job.found in EDGE_FORMATS and len(roots) > 1:
        # A slip in a parent's name, a list of parents or a stray line splits off a root of its own.
        parents = dict(zip(forest.below.tolist(), forest.above.tolist()))
        folded = {fold(part): r for r in roots for part in [names[r], *re.split("[|;]", str(names[r]))]}
        for node, name in enumerate(names):
            if (root := folded.get(fold(name), node)) not in (node, parents.get(node)):
                yield f"took {show(names[root])} and {show(name)} for two nodes"
        for root in roots if len(roots) == 2 and len(names) > 5 and not job.classes else ():
            if len(below := forest.below[forest.above == root]) == 1 and is_leaf[below[0]]:
                yield f"kept {show((names[root], names[below[0]]))}, which could be a stray line"
    for root in roots if len(roots) > 1 else ():  # where bullets or brackets end up
        if re.fullmatch(r"\W+", str(names[root])):
            yield f"took {show(names[root])} for a name"
