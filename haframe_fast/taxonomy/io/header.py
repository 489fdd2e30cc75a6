"""Telling titles, the header and comments from the data of a delimited file."""

from __future__ import annotations

import re
from collections import Counter
from itertools import chain
from operator import itemgetter

from ...errors import TaxonomyError
from ..names import fold, is_index, show
from . import words
from .delimited import DELIMITERS, Row, Rows
from .reading import EDGE_FORMATS, Reading
from .table import NUMBER, Table, check_cells

HEAD = 30  # rows in which the header is looked for
TREE_MARK = re.compile(r"[>/]|__")


def make_table(rows: Rows, reading: Reading) -> Table:
    _restore_names(rows)
    if not rows.cells:
        raise TaxonomyError("the file has no rows of data")
    header, start = _Head(rows, reading).find()
    if titles := rows.cells[: start - (header is not None and start > 0)]:
        reading.notes.append(f"skipped the title {show(' '.join(titles[0]).strip())}")
    header = header or _commented_header(rows, start, reading)
    cells, lines = rows.cells[start:], rows.lines[start:]
    if header in cells:  # files that were joined
        lines = [line for line, row in zip(lines, cells) if row != header]
        cells = [row for row in cells if row != header]
    if not cells:
        raise TaxonomyError("the file has a header but no rows of data")

    widths = Counter(map(len, cells))
    width = max(widths)
    usual = len(header) if header else widths.most_common(1)[0][0]
    # Ragged rows are paths, unless a header or blank-separated fields fix their number.
    if width > usual and (header or rows.delimiter == " "):
        row = next(i for i, row in enumerate(cells) if len(row) > usual)
        raise TaxonomyError(
            f"line {lines[row]} has {len(cells[row])} fields where {usual} are expected: "
            f"put a name that holds {DELIMITERS[rows.delimiter]} in quotes"
        )
    check_cells(width * len(cells), sum(map(len, cells)))
    for line, comment in rows.comments.items():
        if (
            (line > lines[0] or not header)
            and len(comment) == usual
            and len(comment[0]) > 1
            and comment[0][1] not in " #/"
        ):
            reading.doubts.append(
                f"took line {line} for a comment; if {show(comment[0])} is a name, quote it"
            )
            break
    if len(widths) > 1:
        columns = [[row[i] if i < len(row) else "" for row in cells] for i in range(width)]
    else:
        columns = [list(map(itemgetter(i), cells)) for i in range(width)]
    return Table(list(header[:width]) if header else [""] * width, list(columns), bool(header), lines)


def _restore_names(rows: Rows) -> None:
    """A line that starts with a name such as ``#1`` is data if that name stands in other rows too."""
    starts = {cells[0] for cells in rows.comments.values() if len(cells) > 1 and len(cells[0]) > 1}
    if starts and (names := starts.intersection(chain.from_iterable(rows.cells))):
        for line in [line for line, cells in rows.comments.items() if cells[0] in names]:
            rows.add(rows.comments.pop(line), line)
        order = sorted(range(len(rows.lines)), key=rows.lines.__getitem__)
        rows.cells, rows.lines = [rows.cells[i] for i in order], [rows.lines[i] for i in order]


def _commented_header(rows: Rows, start: int, reading: Reading) -> Row | None:
    for line in sorted((line for line in rows.comments if line < rows.lines[start]), reverse=True)[:HEAD]:
        first, *others = rows.comments[line]
        first = first.lstrip("#/% ")
        header = (first, *others) if first or rows.delimiter != " " else tuple(others)
        if len(header) == max(map(len, rows.cells[start : start + 1000])) and (
            words.known_cells(header) > 1 or _has_ranks(header, reading)
        ):
            return header
    return None


def _has_ranks(row: Row, reading: Reading) -> bool:
    ranks = reading.ranks or []
    return not all(map(is_index, ranks)) and set(map(fold, ranks)) <= set(map(fold, row))


class _Head:
    """The first rows. One is *alone* if none of its cells stands in another row, which data seldom is."""

    def __init__(self, rows: Rows, reading: Reading) -> None:
        self.rows, self.reading, self.head = rows, reading, rows.cells[:HEAD]
        cells = set(chain.from_iterable(self.head))
        self.counts = Counter(filter(cells.__contains__, chain.from_iterable(rows.cells)))
        self.copies = Counter(filter(set(self.head).__contains__, rows.cells))
        self.width = Counter(map(len, reversed(rows.cells[:1000]))).most_common(1)[0][0]

    def find(self) -> tuple[Row | None, int]:
        """The header, if any, and the first row of data."""
        if (known := self._known_header()) is not None:
            header, above = self.head[known], self.head[known - 1]
            if known and len(above) == len(header) and all(above) and not _names_keys(header):
                line = self.rows.lines[known]
                self.reading.doubts.append(
                    f"took line {line}, {show(header)}, for the header, and skipped all above it"
                )
            return header, known + 1
        if commented := _commented_header(self.rows, 0, self.reading):
            return commented, 0
        start = self._count_titles()
        if self._is_header(start):
            return self.head[start], start + 1
        for row, line in zip(self.head[:start], self.rows.lines):
            if self.width > 2 or len(row) == self.width:  # it would fit as data
                self.reading.doubts.append(f"took line {line}, {show(row[0])}, for a title and skipped it")
        return None, start

    def _is_alone(self, row: Row) -> bool:
        own = Counter(cell for cell in row if cell and not NUMBER.fullmatch(cell))
        copies = self.copies[row]
        return bool(own) and all(self.counts[cell] == count * copies for cell, count in own.items())

    def _known_header(self) -> int | None:
        best, best_score = None, 1
        for index, row in enumerate(self.head):
            if _has_ranks(row, self.reading):
                return index
            is_plain = all(words.joined(cell) in words.VOCABULARY for cell in row if cell)
            score = words.known_cells(row)
            if score > best_score and (best is None or is_plain) and self._reads_as_header(index, is_plain):
                best, best_score = index, score
            if not self._is_alone(row) and sum(map(bool, row)) > 1:
                break
        return best

    def _reads_as_header(self, index: int, is_plain: bool) -> bool:
        """For a row with words that columns are named by. Names of nodes can hold those too."""
        row, below = self.head[index], self.rows.cells[index + 1 : index + 1000]
        if any(words.is_parent(cell) and (is_plain or words.is_id(cell)) for cell in row):
            return True
        if not is_plain and _are_wordy(below, words.known_cells(row)):
            return False
        is_repeated = any(a and a == b for other in below if other != row for a, b in zip(row, other))
        return self._is_alone(row) or (words.known_cells(row) > max(2, len(row) / 2) and not is_repeated)

    def _count_titles(self) -> int:
        """Leading rows that are alone, and have another shape than the table or stand apart from it."""
        cells, lines, count = self.rows.cells, self.rows.lines, 0
        widths = set(map(len, cells[min(5, len(cells) // 3) : 1000]))
        is_even = widths == {self.width} or self.rows.delimiter == " "
        for index, row in enumerate(self.head[:-1]):
            is_single = sum(map(bool, row)) == 1 < self.width
            if not self._is_alone(row) and not is_single:
                break
            is_cut = is_even and len(row) != self.width and lines[index] not in self.rows.padded
            is_odd = is_single or is_cut or len(row) > max(widths)
            gap = range(lines[index] + 1, lines[index + 1])
            is_apart = any(line not in self.rows.comments for line in gap) and index + 2 < len(lines)
            if is_apart and lines[index + 2] == lines[index + 1] + 1:
                count = index + 1 if is_odd or self._is_header(index + 1, probe=True) else count
            elif is_odd and count == index and self._is_alone(row):
                count = index + 1
        return count

    def _is_header(self, index: int, probe: bool = False) -> bool:
        """For a row whose words say nothing."""
        row, below = self.head[index], self.rows.cells[index + 1 : index + 1000]
        if self.reading.ranks and all(map(is_index, self.reading.ranks)):
            return False
        numbers = row[not row[0] :]
        if len(numbers) > 1 and numbers == tuple(map(str, range(len(numbers)))):  # a data frame's default
            cells = [cell for other in below for cell in other[not row[0] :]]
            return "0" not in cells and 2 * sum(map(is_index, cells)) < len(cells)
        if self.width == 1:
            return words.joined(row[0]) in words.VOCABULARY
        if not below or not self._is_alone(row) or len(row) < self.width or not all(row[1:]):
            return False
        columns = [[other[i] for other in below if i < len(other) and other[i]] for i in range(len(row))]
        if any(_looks_like(cell, column) for cell, column in zip(row, columns)):
            return False
        if words.known_cells(row) and _are_wordy(below, words.known_cells(row)):
            return False
        is_coded = any(column and all(map(_has_digit, column)) for column in columns)
        if probe or is_coded or _names_keys(row):
            return True
        if self.reading.format in (*EDGE_FORMATS[1:], "paths"):
            return False
        line = self.rows.lines[index]
        if len(row) == 2:
            if_header, if_data = (
                "rename it to parent,child",
                'pass format="parent-child" or format="child-parent"',
            )
        else:
            if_header, if_data = "pass ranks= with its names", "pass ranks= with column numbers"
        advice = f"if it is a header, {if_header}; if it is data, {if_data}"
        if not (words.known_cells(row) or self._is_unusual(index)):
            raise TaxonomyError(f"line {line}, {show(row)}, could be a header or data: {advice}")
        self.reading.doubts.append(f"took line {line}, {show(row)}, for a header; {advice}")
        return True

    def _is_unusual(self, index: int) -> bool:
        """Being alone speaks for a header only if the other rows hang together."""
        data = self.rows.cells[index + 1 :]
        if len(self.head[index]) == 2:
            first, second = {cells[0] for cells in data}, {cells[-1] for cells in data}
            return min(ends := (len(first - second), len(second - first))) == 1 < max(ends)
        counts = Counter(chain.from_iterable(data))
        return sum(all(counts[cell] == 1 for cell in cells if cell) for cells in data) <= len(data) / 4


def _names_keys(row: Row) -> bool:
    return any(words.is_parent(cell) or words.joined(cell) == "id" for cell in row)


def _are_wordy(rows: list[Row], known: int) -> bool:
    """Whether the next rows read as much like a header, as "group A,item X" does."""
    return len(rows) > 1 and all(words.known_cells(row) >= known for row in rows[:3])


def _has_digit(cell: str) -> bool:
    return any(map(str.isdigit, cell))


def _looks_like(cell: str, column: list[str]) -> bool:
    """A number, a code or a path like those below it."""
    if NUMBER.fullmatch(cell):
        return True
    if _has_digit(cell) and re.sub(r"\d+", "0", cell) in {re.sub(r"\d+", "0", other) for other in column}:
        return True
    paths = [other for other in column if TREE_MARK.search(other)]
    is_start = bool(cell) and any(other.startswith(cell) for other in paths)
    return len(paths) > len(column) / 2 and (is_start or bool(TREE_MARK.search(cell)))
