"""Writing a taxonomy so that `Taxonomy.read` gives it back."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..._core.files import escape_cell, write_atomically
from ..._core.names import clean, show
from ...errors import TaxonomyError
from ..tree import Floats, Name, Tree
from .formats import saved
from .text import CONTROL, INVISIBLE

PACKERS: dict[str, Any] = {".xz": lzma.compress, ".bz2": bz2.compress}
PACKERS[".gz"] = lambda data: gzip.compress(data, 6, mtime=0)
DELIMITERS = {".csv": ",", ".tsv": "\t"}


def write(path: str | os.PathLike[str], source: Tree | Floats, classes: list[Name]) -> None:
    name = Path(path)
    pack = PACKERS.get(name.suffix.lower())
    suffix = (name.with_suffix("") if pack else name).suffix.lower()
    if suffix not in (".json", *DELIMITERS):
        raise TaxonomyError(f"expected a file name that ends in .json, .csv or .tsv, got {name.name!r}")
    text = _as_json(source, classes) if suffix == ".json" else _as_table(source, classes, DELIMITERS[suffix])
    write_atomically(path, pack(text.encode()) if pack else text.encode())


def _as_json(source: Tree | Floats, classes: list[Name]) -> str:
    head = json.dumps({"format": saved.FORMAT, "version": saved.VERSION})[:-1]
    if isinstance(source, Tree):
        head += f', "ranks": {json.dumps(source.ranks)}' if source.ranks else ""
        key, items = "nodes", [json.dumps(node) for node in _nodes(source)]
    else:
        head += f', "classes": {json.dumps(classes)}'
        key, items = "distances", [json.dumps(row) for row in source.tolist()]
    return f'{head}, "{key}": [\n' + ",\n".join(items) + "\n]}\n"


def _as_table(source: Tree | Floats, classes: list[Name], delimiter: str) -> str:
    names = source.names if isinstance(source, Tree) else classes
    unfit = re.compile(f"{CONTROL.pattern}|{INVISIBLE.pattern}|[\r\n\ud800-\udfff]")
    for name in names:
        if isinstance(name, str) and (name != clean(name) or unfit.search(name)):
            raise TaxonomyError(f"a table would not keep the name {show(name)} as it is: write a .json file")
    cells = [escape_cell(name) if isinstance(name, str) else name for name in names]
    escaped = [saved.ESCAPED] * (cells != list(names))
    text = io.StringIO()
    table = csv.writer(text, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    if isinstance(source, Tree):
        table.writerow([*saved.COLUMNS, *escaped, *(saved.RANK + rank for rank in source.ranks)])
        for node, cell in zip(_nodes(source), cells):
            marks = [cell != node["name"]] * len(escaped)
            marks += [node.get("rank") == place for place in range(len(source.ranks))]
            node["name"] = cell
            table.writerow([*map(node.get, saved.COLUMNS), *(1 if mark else None for mark in marks)])
    else:
        table.writerow(["".join(escaped), *cells])
        table.writerows([cell, *row] for cell, row in zip(cells, source.tolist()))
    return text.getvalue()


def _nodes(tree: Tree) -> Iterator[dict[str, Any]]:
    """Heights are written only where they are not the tree's own, so that pruning takes those anew."""
    tallest_child = np.full(tree.num_nodes, -1.0)
    np.maximum.at(tallest_child, tree.parents[1:], tree.heights[1:])
    heights = None if np.array_equal(tree.heights, tallest_child + 1) else tree.heights.tolist()
    labels = {node: label for label, node in enumerate(tree.class_nodes.tolist())}
    for node, (parent, name) in enumerate(zip(tree.parents.tolist(), tree.names)):
        record: dict[str, Any] = {"id": node, "parent_id": parent if node else None, "name": name}
        if node in labels:
            record["label"] = labels[node]
        if tree.node_ranks is not None and tree.node_ranks[node] >= 0:
            record["rank"] = int(tree.node_ranks[node])
        if heights:
            record["height"] = heights[node]
        yield record
