"""A node for each row, placed by its depth, by the column that it stands in, or by its code."""

import re
from collections.abc import Iterator, Sequence

from ..._core.names import Name, show
from ...errors import TaxonomyError
from .. import limits, words
from ..forest import Forest, number_names
from ..reading import Reading
from ..table import Column, Table
from .columns import ids_first, take_ids, take_names

DEPTH = re.compile(rf"(?i)(?:{'|'.join(words.DEPTHS)}|l|h)? ?(-?\d{{1,9}}(?:\.\d)?)")
BREAK = re.compile(r"(?<=\w)[-._/](?=\w)")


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
    take_ids(forest, table, reading, ids_first([c for c in table.used if c not in placing]), nodes)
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
    for row, cells in enumerate(zip(*(table.names(table.find(key)) for key in reading.ranks))):
        filled = [place for place, cell in enumerate(cells) if cell]
        for place in filled:
            yield row, place, (name and place == filled[-1] and name.cells[row]) or cells[place]


def depths(column: Column) -> dict[str, float] | None:
    """The depth of each value: a number such as 2 or "Tier 2", or a step of one ladder, such as "genus"."""
    values = set(column.cells)
    if all(map(DEPTH.fullmatch, values)):
        return {value: float(DEPTH.sub(r"\1", value)) for value in values}
    ladders = (ladder for ladder in words.LADDERS if all(value.lower() in ladder for value in values))
    return next(({value: float(ladder.index(value.lower())) for value in values} for ladder in ladders), None)


def read_codes(table: Table, reading: Reading) -> Forest:
    """A code extends its parent's, as ``A1-2`` does ``A1``, or ``3112`` does ``311``."""
    column = table.role(reading, "code") or table.used[0]
    codes, (numbers,) = number_names(table.names(column))
    forest, nodes = Forest.from_parents(codes, parents_of(list(map(str, codes)))[0]), numbers.tolist()
    take_names(forest, table, table.role(reading, "name"), nodes)
    take_ids(forest, table, reading, [column, *table.used], nodes)
    return forest


def parents_of(codes: Sequence[str]) -> tuple[list[int], bool]:
    """The place of each code's longest start that is a code too, and whether marks part the levels."""
    bare = [re.sub(r"(?:\.-)+$", "", code.replace(" ", "")).strip("./") for code in codes]  # "1. 2. -.-"
    if len(set(map(len, bare))) == 1 and len(bare[0]) < 20 and bare[0][1:2] != ".":  # as 1100 is under 1000
        bare = [code.rstrip(".0-") or code[:1] for code in bare]
    places = {code: place for place, code in enumerate(bare)}

    def parent(code: str, ends: Sequence[int]) -> int:
        return next((places[code[:end]] for end in reversed(ends) if code[:end] in places), -1)

    marked = [parent(code, [found.start() for found in BREAK.finditer(code, 0, 1000)]) for code in bare]
    plain = [parent(code, range(1, min(len(code), 100))) for code in bare]
    # 1.11 follows 1.10 where there is one, and is under 1.1 where there is none. 1.01 is under 1.0.
    differ = [code for code, a, b in zip(bare, marked, plain) if a != b]
    nests = any(BREAK.split(c)[-1][0] == "0" or (c[-1] == "1" and c[:-1] + "0" not in places) for c in differ)
    has_marks = 3 * marked.count(-1) <= 2 * len(bare) and not nests
    return marked if has_marks else plain, has_marks
