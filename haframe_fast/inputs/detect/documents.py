"""What JSON and YAML hold: rows, records, mappings or levels, which become a table, or else nested nodes."""

from collections import Counter
from typing import Any

from ..._core.names import as_text, show
from ...errors import TaxonomyError
from .. import words
from ..formats import saved
from ..formats.nested import is_node
from ..reading import EDGE_FORMATS, Proposal, Reading
from ..rows import Rows
from ..table import Table, as_cell
from . import layout, records, tables
from .records import is_flat

WRAPPERS = ("categories", "taxonomy", "hierarchy", "tree", "classes", "edges", "links", "data", "records")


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
    if given.format == "nested" or (not given.format and "children" in given.columns):
        return [(given.settle("nested"), data)]
    if rows := records.linked(data):
        return tables.propose(Table.from_records(rows), given)
    if isinstance(data, dict) and {"columns", "data"} <= data.keys() and isinstance(data["data"], list):
        data = [data["columns"], *data["data"]]
    if (key := _wrapped(data)) is not None and (given.key or "").count("/") < 4:
        found = _of_value(data[key], given.but(key=f"{given.key}/{key}" if given.key else key))
        is_sure = given.format or not _has_siblings(data, key)
        return found if is_sure else [*found, (given.settle("nested"), data)]
    found = _of_list(data, given) if isinstance(data, list) else _of_object(data, given)
    if not found and given.format:
        raise TaxonomyError(f"format={given.format!r} does not fit nested JSON or YAML")
    return found or [(given.settle("nested"), data)]


def _of_list(items: list[Any], given: Reading) -> list[Proposal]:
    if all(type(row) is list and all(is_flat(v) for v in row if type(v) is list) for row in items):
        cells = [tuple(map(as_cell, row)) for row in items]
        return layout.of_rows(Rows(cells, range(1, len(items) + 1)), given.but(skip=0))
    if is_flat(items):
        return tables.propose(Table(None, [list(map(as_text, items))]), given)
    rows = records.of_list(items)
    return tables.propose(Table.from_records(rows), given) if rows else []


def _of_object(data: dict[str, Any], given: Reading) -> list[Proposal]:
    values = list(data.values())
    if found := _of_columns(data, given):
        return found
    if pairs := records.chained_maps(values):
        return tables.propose(Table(["child", "parent"], list(zip(*pairs))), given)
    if rows := records.by_key(data):
        return tables.propose(Table.from_records(rows), given)
    if is_flat(values) and any(values):  # child: parent, or class: path
        titles = ["child", "parent"] if None in values else None
        return tables.propose(Table(titles, [list(map(as_text, data)), list(map(as_text, values))]), given)
    if all(value is None or (isinstance(value, list) and is_flat(value)) for value in values):
        return _of_lists(data, given)
    return []


def _of_columns(data: dict[str, Any], given: Reading) -> list[Proposal]:
    """Each key is the title of a column, as a data frame writes it."""
    if not all(isinstance(value, (list, dict)) and value and is_flat(value) for value in data.values()):
        return []
    columns = {key: list(value.values() if isinstance(value, dict) else value) for key, value in data.items()}
    cells = [cell for column in columns.values() for cell in column]
    is_stated = given.ranks or given.columns or all(type(v) is dict and "0" in v for v in data.values())
    is_even = len(set(map(len, columns.values()))) == 1 and any(cells)
    if not (is_even and (is_stated or words.count_titles(list(data)) == len(data) > 1)):
        return []
    found = tables.propose(Table.from_columns(columns), given)
    is_sure = is_stated or given.format or len(set(cells)) < len(cells)
    return found if is_sure else [*found, (given.settle("nested"), data)]


def _of_lists(data: dict[str, Any], given: Reading) -> list[Proposal]:
    """Each key has a list of names: its children, which may be keys too, or its ancestors."""
    lists = {as_text(key): list(map(as_text, names or ())) for key, names in data.items()}
    members = Counter(name for key, names in lists.items() for name in names if name != key)
    paths = [path if key in path[-1:] or key.isdigit() else [*path, key] for key, path in lists.items()]
    rows = Rows([(key, *names) for key, names in lists.items()], range(len(lists)))
    as_paths = given.settle("paths"), Table(None, [list(map(" > ".join, paths)), list(lists)], roles=["path"])
    as_edges = given.settle("children"), rows
    if given.format == "paths":
        return [as_paths]
    if given.format:
        return [as_edges] if given.format in ("children", *EDGE_FORMATS) else []
    shared = sum(count for count in members.values() if count > 1)
    if 2 * shared > members.total() or (shared and max(map(len, lists.values())) == 1):
        return [as_paths, as_edges]
    if not members.keys().isdisjoint(lists):
        return [as_edges]
    is_index = all(map(str.isdigit, lists)) and not "".join(members).isdigit()
    has_titles = 2 * words.count_titles(list(lists)) > len(lists)
    doubt = "the lists could be fields, and not children of their keys" if is_index or has_titles else ""
    return [(given.settle("nested", doubt), data)]


def _wrapped(data: Any) -> str | None:
    """The key that holds the hierarchy, in an object whose other keys describe the file."""
    if not isinstance(data, dict):
        return None
    held = [key for key, value in data.items() if isinstance(value, (list, dict))]
    known = [key for word in WRAPPERS for key in held if key.lower() == word]
    if not known and (is_node(data) or len(held) != 1):
        return None
    key = (known or held)[0]
    has_remarks = any(type(value) in (str, float) for value in data.values())
    is_alone = known and not any(_could_be_node(data[other]) for other in data if other != key)
    is_content = records.holds_records(data[key]) or (known and is_node(data[key]))
    return key if has_remarks or is_alone or is_content else None


def _has_siblings(data: dict[str, Any], key: str) -> bool:
    """Whether `key` could be a name like those beside it. The fields of records would be left over."""
    others = [value for other, value in data.items() if other != key]
    if [] in others and isinstance(data[key], dict) and [] in data[key].values():
        return True
    return any(map(_could_be_node, others)) and not records.holds_records(data[key])


def _could_be_node(value: Any) -> bool:
    """A leaf or a group, as opposed to a remark on the file, an object of remarks or a list of records."""
    if isinstance(value, dict):
        return not any(isinstance(item, str) for item in value.values())
    return value is None or (isinstance(value, list) and bool(value) and is_flat(value))
