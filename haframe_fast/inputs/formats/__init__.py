"""One reader for each format. It follows a `Reading`, and gives a `Forest` or a `Matrix`."""

from typing import Any

from ..forest import Forest, Matrix
from ..reading import EDGE_FORMATS, Reading
from . import codes, darwin_core, edges, matrix, nested, newick, obo, outline, paths, pickles, saved

READERS: dict[Any, Any] = {
    **dict.fromkeys([*EDGE_FORMATS, "parents", "ncbi"], edges.read),
    "children": edges.read_children,
    "parent-rows": edges.read_parent_rows,
    "paths": paths.read,
    "ranks": paths.read_ranks,
    "outline": outline.read,
    "codes": codes.read,
    "darwin-core": darwin_core.read,
    "nested": nested.read,
    "obo": obo.read,
    "newick": newick.read,
    "distances": matrix.read,
    "pickle": pickles.read,
    "saved": saved.read,
}


def follow(reading: Reading, content: Any) -> Forest | Matrix:
    return READERS[reading.format](content, reading)
