"""Writing a taxonomy so that `Taxonomy.read` gives it back."""

from __future__ import annotations

import bz2
import csv
import gzip
import io
import json
import lzma
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..._core.files import write_atomically
from ...errors import TaxonomyError
from ..names import clean, show
from ..tree import Floats, Name, Tree
from . import saved
from .source import is_plain

PACKERS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": lambda data: gzip.compress(data, 6, mtime=0),
    ".xz": lzma.compress,
    ".bz2": bz2.compress,
}
DELIMITERS = {".csv": ",", ".tsv": "\t"}


def write(path: str | os.PathLike[str], source: Tree | Floats, classes: list[Name]) -> None:
    name = Path(path)
    pack = PACKERS.get(name.suffix.lower())
    suffix = (name.with_suffix("") if pack else name).suffix.lower()
    if suffix == ".json":
        text = _as_json(source, classes)
    elif suffix in DELIMITERS:
        text = _as_table(source, classes, DELIMITERS[suffix])
    else:
        raise TaxonomyError(f"expected a file name that ends in .json, .csv or .tsv, got {name.name!r}")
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
    for name in source.names if isinstance(source, Tree) else classes:
        if isinstance(name, str) and not (name == clean(name) and is_plain(name)):
            raise TaxonomyError(f"a table would not keep the name {show(name)} as it is: write a .json file")
    text = io.StringIO()
    table = csv.writer(text, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    if isinstance(source, Tree):
        table.writerow(saved.COLUMNS)
        table.writerows([node.get(column) for column in saved.COLUMNS] for node in _nodes(source))
    else:
        table.writerow(["", *classes])
        table.writerows([name, *row] for name, row in zip(classes, source.tolist()))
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
