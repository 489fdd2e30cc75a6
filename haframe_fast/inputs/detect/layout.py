"""What the first rows are: titles above the table, its header, or data."""

import re
from collections import Counter
from itertools import chain

from ..._core.names import fold, is_index
from .. import words
from ..formats import matrix, saved
from ..reading import Proposal, Reading, sound
from ..rows import NUMBER, Rows, trim
from ..table import Table
from . import tables

HEAD = 30  # rows in which the header is looked for
NUMBERED = re.compile(r"(?i)child\W?_?\d")
PATH = re.compile(r"[>/]|__")


def propose(rows: Rows, given: Reading) -> list[Proposal]:
    rows = rows.after(sum(line <= given.skip for line in rows.lines[: given.skip])) if given.skip else rows
    if given.format == "saved" or (given.format in (None, "parents") and saved.is_saved(rows)):
        return [(given.settle("saved"), rows)]
    if not (given.format or given.header) and _lists_children(rows, given) and _shared(rows, 0):
        return [(given.but(header=False).settle("children"), rows)]
    if given.format == "distances" or (not given.format and matrix.is_matrix(rows)):
        return [(given.settle("distances"), rows)]

    def of_table(head: tuple[int, bool]) -> list[Proposal]:
        start, has_header = head
        reading = given.but(header=has_header, skip=rows.lines[start] - 1 if start else skip)
        is_children = _lists_children(rows.after(start), reading)
        first = start + 1 if has_header else start
        found = [] if is_children is False else [(reading.settle("children"), rows.after(first))]
        if not is_children:
            found += tables.propose(Table.from_rows(rows.after(start), has_header, given.delimiter), reading)
        return found

    heads = _heads(rows, given)
    skip = 0 if any(start for start, _ in heads) else given.skip
    return sound(heads, of_table)


def _lists_children(rows: Rows, reading: Reading) -> bool | None:
    """Whether each row is a parent and its children, which no other row lists. None if they may be paths."""
    first, sample = trim(rows.cells[0]), [row[0] for row in rows.cells[:1000]]
    if reading.format:
        return reading.format == "children"
    if reading.header and words.are_roles(first):  # as "parent,child 1,child 2"
        return len(first) > 2 and words.is_parent(first[0]) and all(map(NUMBERED.match, first[1:]))
    if len(set(sample)) < len(sample) or max(map(len, rows.cells)) < 3:
        return False
    cells = list(map(trim, rows.cells[1:] if reading.header else rows.cells))
    keys, members = {row[0] for row in cells}, Counter(name for row in cells for name in row[1:])
    is_ragged, repeats = len(set(map(len, cells)) - {1}) > 1, [name for name in members if members[name] > 1]
    is_ontology = is_ragged and len(keys - members.keys()) == 1 and not any(map(NUMBER.fullmatch, repeats))
    if "" in keys or "" in members or max(map(len, cells), default=0) < 3 or (repeats and not is_ontology):
        return False
    is_named = is_ragged and not all(map(is_index, sample[1:]))  # running numbers recur by chance
    if (inner := len(keys & members.keys())) and (is_named or 2 * inner >= len(keys) - 1):
        return True
    return None if is_named and not reading.header else False


def _heads(rows: Rows, given: Reading) -> list[tuple[int, bool]]:
    """The rows on which the table could start, and whether each is a header."""
    if given.header is False:
        return [(0, False)]
    head = [trim(row) for row in rows.cells[:1000]]
    sizes = [len(row) - row.count("") for row in head]
    stated = {fold(key) for key in [*(given.ranks or ()), *given.columns.values()] if not is_index(str(key))}
    free = 0  # first rows that could be titles
    for start, row in enumerate(head[: 1 if given.skip is not None else HEAD]):
        if stated and stated <= set(map(fold, row)):
            return [(start, True)]
        known, following = words.count_titles(row), head[min(start + 1, len(head) - 1)]
        is_outdone = words.are_roles(following) and words.count_titles(following) > known
        is_titled = 2 * len(row) > len(head[-1]) and known > 1 and not is_outdone
        if is_titled and _is_header(rows, start, given) == [True]:
            return [(start, True)]
        shared = _shared(rows, start)
        if len(row) == len(head[-1]) and start < len(head) - 1:  # codes and paths share only their form
            shared |= {cell for cell, last in zip(row, head[-1]) if _looks_like(cell, [last])}
        if not shared and free == start < len(head) - 2 and given.skip is None:
            free += 1
        if sizes[start] > 1 and not all(map(NUMBER.fullmatch, shared)):
            break
    # With no such header, titles stand apart from the rest or are shorter than any other row.
    gaps = [row for row in range(1, len(head)) if rows.lines[row] > rows.lines[row - 1] + 1]
    count = next((row for row in range(free) if sizes[row] >= max(2, min(sizes[free:]))), free)
    is_heading = words.is_heading(" ".join(head[0]))
    if len(gaps) == 1 and gaps[0] <= free and (gaps[0] > 1 or sizes[0] != sizes[-1]):
        starts = gaps if is_heading or sizes[0] not in sizes[gaps[0] :] else [0, *gaps]
    elif not count or len(set(sizes[count:])) == 1 or is_heading:
        starts = [count]
    else:
        starts = [0, count]
    return [
        (start, each)
        for start in starts
        for each in ([True] if given.header else _is_header(rows, start, given))
    ]


def _shared(rows: Rows, index: int) -> set[str]:
    """The cells of a row that stand in later rows too. The repeat of a header does not count."""
    row, near = rows.cells[index], rows.cells[index + 1 : index + 1000]
    cells = set(filter(None, row))
    if words.are_roles(row):
        return cells.intersection(chain(*filter(row.__ne__, near)))
    return cells.intersection(chain(*near)) or cells.intersection(chain(*rows.cells[index + 1 :]))


def _is_header(rows: Rows, index: int, given: Reading) -> list[bool]:
    """Whether a row is the header: one answer where the content shows it, and else both."""
    row, *below = (trim(cells)[:100] for cells in rows.cells[index : index + 1000])
    columns = [[other[i] for other in below if i < len(other) and other[i]] for i in range(len(row))]
    if max(map(len, below), default=0) < 2:
        return [all(map(words.is_plain, row))]
    numbers = row[1:] if not row[0] else row
    if numbers == tuple(map(str, range(max(2, len(numbers))))) and not all(map(is_index, columns[-1])):
        return [True]  # a data frame's default titles
    known, shared = words.count_titles(row), _shared(rows, index)
    alike = [_looks_like(cell, column) for cell, column in zip(row, columns)]
    odd = [(cell, column) for cell, column, same in zip(row, columns, alike) if cell and not same]
    plain = sum(words.is_plain(cell) for cell, _ in odd if cell not in shared)
    has_form = re.compile(rf"\d|{PATH.pattern}").search if known else NUMBER.fullmatch
    formed = [cell for cell, column in odd if len(column) > 1 and all(map(has_form, column))]
    is_typed = any(words.is_plain(cell) or not has_form(cell) for cell in formed)  # a word above numbers
    if words.are_roles(row):
        has_parent = any(map(words.is_parent, row))
        if plain > 1 or (plain and (has_parent or is_typed or not shared)):
            return [True]
        return [True, False] if plain or has_parent else [False]
    if shared and all(map(words.is_plain, row)) and row[0] not in columns[0] and plain < 2 and not is_typed:
        return [True, False]
    if shared or any(alike):
        return [bool((is_typed and known and not any(alike)) or (plain > 1 and row[0] not in shared))]
    if known > plain and all(words.count_titles(other) >= known for other in below[:3]):
        return [False]  # as "group A,item X" above "group B,item Y"
    is_capitalised = all(cell.istitle() and all(name[0].islower() for name in c) for cell, c in odd)
    # A header shares no name with other rows. That is telling where all rows of data do.
    counts = Counter(chain.from_iterable(below))
    lonely = sum(all(counts[cell] == 1 for cell in other if cell) for other in below)
    is_telling = 30 * (lonely + 1) <= len(below) or (len(row) > 2 and known > 1)
    if len(row) == 2 and len(below) > 9:  # edges with one root
        is_telling |= 1 in (len(set(a) - set(b)) for a, b in (columns, columns[::-1]))
    if is_typed or plain > 1 or any(map(words.is_title, row)) or is_capitalised or is_telling:
        return [True]
    return [False] if given.format in ("parent-child", "child-parent", "paths") else [True, False]


def _looks_like(cell: str, column: list[str]) -> bool:
    """A number, a code or a path like those below it."""
    form, *forms = (re.sub(r"\d+", "0", text) for text in [cell, *column])
    paths = list(filter(PATH.search, column))
    is_path = PATH.search(cell) or any(cell and path.startswith(cell) for path in paths)
    return bool(
        NUMBER.fullmatch(cell)
        or ("0" in form and form in forms)
        or (is_path and 2 * len(paths) > len(column))
    )
