"""Edges, paths, matrices and class lists from Python objects, arrays, tensors and data frames."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import chain
from typing import Any

import numpy as np

from .._core.names import as_name, as_names, is_blank, show
from ..errors import TaxonomyError
from ..inputs.forest import Forest, Matrix, number_names
from .assemble import Choices
from .io import Job, class_list, words
from .io.formats import paths
from .ultrametric import as_square


def forest_of_edges(pairs: Any) -> Forest:
    rows = list(_items(pairs, "(parent, child) pairs"))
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
    forest, ends = Forest.from_paths(_paths(_items(given, "paths")))
    if -1 in ends:
        raise TaxonomyError(f"path {ends.index(-1)} is empty")
    if len(set(ends)) < len(ends):
        raise TaxonomyError(f"class {show(forest.names[Counter(ends).most_common(1)[0][0]])} is repeated")
    forest.class_nodes = ends
    return forest


def matrix_of(matrix: Any, choices: Choices) -> Matrix:
    """A data frame's columns name its rows, unless the classes are other names altogether."""
    values, columns = as_square(matrix), list(getattr(matrix, "columns", ()))
    names = as_names(columns) if columns not in ([], list(range(len(values)))) else None
    if names is None or (choices is not None and set(names).isdisjoint(choices[0])):
        return Matrix(values)
    rows = list(getattr(matrix, "index", ()))
    if rows != columns and set(rows) == set(columns):
        values = values[np.argsort([columns.index(name) for name in rows])]
    return Matrix(values, names)


def class_choices(classes: Any, job: Job) -> Choices:
    if classes is None:
        return None
    if isinstance(classes, (str, os.PathLike)):
        if not os.path.exists(os.path.expanduser(classes)):
            raise TaxonomyError(
                f"expected classes to be a list of names or a class-list file, but there is no file "
                f"{os.fspath(classes)!r}"
            )
        return class_list.read_class_list(classes, job)
    if isinstance(classes, Mapping):
        return [class_list.from_mapping(classes)]
    if isinstance(classes, (set, frozenset)):
        raise TaxonomyError("classes gives the label order, and a set has none: pass a list")
    return [as_names(list(_items(classes, "class names")))]


def _items(values: Any, what: str) -> Iterable[Any]:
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
    return (
        list(row) if isinstance(row, Iterable) and not isinstance(row, (str, bytes, Set, Mapping)) else None
    )


def _pair(row: Any, number: int) -> Sequence[Any]:
    pair = _sequence(row)
    if pair is None or len(pair) != 2:
        raise TaxonomyError(f"expected (parent, child) pairs, but item {number} is {show(row)}")
    return pair


def _paths(given: Iterable[Any]) -> Iterator[Sequence[Any]]:
    rows = list(given)
    separator = paths.likeliest_separator([row for row in rows if isinstance(row, str)])
    for number, row in enumerate(rows):
        if type(row) is tuple or type(row) is list:
            yield row
        elif isinstance(row, str):
            yield paths.split(row, separator)
        elif (path := _sequence(row)) is not None:
            yield path
        else:
            raise TaxonomyError(f"expected each path to be a list of names, but path {number} is {show(row)}")
