"""Tables with a column of parents, and perhaps ids, names and labels beside it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...errors import TaxonomyError
from ..forest import Forest
from ..names import join_some, show
from . import words
from .edges import Pairs, doubt_roots
from .ids import add_id_columns
from .reading import Reading
from .table import Table

NO_PARENT = {"0", "-1", "-", "null", "none", "nil", "na", "n/a", "nan", "\\n", "root"}


def parent_columns(table: Table) -> list[int]:
    if any(words.joined(name).startswith("grand") for name in table.header):
        return []
    return [i for i, name in enumerate(table.header) if words.is_parent(name)]


def read_parent_table(table: Table, reading: Reading) -> Forest:
    if not parent_columns(table) or len(parent_columns(table)) == len(table.header):
        raise TaxonomyError(f"expected columns such as id and parent_id, but {table.listing()}")
    key, parent = _choose_columns(table)
    key, parent = _if_ids_are_not_shared(table, key, parent) or (key, parent)
    keys = table.names(key)
    if words.joined(table.header[key]) == "children" and (
        lists := [k for k in keys if re.search("[,;|]", k)]
    ):
        raise TaxonomyError(
            f"{show(lists[0])} could be a list of children: write one a row, and name the column 'child'"
        )
    above = _as_keys(table.names(parent), set(keys))
    has_ids = words.is_id(table.header[key]) and not words.is_child(table.header[key])
    if has_ids and reading.format != "edges":
        above = check_parents(table, keys, above)
    forest = Pairs(table, above, keys).forest()
    reading.found = "parents" if has_ids else "parent-child" if parent < key else "child-parent"
    reading.notes.append(f"nodes in {show(table.header[key])}, parents in {show(table.header[parent])}")
    if not has_ids:
        doubt_roots(forest, reading)

    others = [i for i in range(len(table.header)) if i != key and i not in parent_columns(table)]
    if others or has_ids:
        index = {name: node for node, name in enumerate(forest.names)}
        nodes = [index.get(value, -1) for value in keys]
        name = _name_column(table, key, others)
        if name is not None:
            _rename(forest, table, name, keys, nodes)
            reading.notes.append(f"names in {show(table.header[name])}")
        ids = [
            i
            for i in others
            if words.is_id(table.header[i]) or words.name_preference(table.header[i]) is not None
        ]
        add_id_columns(forest, table, [key] * (has_ids or name is not None) + ids, nodes, reading)
    return forest


def check_parents(table: Table, keys: Sequence[str], above: Sequence[str]) -> Sequence[str]:
    """Refuse parents that have no row, since part of the table is then missing. One may be the root."""
    ids = set(keys)
    missing = {value for value in above if value and value not in ids}
    markers = {value for value in missing if value.lower() in NO_PARENT}
    missing -= markers
    has_root = bool(markers) or "" in above or any(map(str.__eq__, keys, above))
    if len(missing) + has_root > 1 and (has_root or not ids.isdisjoint(above)):
        first = {above[row]: row for row in reversed(range(len(above))) if above[row] in missing}
        shown = (f"{show(above[row])} on {table.where(row)}" for row in sorted(first.values())[:5])
        raise TaxonomyError(
            f"some parents have no row of their own: {join_some(shown, len(missing))}. "
            'If they are roots, pass format="edges"'
        )
    return ["" if value in markers else value for value in above] if markers else above


def _choose_columns(table: Table) -> tuple[int, int]:
    """The column of nodes and the column of parents that refers to it."""
    parents = parent_columns(table)
    others = [i for i in range(len(table.header)) if i not in parents][:64]

    def merit(pair: tuple[int, int]) -> tuple[float, ...]:
        key, parent = table.header[pair[0]], table.header[pair[1]]
        ids = set(table.columns[pair[0]])
        values = set(_as_keys(table.columns[pair[1]], ids)) - {""}
        is_text = not table.is_numeric(pair[0])
        is_key = words.is_id(key) or words.has(key, words.CHILDREN) or words.name_preference(key) is not None
        # Counts and depths are small integers too, and hold the parents' ids by chance.
        found = len(values & ids) / len(values) if is_key or is_text else 0
        return (
            found > 0,
            words.has(key, words.CHILDREN - {"children"}) and words.is_id(key) == words.is_id(parent),
            found >= 0.5 and words.is_id(key) and "" not in ids,
            found >= 0.5 and set(words.tokens(key)) <= {*words.tokens(parent), "id"},
            found,
            words.name_preference(key) is not None and is_text,
            not words.is_remark(key),
            len(ids),
        )

    pairs = [(key, parent) for key in others for parent in parents[:8]]
    return pairs[0] if len(pairs) == 1 else max(pairs, key=merit)


def _if_ids_are_not_shared(table: Table, key: int, parent: int) -> tuple[int, int] | None:
    """The two columns of names, where they show that classes and groups are numbered separately."""
    parents = parent_columns(table)
    name = _name_column(table, key, [i for i in range(len(table.header)) if i != key and i not in parents])
    named = [
        i
        for i in parents
        if i != parent and words.name_preference(table.header[i].lower().replace("parent", "")) is not None
    ]
    if name is None or not named:
        return None
    names = dict(zip(table.columns[key], table.columns[name]))
    agree = [
        names[i] == text for i, text in zip(table.columns[parent], table.columns[named[0]]) if i in names
    ]
    return None if 2 * sum(agree) > len(agree) else (name, named[0])


def _as_keys(values: Sequence[str], keys: set[str]) -> Sequence[str]:
    """A data frame writes integer ids as 1.0 in a column that has blanks."""
    floats = {value for value in set(values) - keys if re.fullmatch(r"-?\d+\.0", value)}
    return [value[:-2] if value in floats else value for value in values] if floats else values


def _name_column(table: Table, key: int, others: list[int]) -> int | None:
    title = table.header[key]
    if not (words.is_id(title) or table.is_integer(key)):
        return None
    texts = [i for i in others if not table.is_numeric(i) or words.joined(table.header[i]) == "name"]
    ranked = [(rank, i) for i in texts if (rank := words.name_preference(table.header[i])) is not None]
    return min(ranked)[1] if ranked else None


def _rename(forest: Forest, table: Table, column: int, keys: Sequence[str], nodes: list[int]) -> None:
    given: dict[int, str] = {}
    for row, (node, name) in enumerate(zip(nodes, table.names(column))):
        if node >= 0 and name:
            if given.setdefault(node, name) != name:
                raise TaxonomyError(
                    f"{table.where(row)} names the id {show(keys[row])} {show(name)}, "
                    f"but an earlier row names it {show(given[node])}"
                )
            forest.names[node] = name
