"""What JSON and YAML hold: rows, records, mappings or levels, which become a table, or else nested nodes."""

from collections import Counter, defaultdict
from itertools import chain
from typing import Any

from ..._core.names import as_text, show
from ...errors import TaxonomyError
from .. import words
from ..formats import saved
from ..formats.nested import CHILD_KEYS, child_keys, is_node
from ..reading import EDGE_FORMATS, Proposal, Reading
from ..rows import Rows
from ..table import Column, Table, as_cell
from . import layout, tables

WRAPPERS = ("categories", "taxonomy", "hierarchy", "tree", "classes", "edges", "links", "data", "records")
SCALARS = {str, int, float}


def propose(data: Any, given: Reading) -> list[Proposal]:
    if isinstance(data, dict) and data.get("format") == saved.FORMAT:
        return [(given.settle("saved"), data)]
    for key in given.key.split("/") if given.key else ():
        if not isinstance(data, dict) or key not in data:
            raise TaxonomyError(f"there is no key {show(key)} in {show(data)}")
        data = data[key]
    return _of_value(data, given)


def _of_value(data: Any, given: Reading) -> list[Proposal]:
    if not data or not isinstance(data, (list, dict)):
        raise TaxonomyError(f"the file holds no hierarchy: {show(data)}")
    if given.format == "nested" or "children" in given.columns:
        return [(given.settle("nested"), data)]
    if records := _parent_records(data) or _joined_levels(data):
        return tables.propose(Table.from_records(records), given)
    if isinstance(data, dict) and {"columns", "data"} <= data.keys() and isinstance(data["data"], list):
        data = [data["columns"], *data["data"]]
    if (key := _wrapped(data)) is not None and (given.key or "").count("/") < 4:
        found = _of_value(data[key], given.but(key=f"{given.key}/{key}" if given.key else key))
        has_rivals = not given.format and any(_could_be_node(data[other]) for other in data if other != key)
        return [*found, (given.settle("nested"), data)] if has_rivals else found
    found = _of_list(data, given) if isinstance(data, list) else _of_object(data, given)
    if not found and given.format:
        raise TaxonomyError(f"format={given.format!r} does not fit nested JSON or YAML")
    return found or [(given.settle("nested"), data)]


def _of_list(items: list[Any], given: Reading) -> list[Proposal]:
    if all(type(row) is list and all(_is_flat(v) for v in row if type(v) is list) for row in items):
        return layout.propose(
            Rows([tuple(map(as_cell, row)) for row in items], range(1, len(items) + 1)), given
        )
    if _is_flat(items):
        return tables.propose(Table(None, [list(map(as_text, items))]), given)
    records = _records_with_child_ids(items) or (items if _are_records(items) or _name_parents(items) else [])
    return tables.propose(Table.from_records(records), given) if records else []


def _of_object(data: dict[str, Any], given: Reading) -> list[Proposal]:
    keys, values = list(map(as_text, data)), list(data.values())
    if all(isinstance(v, (list, dict)) and _is_flat(v) for v in values) and len(set(map(len, values))) == 1:
        columns = [(key, list(v.values() if isinstance(v, dict) else v)) for key, v in data.items()]
        cells = [cell for _, column in columns for cell in column]
        is_indexed = all(isinstance(value, dict) and "0" in value for value in values)
        if any(cells) and (
            given.ranks or given.columns or is_indexed or words.count_titles(keys) == len(keys) > 1
        ):
            is_sure = is_indexed or given.format or len(set(cells)) < len(cells)
            return tables.propose(Table.from_columns(columns), given) + (
                [] if is_sure else [(given.settle("nested"), data)]
            )
    if is_node(data) and child_keys(data):
        return []
    if len(values) > 1 and all(isinstance(value, dict) for value in values):
        are_names = not any(map(words.is_name, values[0])) and not any(map(str.isdigit, "".join(keys)))
        title = "name" if are_names else "key" if "id" in values[0] else "id"
        records = [{title: key, **data[key]} for key in data]
        shared = set(values[0]).intersection(*values)  # fields, as opposed to keys that are names
        has_fields = any(type(value[key]) is str for value in values for key in shared)
        has_fields = has_fields or any(_is_link(*pair) for value in values for pair in value.items())
        if has_fields and _are_records(records):
            return tables.propose(Table.from_records(records), given)
    if _is_flat(values) and any(values):  # child: parent, or class: path
        titles = ["child", "parent"] if None in values else None
        return tables.propose(Table(titles, [keys, list(map(as_text, values))]), given)
    if all(value is None or (isinstance(value, list) and _is_flat(value)) for value in values):
        return _of_lists(data, given)
    return []


def _of_lists(data: dict[str, Any], given: Reading) -> list[Proposal]:
    """Each key has a list of names: its children, which may be keys too, or its ancestors."""
    lists = {as_text(key): list(map(as_text, names or ())) for key, names in data.items()}
    members = Counter(name for key, names in lists.items() for name in names if name != key)
    paths = [path if key in path[-1:] or key.isdigit() else [*path, key] for key, path in lists.items()]
    as_paths = given.settle("paths"), Table(None, [list(map(" > ".join, paths)), list(lists)], roles=["path"])
    as_edges = (
        given.settle("children"),
        Rows([(key, *names) for key, names in lists.items()], range(len(lists))),
    )
    if given.format in ("paths", "children", *EDGE_FORMATS):
        return [as_paths if given.format == "paths" else as_edges]
    inner = sum(key in members for key in lists)
    if not given.format and 2 * sum(count for count in members.values() if count > 1) > members.total():
        return [as_paths, as_edges]
    if not given.format and inner:
        return (
            [as_edges]
            if 2 * inner >= len(lists) - 1 or not any(name in lists[name] for name in lists)
            else []
        )
    is_index = all(map(str.isdigit, lists)) and not "".join(members).isdigit()
    has_titles = 2 * words.count_titles(list(lists)) > len(lists)
    doubt = "the lists could be fields, and not children of their keys" if is_index or has_titles else ""
    return [] if given.format else [(given.settle("nested", doubt), data)]


def _joined_levels(data: Any) -> list[dict[str, Any]]:
    """A row for each leaf, where each level has a key of its own and refers to the one before by ids."""
    levels = (
        [value for value in data.values() if isinstance(value, (list, dict))]
        if isinstance(data, dict)
        else []
    )
    rows: dict[Any, dict[str, Any]] = {}
    for number, level in enumerate(levels):
        if _holds_records(level) and all(
            type(record.get("id")) in SCALARS and "name" in record for record in level
        ):
            links = [
                key
                for key in level[0]
                if key != "id" and all(as_text(record.get(key)) in rows for record in level)
            ]
            link = next(filter(words.is_id, links), None)
            nodes = [(as_text(record.get(link)), as_text(record["id"]), record["name"]) for record in level]
        elif isinstance(level, dict):  # names under the ids of their ancestors
            nodes = [("", f"/{key}", value) for key, value in level.items()]
            for _ in range(number):
                nodes = [
                    (at, f"{at}/{key}", v)
                    for _, at, held in nodes
                    if isinstance(held, dict)
                    for key, v in held.items()
                ]
        else:
            return []
        if not nodes or not all(type(name) is str and (up in rows or not number) for up, _, name in nodes):
            return []
        parents = {up for up, _, _ in nodes}
        childless = {(number, key): row for key, row in rows.items() if key not in parents}
        rows = childless | {key: {**rows.get(up, {}), f"level {number + 1}": name} for up, key, name in nodes}
    return list(rows.values()) if len(levels) > 1 else []


def _are_records(values: list[Any]) -> bool:
    """Objects with fields and no children. Beside codes that nest, only a known key holds children."""
    if all(map(_is_record, values)):
        return True
    if not all(isinstance(v, dict) and CHILD_KEYS.isdisjoint(map(words.joined, v)) for v in values):
        return False
    ids = (
        Column(1, key, [as_text(value.get(key)) for value in values]) for key in values[0] if words.is_id(key)
    )
    return any(tables.judge_codes(column)[0] for column in ids)


def _is_flat(values: Any) -> bool:
    return {list, dict}.isdisjoint(map(type, values.values() if isinstance(values, dict) else values))


def _is_record(value: Any) -> bool:
    """An object with fields and no children."""
    has_fields = isinstance(value, dict) and not SCALARS.isdisjoint(map(type, value.values()))
    return has_fields and (_is_flat(value) or not child_keys(value))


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
    keys = {v for r in records for k, v in r.items() if type(v) in SCALARS and not words.is_parent(k)}
    return records if any(v in keys for r in records for k, v in r.items() if _is_link(k, v)) else []


def _records_with_child_ids(items: list[Any]) -> list[dict[str, Any]]:
    """Records that list other records as their children, rewritten to name their parents."""
    if not all(isinstance(item, dict) for item in items) or _name_parents(items):
        return []
    fields = dict.fromkeys(field for item in items for field in item if isinstance(item[field], list))
    field = next((f for f in fields if words.has(f, words.CHILDREN) or words.joined(f) in CHILD_KEYS), None)
    ids = ["id", *filter(words.is_id, items[0]), "name"]
    key = next((key for key in ids if all(type(item.get(key)) in SCALARS for item in items)), None)
    if key is None or field is None:
        return []
    lists = [item.get(field) or [] for item in items]
    if not all(isinstance(children, list) and _is_flat(children) for children in lists):
        return []
    own = [as_text(item[key]) for item in items]
    parents: dict[str, list[str]] = defaultdict(list)
    for name, child in ((name, as_text(child)) for name, children in zip(own, lists) for child in children):
        parents[child] += [name] if child != name else []
    if not any(map(parents.get, own)):
        return []
    listed = dict(zip(own, items))
    return [{**listed.get(n, {key: n}), field: None, "parent": parents[n]} for n in {**listed, **parents}]


def _name_parents(items: list[Any]) -> bool:
    """Records with a parent, which do not also hold children that name theirs."""
    if not all(type(item) is dict for item in items) or not any(map(words.is_parent, set().union(*items))):
        return False
    lists = (r[k] for r in items if not _is_flat(r) for k in child_keys(r) if words.joined(k) in CHILD_KEYS)
    return not any(words.is_parent(key) for child in chain(*lists) if type(child) is dict for key in child)


def _is_link(key: str, value: Any) -> bool:
    return type(value) in SCALARS and words.is_parent(key)


def _wrapped(data: Any) -> str | None:
    """The key that holds the hierarchy, in an object whose other keys describe the file."""
    if not isinstance(data, dict):
        return None
    held = [key for key, value in data.items() if isinstance(value, (list, dict))]
    known = [key for word in WRAPPERS for key in held if key.lower() == word]
    has_remarks = any(type(value) in (str, float) for value in data.values())
    if (is_node(data) and not known) or (None in data.values() and not has_remarks):
        return None
    if known and (len(held) == 1 or has_remarks or _holds_records(data[known[0]]) or is_node(data[known[0]])):
        return known[0]
    return held[0] if len(held) == 1 and (has_remarks or _holds_records(data[held[0]])) else None


def _could_be_node(value: Any) -> bool:
    """A leaf or a group, as opposed to a remark on the file, an object of remarks or a list of records."""
    if isinstance(value, dict):
        return not any(isinstance(item, str) for item in value.values())
    return value is None or (isinstance(value, list) and bool(value) and _is_flat(value))


def _holds_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(_is_record(v) and len(v) > 1 for v in value)
