"""The records that JSON or YAML holds, where each stands for a row of a table."""

from itertools import chain, pairwise
from typing import Any

from ..._core.names import as_text
from .. import words
from ..formats.nested import CHILD_KEYS, child_keys
from ..table import Column
from .codes import are_codes

SCALARS = {str, int, float}
Link = tuple[str, str, Any]  # the parent's id, the id and the name


def of_list(items: list[Any]) -> list[dict[str, Any]]:
    return items if _are_records(items) or _name_parents(items) or _name_children(items) else []


def by_key(data: dict[str, Any]) -> list[dict[str, Any]]:
    """From an object that holds each record under its name or id."""
    values = list(data.values())
    if len(values) < 2 or not all(isinstance(value, dict) for value in values):
        return []
    shared = set(values[0]).intersection(*values)  # fields, as opposed to keys that are names
    has_links = any(_is_link(*pair) for value in values for pair in value.items())
    if not (has_links or any(type(value[key]) is str for value in values for key in shared)):
        return []
    are_names = not any(map(words.is_name, values[0])) and not any(map(str.isdigit, "".join(data)))
    is_id = "id" not in values[0] and (has_links or not are_codes(Column(1, "", list(data))))
    title = "name" if are_names else "id" if is_id else "key"
    records = [{title: key, **data[key]} for key in data]
    return records if _are_records(records) else []


def joined_levels(data: Any) -> list[dict[str, Any]]:
    """A row for each leaf, where each level has a key of its own and refers to the next higher by ids."""
    values = data.values() if isinstance(data, dict) else ()
    levels = [value for value in values if isinstance(value, (list, dict))]
    if len(levels) < 2:
        return []
    # Classes that name their groups may stand beside examples, or beside sources that they refer to.
    fields = (field for level in levels if holds_records(level) for field in level[0].items())
    has_ranks = any(type(value) is str and words.joined(key) in words.GROUPINGS for key, value in fields)
    return _joined(levels) or ([] if has_ranks else _joined(levels[::-1]))


def _joined(levels: list[Any]) -> list[dict[str, Any]]:
    rows: dict[Any, dict[str, Any]] = {}
    for depth, level in enumerate(levels):
        links = _keyed_links(level, depth) if isinstance(level, dict) else _listed_links(level, rows)
        if not links or not all(type(name) is str and (up in rows or not depth) for up, _, name in links):
            return []
        parents = {up for up, _, _ in links}
        childless = {(depth, key): row for key, row in rows.items() if key not in parents}
        rows = childless | {key: {**rows.get(up, {}), f"level {depth + 1}": name} for up, key, name in links}
    has_ids = isinstance(levels[-1], list)
    return [{"id": key, **row} if has_ids and type(key) is str else row for key, row in rows.items()]


def chained_maps(maps: list[Any]) -> list[tuple[str, str]]:
    """Children and parents, where each level maps its names to those of the next."""
    are_maps = all(type(each) is dict and set(map(type, each.values())) == {str} for each in maps)
    for order in (maps, maps[::-1]) if are_maps and len(maps) > 1 else ():
        if all(set(lower.values()) == upper.keys() for lower, upper in pairwise(order)):
            return [(as_text(child), as_text(parent)) for each in maps for child, parent in each.items()]
    return []


def _keyed_links(level: dict[str, Any], depth: int) -> list[Link]:
    """From names under the ids of their `depth` ancestors."""
    links: list[Link] = [("", "", level)]
    for _ in range(depth + 1):
        groups = [(at, held) for _, at, held in links if isinstance(held, (dict, list))]
        pairs = [(at, held.items() if isinstance(held, dict) else enumerate(held)) for at, held in groups]
        links = [(at, f"{at}/{key}", value) for at, held in pairs for key, value in held]
    return links


def _listed_links(level: list[Any], above: dict[Any, Any]) -> list[Link]:
    """From records with an id, a name, and a further id that is among those `above`."""
    name = min(level[0], key=words.name_order) if holds_records(level) else ""
    if not words.is_name(name) or not all("id" in record and name in record for record in level):
        return []
    ids = [key for key in level[0] if key != "id" and (words.is_id(key) or words.has(key, words.GROUPINGS))]
    link = next((key for key in ids if all(as_text(record.get(key)) in above for record in level)), None)
    return [(as_text(record.get(link)), as_text(record["id"]), record[name]) for record in level]


def _are_records(values: list[Any]) -> bool:
    """Objects with fields and no children. Beside codes that nest, only a known key holds children."""
    if all(map(_is_record, values)):
        return True
    if not all(isinstance(v, dict) and CHILD_KEYS.isdisjoint(map(words.joined, v)) for v in values):
        return False
    ids = (key for key in values[0] if words.is_id(key) and words.joined(key) != "id")
    return any(are_codes(Column(1, key, [as_text(value.get(key)) for value in values])) for key in ids)


def is_flat(values: Any) -> bool:
    return {list, dict}.isdisjoint(map(type, values.values() if isinstance(values, dict) else values))


def _is_record(value: Any) -> bool:
    """An object with fields and no children."""
    has_fields = isinstance(value, dict) and not SCALARS.isdisjoint(map(type, value.values()))
    return has_fields and (is_flat(value) or not child_keys(value))


def linked(data: Any) -> list[dict[str, Any]]:
    """Records that all have a parent may have it in another level, whose ids overlap theirs by chance."""
    records = _with_parents(data)
    has_root = not all(any(_is_link(*field) for field in record.items()) for record in records)
    return records if has_root else joined_levels(data) or records


def _with_parents(data: Any) -> list[dict[str, Any]]:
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


def _name_children(items: list[Any]) -> bool:
    """Records that list other records as their children."""
    if not all(isinstance(item, dict) for item in items):
        return False
    fields = [pair for item in items for pair in item.items() if type(pair[1]) is list]
    lists = [value for key, value in fields if words.joined(key) in words.MEMBERS]
    keys = {value for item in items for value in item.values() if type(value) in SCALARS}
    return all(map(is_flat, lists)) and not keys.isdisjoint(chain(*lists))


def _name_parents(items: list[Any]) -> bool:
    """Records with a parent, which do not also hold children that name theirs."""
    if not all(type(item) is dict for item in items) or not any(map(words.is_parent, set().union(*items))):
        return False
    lists = (r[k] for r in items if not is_flat(r) for k in child_keys(r) if words.joined(k) in CHILD_KEYS)
    return not any(words.is_parent(key) for child in chain(*lists) if type(child) is dict for key in child)


def _is_link(key: str, value: Any) -> bool:
    return type(value) in SCALARS and words.is_parent(key)


def holds_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(_is_record(v) and len(v) > 1 for v in value)
