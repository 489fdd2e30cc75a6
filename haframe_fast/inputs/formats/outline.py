"""A node for each row, placed by its depth, by the column that it stands in, or by its code."""

import re
from collections.abc import Iterator

from ..._core.names import Name, show
from ...errors import TaxonomyError
from .. import limits, words
from ..forest import Forest
from ..reading import Reading
from ..table import Column, Table
from .columns import ids_first, take_ids

DEPTH = re.compile(rf"(?i)(?:{'|'.join(words.DEPTHS)}|l|h)? ?(-?\d{{1,9}}(?:\.\d)?)")


def read(table: Table, reading: Reading) -> Forest:
    """A name lies under the last one that is less deep."""
    index: dict[tuple[int, Name], int] = {}
    stack, nodes = [(-99.0, -1)], [-1] * len(table)
    for row, depth, name in _items(table, reading):
        while stack[-1][0] >= depth:
            stack.pop()
        nodes[row] = index.setdefault((stack[-1][1], name), len(index))
        stack.append((depth, nodes[row]))
        limits.check_nesting(len(stack))
    forest = Forest.from_parents([name for _, name in index], [parent for parent, _ in index])
    placing = [*map(table.find, reading.ranks or ()), table.role(reading, "depth"), *table.roles.values()]
    take_ids(forest, table, reading, ids_first(table, placing), nodes)
    return forest


def _items(table: Table, reading: Reading) -> Iterator[tuple[int, float, str]]:
    """The row, depth and name of each node."""
    name, depth = table.role(reading, "name"), table.role(reading, "depth")
    if name and depth:
        if (found := depths(depth)) is None:
            raise TaxonomyError(f"expected column {show(depth.key)} to hold a depth in each row")
        yield from (
            (row, found[depth.cells[row]], text) for row, text in enumerate(table.names(name)) if text
        )
        return
    above: tuple[str, ...] = ()
    for row, cells in enumerate(zip(*(table.names(table.find(key)) for key in reading.ranks))):
        filled = [place for place, cell in enumerate(cells) if cell]
        for place in filled:
            if place == filled[-1]:
                yield row, place, (name and name.cells[row]) or cells[place]
            elif cells[: place + 1] != above[: place + 1]:  # a group that is only restated stays open
                yield row, place, cells[place]
        above = cells


def depths(column: Column) -> dict[str, float] | None:
    """The depth of each value: a number such as 2 or "Tier 2", or a step of one ladder, such as "genus"."""
    values = set(column.cells)
    if all(map(DEPTH.fullmatch, values)):
        return {value: float(DEPTH.sub(r"\1", value)) for value in values}
    ladders = (ladder for ladder in words.LADDERS if all(value.lower() in ladder for value in values))
    return next(({value: float(ladder.index(value.lower())) for value in values} for ladder in ladders), None)
