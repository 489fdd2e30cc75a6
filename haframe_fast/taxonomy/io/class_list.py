"""Files and mappings that list the classes in label order."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ...errors import TaxonomyError
from ..names import as_names, is_index, show
from ..tree import Name
from . import words
from .delimited import choose_delimiter, content_lines, sample_lines, split_sample
from .json_text import is_json, parse_json
from .matrix import NPY, load_npy
from .reading import Reading
from .source import decode, read_bytes
from .table import Table

HEADERS = {*words.NAMES, *words.LABELS, "id", "class", "classes", "labels", "names", "category", "species"}


def read_class_list(path: str | os.PathLike[str]) -> list[list[Name]]:
    """Each way to read the file, the likeliest first: its whole lines, and each of its columns."""
    try:
        data = read_bytes(path, Reading())
        if data.startswith(NPY):
            return [as_names(load_npy(data).ravel().tolist())]
        text = decode(data, Reading())
        return _from_json(parse_json(text)) if is_json(text) else _from_text(text)
    except TaxonomyError as error:
        raise TaxonomyError(f"the class list {os.fspath(path)}: {error}") from None


def from_mapping(mapping: Mapping[Any, Any]) -> list[Name]:
    """From ``{name: label}`` or ``{label: name}``."""
    keys, values = as_names(list(mapping)), as_names(list(mapping.values()))
    by_value, by_key = _order([str(value) for value in values]), _order([str(key) for key in keys])
    if (
        by_value is not None
        and by_key is not None
        and [str(keys[i]) for i in by_value] != [str(values[i]) for i in by_key]
    ):
        if type(keys[0]) is type(values[0]):
            raise TaxonomyError("either side of the class mapping could be the labels: pass a list")
        by_value = by_value if isinstance(values[0], int) else None
    if by_value is not None:
        return [keys[i] for i in by_value]
    if by_key is not None:
        return [values[i] for i in by_key]
    raise TaxonomyError(
        f"expected a mapping between classes and the labels 0 to K - 1, got {show(dict(mapping))}"
    )


def _order(values: list[str], firsts: tuple[int, ...] = (0,)) -> list[int] | None:
    """The rows in the order of `values`, if those count up from one of `firsts`."""
    if not values or not all(map(is_index, values)):
        return None
    numbers = list(map(int, values))
    first = min(numbers)
    if first not in firsts or sorted(numbers) != list(range(first, first + len(numbers))):
        return None
    return sorted(range(len(numbers)), key=numbers.__getitem__)


def _from_json(data: Any) -> list[list[Name]]:
    if isinstance(data, dict):
        data = next(
            (data[key] for key in ("id2label", "classes", "names", "categories") if key in data), data
        )
    if isinstance(data, dict) and data and all(isinstance(value, list) for value in data.values()):
        data = [dict(enumerate([key, *value])) for key, value in data.items()]
    if isinstance(data, dict):
        return [from_mapping(data)]
    if isinstance(data, list) and data and all(isinstance(item, dict) for item in data):
        return _columns([list(column) for column in Table.from_records(data).columns])
    return [as_names(data if isinstance(data, list) else [data])]


def _from_text(text: str) -> list[list[Name]]:
    lines = [line for _, line in content_lines(text) if line.strip(",;")]
    if not lines:
        raise TaxonomyError("the file has nothing but comments")
    try:
        delimiter = choose_delimiter(sample_lines(text)) or ","
    except TaxonomyError:
        delimiter = ","
    fields = split_sample(lines, delimiter.strip(" ") or ",")
    has_header = len(lines) > 1 and any(words.joined(cell) in HEADERS for cell in fields[0])
    readings: list[list[Name]] = [list(lines)]
    for start in range(1 + has_header):
        readings += _columns([list(column) for column in zip(*fields[start:])][:20])
        # A space ends a field only after an id, as in "n01440764 tench" and "1 Laysan Albatross".
        rows = [line.split(None, 1) for line in lines[start:]]
        if all(len(row) == 2 and any(map(str.isdigit, row[0])) for row in rows):
            split = _columns([list(column) for column in zip(*rows)])
            is_numbered = _order([row[0] for row in rows], (0, 1)) is not None
            readings = split + readings if is_numbered else readings + split
    return readings


def _columns(columns: list[list[str]]) -> list[list[Name]]:
    """A column that numbers the rows gives their order. It holds the classes only as a last resort."""
    orders = [_order(column, (0, 1)) if len(columns) > 1 else None for column in columns]
    order = next(filter(None, orders), range(len(columns[0])) if columns else ())
    ranked = sorted(range(len(columns)), key=lambda i: orders[i] is not None)
    return [[columns[i][row] for row in order] for i in ranked]
