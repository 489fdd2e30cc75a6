"""Tables with a row for each group, and a cell that lists its children."""

from ..._core.names import PATH_JOINER, show
from .. import words
from ..reading import Reading
from ..table import Column, Table
from .roles import name_column, stated


def titled(table: Table, given: Reading) -> list[Reading]:
    lists = [c for c in table.used if words.joined(c.title) in words.MEMBERS and _separator(c)]
    for members in stated(table, given, "children", lists):
        others = [column for column in table.used if column is not members and column.is_unique]
        separator = _separator(members)
        listed = {name.strip() for cell in members.sample for name in cell.split(separator or ",")}
        others.sort(key=lambda c: (listed.isdisjoint(c.values), not c.is_text, words.name_order(c.title)))
        for key in stated(table, given, "id", others)[:1]:
            name = name_column(table, given, key, members, is_titled=True) if key.is_id else None
            reading = given.but(separator=given.separator or separator)
            return [reading.settle("children", id=key, children=members, name=name)]
    return []


def untitled(table: Table, given: Reading) -> list[Reading]:
    key, members = table.used[0], table.used[-1]
    if len(table.used) != 2 or not _separator(members) or not key.is_unique or key.values & members.values:
        return []
    doubt = f"the cells of column {show(members.key)} may be no lists of classes"
    return [given.but(separator=_separator(members)).settle("children", doubt, id=key, children=members)]


def _separator(column: Column) -> str | None:
    if column.is_list:
        return PATH_JOINER
    counts = {mark: sum(mark in cell for cell in column.sample) for mark in "|;,"}
    return next((mark for mark in counts if 2 * counts[mark] >= len(column.sample)), None)
