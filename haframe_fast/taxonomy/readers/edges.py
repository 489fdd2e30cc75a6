"""Edge lists: a parent and a child on each row."""

from __future__ import annotations

from collections.abc import Sequence

from ...errors import TaxonomyError
from ..forest import Forest
from ..names import fold, show
from . import words
from .reading import Reading
from .table import Table


def read_edges(table: Table, pair: Sequence[int], reading: Reading) -> Forest:
    """`pair` holds the two columns in the file's order."""
    first, second = (table.names(column) for column in pair)
    if not table.has_header and len(table.columns) > 2 and not all(table.columns[-1]):
        row = next(row for row, cell in enumerate(table.columns[-1]) if cell)
        raise TaxonomyError(
            f"{table.where(row)} has {len(table.columns)} fields where an edge has 2: put a name that holds "
            'the separator in quotes, or pass format="paths" if each line is a path'
        )
    reading.found = reading.format or "edges"
    if reading.found == "edges":
        reading.found = _direction(first, second, [table.header[column] for column in pair])
    above, below = (first, second) if reading.found == "parent-child" else (second, first)
    forest = forest_of_pairs(table, above, below)
    doubt_roots(forest, reading)
    return forest


def forest_of_pairs(table: Table, above: Sequence[str], below: Sequence[str]) -> Forest:
    """A root may stand alone, under a blank, or as its own parent."""
    pairs = list(zip(above, below))
    if "" in below:
        known = {name for pair in pairs if pair[1] for name in pair}
        for row, (parent, child) in enumerate(pairs):
            if parent and not child and parent not in known:
                raise TaxonomyError(
                    f"{table.where(row)} has {show(parent)} alone, where an edge needs two names"
                )
        pairs = [pair for pair in pairs if pair[1]]
    parents = [parent for parent, _ in pairs if parent]
    if len(parents) < len(pairs) and len(set(parents)) == len(parents) > 1:
        inner = {"", *parents}
        if orphans := [row for row, name in enumerate(below) if not above[row] and name not in inner]:
            raise TaxonomyError(
                f"{table.where(orphans[0])} has no parent, and no parent is named twice, as merged cells "
                "leave a sheet: write the parent on every row"
            )
    if own := {parent for parent, child in pairs if parent == child}:
        own -= {child for parent, child in pairs if parent and parent != child}
        pairs = [("" if parent == child and parent in own else parent, child) for parent, child in pairs]
    return Forest.from_edges([parent for parent, _ in pairs], [child for _, child in pairs])


def chaining(first: Sequence[str], second: Sequence[str]) -> float:
    """The share of the smaller column's values that the other column has in other rows.

    It is near 1 for the edges of a deep tree, and near 0 for two ranks.
    """
    left, right = ({a for a, b in zip(*pair) if a and a != b} for pair in ((first, second), (second, first)))
    return len(left & right) / max(1, min(len(left), len(right)))


def doubt_roots(forest: Forest, reading: Reading) -> None:
    """A slip in a parent's name, or a stray line, splits off a root of its own."""
    roots, names = forest.roots(), forest.names
    if len(roots) < 2:
        return
    folded = {fold(names[root]): root for root in roots}
    parents = dict(zip(forest.below.tolist(), forest.above.tolist()))
    for node, name in enumerate(names):
        root = folded.get(fold(name), node)
        if root not in (node, parents.get(node)):
            reading.doubts.append(f"{show(names[root])} and {show(name)} are two nodes; is one misspelt?")
            return
    if len(roots) == 2 and len(names) > 5:
        is_leaf = forest.is_leaf()
        for root in roots:
            children = forest.below[forest.above == root]
            if len(children) == 1 and is_leaf[children[0]]:
                edge = (names[root], names[children[0]])
                reading.doubt_labels(f"the edge {show(edge)} is not joined to the rest; is it a stray line?")


def _direction(first: Sequence[str], second: Sequence[str], header: list[str]) -> str:
    says = [words.is_parent(name) - words.has(name, words.CHILDREN - {"node"}) for name in header]
    if says[0] != says[1]:
        return "parent-child" if says[0] > says[1] else "child-parent"
    edges = {(a, b) for a, b in zip(first, second) if a and b and a != b}
    left, right = {a for a, _ in edges}, {b for _, b in edges}
    if (len(left) == len(edges)) != (len(right) == len(edges)):  # only one direction gives a tree
        return "parent-child" if len(right) == len(edges) else "child-parent"
    sources, sinks = len(left - right), len(right - left)
    if sinks >= 2 * sources or len(edges) < 2 or sources == sinks == 1:  # the last two fail either way
        return "parent-child"
    if sources >= 2 * sinks:
        return "child-parent"
    raise TaxonomyError(
        f"cannot tell which column holds the parents in {show((first[0], second[0]))}: "
        'pass format="parent-child" or format="child-parent"'
    )
