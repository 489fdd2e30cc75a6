"""Edge lists: a parent and a child on each row."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...errors import TaxonomyError
from ..forest import Forest, number_names
from ..names import fold, show
from ..tree import Ints
from . import words
from .reading import EDGE_FORMATS, Reading
from .table import Table


class Pairs:
    """Two columns whose equal values are one node. The nodes are numbers, and a blank is -1."""

    def __init__(self, table: Table, first: Sequence[str], second: Sequence[str]) -> None:
        self.table = table
        self.names, (self.second, self.first) = number_names(second, first)

    def chaining(self) -> float:
        """The share of the smaller column's values that the other column has in other rows.

        It is near 1 for the edges of a deep tree, and near 0 for two ranks.
        """
        differ = self.first != self.second
        left, right = self._mask(self.first[differ]), self._mask(self.second[differ])
        return float((left & right).sum() / max(1, min(left.sum(), right.sum())))

    def direction(self) -> str:
        is_edge = (self.first != self.second) & (self.first >= 0) & (self.second >= 0)
        keys = np.sort((self.first * len(self.names) + self.second)[is_edge])
        edges = np.count_nonzero(np.diff(keys, prepend=-1))
        left, right = self._mask(self.first[is_edge]), self._mask(self.second[is_edge])
        if (left.sum() == edges) != (right.sum() == edges):  # only one direction gives a tree
            return "parent-child" if right.sum() == edges else "child-parent"
        sources, sinks = (left & ~right).sum(), (right & ~left).sum()
        if sinks >= 2 * sources or edges < 2 or sources == sinks == 1:  # the last two fail either way
            return "parent-child"
        if sources >= 2 * sinks:
            return "child-parent"
        example = tuple(self.names[side[is_edge][0]] for side in (self.first, self.second))
        raise TaxonomyError(
            f"cannot tell which column holds the parents in {show(example)}: "
            'pass format="parent-child" or format="child-parent"'
        )

    def forest(self, parent_first: bool = True) -> Forest:
        """A root may stand alone, under a blank, or as its own parent."""
        above, below = (self.first, self.second) if parent_first else (self.second, self.first)
        is_joined = self._mask(above[below >= 0]) | self._mask(below)
        if (stray := np.flatnonzero((above >= 0) & ~is_joined[above])).size:
            raise TaxonomyError(
                f"{self.table.where(stray[0])} has {show(self.names[above[stray[0]]])} alone, where an edge "
                'needs two names; format="paths" reads rows of any length'
            )
        is_parent = self._mask(above[below >= 0])
        orphans = np.flatnonzero((above < 0) & (below >= 0) & ~is_parent[below])
        if orphans.size and is_parent.sum() == ((above >= 0) & (below >= 0)).sum() > 1:
            raise TaxonomyError(
                f"{self.table.where(orphans[0])} has no parent, and no parent is named twice, as merged "
                "cells leave a sheet: write the parent on every row"
            )
        has_parent = self._mask(below[(above >= 0) & (above != below)])
        is_marker = (below < 0) | ((above == below) & ~has_parent[below])
        return Forest.from_edges(self.names, np.where(is_marker, -1, above), below)

    def _mask(self, nodes: Ints) -> np.ndarray:
        return np.bincount(nodes + 1, minlength=len(self.names) + 1)[1:] > 0


def read_edges(table: Table, columns: Sequence[int], reading: Reading, pairs: Pairs | None = None) -> Forest:
    """`columns` holds the two columns in the file's order, and `pairs` their numbering if it is at hand."""
    if len(columns) > len(table.columns):
        raise TaxonomyError(f"expected two columns, but {table.listing()}")
    first, second = (table.names(column) for column in columns)
    if not table.has_header and len(table.columns) > 2 and not all(table.columns[-1]):
        row = next(row for row, cell in enumerate(table.columns[-1]) if cell)
        raise TaxonomyError(
            f"{table.where(row)} has {len(table.columns)} fields where an edge has 2: put a name that holds "
            'the separator in quotes, or pass format="paths" if each line is a path'
        )
    pairs = pairs or Pairs(table, first, second)
    left, right = (words.is_parent(table.header[i]) - words.is_child(table.header[i]) for i in columns)
    if reading.format in EDGE_FORMATS[1:]:
        reading.found = reading.format
    else:
        reading.found = pairs.direction() if left == right else EDGE_FORMATS[1 if left > right else 2]
    forest = pairs.forest(reading.found == "parent-child")
    doubt_roots(forest, reading)
    return forest


def doubt_roots(forest: Forest, reading: Reading) -> None:
    """A slip in a parent's name, or a stray line, splits off a root of its own."""
    roots, names = forest.roots(), forest.names
    if len(roots) < 2:
        return
    folded = {fold(names[root]): root for root in roots}
    parents = np.full(len(names), -1)
    parents[forest.below] = forest.above
    for node, name in enumerate(names):
        root = folded.get(fold(name), node)
        if root != node and root != parents[node]:
            reading.doubts.append(f"{show(names[root])} and {show(name)} are two nodes; is one misspelt?")
            return
    if len(roots) == 2 and len(names) > 5:
        is_leaf = forest.is_leaf()
        for root in roots:
            children = forest.below[forest.above == root]
            if len(children) == 1 and is_leaf[children[0]]:
                edge = (names[root], names[children[0]])
                reading.doubt_labels(f"the edge {show(edge)} is not joined to the rest; is it a stray line?")
