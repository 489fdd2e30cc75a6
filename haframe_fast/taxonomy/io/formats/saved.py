"""The files that `Taxonomy.write` makes, whose names, labels and heights are taken as they stand."""

import re
from typing import Any

import numpy as np

from ...._core.files import unescape_cell
from ...._core.names import is_index
from ...ultrametric import as_square
from .. import rows
from . import Document, Forest, Job, Matrix, Table, TaxonomyError, Text, as_names, show

FORMAT, VERSION = "haframe_fast.taxonomy", 1
COLUMNS = ["id", "parent_id", "name", "label", "height"]
ESCAPED, RANK = "escaped", "rank: "  # further columns, with a 1 for each node that they apply to


def read_text(text: Text, job: Job) -> rows.Rows | None:
    """Keep other formats from claiming a table of odd names."""
    if not (found := re.match(r'"id"([,\t])"parent_id"\1"name"\1"label"', text.text)):
        return None
    job.delimiter, job.header = found[1], True
    return rows.read(text, job)


def read_document(document: Document, job: Job) -> Forest | Matrix | None:
    if not isinstance(data := document.value, dict) or data.get("format") != FORMAT:
        return None
    if data.get("version") != VERSION:
        raise TaxonomyError(f"the file has format version {show(data.get('version'))}: upgrade haframe_fast")
    try:
        if "distances" in data:
            job.found = "distances"
            if len(values := as_square(data["distances"])) != len(data["classes"]):
                raise TaxonomyError("it does not have one class for each row of distances")
            return Matrix(values, as_names(list(data["classes"])))
        forest = _forest([[node.get(key) for node in data["nodes"]] for key in COLUMNS], job)
        if "ranks" in data:
            forest.ranks = list(map(str, data["ranks"]))
            forest.node_ranks = np.array([node.get("rank", -1) for node in data["nodes"]], dtype=np.int64)
            forest.node_ranks[(forest.node_ranks < 0) | (forest.node_ranks >= len(forest.ranks))] = -1
        return forest
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise TaxonomyError(f"the file is not as Taxonomy.write leaves it: {error}") from None


def read_table(table: Table, job: Job) -> Forest | None:
    columns, blank = dict(zip(table.header, table.columns)), [""] * len(table)
    has_others = any(title not in ("height", ESCAPED) and RANK not in title for title in table.header[4:])
    if table.header[:4] != COLUMNS[:4] or has_others or columns["parent_id"].count("") != 1:
        return None
    are_numbers = all(is_index(cell) for i in (1, 3) for cell in table.columns[i] if cell)
    if not are_numbers or "" not in columns["label"] or [*columns["id"]] != [*map(str, range(len(table)))]:
        return None
    ids, parents, labels = ([int(v) if v else None for v in table.columns[i]] for i in (0, 1, 3))
    names = [unescape_cell(n) if mark else n for n, mark in zip(columns["name"], columns.get(ESCAPED, blank))]
    forest = _forest([ids, parents, names, labels, [h or None for h in columns.get("height", blank)]], job)
    if ranks := [title for title in table.titles if title.startswith(RANK)]:
        forest.ranks, forest.node_ranks = [title.removeprefix(RANK) for title in ranks], np.full(len(ids), -1)
        for place, title in enumerate(ranks):
            forest.node_ranks[list(map(bool, columns.get(title, blank)))] = place
    return forest


def _forest(columns: list[list[Any]], job: Job) -> Forest:
    ids, parents, names, labels, heights = columns
    index = {key: node for node, key in enumerate(ids)}
    if len(index) < len(ids) or None in index or parents.count(None) != 1:
        raise TaxonomyError("expected one root, and an id of its own for each node")
    if unknown := [parent for parent in parents if parent is not None and parent not in index]:
        raise TaxonomyError(f"the parent {show(unknown[0])} has no row of its own")
    forest = Forest.from_parents(as_names(names), [index.get(parent, -1) for parent in parents])
    labelled = sorted((label, node) for node, label in enumerate(labels) if label is not None)
    if [label for label, _ in labelled] != list(range(len(labelled))):
        raise TaxonomyError(f"expected each label from 0 to {len(labelled) - 1} once")
    forest.class_nodes = [node for _, node in labelled]
    forest.ids.append(([str(label) for label, _ in labelled], forest.class_nodes))
    if (stray := np.setdiff1d(np.flatnonzero(forest.is_leaf()), forest.class_nodes)).size:
        job.guess(f"the leaf {show(names[stray[0]])} has no label, so it is not a class", "classes=")
    if heights.count(None) < len(heights):
        try:
            forest.heights = values = np.array(heights, dtype=np.float64)
        except ValueError as error:
            raise TaxonomyError(f"expected a number for each height: {error}") from None
        if not (all((values >= 0) & (values < np.inf)) and all(values[forest.above] > values[forest.below])):
            raise TaxonomyError("heights must be finite, at least 0, and grow towards the root")
    job.found = "parents"
    return forest
