"""Rows that name parents: edge lists, tables of ids and parent ids, and a parent with its children."""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ..._core.names import join_some, show
from ...errors import TaxonomyError
from .. import words
from ..forest import Forest, Ints
from ..reading import Reading
from ..rows import Rows
from ..table import Column, Table
from .columns import take_ids, take_names, take_ranks

NO_PARENT = {"0", "-1", "-", "null", "none", "nil", "na", "n/a", "nan", "\\n", "root"}


def read(table: Table, reading: Reading) -> Forest:
    if reading.separator and "parent" in reading.columns:
        table = table.spread(reading.columns["parent"], reading.separator)
    parent, key = table.role(reading, "parent"), table.role(reading, "id")
    if parent is None or key is None:
        parent, key = table.used[:2] if reading.format == "parent-child" else table.used[1::-1]
    others = [
        column for column in table.used if column not in (key, parent) and not words.is_parent(column.title)
    ]
    has_ids, name = reading.format in ("parents", "ncbi"), table.role(reading, "name")
    if has_ids or parent.is_integer:
        parent = _as_ids(parent, key, NO_PARENT if has_ids else ())
    if has_ids:
        _check_rows(table, parent, key)
    names, below, above = table.numbered(key, parent)
    forest = _forest(table, names, above, below)
    if others or has_ids:
        nodes, ids = below.tolist(), [c for c in others if words.is_id(c.title) or words.is_name(c.title)]
        take_names(forest, table, name, nodes)
        take_ids(forest, table, reading, [key, *ids] if has_ids or name else ids, nodes)
        if rank := next((c for c in others if words.joined(c.title) in ("rank", "taxonrank")), None):
            take_ranks(forest, rank.cells, nodes)
    return forest


def _as_ids(parent: Column, key: Column, root_marks: Collection[str]) -> Column:
    """Without the marks of a root, and the ".0" with which a data frame writes integers beside blanks."""
    changed = {}
    for value in parent.values - key.values:
        bare = re.sub(r"^(-?\d+)\.0$", r"\1", value)
        if bare.lower() in root_marks and bare not in key.values:
            changed[value] = ""
        elif bare != value:
            changed[value] = bare
    return replace(parent, cells=[changed.get(cell, cell) for cell in parent.cells]) if changed else parent


def _check_rows(table: Table, parent: Column, key: Column) -> None:
    """A parent needs a row, unless it is the one root, or no parent has one."""
    if not (missing := parent.values - key.values):
        return
    has_root = "" in parent.cells or any(map(str.__eq__, key.cells, parent.cells))
    if has_root or 1 < len(missing) < len(parent.values):
        shown = (f"{show(name)} on {table.where(parent.cells.index(name))}" for name in sorted(missing)[:5])
        problem = f"some parents have no row of their own: {join_some(shown, len(missing))}"
        raise TaxonomyError(f"{problem}. If they are roots, pass format='edges'")


def _forest(table: Table, names: list, above: Ints, below: Ints) -> Forest:
    """A root may stand alone, under a blank, or as its own parent."""
    is_parent = occurs(above[below >= 0], len(names))
    is_joined = is_parent | occurs(below, len(names))
    if (stray := np.flatnonzero((above >= 0) & ~is_joined[above])).size:
        problem = f"{table.where(stray[0])} has {show(names[above[stray[0]]])} alone"
        raise TaxonomyError(f"{problem}, where an edge needs two names; format='paths' reads paths")
    orphans = np.flatnonzero((above < 0) & (below >= 0) & ~is_parent[below])
    if orphans.size and is_parent.sum() == ((above >= 0) & (below >= 0)).sum() > 1:
        problem = f"{table.where(orphans[0])} has no parent, and no parent is named twice, as merged cells"
        raise TaxonomyError(
            f"{problem} leave a sheet: write the parent on every row, or pass format='outline'"
        )
    has_parent = occurs(below[(above >= 0) & (above != below)], len(names))
    is_marker = (below < 0) | ((above == below) & ~has_parent[below])
    return Forest.from_edges(names, np.where(is_marker, -1, above), below)


def occurs(nodes: Ints, count: int) -> np.ndarray:
    """For each of `count` nodes, whether it is among `nodes`, where -1 is a blank."""
    return np.bincount(nodes + 1, minlength=count + 1)[1:] > 0


def read_children(content: Rows | Table, reading: Reading) -> Forest:
    """A row has a parent and then its children, each in a cell or all in one."""
    if isinstance(content, Rows):
        rows = [(row[0], name) for row in content.cells for name in row[1:] or [""]]
        table = Table(None, list(zip(*rows)), roles=["id", "children"])
        table.blank_out(reading.missing)
        key, members = table.columns
    else:
        table = content.spread(reading.columns["children"], reading.separator or ",")
        key, members = table.find(reading.columns["id"]), table.find(reading.columns["children"])
    names, above, below = table.numbered(key, members)
    forest = Forest.from_edges(names, np.where((below < 0) | (below == above), -1, above), below)
    if name := table.role(reading, "name"):
        take_names(forest, table, name, above.tolist())
        take_ids(forest, table, reading, [key], above.tolist())
    return forest


def without_null(cell: str) -> str:
    return "" if cell.lower() in NO_PARENT and cell not in ("0", "-1") else cell


def read_parent_rows(table: Table, reading: Reading) -> Forest:
    """A name and the row of its parent. Rows count from 0 if they can, and -1 or a blank marks a root."""
    parent = table.role(reading, "parent") or table.used[-1]
    parent = replace(parent, cells=list(map(without_null, parent.cells)))
    name = table.role(reading, "name") or table.role(reading, "id") or table.used[0]
    numbers = list(map(str, range(len(table) + 1)))

    def fits(ids: list[str]) -> bool:
        return parent.values <= {"-1", *ids} and not any(map(str.__eq__, parent.cells, ids))

    has_mark = "-1" in parent.values or "" in parent.cells
    is_from_0 = has_mark and ("0" in parent.values or fits(numbers[:-1]))
    ids = numbers[:-1] if is_from_0 else numbers[1:]
    rows = {"": -1, "-1": -1, "0": -1} | dict(zip(ids, range(len(table))))
    if not rows.keys() >= parent.values:
        raise TaxonomyError(f"expected column {show(parent.key)} to hold rows of parents; {table.listing()}")
    forest = Forest.from_parents(list(table.names(name)), [rows[cell] for cell in parent.cells])
    forest.ids.append((ids, range(len(table))))
    if is_from_0 and "0" not in parent.values and fits(numbers[1:]):
        forest.doubt = "the rows are counted from 0, but no parent is row 0, so they could count from 1"
    return forest
