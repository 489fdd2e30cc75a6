"""Whether the first of some rows is a header."""

import re
from collections import Counter
from itertools import chain

from .. import words
from ..reading import Reading
from ..rows import NUMBER, Row, Rows, trim

PATH = re.compile(r" ?[>/]|__")
DIGITS = re.compile(rf"{NUMBER.pattern}|\d[\d.]*")
YES, NO, OPEN = [True], [False], [True, False]


def shared(rows: Rows) -> set[str]:
    """The cells of the first row that stand in later rows too. The repeat of a header does not count."""
    row, near = rows.cells[0], rows.cells[1:1000]
    cells = set(filter(None, row))
    if words.are_roles(row) or any(map(words.is_title, row)):
        return cells.intersection(chain(*filter(row.__ne__, near)))
    return cells.intersection(chain(*near)) or cells.intersection(chain(*rows.cells[1:]))


def is_header(rows: Rows, given: Reading) -> list[bool]:
    """One answer where the content shows it, and else both."""
    row, below, columns = _parts(rows)
    numbers = row if row[0] else row[1:]
    if numbers == tuple(map(str, range(max(2, len(numbers))))) and not "".join(columns[-1]).isdigit():
        return YES  # a data frame's default titles
    recurring, known = shared(rows), words.count_titles(row)
    odd = [(cell, column) for cell, column in zip(row, columns) if cell and not _looks_like(cell, column)]
    is_alike = len(odd) < len(row) - row.count("")
    plain = sum(words.is_plain(cell) for cell, _ in odd if cell not in recurring)
    has_form = re.compile(rf"\d|{PATH.pattern}").search if known else DIGITS.fullmatch
    above_forms = [cell for cell, column in odd if len(column) > 1 and all(map(has_form, column))]
    is_typed = not all(map(has_form, above_forms))  # a word above numbers, codes or paths
    if plain and (words.are_roles(row) or len(row) == 1):
        return OPEN if row[0] in recurring and row[0] in columns[0] else YES
    if recurring and plain < 2 and all(map(words.is_plain, row)) and row[0] not in columns[0]:
        return OPEN
    if is_alike or recurring:
        return [(plain > 1 and row[0] not in recurring) or (is_typed and known > 0 and not is_alike)]
    if known == len(row) > plain and all(words.count_titles(other) >= known for other in below[:3]):
        return NO  # as "group A,item X" above "group B,item Y"
    is_capitalised = all(cell[0].isupper() and all(name[0].islower() for name in c) for cell, c in odd)
    has_titles = plain > 1 or any(map(words.is_title, row)) or (len(row) > 2 and known > 1)
    if has_titles or is_typed or is_capitalised or _is_alone(below, columns):
        return YES
    return NO if given.format in ("parent-child", "child-parent", "paths") or len(row) == 1 else OPEN


def _is_alone(below: list[Row], columns: list[list[str]]) -> bool:
    """Whether it is telling that the first row shares no name: many others do, or they make one tree."""
    counts = Counter(chain.from_iterable(below))
    lonely = sum(all(counts[cell] == 1 for cell in row if cell) for row in below)
    roots = [len(set(a) - set(b)) for a, b in (columns, columns[::-1])] if len(columns) == 2 else []
    return 30 * (lonely + 1) <= len(below) or (len(below) > 9 and 1 in roots)


def is_second_header(rows: Rows) -> bool:
    """Whether the first row shares nothing, and has titles, brackets, sentences, or words above numbers."""
    row, _, columns = _parts(rows)
    filled = [(cell, column) for cell, column in zip(row, columns) if cell and column]
    if len(filled) < 2 or shared(rows) or any(_looks_like(cell, column) for cell, column in filled):
        return False
    return (
        2 * words.count_titles(row) > len(filled)
        or all(re.fullmatch(r"\(.*\)|\[.*\]|<.*>", cell) for cell, _ in filled)
        or all(cell.count(" ") > 3 + max(name.count(" ") for name in column) for cell, column in filled)
        or any(all(map(NUMBER.fullmatch, column)) for _, column in filled[1:])
    )


def _parts(rows: Rows) -> tuple[Row, list[Row], list[list[str]]]:
    """The first row, a sample of those below, and the filled cells below each of its own."""
    row, *below = (trim(cells)[:100] for cells in rows.cells[:1000])
    return row, below, [[other[i] for other in below if i < len(other) and other[i]] for i in range(len(row))]


def _looks_like(cell: str, column: list[str]) -> bool:
    """A number, a code or a path like those below it."""
    form, *forms = (re.sub(r"\d+", "0", text) for text in [cell, *column])
    tops = [PATH.split(text)[0] for text in column if PATH.search(text)]
    is_path = 2 * len(tops) > len(column) and (cell in tops or PATH.search(cell))
    is_code = ("0" in form and form in forms) or (len(cell) == 1 and cell.isupper() and f"{cell}0" in forms)
    is_hash = len(cell) > 15 and " " not in cell and set(map(len, column)) == {len(cell)}
    return bool(NUMBER.fullmatch(cell) or is_code or is_hash or is_path)
