"""From what a source gives, and the user's classes, to the canonical tree or a checked matrix."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._core.names import clean, show
from ..errors import TaxonomyError
from ..inputs.forest import Forest, Matrix
from . import ultrametric
from .aliases import find_aliases
from .labels import default_classes
from .matching import check_unrepeated, match_classes
from .parents import choose_parents, refuse_several, with_extra_parents
from .tree import Floats, Name, Tree, arrange_tree

Choices = list[list[Name]] | None  # the ways to read `classes=`, the likeliest first


def assemble_tree(forest: Forest, choices: Choices, multiple_parents: str = "all") -> Tree:
    parents, several = choose_parents(forest, multiple_parents)
    if choices is None:
        nodes, classes = default_classes(forest, parents)
    else:
        nodes, classes = match_classes(forest, parents, choices)
    if several and multiple_parents == "error":
        refuse_several(forest, parents, several, nodes)

    class_nodes = np.array(nodes, dtype=np.int64)
    if np.bincount(class_nodes).max(initial=0) > 1:
        _check_items(forest, nodes, classes)
    tree, sources = arrange_tree(
        parents, forest.names, class_nodes, forest.heights, classes, forest.ranks, forest.node_ranks
    )
    if several and multiple_parents == "all":
        tree, sources = with_extra_parents(forest, tree, sources)
    return replace(tree, aliases=find_aliases(forest, tree, sources, class_nodes))


def assemble_matrix(matrix: Matrix, choices: Choices) -> tuple[Tree | Floats, list[Name]]:
    """`classes=` picks among named rows, and names rows that have no names."""
    values, names = matrix.values, matrix.names
    if names is None:
        names = list(range(len(values))) if choices is None else choices[0]
        if len(names) != len(values):
            raise TaxonomyError(f"expected {len(values)} class names, one for each row, got {len(names)}")
    elif choices is not None:
        check_unrepeated(names)
        parents = np.full(len(names), -1)
        rows, names = match_classes(Forest.from_parents(names, parents), parents, choices)
        values = values[np.ix_(rows, rows)]
    values = ultrametric.as_square(values)
    check_unrepeated(names)
    ultrametric.check_distances(values, names)
    return ultrametric.recover_tree(values, names) or (values + values.T) / 2, names


def _check_items(forest: Forest, nodes: list[int], classes: list[Name]) -> None:
    """Classes may share a node only as different ids of one column, like genomes of one species."""
    texts = set(map(clean, classes))
    if len(texts) == len(classes) and any(texts <= set(values) for values, _ in forest.ids):
        return
    first: dict[int, Name] = {}
    for node, name in zip(nodes, classes):
        if node in first:
            also = "" if first[node] == name else f": {show(name)} is the same node"
            raise TaxonomyError(f"class {show(first[node])} is repeated{also}")
        first[node] = name
