"""JSON and YAML that hold rows, records or a mapping become a table. Others are left to `nested`."""

from collections import Counter, defaultdict
from itertools import chain
from typing import Any

from ..table import as_cell, table_of
from . import EDGE_FORMATS, Document, Job, Rows, Table, TaxonomyError, as_text, show, show_some, words
from .coded import parents_of
from .nested import CHILD_KEYS, child_keys, is_node

WRAPPERS = ("categories", "taxonomy", "hierarchy", "tree", "classes", "edges", "links", "data", "records")
SCALARS = {str, int, float}


def read(document: Document, job: Job) -> Table | Rows | Document | None:
    data = document.value
    if job.format == "nested":
        return None
    if records := _parent_records(data):
        return Table.from_records(records)
    if isinstance(data, dict) and {"columns", "data"} <= data.keys() and isinstance(data["data"], list):
        data = [data["columns"], *data["data"]]
    for _ in range(4):
        if (key := _wrapped(data)) is not None:
            job.notes.append(f"read from the key {show(key)}")
            if rivals := [other for other in data if other != key and _could_be_node(data[other])]:
                job.guess(f"left out {show_some(rivals)}", "classes=", 'pass format="nested" for all keys')
            data = data[key]
    if not data or not isinstance(data, (list, dict)):
        raise TaxonomyError(f"the file holds no hierarchy: {show(data)}")
    return (_read_list(data, job) if isinstance(data, list) else _read_object(data, job)) or Document(data)


def _read_list(items: list[Any], job: Job) -> Table | Rows | None:
    if all(type(row) is list and all(_is_flat(v) for v in row if type(v) is list) for row in items):
        return Rows([tuple(map(as_cell, row)) for row in items], range(1, len(items) + 1))
    if _is_flat(items):
        return Table([""], [[as_text(item) for item in items]], has_header=False)
    records = _records_with_child_ids(items) or (items if _are_records(items) or _name_parents(items) else [])
    return Table.from_records(records) if records else None


def _read_object(data: dict[str, Any], job: Job) -> Table | None:
    keys, values = [as_text(key) for key in data], list(data.values())
    if all(isinstance(v, (list, dict)) and _is_flat(v) for v in values) and len(set(map(len, values))) == 1:
        cells = list(chain.from_iterable(v.values() if isinstance(v, dict) else v for v in values))
        is_indexed = all(isinstance(value, dict) and "0" in value for value in values)
        if any(cells) and (job.ranks or is_indexed or words.known_cells(keys) == len(keys) > 1):
            if not is_indexed and len(set(cells)) == len(cells):
                job.guess("took the keys for titles of columns", 'format="ranks"', 'pass format="nested"')
            return table_of(data)
    if is_node(data) and child_keys(data):
        return None
    if len(values) > 1 and all(isinstance(value, dict) for value in values):
        are_names = not any(map(words.is_name, values[0])) and not any(map(str.isdigit, "".join(keys)))
        title = "name" if are_names else "key" if "id" in values[0] else "id"
        records = [{title: key, **data[key]} for key in data]
        shared = set(values[0]).intersection(*values)  # fields, as opposed to keys that are names
        has_fields = any(type(value[key]) is str for value in values for key in shared)
        has_fields = has_fields or any(_is_link(*pair) for value in values for pair in value.items())
        if has_fields and _are_records(records):
            return Table.from_records(records)
    if _is_flat(values) and any(values):  # child: parent, or class: path
        titles = ["child", "parent"] if None in values and not job.format else ["", ""]
        return Table(titles, [keys, [as_text(value) for value in values]], has_header=any(titles))
    if all(value is None or (isinstance(value, list) and _is_flat(value)) for value in values):
        return _read_lists(data, job)
    return None


def _read_lists(data: dict[str, Any], job: Job) -> Table | None:
    """Each key has a list of names: its children, which may be keys too, or its ancestors."""
    lists = {as_text(key): [as_text(name) for name in names or ()] for key, names in data.items()}
    if job.format == "paths":
        ends = [path if key in path[-1:] or key.isdigit() else [*path, key] for key, path in lists.items()]
        return Table(["id", "path"], [list(lists), [" > ".join(path) for path in ends]])
    pairs = [(key, name) for key, names in lists.items() for name in names if name != key]
    members = Counter(name for _, name in pairs)
    inner = [key for key in lists if key in members]
    if job.format in EDGE_FORMATS or (inner and len(inner) == len(lists) - 1):
        pairs += [("", key) for key, names in lists.items() if not names and key not in members]
        return Table(["parent", "child"], [[key for key, _ in pairs], [name for _, name in pairs]])
    if inner or 2 * sum(count for count in members.values() if count > 1) > len(pairs):
        raise TaxonomyError(
            f"{show_some(inner or [members.most_common(1)[0][0]], 3)} stands in several places: pass "
            'format="edges" if a name is one node, format="nested" if each place is a node of its own, or '
            'format="paths" if each list holds the ancestors of its key'
        )
    return None


def _are_records(values: list[Any]) -> bool:
    """Objects with fields and no children. Beside codes that nest, only a known key holds children."""
    if all(map(_is_record, values)):
        return True
    if not all(isinstance(v, dict) and CHILD_KEYS.isdisjoint(map(words.joined, v)) for v in values):
        return False
    return any(parents_of([as_text(v.get(key)) for v in values]) for key in values[0] if words.is_id(key))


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
    field = next((f for f in fields if words.is_child(f) or words.joined(f) in CHILD_KEYS), None)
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
        parents[child] += [name] * (child != name)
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
