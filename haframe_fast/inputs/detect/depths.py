"""Tables in which a row lies under an earlier one, by its depth or by the cells that it leaves blank."""

from itertools import pairwise

from ..._core.names import show
from .. import words
from ..formats.outline import depths
from ..reading import Reading
from ..table import Column, Table
from . import codes, ranks
from .roles import MOST, name_column, stated


def by_number(table: Table, given: Reading) -> list[Reading]:
    """A column of depths that never goes down more than one step."""
    for column in stated(table, given, "depth", [c for c in table.used[:MOST] if len(set(c.sample)) < 30]):
        if not ((levels := depths(column)) and (name := name_column(table, given, column))):
            continue
        order = sorted(set(levels.values()))
        places = {value: order.index(level) for value, level in levels.items()}
        steps = [b - a for a, b in pairwise([-1, *map(places.__getitem__, column.cells)])]
        is_titled = words.has(column.title, {*words.DEPTHS, "rank", "indent"}) or not column.is_numeric
        is_counted = column.is_integer and len(table.used) == 2 and order[-1] <= len(order)
        is_outline = max(steps) == 1 and (min(steps) < 0 or (is_titled and 1 in steps[1:3]))
        if given.columns or (is_outline and (is_titled or is_counted)):
            if not given.format and any(not reading.doubt for reading in codes.propose(table, given)):
                return []
            is_sorted = min(steps) == 0 and 1 in steps[steps.index(0) :]
            doubt = "" if is_titled and not is_sorted else f"column {show(column.key)} may not place the rows"
            has_groups = any(ranks.is_level(c) for c in ranks.likely(table) if c not in (column, name))
            return [given.settle("outline", doubt, has_groups, depth=column, name=name)]
    return []


def by_blanks(table: Table, given: Reading) -> list[Reading]:
    """A sheet may name each group once, and leave the cells below it blank to mean "the same"."""
    columns = [column for column in table.used[:MOST] if not words.is_remark(column.title)]
    for place, top in enumerate(columns if given.missing is None else ()):
        if top.cells[0] and "" in top.cells and (found := _from_column(table, given, columns[place:])):
            return found
    return []


def _from_column(table: Table, given: Reading, columns: list[Column]) -> list[Reading]:
    top, blanks = columns[0], columns[0].cells.count("")
    is_once, is_sparse = len(top.values) + blanks == len(table), 2 * blanks > len(table)
    if is_once and (stairs := _stairs(columns)):
        name = name_column(table, given, *stairs, is_titled=True)
        if name and not (top.is_coded or given.columns or words.joined(name.title) in words.NAMES):
            name = None
        return [given.but(ranks=[column.key for column in stairs]).settle("outline", name=name)]
    if not (is_once or is_sparse or given.format):
        return []
    filled, found = _filled(table, columns), []
    for reading in ranks.propose(filled, given.but(format=None)):
        if _repeats(table, filled, reading, top):
            is_sure = is_once and is_sparse and reading.ranks[0] == top.key and words.is_plain(top.title)
            found.append(reading.but(format="outline", is_open=not is_sure))
    return found


def _stairs(columns: list[Column]) -> list[Column]:
    """From the first column on, those of which each row fills just one."""
    stairs, is_taken = columns[:1], columns[0].codes > 0
    for column in columns[1:]:
        if not (is_taken & (column.codes > 0)).any():
            stairs.append(column)
            is_taken = is_taken | (column.codes > 0)
    return stairs if is_taken.all() else []


def _filled(table: Table, columns: list[Column]) -> Table:
    """With the cell above in each blank before a row's first name, in columns that each new group fills."""
    cells = {column: list(column.cells) for column in table.columns}
    repeats = list(range(1, len(table)))
    is_new = columns[0].codes > 0
    for column in (c for c in columns if 2 * (c.codes[is_new] > 0).sum() > is_new.sum()):
        for row in (repeats := [row for row in repeats if not column.cells[row]]):
            cells[column][row] = cells[column][row - 1]
    return table.with_columns(list(cells.values()))


def _repeats(table: Table, filled: Table, reading: Reading, top: Column) -> bool:
    """Whether the ranks run from left to right, and the blanks in `top` could repeat a group."""
    numbers = [table.find(key).number for key in reading.ranks]
    if top.number not in numbers[:-1] or numbers != sorted(numbers):
        return False
    above = [table.columns[number - 1] for number in numbers if number < top.number]
    return all(all(c.cells) and ranks.nesting(filled.find(top.key).codes, c.codes) == 1 for c in above)
