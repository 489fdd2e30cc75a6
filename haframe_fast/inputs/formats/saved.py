"""The files that `Taxonomy.write` makes, whose names, labels and heights are taken as they stand.

Version 2 adds aliases, and a further row for each parent outside the tree. A table states its size.
"""

import re
from typing import Any

import numpy as np

from ..._core.files import unescape_cell
from ..._core.names import as_names, show
from ...errors import TaxonomyError
from ..forest import Forest, Matrix
from ..reading import Reading
from ..rows import Rows
from ..table import Table

FORMAT, VERSION = "haframe_fast.taxonomy", 2
COLUMNS = ("id", "parent_id", "name", "label", "height")
ESCAPED, RANK = "escaped", "rank: "  # further columns, with a 1 for each node that they apply to
SIZE = re.compile(r"version (\d+): (\d+) rows")  # the title of a last, empty column


def is_saved(rows: Rows) -> bool:
    titles, first = rows.cells[0], rows.cells[1:2]
    is_known = all(t in ("alias", ESCAPED, "") or t.startswith(RANK) or SIZE.fullmatch(t) for t in titles[5:])
    is_marked = any(map(SIZE.fullmatch, titles)) or any(
        row[:2] == ("0", "") and not any(row[3:4]) for row in first
    )
    return titles[:5] == COLUMNS and is_known and is_marked


def read(content: Rows | dict[str, Any], reading: Reading) -> Forest | Matrix:
    try:
        return _of_table(content) if isinstance(content, Rows) else _of_document(content)
    except TaxonomyError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise TaxonomyError(f"the file is not as Taxonomy.write leaves it: {error!r}") from None


def _of_document(data: dict[str, Any]) -> Forest | Matrix:
    _check_version(data.get("version"))
    if "distances" in data:
        if len(values := np.array(data["distances"], dtype=np.float64)) != len(data["classes"]):
            raise ValueError("it does not have one class for each row of distances")
        return Matrix(values, as_names(list(data["classes"])))
    columns = {key: [node.get(key) for node in data["nodes"]] for key in (*COLUMNS, "alias", "rank")}
    return _forest(columns, list(map(str, data.get("ranks", ()))))


def _of_table(rows: Rows) -> Forest:
    size = next(filter(None, map(SIZE.fullmatch, rows.cells[0])), None)
    _check_version(int(size[1]) if size else 1)
    if size and (len(rows.cells) <= int(size[2]) or len(rows.cells[-1]) < len(rows.cells[0])):
        raise TaxonomyError(f"the file is cut short: if you removed rows, remove the column {size[0]!r} too")
    table = Table.from_rows(rows, has_header=True)
    columns: dict[str, Any] = {
        column.title: [cell or None for cell in column.cells] for column in table.columns
    }
    columns["label"] = [label and int(label) for label in columns["label"]]
    columns["name"] = list(table.columns[2].cells)
    for row in np.flatnonzero(list(map(bool, columns.get(ESCAPED, ())))):
        for cells in filter(None, (columns["name"], columns.get("alias"))):
            cells[row] = cells[row] and (unescape_cell(cells[row]) if size else cells[row][1:])
    ranks = [title for title in table.titles if title.startswith(RANK)]
    columns["rank"] = np.full(len(table), None)
    for place, title in enumerate(ranks):
        columns["rank"][list(map(bool, columns[title]))] = place
    return _forest(columns, [title.removeprefix(RANK) for title in ranks])


def _check_version(version: Any) -> None:
    if version not in range(1, VERSION + 1):
        raise TaxonomyError(f"the file has format version {show(version)}: upgrade haframe_fast")


def _forest(columns: dict[str, Any], ranks: list[str]) -> Forest:
    firsts = {key: row for row, key in reversed(list(enumerate(columns["id"])))}
    rows = sorted(firsts.values())
    nodes = {columns["id"][row]: node for node, row in enumerate(rows)}
    if None in nodes or columns["parent_id"].count(None) != 1:
        raise TaxonomyError("expected one root, and an id for each node")
    if unknown := set(columns["parent_id"]).difference(nodes, [None]):
        raise TaxonomyError(f"the parent {show(unknown.pop())} has no row of its own")
    above, below = (np.array([nodes.get(key, -1) for key in columns[side]]) for side in ("parent_id", "id"))
    of_nodes = {title: [cells[row] for row in rows] for title, cells in columns.items()}
    forest = Forest.from_edges(as_names(of_nodes["name"]), above, below)
    labelled = sorted((label, node) for node, label in enumerate(of_nodes["label"]) if label is not None)
    if [label for label, _ in labelled] != list(range(len(labelled))):
        raise TaxonomyError(f"expected each label from 0 to {len(labelled) - 1} once: is the file cut short?")
    forest.class_nodes, forest.has_tree = [node for _, node in labelled], True
    forest.ids.append((list(map(str, range(len(labelled)))), forest.class_nodes))
    if any(alias is not None for alias in of_nodes.get("alias", ())):
        forest.aliases = as_names(["" if alias is None else alias for alias in of_nodes["alias"]])
        forest.ids.append((list(map(str, forest.aliases)), range(len(rows))))
    if (stray := np.setdiff1d(np.flatnonzero(forest.is_leaf()), forest.class_nodes)).size:
        forest.doubt = f"the leaf {show(forest.names[stray[0]])} has no label, as in a file that is cut short"
    if ranks:
        places = [rank if rank in range(len(ranks)) else -1 for rank in of_nodes["rank"]]
        forest.ranks, forest.node_ranks = ranks, np.array(places, dtype=np.int64)
    if of_nodes["height"].count(None) < len(rows):
        forest.heights = values = np.array(of_nodes["height"], dtype=np.float64)
        if not (all((values >= 0) & (values < np.inf)) and all(values[forest.above] > values[forest.below])):
            raise TaxonomyError("heights must be finite, at least 0, and grow towards the root")
    return forest
