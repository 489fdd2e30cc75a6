"""A file or a table through all the steps: read it, choose parents and classes, build the tree."""

from __future__ import annotations

import os
from typing import Any

from .._core.names import show
from ..errors import TaxonomyError
from ..inputs.forest import Forest
from . import io
from .assemble import Choices, assemble_matrix, assemble_tree
from .inputs import class_choices
from .io import EDGE_FORMATS, Job
from .io.table import Table
from .parents import check_rule
from .tree import Floats, Name, Tree


def load(
    source: Any, classes: Any, multiple_parents: str, job: Job
) -> tuple[Tree | Floats, list[Name], bool]:
    """From a path or a `Table`. An error also reports the guesses before it, which may be its cause."""
    if not isinstance(source, (str, os.PathLike, Table)):
        raise TypeError(f"expected the path of a taxonomy file, got {type(source).__name__}")
    check_rule(multiple_parents)
    choices = job.classes = class_choices(classes, job)
    prefix = "" if isinstance(source, Table) else f"{os.fspath(source)}: "
    try:
        content = io.read(source, job)
        if isinstance(content, Forest):
            result: tuple[Tree | Floats, list[Name]] = _tree(content, choices, multiple_parents, job), []
        else:
            result = assemble_matrix(content, choices)
    except TaxonomyError as error:
        guesses = "".join(f". An earlier guess may be the cause: {warning}" for warning in job.warnings[:2])
        raise TaxonomyError(f"{prefix}{error}{guesses}") from None
    job.warnings = [prefix + warning for warning in job.warnings]
    return *result, classes is not None or not isinstance(content, Forest) or content.class_nodes is not None


def _tree(forest: Forest, choices: Choices, multiple_parents: str, job: Job) -> Tree:
    try:
        tree = assemble_tree(forest, choices, multiple_parents)
    except TaxonomyError as error:
        is_flat = job.found in EDGE_FORMATS and forest.is_leaf()[forest.below].all()
        if is_flat and "several parents" in str(error):
            raise TaxonomyError(f'{error}, or pass format="ranks" if they are namesakes') from None
        raise
    if len(roots := forest.roots()) > 1:
        job.notes.append(f"{len(roots):,} roots, such as {show(forest.names[roots[0]])}, get one above them")
    if forest.class_nodes is None and _are_numbers_sorted_as_text(tree):
        names = f"0 to {len(tree.class_nodes) - 1}"
        job.guess(f"the classes are named {names} and are sorted as text, so label 2 is '10'", "classes=")
    return tree


def _are_numbers_sorted_as_text(tree: Tree) -> bool:
    if tree.names[tree.class_nodes[:3][-1]] != "10":
        return False
    names = {tree.names[node] for node in tree.class_nodes.tolist()}
    return names == set(map(str, range(len(names))))
