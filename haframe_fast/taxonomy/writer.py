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

from .._core.files import escape_cell, write_atomically
from .._core.names import clean, show
from ..errors import TaxonomyError
from ..inputs.formats import saved
from ..inputs.source import CONTROL, INVISIBLE
from .tree import Floats, Name, Tree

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
    is_plain = not isinstance(source, Tree) or not (source.aliases or source.extra)
    head = json.dumps({"format": saved.FORMAT, "version": 1 if is_plain else saved.VERSION})[:-1]
    if isinstance(source, Tree):
        head += f', "ranks": {json.dumps(source.ranks)}' if source.ranks else ""
        key, items = "nodes", [json.dumps(node) for node in _nodes(source)]
    else:
        head += f', "classes": {json.dumps(classes)}'
        key, items = "distances", [json.dumps(row) for row in source.tolist()]
    return f'{head}, "{key}": [\n' + ",\n".join(items) + "\n]}\n"


def _as_table(source: Tree | Floats, classes: list[Name], delimiter: str) -> str:
    names = [*source.all_names, *source.aliases] if isinstance(source, Tree) else classes
    unfit = re.compile(f"{CONTROL.pattern}|{INVISIBLE.pattern}|[\r\n\ud800-\udfff]")
    for name in names:
        if isinstance(name, str) and (name != clean(name) or unfit.search(name)):
            raise TaxonomyError(f"a table would not keep the name {show(name)} as it is: write a .json file")
    escaped: dict[Any, str] = {
        name: cell for name in names if isinstance(name, str) and (cell := escape_cell(name)) != name
    }
    text = io.StringIO()
    table = csv.writer(text, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    if not isinstance(source, Tree):
        cells = [escaped.get(name, name) for name in classes]
        table.writerow([saved.ESCAPED if escaped else "", *cells])
        table.writerows([cell, *row] for cell, row in zip(cells, source.tolist()))
        return text.getvalue()
    titles = [*saved.COLUMNS, "alias"] if source.aliases else [*saved.COLUMNS]
    titles += [saved.ESCAPED] if escaped else []
    titles += [saved.RANK + rank for rank in source.ranks]
    titles.append(f"version {saved.VERSION}: {sum(map(len, source.parent_lists())) + 1} rows")
    table.writerow(titles)
    for node in _nodes(source):
        for key in ("name", "alias"):
            if node.get(key) in escaped:
                node[key], node[saved.ESCAPED] = escaped[node[key]], 1
        if "rank" in node:
            node[saved.RANK + source.ranks[node["rank"]]] = 1
        table.writerow(map(node.get, titles))
    return text.getvalue()


def _nodes(tree: Tree) -> Iterator[dict[str, Any]]:
    """Heights are written only where they are not the tree's own, so that pruning takes those anew."""
    tallest_child = np.full(tree.num_nodes, -1.0)
    np.maximum.at(tallest_child, tree.parents[1:], tree.heights[1:])
    heights = None if np.array_equal(tree.heights, tallest_child + 1) else tree.heights.tolist()
    labels = {node: label for label, node in enumerate(tree.class_nodes.tolist())}
    ranks = [] if tree.node_ranks is None else tree.node_ranks.tolist()
    for node, (parents, name) in enumerate(zip(tree.parent_lists(), tree.all_names)):
        record: dict[str, Any] = {"id": node, "parent_id": parents[0] if parents else None, "name": name}
        if node in labels:
            record["label"] = labels[node]
        if node < len(ranks) and ranks[node] >= 0:
            record["rank"] = ranks[node]
        if heights:
            record["height"] = heights[node]
        if tree.aliases and tree.aliases[node] != "":
            record["alias"] = tree.aliases[node]
        yield record
        yield from ({"id": node, "parent_id": parent} for parent in parents[1:])
