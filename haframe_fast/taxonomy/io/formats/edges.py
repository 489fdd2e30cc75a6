"""Edge lists: a parent and a child on each row."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from ....inputs.forest import number_names
from .. import slips
from . import EDGE_FORMATS, Forest, Ints, Job, Table, TaxonomyError, content_columns, named_ranks, show, words
from .paths import path_column


class Pairs:
    """Two columns whose equal values are one node. The nodes are numbers, and a blank is -1."""

    def __init__(self, table: Table, first: Sequence[str], second: Sequence[str]) -> None:
        self.table = table
        self.names, (self.second, self.first) = number_names(second, first)

    def chaining(self) -> float:
        """The share of one column's values in the other: near 1 for a deep tree, near 0 for two ranks."""
        differ = self.first != self.second
        left, right = self._mask(self.first[differ]), self._mask(self.second[differ])
        return float((left & right).sum() / max(1, min(left.sum(), right.sum())))

    def direction(self, job: Job) -> str:
        is_edge = (self.first != self.second) & (self.first >= 0) & (self.second >= 0)
        keys = np.sort((self.first * len(self.names) + self.second)[is_edge])
        edges = np.count_nonzero(np.diff(keys, prepend=-1))
        left, right = self._mask(self.first[is_edge]), self._mask(self.second[is_edge])
        if (left.sum() == edges) != (right.sum() == edges):  # only one direction gives a tree
            return "parent-child" if right.sum() == edges else "child-parent"
        sources, sinks = (left & ~right).sum(), (right & ~left).sum()
        if edges < 2 or (sources == sinks and (sinks == 1 or -1 in self.first)):  # either way fails
            return "parent-child"
        if max(sources, sinks) >= 2 * min(sources, sinks):
            found = "parent-child" if sinks > sources else "child-parent"
            if min(sources, sinks) != 1:
                job.guess("neither order of the columns gives a tree; took fewer roots", f'format="{found}"')
            return found
        cause = "no name repeats, as in a flat list" if len(self.names) == 2 * edges else "neither order fits"
        advice = 'To say which column holds parents, pass format="parent-child" or format="child-parent"'
        raise TaxonomyError(f"{cause}. {advice}; {self.table.listing()}")

    def forest(self, parent_first: bool = True) -> Forest:
        """A root may stand alone, under a blank, or as its own parent."""
        above, below = (self.first, self.second) if parent_first else (self.second, self.first)
        is_joined = self._mask(above[below >= 0]) | self._mask(below)
        if (stray := np.flatnonzero((above >= 0) & ~is_joined[above])).size:
            problem = f"{self.table.where(stray[0])} has {show(self.names[above[stray[0]]])} alone"
            raise TaxonomyError(f'{problem}, where an edge needs two names; format="paths" reads paths')
        is_parent = self._mask(above[below >= 0])
        orphans = np.flatnonzero((above < 0) & (below >= 0) & ~is_parent[below])
        if orphans.size and is_parent.sum() == ((above >= 0) & (below >= 0)).sum() > 1:
            problem = f"{self.table.where(orphans[0])} has no parent, and no parent is named twice"
            raise TaxonomyError(f"{problem}, as merged cells leave a sheet: write the parent on every row")
        has_parent = self._mask(below[(above >= 0) & (above != below)])
        is_marker = (below < 0) | ((above == below) & ~has_parent[below])
        return Forest.from_edges(self.names, np.where(is_marker, -1, above), below)

    def _mask(self, nodes: Ints) -> np.ndarray:
        return np.bincount(nodes + 1, minlength=len(self.names) + 1)[1:] > 0


def read(table: Table, job: Job) -> Forest | None:
    if len(table.header) == 1 and (job.format or path_column(table, job) is None):
        problem = f"only one column has values, such as {show(table.columns[0][0])}, so there is no hierarchy"
        raise TaxonomyError(f'{problem}: name its delimiter=, or pass format="paths" for a flat list')
    if job.format:
        choices: list[Any] = [content_columns(table), *linked_columns(table)] if table.has_header else []
        return read_edges(table, next((pair for pair in choices if len(pair) == 2), (0, 1)), job)
    if ranks := named_ranks(table):
        is_text = len(ranks) == 2 and not any(map(table.is_integer, ranks))
        if is_text and Pairs(table, *(table.columns[i] for i in ranks)).chaining() >= 0.5:
            advice = 'pass format="edges" if those are the same nodes, or format="ranks" if not'
            raise TaxonomyError(f"{table.listing()}, like ranks, but many names stand in both: {advice}")
    elif len(table.header) == 2:
        pairs = Pairs(table, *table.columns)
        if pairs.chaining() > 0 or not (table.has_header or path_column(table, job) is not None):
            return read_edges(table, (0, 1), job, pairs)
    elif links := linked_columns(table):
        is_alone = links == [tuple(content_columns(table))] or (links[0] == (0, 1) and _has_overflow(table))
        if is_alone or (len(links) == 1 and table.has_header and not any(map(table.is_code, links[0]))):
            return read_edges(table, links[0], job)
        problem = f"columns {[table.header[i] for i in links[0]]} share many values, as id and parent_id do"
        raise TaxonomyError(f'{problem}: pass format="parents" if so, or ranks=; {table.listing()}')
    return None


def linked_columns(table: Table) -> list[tuple[int, int]]:
    content = set(content_columns(table))
    values = {i: set(c) for i, c in enumerate(table.columns[:40]) if not words.is_remark(table.header[i])}
    return [
        (a, b)
        for a, b in combinations(values, 2)
        if not values[a].isdisjoint(values[b])
        and (not table.has_header or {a, b} <= content or table.is_integer(a) or table.is_integer(b))
        and Pairs(table, table.columns[a], table.columns[b]).chaining() >= 0.5
    ]


def read_edges(table: Table, columns: Sequence[int], job: Job, pairs: Pairs | None = None) -> Forest:
    """`columns` holds the two columns in the file's order, and `pairs` their numbering if it is at hand."""
    first, second = (table.names(column) for column in columns)
    if _has_overflow(table):
        row = next(row for row, cell in enumerate(table.columns[-1]) if cell)
        problem = f"{table.where(row)} has {len(table.columns)} fields where an edge has 2"
        raise TaxonomyError(f'{problem}: quote a name that holds the delimiter, or pass format="paths"')
    pairs = pairs or Pairs(table, first, second)
    left, right = (words.is_parent(table.header[i]) - words.is_child(table.header[i]) for i in columns)
    told = job.format if job.format in EDGE_FORMATS[1:] else EDGE_FORMATS[1 if left > right else 2]
    job.found = told if told == job.format or left != right else pairs.direction(job)
    forest, option = pairs.forest(job.found == "parent-child"), f'format="{job.found}"'
    if left == right and len(forest.roots()) > 1 and not any(slips.find(forest, job)):  # much like ranks
        chaining, has_loops = pairs.chaining(), bool((pairs.first == pairs.second).any())
        if 0 < chaining < (1 if table.has_header else 0.5) or (has_loops and not chaining):
            job.guess("took a name that stands in both columns for one node", option, 'pass format="ranks"')
        elif table.delimiter == " " and not (chaining or job.delimiter):
            job.guess("split each line at its space, though it could be one name", option)
        elif len(content_columns(table)) > 2:
            job.guess("took two columns for edges and left out the others", option, "pass ranks=")
    return forest


def _has_overflow(table: Table) -> bool:
    return not table.has_header and len(table.columns) > 2 and not all(table.columns[-1])
