"""Edges, paths and tables from Python objects, arrays, tensors and data frames."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import chain
from typing import Any

from .._core.names import as_name, is_blank, show, show_some
from ..errors import TaxonomyError
from . import words
from .detect.separators import likeliest_separator
from .forest import Forest, number_names
from .formats.paths import split
from .table import Table


def forest_of_edges(pairs: Any) -> Forest:
    rows = list(items(pairs, "(parent, child) pairs"))
    if not set(map(type, rows)) <= {tuple, list} or set(map(len, rows)) != {2}:
        rows = [_pair(row, number) for number, row in enumerate(rows)]
    above, below = [row[0] for row in rows], [row[1] for row in rows]
    if [words.is_parent(str(column)) for column in getattr(pairs, "columns", ())] == [False, True]:
        above, below = below, above
    if not set(map(type, chain(above, below))) <= {str, int}:
        above, below = (["" if is_blank(name) else as_name(name) for name in side] for side in (above, below))
    if "" in below:
        raise TaxonomyError(f"pair {below.index('')} has no child: {show(rows[below.index('')])}")
    names, (children, parents) = number_names(below, above)
    return Forest.from_edges(names, parents, children)


def forest_of_paths(given: Any) -> Forest:
    forest, ends = Forest.from_paths(_paths(list(items(given, "paths"))))
    if -1 in ends:
        raise TaxonomyError(f"path {ends.index(-1)} is empty")
    if len(set(ends)) < len(ends):
        raise TaxonomyError(f"class {show(forest.names[Counter(ends).most_common(1)[0][0]])} is repeated")
    forest.class_nodes = ends
    return forest


def table_of(data: Any) -> Table:
    """From a data frame, a mapping of columns, or a list of records."""
    names = getattr(data, "column_names", None) or getattr(data, "columns", None)
    if names is None:
        names = data if isinstance(data, Mapping) else getattr(getattr(data, "dtype", None), "names", None)
    if names is None:
        if isinstance(data, Sequence) and all(isinstance(record, Mapping) for record in data):
            return Table.from_records(data)
        raise TaxonomyError(f"expected a data frame, a dict of columns or records, got {type(data).__name__}")
    names = list(names)
    if len(set(names)) < len(names):
        raise TaxonomyError(f"expected columns with distinct names, got {show_some(names, 40)}")
    if any(getattr(getattr(data, "index", None), "names", ())):  # a named index is a column too
        return table_of(data.reset_index(drop=not set(data.index.names).isdisjoint(names)))
    return Table.from_columns({name: _cells(data[name]) for name in names})


def _cells(column: Any) -> list[Any]:
    if hasattr(column, "to_pylist"):
        return column.to_pylist()
    return list(column.values() if isinstance(column, Mapping) else items(column, "values"))


def items(values: Any, what: str) -> Iterable[Any]:
    if hasattr(values, "columns") and hasattr(values, "to_numpy"):
        values = values.to_numpy()
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, (str, bytes, dict)) or not hasattr(values, "__iter__"):
        hint = "; Taxonomy.read takes a file" if isinstance(values, (str, os.PathLike)) else ""
        raise TaxonomyError(f"expected a list of {what}, got {type(values).__name__} {show(values)}{hint}")
    return values


def _sequence(row: Any) -> Sequence[Any] | None:
    row = row.tolist() if hasattr(row, "tolist") else row
    is_ordered = isinstance(row, Iterable) and not isinstance(row, (str, bytes, Set, Mapping))
    return list(row) if is_ordered else None


def _pair(row: Any, number: int) -> Sequence[Any]:
    pair = _sequence(row)
    if pair is None or len(pair) != 2:
        raise TaxonomyError(f"expected (parent, child) pairs, but item {number} is {show(row)}")
    return pair


def _paths(rows: list[Any]) -> Iterator[Sequence[Any]]:
    separator = likeliest_separator([row for row in rows if isinstance(row, str)])
    for number, row in enumerate(rows):
        if isinstance(row, str):
            yield split(row, separator)
        elif (path := row if type(row) in (tuple, list) else _sequence(row)) is not None:
            yield path
        else:
            raise TaxonomyError(f"expected each path to be a list of names, but path {number} is {show(row)}")
