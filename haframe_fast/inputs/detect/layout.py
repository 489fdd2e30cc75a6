"""Where the table starts, whether it has a header, and whether its rows are lists and no table."""

import re
from collections import Counter
from itertools import chain

from ..._core.names import fold, is_index
from .. import words
from ..formats import matrix, saved
from ..reading import Proposal, Reading, sound
from ..rows import NUMBER, Rows, trim
from ..table import Table
from . import margins, tables
from .header import YES, is_header, is_second_header, shared
from .margins import Body

NUMBERED = re.compile(r"(?i)child\W?_?\d")


def propose(rows: Rows, given: Reading) -> list[Proposal]:
    if given.format == "saved" or (given.format in (None, "parents") and saved.is_saved(rows)):
        return [(given.settle("saved"), rows)]
    bodies = margins.without_footers(rows, given)
    return sound(bodies, lambda body: of_rows(body[1], body[0], may_skip=given.skip_lines is None))


def of_rows(rows: Rows, given: Reading, may_skip: bool = False) -> list[Proposal]:
    if not (given.format or given.header) and _lists_children(rows, given) and shared(rows):
        return [(given.but(header=False).settle("children"), rows)]
    if given.format == "distances" or (not given.format and matrix.is_matrix(rows)):
        return [(given.settle("distances"), rows)]
    if given.header is not False and (start := _known_header(rows, given)) is not None:
        reading = given.but(header=True, skip=rows.lines[start] - 1 if start else given.skip)
        bodies = _below_header(rows.after(start), reading) if may_skip else [(reading, rows.after(start))]
    else:
        bodies = [
            (reading.but(header=has_header), body)
            for reading, body in margins.without_titles(rows, given)
            for has_header in (is_header(body, given) if given.header is None else [given.header])
        ]
    return sound(bodies, lambda body: _of_body(body[1], body[0]))


def _of_body(rows: Rows, reading: Reading) -> list[Proposal]:
    found: list[Proposal] = []
    is_children = _lists_children(rows, reading)
    if is_children is not False:
        found.append((reading.settle("children"), rows.after(1 if reading.header else 0)))
    if not is_children:
        found += tables.propose(Table.from_rows(rows, bool(reading.header), reading.delimiter), reading)
    return found


def _known_header(rows: Rows, given: Reading) -> int | None:
    """The first row with known or stated titles, if only loose rows stand above it."""
    stated = {fold(key) for key in [*(given.ranks or ()), *given.columns.values()] if not is_index(str(key))}
    head = rows.cells[: margins.MOST if given.skip is None else 1]
    for start, row in enumerate(head):
        if stated and stated <= set(map(fold, row)):
            return start
        known, following = words.count_titles(row), rows.cells[min(start + 1, len(rows.cells) - 1)]
        is_outdone = words.are_roles(following) and words.count_titles(following) > known
        size = len(row) - row.count("")
        is_wide = 2 * size > len(trim(rows.cells[-1]))
        is_tied = size > 1 and not all(map(NUMBER.fullmatch, shared(rows.sample(start))))
        is_likely = known > 1 and is_wide and not is_outdone and not (start and is_tied)
        if is_likely and is_header(rows.after(start), given) == YES:
            return start
        if is_tied:
            break
    return None


def _below_header(rows: Rows, reading: Reading) -> list[Body]:
    """A row of units, or of the titles in another language, may follow."""
    if len(rows.cells) < 4 or rows.cells[0] == rows.cells[1] or not is_second_header(rows.sample(1)):
        return [(reading, rows)]
    line, footers = rows.lines[1], reading.skip_lines or []
    reading = reading.but(doubt=f"line {line} may be a part of the header")
    without = reading.but(skip_lines=[line, *footers]), rows.without([line])
    return [without, (reading.but(skip_lines=footers), rows)]


def _lists_children(rows: Rows, reading: Reading) -> bool | None:
    """Whether each row is a parent and its children, which no other row lists. None if they may be paths."""
    first, sample = trim(rows.cells[0]), [row[0] for row in rows.cells[:1000]]
    if reading.format or reading.columns:
        return reading.format == "children" and not reading.columns
    if reading.header and words.count_titles(first) > 1:  # as "parent,child 1,child 2"
        return len(first) > 2 and words.is_parent(first[0]) and all(map(NUMBERED.match, first[1:]))
    if len(set(sample)) < len(sample) or max(map(len, rows.cells)) < 3:
        return False
    cells = list(map(trim, rows.cells[1:] if reading.header else rows.cells))
    keys, members = {row[0] for row in cells}, Counter(chain.from_iterable(row[1:] for row in cells))
    is_ragged, repeats = len(set(map(len, cells)) - {1}) > 1, [name for name in members if members[name] > 1]
    is_ontology = is_ragged and len(keys - members.keys()) == 1 and not any(map(NUMBER.fullmatch, repeats))
    if "" in keys or "" in members or max(map(len, cells), default=0) < 3 or (repeats and not is_ontology):
        return False
    is_named = is_ragged and not all(map(is_index, sample[1:]))  # running numbers recur by chance
    if (inner := len(keys & members.keys())) and (is_named or 2 * inner >= len(keys) - 1):
        return True
    return None if is_named and not reading.header else False
