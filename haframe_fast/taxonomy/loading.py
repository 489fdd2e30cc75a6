"""A file or a table through all the steps: read it, choose parents and classes, build the tree."""

from __future__ import annotations

import os
from typing import Any

from ..errors import TaxonomyError
from .assemble import Readings, assemble_matrix, assemble_tree
from .forest import Forest
from .inputs import class_readings
from .io import Reading, read_file, start_reading
from .io.table import table_of
from .io.tabular import read_table
from .names import show
from .parents import check_rule
from .tree import Floats, Name, Tree


def load_file(
    path: str | os.PathLike[str], classes: Any, format: str | None, ranks: Any, multiple_parents: str
) -> tuple[Tree | Floats, list[Name], Reading]:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"expected the path of a taxonomy file, got {type(path).__name__}")
    check_rule(multiple_parents)
    reading, readings = start_reading(format, ranks, classes is not None), class_readings(classes)
    try:
        content = read_file(path, reading)
        if isinstance(content, Forest):
            return _tree(content, readings, multiple_parents, reading), [], reading
        return *assemble_matrix(content, readings), reading
    except TaxonomyError as error:
        raise TaxonomyError(f"{os.fspath(path)}: {error}") from None


def load_table(
    table: Any, classes: Any, format: str | None, ranks: Any, multiple_parents: str
) -> tuple[Tree, Reading]:
    check_rule(multiple_parents)
    reading, readings = start_reading(format, ranks, classes is not None), class_readings(classes)
    return _tree(read_table(table_of(table), reading), readings, multiple_parents, reading), reading


def _tree(forest: Forest, readings: Readings, multiple_parents: str, reading: Reading) -> Tree:
    tree = assemble_tree(forest, readings, multiple_parents)
    if len(roots := forest.roots()) > 1:
        reading.notes.append(
            f"{len(roots):,} roots, such as {show(forest.names[roots[0]])}, get one above them"
        )
    if forest.class_nodes is None and _are_numbers_sorted_as_text(tree):
        reading.doubt_labels(
            f"the classes are named 0 to {len(tree.class_nodes) - 1} and are sorted as text, so label 2 is "
            "'10'; if the names are the labels, list them in order in classes="
        )
    return tree


def _are_numbers_sorted_as_text(tree: Tree) -> bool:
    if tree.names[tree.class_nodes[:3][-1]] != "10":
        return False
    names = {tree.names[node] for node in tree.class_nodes.tolist()}
    return names == set(map(str, range(len(names))))
