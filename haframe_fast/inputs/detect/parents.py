"""Which two columns of a table hold the nodes and their parents."""

import re
from itertools import combinations, product

import numpy as np

from ..._core.names import show
from ...errors import TaxonomyError
from .. import words
from ..formats.edges import NO_PARENT, occurs
from ..reading import EDGE_FORMATS, Reading
from ..table import Column, Table
from . import ranks
from .roles import MOST, name_column, or_ranks, stated

IS_A = re.compile(r"(?i)is.?a|subclass.?of")


def titled(table: Table, given: Reading) -> list[Reading]:
    parents = stated(table, given, "parent", [c for c in table.used if words.is_parent(c.title)])
    keys = stated(table, given, "id", [column for column in table.used if column not in parents])
    is_ladder = any(words.joined(title).startswith("grand") for title in table.titles)
    if not (parents and keys) or (not given.columns and (is_ladder or given.format in EDGE_FORMATS[1:])):
        return []
    pairs = list(product(keys, parents[:8]))
    key, parent = pairs[0] if len(pairs) == 1 else max(pairs, key=lambda pair: _merit(*pair))
    if words.joined(key.title) == "children" and re.search("[,;|]", "".join(key.sample)):
        raise TaxonomyError("a cell could be a list of children: give each a cell or a row of its own")
    needs_names = key.is_id or key.is_coded or given.columns
    name = name_column(table, given, key, *parents, is_titled=True) if needs_names else None
    above = next((c for c in parents if c is not parent and words.has(c.title, {"name"})), None)
    if name and above:  # the names show whether classes and groups are numbered separately
        names = dict(zip(key.cells, name.cells))
        agree = [names[up] == text for up, text in zip(parent.cells, above.cells) if up in names]
        if 2 * sum(agree) <= len(agree):
            key, parent, name = name, above, None
    has_ids = words.is_id(key.title) and not words.has(key.title, words.CHILDREN)
    format = "parents" if given.format == "parents" or (has_ids and not given.format) else "edges"
    found = [given.settle(format, _other_relations(table), id=key, parent=parent, name=name)]
    if not given.format and _could_number_groups(key, parent):
        found.append(_as_ranks(given, parent, name or key))
    has_groups = any(ranks.is_level(column) for column in table.used if column not in (key, name, *parents))
    return or_ranks(found, table, given) if has_groups and not chaining(table, key, parent) else found


def _merit(key: Column, parent: Column) -> tuple[float, ...]:
    """How surely `parent` refers to `key`. Counts and depths hold the parents' ids too, by chance."""
    is_id, is_child = words.is_id(key.title), words.has(key.title, {*words.CHILDREN, "node"} - {"children"})
    values = {value if value in key.values else value.removesuffix(".0") for value in parent.values}
    is_key = is_id or is_child or words.is_name(key.title) or not key.is_numeric
    found = len(values & key.values) / max(1, len(values)) if is_key else 0
    return (
        found > 0,
        is_child and is_id == words.is_id(parent.title),
        found >= 0.5 and is_id and all(key.cells),
        found >= 0.5 and set(words.tokens(key.title)) <= {*words.tokens(parent.title), "id"},
        found,
        words.is_name(key.title) and key.is_text,
        not words.is_remark(key.title),
        len(key.values),
    )


def untitled(table: Table, given: Reading) -> list[Reading]:
    """Two columns that share their values."""
    if len(table.used) == 2:
        return _of_two(table, given, *table.used)
    columns = [c for c in table.used[:MOST] if not words.is_remark(c.title) or c.title.lower() in words.ENDS]
    likely = ranks.likely(table)
    for pair in combinations(columns, 2):
        if pair[0].values.isdisjoint(pair[1].values) or chaining(table, *pair) < 0.5:
            continue
        key, parent = sorted(pair, key=lambda column: -len(column.values))
        unknown = {value.removesuffix(".0").lower() for value in parent.values - key.values} - key.values
        name = name_column(table, given, key, parent)
        if name and key.is_unique and key.is_coded and len(unknown) < 2:
            found = [given.settle("parents", id=key, parent=parent, name=name)]
            marks = NO_PARENT - {"0"} if table.has_header else NO_PARENT
            if given.format or not key.is_integer or not all(parent.cells) or unknown & marks:
                return or_ranks(found, table, given) if key.is_integer and len(likely) > 1 else found
            # With no plain root, integers may overlap by chance, and number groups of their own.
            if not (ranks.is_level(parent) or any(np.array_equal(parent.codes, c.codes) for c in likely)):
                return or_ranks([*found, _as_ranks(given, parent, name)], table, given)
        elif not key.is_numeric or len(likely) < 2:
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
    found = edges(table, given, first, second)
    has_gaps = not all(first.cells) or any(map(str.__eq__, first.cells, second.cells))
    is_numbered = _could_number_groups(first, second) or _could_number_groups(second, first)
    is_open = 0 < share < 0.5 or (not share and (has_gaps or found[0].doubt))
    return or_ranks(found, table, given) if is_open or is_numbered else found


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
    if len(table.used) == 2:
        return [given.settle(format, doubt) for format in formats]
    return [given.settle("edges", doubt, parent=sides[side][0], id=sides[side][1]) for side in formats]
