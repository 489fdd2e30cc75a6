"""Files and mappings that list the classes in label order."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from .._core.names import Name, as_names, as_text, is_index, show
from ..errors import TaxonomyError
from . import json_text, words, yaml_text
from .formats.matrix import NPY, load_npy
from .objects import items
from .reading import sound
from .rows import field_mark, sample_rows
from .source import Text, decode, read_bytes
from .table import Table

HEADERS = {*words.NAMES, *words.LABELS, "id", "class", "classes", "labels", "names", "category", "species"}


def class_choices(classes: Any, encoding: str | None = None) -> list[list[Name]] | None:
    """Each way to read `classes=`, the likeliest first: a file's whole lines, and each of its columns."""
    if classes is None:
        return None
    if isinstance(classes, Mapping):
        return [from_mapping(classes)]
    if isinstance(classes, (set, frozenset)):
        raise TaxonomyError("classes gives the label order, and a set has none: pass a list")
    if not isinstance(classes, (str, os.PathLike)):
        return [as_names(list(items(classes, "class names")))]
    if not os.path.exists(os.path.expanduser(path := os.fspath(classes))):
        raise TaxonomyError(f"expected a list of names or a class-list file, but there is no file {path!r}")
    try:
        data = read_bytes(path)
        if data.startswith(NPY):
            return [as_names(load_npy(data).ravel().tolist())]
        texts = sound([None, encoding] if encoding else [None], lambda name: [decode(data, name)])
        return [choice for text in texts for choice in _from_text(text)]
    except TaxonomyError as error:
        raise TaxonomyError(f"the class list {path}: {error}") from None


def from_mapping(mapping: Mapping[Any, Any]) -> list[Name]:
    """From ``{name: label}`` or ``{label: name}``."""
    keys, values = as_names(list(mapping)), as_names(list(mapping.values()))
    sides = [(keys, _order(list(map(str, values)))), (values, _order(list(map(str, keys))))]
    found = [[names[row] for row in order] for names, order in sides if order]
    if not found:
        raise TaxonomyError(f"expected a mapping between classes and labels 0 to K - 1, got {show(mapping)}")
    if list(map(str, found[0])) == list(map(str, found[-1])):
        return found[0]
    if type(keys[0]) is type(values[0]):
        raise TaxonomyError("either side of the class mapping could be the labels: pass a list")
    return found[0] if isinstance(values[0], int) else found[1]


def _order(values: Sequence[str], firsts: tuple[int, ...] = (0,)) -> list[int] | None:
    """The rows in the order of `values`, if those count up from one of `firsts`."""
    if not values or not all(map(is_index, values)):
        return None
    numbers = list(map(int, values))
    is_run = any(sorted(numbers) == list(range(first, first + len(numbers))) for first in firsts)
    return sorted(range(len(numbers)), key=numbers.__getitem__) if is_run else None


def _from_json(data: Any) -> list[list[Name]]:
    if isinstance(data, dict):
        data = next((data[k] for k in ("id2label", "classes", "names", "categories") if k in data), data)
    if isinstance(data, dict):
        if set(map(type, data.values())) != {list}:
            return [from_mapping(data)]
        data = [[key, *value] for key, value in data.items()]
    entries = data if isinstance(data, list) else [data]
    if set(map(type, entries)) == {dict}:
        return _columns([column.cells for column in Table.from_records(entries).used])
    if set(map(type, entries)) == {list}:
        return _columns([list(map(as_text, column)) for column in zip(*entries)][:20] or [[]])
    return [as_names(entries)]


def _from_text(text: Text) -> list[list[Name]]:
    if json_text.is_json(text):
        return _from_json(json_text.parse(text))
    if yaml_text.is_yaml(text):
        return _from_json(yaml_text.parse(text))
    lines, delimiter = [line.strip() for _, line in text.lines()], field_mark(text.sample)
    fields = [row for line in lines for row in sample_rows([line], delimiter) or [(line,)]]
    has_header = len(lines) > 1 and any(words.joined(cell) in HEADERS for cell in fields[0])
    choices: list[list[Name]] = [list(lines)]
    for start in (0, 1) if has_header else (0,):
        choices += _columns(list(zip(*fields[start:]))[:20])
        # A space ends a field only after an id, as in "n01440764 tench" and "1 Laysan Albatross".
        rows = [line.split(None, 1) for line in lines[start:]]
        if rows and all(len(row) == 2 and any(map(str.isdigit, row[0])) for row in rows):
            split = _columns(list(zip(*rows)))
            is_numbered = _order([row[0] for row in rows], (0, 1)) is not None
            choices = split + choices if is_numbered else choices + split
    return choices


def _columns(columns: Sequence[Sequence[str]]) -> list[list[Name]]:
    """A column that numbers the rows gives their order. It holds the classes only as a last resort."""
    orders = [_order(column, (0, 1)) if len(columns) > 1 else None for column in columns]
    order = next(filter(None, orders), range(len(columns[0])) if columns else ())
    ranked = sorted(range(len(columns)), key=lambda i: orders[i] is not None)
    return [[columns[i][row] for row in order] for i in ranked]
