"""Which of the shapes that JSON can give a hierarchy a document has."""

from __future__ import annotations

from collections import Counter
from itertools import islice
from typing import Any

from ...errors import TaxonomyError
from ..forest import Forest, Matrix
from ..names import PATH_JOINER, as_text, show, show_some
from . import saved, words
from .delimited import Rows
from .edges import read_edges
from .header import make_table
from .matrix import is_matrix, read_matrix
from .nested import CHILD_KEYS, child_keys, is_node, read_nested
from .reading import EDGE_FORMATS, Reading
from .table import Table, table_of
from .tabular import read_table

WRAPPERS = ("categories", "taxonomy", "hierarchy", "tree", "classes", "edges", "links", "data", "records")


def read_json(data: Any, reading: Reading) -> Forest | Matrix:
    if saved.is_saved_json(data):
        return saved.read_saved_json(data, reading)
    if reading.format == "nested":
        return read_nested(data, reading)
    if records := _parent_records(data):
        return read_table(Table.from_records(records), reading)
    if isinstance(data, dict) and {"columns", "data"} <= data.keys() and isinstance(data["data"], list):
        data = [data["columns"], *data["data"]]
    for _ in range(4):
        if (key := _wrapped(data)) is not None:
            reading.notes.append(f"read from the key {show(key)}")
            data = data[key]
    if not data or not isinstance(data, (list, dict)):
        raise TaxonomyError(f"the JSON holds no hierarchy: {show(data)}")
    return _read_list(data, reading) if isinstance(data, list) else _read_object(data, reading)


def _read_list(items: list[Any], reading: Reading) -> Forest | Matrix:
    if all(isinstance(item, list) and _is_flat(item) for item in items):
        rows = Rows()
        for number, item in enumerate(items, 1):
            rows.add([as_text(value) for value in item], number)
        if reading.format == "distances" or (reading.format is None and is_matrix(rows)):
            return read_matrix(rows, reading)
        return read_table(make_table(rows, reading), reading)
    if _is_flat(items):
        return read_table(Table([""], [[as_text(item) for item in items]], has_header=False), reading)
    if records := _records_with_child_ids(items):
        return read_table(Table.from_records(records), reading)
    if all(map(_is_record, items)) or _name_parents(items):
        return read_table(Table.from_records(items), reading)
    return read_nested(items, reading)


def _read_object(data: dict[str, Any], reading: Reading) -> Forest:
    keys, values = [as_text(key) for key in data], list(data.values())
    are_columns = all(isinstance(value, (list, dict)) and _is_flat(value) for value in values)
    if are_columns and len(set(map(len, values))) == 1:
        is_indexed = all(isinstance(value, dict) and "0" in value for value in values)
        if reading.ranks or is_indexed or words.known_cells(keys) == len(keys) > 1:
            return read_table(table_of(data), reading)
    if is_node(data) and child_keys(data):
        return read_nested(data, reading)
    if _are_keyed_records(values):
        title = "key" if "id" in values[0] else "id"
        return read_table(Table.from_records([{title: key, **data[key]} for key in data]), reading)
    if _is_flat(values) and any(values):  # child: parent, or class: path
        table = Table(["", ""], [keys, [as_text(value) for value in values]], has_header=False)
        return read_edges(table, (0, 1), reading) if None in values else read_table(table, reading)
    if all(value is None or (isinstance(value, list) and _is_flat(value)) for value in values):
        return _read_lists(data, reading)
    return read_nested(data, reading)


def _read_lists(data: dict[str, Any], reading: Reading) -> Forest:
    """Each key has a list of names: its children, which may be keys too, or its ancestors."""
    lists = {as_text(key): [as_text(name) for name in names or ()] for key, names in data.items()}
    if reading.format == "paths":
        ends = [
            names if key in names[-1:] or key.isdigit() else [*names, key] for key, names in lists.items()
        ]
        return read_table(Table(["id", "path"], [list(lists), [PATH_JOINER.join(p) for p in ends]]), reading)
    pairs = [(key, name) for key, names in lists.items() for name in names if name != key]
    members = Counter(name for _, name in pairs)
    inner = [key for key in lists if key in members]
    if reading.format in EDGE_FORMATS or (inner and len(inner) == len(lists) - 1):
        table = Table(["parent", "child"], [[key for key, _ in pairs], [name for _, name in pairs]])
        return read_edges(table, (0, 1), reading)
    if inner or 2 * sum(count for count in members.values() if count > 1) > len(pairs):
        raise TaxonomyError(
            f"{show_some(inner or [members.most_common(1)[0][0]], 3)} stands in several places: pass "
            'format="edges" if a name is one node, format="nested" if each place is a node of its own, or '
            'format="paths" if each list holds the ancestors of its key'
        )
    return read_nested(data, reading)


def _are_keyed_records(values: list[Any]) -> bool:
    """Objects with the same fields, one of them text, as opposed to groups whose keys are names."""
    if not all(isinstance(value, dict) and (_is_flat(value) or _is_record(value)) for value in values):
        return False
    shared = set(values[0]).intersection(*values)
    has_text = any(type(value[key]) is str for value in values for key in shared)
    return has_text or any(words.is_parent(key) for value in values for key in value)


def _is_flat(values: Any) -> bool:
    return not any(
        isinstance(v, (list, dict)) for v in (values.values() if isinstance(values, dict) else values)
    )


def _is_record(value: Any) -> bool:
    """An object with fields and no children."""
    if not isinstance(value, dict):
        return False
    return any(type(v) in (str, int, float) for v in value.values()) and (
        _is_flat(value) or not child_keys(value)
    )


def _parent_records(data: Any) -> list[dict[str, Any]]:
    """The records of all lists whose records name their parents, however those lists are grouped."""
    records: list[dict[str, Any]] = []
    pending = [data]
    while pending:
        value = pending.pop()
        if isinstance(value, list) and _name_parents(value):
            records.extend(value)
        elif isinstance(value, (list, dict)):
            if isinstance(value, dict) and any(map(words.is_parent, value)):
                return []  # a nested tree whose nodes also name their parents
            pending.extend(reversed(value.values() if isinstance(value, dict) else value))
    # Nodes in a nested tree may name their parents only at the last level.
    keys = {value for record in records for key, value in record.items() if _is_own(key, value)}
    return records if any(v in keys for r in records for k, v in r.items() if _is_link(k, v)) else []


def _records_with_child_ids(items: list[Any]) -> list[dict[str, Any]]:
    """Records that list other records as their children, rewritten to name their parents."""
    if not all(isinstance(item, dict) for item in items) or _name_parents(items):
        return []
    fields = dict.fromkeys(
        field for item in items for field, value in item.items() if isinstance(value, list)
    )
    field = next((f for f in fields if words.is_child(f) or words.joined(f) in CHILD_KEYS), None)
    key = next((key for key in ("id", "name") if all(key in item for item in items)), None)
    lists = [item.get(field) or [] for item in items]
    if key is None or not all(isinstance(children, list) and _is_flat(children) for children in lists):
        return []
    parents: dict[str, list[str]] = {as_text(item[key]): [] for item in items}
    known = len(parents)
    for item, children in zip(items, lists):
        for child in map(as_text, children):
            if child != as_text(item[key]):
                parents.setdefault(child, []).append(as_text(item[key]))
    if not any(islice(parents.values(), known)):
        return []
    records = [{**item, field: None, "parent": parents[as_text(item[key])]} for item in items]
    return records + [{key: child, "parent": above} for child, above in islice(parents.items(), known, None)]


def _name_parents(items: list[Any]) -> bool:
    if not all(isinstance(item, dict) for item in items):
        return False
    return any(any(map(words.is_parent, item)) for item in items) and not any(map(_holds_objects, items))


def _holds_objects(item: dict[str, Any]) -> bool:
    return not _is_flat(item) and any(
        words.joined(key) in CHILD_KEYS and not _is_flat(item[key]) and any(map(words.is_parent, child))
        for key in child_keys(item)
        for child in item[key]
        if isinstance(child, dict)
    )


def _is_own(key: str, value: Any) -> bool:
    return type(value) in (str, int, float) and not words.is_parent(key)


def _is_link(key: str, value: Any) -> bool:
    return type(value) in (str, int, float) and words.is_parent(key)


def _wrapped(data: Any) -> str | None:
    """The key that holds the hierarchy, in an object whose other keys describe the file."""
    if not isinstance(data, dict):
        return None
    held = [key for key, value in data.items() if isinstance(value, (list, dict))]
    known = [key for word in WRAPPERS for key in held if key.lower() == word]
    has_remarks = any(type(value) in (str, float) for value in data.values())
    if is_node(data) and not known:
        return None
    if known and (len(held) == 1 or has_remarks or _holds_records(data[known[0]]) or is_node(data[known[0]])):
        return known[0]
    if len(held) == 1 and (has_remarks or _holds_records(data[held[0]])):
        return held[0]
    return None


def _holds_records(value: Any) -> bool:
    return (
        isinstance(value, list) and bool(value) and all(_is_record(item) and len(item) > 1 for item in value)
    )
