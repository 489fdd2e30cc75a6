"""The files that `Taxonomy.write` makes, whose names, labels and heights are taken as they stand."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...errors import TaxonomyError
from ..forest import Forest, Matrix
from ..names import as_names, is_index, show
from ..ultrametric import as_square
from .reading import Reading
from .table import Table

FORMAT = "haframe_fast.taxonomy"
VERSION = 1
COLUMNS = ["id", "parent_id", "name", "label", "height"]


def is_saved_json(data: Any) -> bool:
    return isinstance(data, dict) and data.get("format") == FORMAT


def is_saved_table(table: Table) -> bool:
    return (
        table.header in (COLUMNS, COLUMNS[:-1])
        and table.columns[1].count("") == 1
        and all(all(map(is_index, filter(None, table.columns[i]))) for i in (0, 1, 3))
        and list(table.columns[0]) == list(map(str, range(len(table.columns[0]))))
        and table.columns[3].count("") > 0
    )


def read_saved_json(data: dict[str, Any], reading: Reading) -> Forest | Matrix:
    if data.get("version") != VERSION:
        raise TaxonomyError(
            f"the file has format version {show(data.get('version'))}, and this release reads {VERSION}: "
            "upgrade haframe_fast"
        )
    try:
        if "distances" in data:
            reading.found = "distances"
            matrix = Matrix(as_square(data["distances"]), as_names(list(data["classes"])))
            if len(matrix.values) != len(data["classes"]):
                raise TaxonomyError("the file does not have one class for each row of distances")
            return matrix
        forest = _forest([[node.get(key) for node in data["nodes"]] for key in COLUMNS], reading)
        if "ranks" in data:
            forest.ranks = list(map(str, data["ranks"]))
            forest.node_ranks = np.array([node.get("rank", -1) for node in data["nodes"]], dtype=np.int64)
        return forest
    except (KeyError, TypeError, AttributeError, OverflowError) as error:
        raise TaxonomyError(f"the file is not as Taxonomy.write leaves it ({error!r})") from None


def read_saved_table(table: Table, reading: Reading) -> Forest:
    ids, parents, labels = ([int(v) if v else None for v in table.columns[i]] for i in (0, 1, 3))
    heights = table.columns[4] if len(table.columns) > 4 else [None] * len(ids)
    return _forest([ids, parents, list(table.columns[2]), labels, list(heights)], reading)


def _forest(columns: list[list[Any]], reading: Reading) -> Forest:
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
        reading.doubt_labels(f"the leaf {show(names[stray[0]])} has no label, so it is not a class")
    if heights.count(None) < len(heights):
        try:
            forest.heights = values = np.array(heights, dtype=np.float64)
        except ValueError as error:
            raise TaxonomyError(f"expected a number for each height: {error}") from None
        if not (
            np.isfinite(values).all()
            and values.min() >= 0
            and all(values[forest.above] > values[forest.below])
        ):
            raise TaxonomyError("heights must be finite, at least 0, and grow towards the root")
    reading.found = "parents"
    reading.notes.append("names and labels as Taxonomy.write stores them")
    return forest
