"""Which two columns of a table hold the nodes and their parents."""

import re
from itertools import combinations, product

import numpy as np

from ..._core.names import PATH_JOINER, show
from .. import words
from ..formats.edges import NO_PARENT, occurs, without_null
from ..reading import EDGE_FORMATS, Reading
from ..table import Column, Table
from . import codes, ranks
from .roles import MOST, name_column, stated

IS_A = re.compile(r"(?i)is.?a|subclass.?of")


def titled(table: Table, given: Reading) -> list[Reading]:
    parents = stated(table, given, "parent", [c for c in table.used if words.is_parent(c.title)])
    keys = stated(table, given, "id", [column for column in table.used if column not in parents])
    is_ladder = any(words.joined(title).startswith("grand") for title in table.titles)
    if not (parents and keys) or (not given.columns and (is_ladder or given.format in EDGE_FORMATS[1:])):
        return []
    pairs = list(product(keys, parents[:8]))
    key, parent = pairs[0] if len(pairs) == 1 else max(pairs, key=lambda pair: _merit(*pair))
    if not given.format and _could_be_rows(key, parent):
        return [given.settle("parent-rows", is_open="-1" not in parent.values, parent=parent, name=key)]
    name = _names(table, given, key, *parents)
    above = next((c for c in parents if c is not parent and words.has(c.title, {"name"})), None)
    if name and above:  # the names show whether classes and groups are numbered separately
        names = dict(zip(key.cells, name.cells))
        agree = [names[up] == text for up, text in zip(parent.cells, above.cells) if up in names]
        if 2 * sum(agree) <= len(agree):
            key, parent, name = name, above, None
    has_ids = words.is_id(key.title) and not words.has(key.title, words.CHILDREN)
    format = given.format or ("parents" if has_ids else "edges")
    has_groups = any(ranks.is_level(column) for column in table.used if column not in (key, name, *parents))
    is_open = has_groups and not chaining(table, key, parent)
    listed = given.but(separator=given.separator or _list_separator(parent, key))
    found = [listed.settle(format, _other_relations(table), is_open, id=key, parent=parent, name=name)]
    if not given.format and _could_number_groups(key, parent):
        found.append(_as_ranks(given, parent, name or key))
    return found


def _names(table: Table, given: Reading, key: Column, *parents: Column) -> Column | None:
    is_needed = key.is_id or key.is_coded or "name" in given.columns
    return name_column(table, given, key, *parents, is_titled=True) if is_needed else None


def _merit(key: Column, parent: Column) -> tuple[float, ...]:
    """How surely `parent` refers to `key`. Counts and depths hold the parents' ids too, by chance."""
    is_id, is_child = words.is_id(key.title), words.has(key.title, {*words.CHILDREN, "node"} - {"children"})
    is_akin = set(words.tokens(key.title)) <= {*words.tokens(parent.title), "id"}
    values = {value if value in key.values else value.removesuffix(".0") for value in parent.values}
    is_key = is_id or is_child or key.is_unique or not key.is_numeric or words.is_name(key.title)
    found = len(values & key.values) / max(1, len(values)) if is_key else 0
    hints = (is_child, is_id and all(key.cells), is_akin) if found >= 0.5 else (False, False, False)
    is_named = key.is_text and (is_child or words.is_name(key.title))
    return found > 0, *hints, found, is_named, key.is_text and not words.is_remark(key.title), len(key.values)


def _could_be_rows(key: Column, parent: Column) -> bool:
    """Numbers that name no node are rows if they mark a root, or start at 0 and leave gaps."""
    values = set(map(without_null, parent.values)) - {""}
    if not (values and key.is_text and all(re.fullmatch(r"-?[0-9]{1,9}", value) for value in values)):
        return False
    least, most = min(map(int, values)), max(map(int, values))
    has_null = "" in parent.cells or values != parent.values
    has_root = has_null or least == -1 or (least == 0 and most >= len(values))
    return has_root and most <= len(key.cells) and values.isdisjoint(key.values)


def _list_separator(parent: Column, key: Column) -> str | None:
    """The mark that parts a cell which names no node into names of nodes."""
    if parent.is_list:
        return PATH_JOINER
    unknown = parent.values - key.values
    for mark in "|;, " if key.is_coded else "|;,":
        for names in (map(str.strip, cell.split(mark)) for cell in unknown if mark in cell):
            if all(name in key.values or name in parent.values for name in names):
                return mark
    return None


def by_ids(table: Table, given: Reading) -> list[Reading]:
    """A column of ids, one whose values are among them, and names."""
    keys = [c for c in table.used[:MOST] if len(table.used) > 2 and c.is_coded and c.is_unique]
    for key, parent in product(keys, table.used[:MOST]):
        if parent.is_unique or words.is_remark(parent.title) or words.is_aside(parent.title):
            continue
        unknown = {value.removesuffix(".0").lower() for value in parent.values - key.values} - key.values
        if len(unknown) > 1 or len(parent.values) - len(unknown) < (1 if "" in parent.cells else 2):
            continue
        if name := name_column(table, given, key, parent):
            found = given.settle("parents", id=key, parent=parent, name=name)
            if given.format or not parent.is_integer:
                return [found]
            if readings := _of_integers(table, found, _as_ranks(given, parent, name), unknown):
                return readings
    return []


def _of_integers(table: Table, found: Reading, as_groups: Reading, unknown: set[str]) -> list[Reading]:
    """They may be among the ids by chance: as counts or grades, or as the numbers of groups."""
    key, parent = (table.find(found.columns[role]) for role in ("id", "parent"))
    likely = ranks.likely(table)
    marks = NO_PARENT - {"0"} if table.has_header else NO_PARENT  # groups are often numbered from 0
    has_root = "" in parent.cells or not unknown.isdisjoint(marks)
    has_twin = any(np.array_equal(parent.codes, column.codes) for column in likely)
    if not has_root and (has_twin or (ranks.is_level(parent) and not unknown)):
        return []
    if not table.has_header or words.has(parent.title, words.LINKS | words.IDS):
        return [found.but(is_open=len(likely) > 1)] if has_root else [found, as_groups.but(is_open=True)]
    is_small = not has_root and max(map(len, parent.values)) == 1
    if (len(likely) > 1 or codes.are_codes(key)) and (is_small or _has_cycle(table, key, parent)):
        return []
    return [found.but(doubt=f"nothing shows that column {show(parent.key)} holds parents")]


def _has_cycle(table: Table, key: Column, parent: Column) -> bool:
    names, below, above = table.numbered(key, parent)
    ancestors = np.full(len(names) + 1, -1)
    ancestors[below] = np.where(above == below, -1, above)
    for _ in range(len(names).bit_length()):
        ancestors = ancestors[ancestors]
    return bool((ancestors >= 0).any())


def untitled(table: Table, given: Reading) -> list[Reading]:
    """Two columns that share their names."""
    if len(table.used) == 2:
        return _of_two(table, given, *table.used)
    likely = ranks.likely(table)
    has_names = len(likely) > 1 or (likely and any(c.is_numeric and c.is_unique for c in table.used))
    columns = [c for c in table.used[:MOST] if not words.is_remark(c.title) or c.title.lower() in words.ENDS]
    for pair in combinations([column for column in columns if not (column.is_numeric and has_names)], 2):
        if not pair[0].values.isdisjoint(pair[1].values) and chaining(table, *pair) >= 0.5:
            if not table.has_header and not all(table.used[-1].cells) and table.used[-1] not in pair:
                table.check_width(2)
            return edges(table, given, *pair)
    ends = [column for column in table.used if words.joined(column.title) in words.ENDS]
    if len(ends) != 2 and given.format in EDGE_FORMATS:
        ends = (likely if len(likely) == 2 else table.used)[:2]
    return edges(table, given, *ends) if len(ends) == 2 else []


def _of_two(table: Table, given: Reading, first: Column, second: Column) -> list[Reading]:
    """Where few names stand in both columns, they may be namesakes in two ranks."""
    share = chaining(table, first, second)
    if table.has_header and not (share or given.format or words.joined(first.title) in words.ENDS):
        return []
    has_gaps = not all(first.cells) or any(map(str.__eq__, first.cells, second.cells))
    is_numbered = _could_number_groups(first, second) or _could_number_groups(second, first)
    is_open = is_numbered or (share < 0.5 and (share > 0 or has_gaps))
    return [reading.but(is_open=is_open) for reading in edges(table, given, first, second)]


def _as_ranks(given: Reading, groups: Column, classes: Column) -> Reading:
    return given.but(format="ranks", ranks=[groups.key, classes.key], is_rival=True)


def _could_number_groups(key: Column, parent: Column) -> bool:
    """Classes and groups that each count from 0 or 1 look like a tree whose root is its own parent."""
    if not (key.is_integer and all(parent.cells) and parent.values < key.values):
        return False
    return any(parent.values == set(map(str, range(first, first + len(parent.values)))) for first in (0, 1))


def _other_relations(table: Table) -> str:
    for column in table.used[:MOST] if len(table.used) > 2 else ():
        if 1 < len(values := set(column.sample)) < 20 and any(map(IS_A.fullmatch, values)):
            return f"column {show(column.key)} names other relations than 'is a'"
    return ""


def chaining(table: Table, first: Column, second: Column) -> float:
    """The share of one column's values in the other: near 1 for a deep tree, near 0 for two ranks."""
    names, a, b = table.numbered(first, second)
    left, right = occurs(a[a != b], len(names)), occurs(b[a != b], len(names))
    return float((left & right).sum() / max(1, min(left.sum(), right.sum())))


def edges(table: Table, given: Reading, first: Column, second: Column) -> list[Reading]:
    """Parents stand on the side that makes a tree, or else on the side with far fewer roots."""
    names, a, b = table.numbered(first, second)
    is_edge = (a != b) & (a >= 0) & (b >= 0)
    count = np.count_nonzero(np.diff(np.sort((a * len(names) + b)[is_edge]), prepend=-1))
    left, right = occurs(a[is_edge], len(names)), occurs(b[is_edge], len(names))
    sources, sinks, is_deep = (left & ~right).sum(), (right & ~left).sum(), (left & right).any()
    sides, doubt = {"parent-child": (first, second), "child-parent": (second, first)}, _other_relations(table)
    few, many = sorted([sources, sinks])
    if given.format in sides:
        formats = [given.format]
    elif (left.sum() == count) != (right.sum() == count):
        formats = ["parent-child" if right.sum() == count else "child-parent"]
    elif is_deep and (few == 1 < many or many > 4 * few):
        formats = ["parent-child" if sinks > sources else "child-parent"]
    else:
        formats, doubt = list(sides), "neither column plainly holds the parents"
    if given.delimiter == " " and not (is_deep or table.has_header or first.is_coded or second.is_coded):
        doubt = "each line is split at its space, though it could be one name"
    if table.used == [first, second]:
        return [given.settle(format, doubt) for format in formats]
    return [
        given.settle("edges", doubt, parent=parent, id=key, name=_names(table, given, key, parent))
        for parent, key in map(sides.__getitem__, formats)
    ]
