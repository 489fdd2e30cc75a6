"""From rows to a table: telling titles, the header and comments from the data."""

import re
from collections import Counter
from functools import cache
from itertools import chain, compress
from operator import itemgetter

from ..._core.names import fold, is_index, show
from ...errors import TaxonomyError
from ...inputs import limits
from . import words
from .job import Job
from .rows import Row, Rows, trim
from .table import NUMBER, Table

HEAD = 30  # rows in which the header is looked for
TREE_MARK, DIGITS = re.compile(r"[>/]|__"), re.compile(r"\d+")


def read(rows: Rows, job: Job) -> Table:
    cells, widths = rows.cells, Counter(map(len, rows.cells))
    width, usual = max(widths), widths.most_common(1)[0][0]
    limits.check_cells(width * len(cells), sum(size * count for size, count in widths.items()))
    padded = cells if len(widths) == 1 else [row + ("",) * (width - len(row)) for row in cells]
    columns = [list(map(itemgetter(i), padded)) for i in range(width)]
    header, start = (head := _Head(rows, columns, job)).find()
    del head._recurs  # a cycle, which would keep the rows
    columns, lines = [column[start:] for column in columns] if start else columns, rows.lines[start:]
    if header and header in cells[start:]:  # files that were joined
        is_data = [row != header for row in cells[start:]]
        columns, lines = [list(compress(c, is_data)) for c in columns], list(compress(lines, is_data))
    if not lines:
        raise TaxonomyError("the file has a header but no rows of data")
    is_short = header and len(header) + 1 == width == usual and not words.is_id(header[0])
    if header and is_short and all(columns[-1]) and len(set(columns[0])) == len(lines):
        header = ("", *header)  # as R's write.table leaves it
        if job.is_bare:
            job.guess("took the first column for row names, as the header lacks a title", "header=True")

    usual = len(header) if header else usual
    # Ragged rows are paths, unless a header or spaces fix their length. No name holds a tab.
    if rows.delimiter not in ("", "\t") and (header or (rows.delimiter == " " and job.format != "paths")):
        for row in [next(i for i, cell in enumerate(c) if cell) for c in columns[usual:] if any(c)][:1]:
            count = usual + sum(bool(column[row]) for column in columns[usual:])
            advice = "put a name that holds the delimiter in quotes, or name the right delimiter="
            raise TaxonomyError(f"line {lines[row]} has {count} fields where {usual} are expected: {advice}")
    if header and any(map(any, columns[len(trim(header)) :])):
        job.guess("a last column has values, but no title in the header", "header=True")
    return Table([*(header or ()), *[""] * width][:width], list(columns), bool(header), lines, rows.delimiter)


class _Head:
    """The first rows. A cell *fits* the data if it recurs there, or has the form of those below it."""

    def __init__(self, rows: Rows, columns: list[list[str]], job: Job) -> None:
        self.rows, self.columns, self.job = rows, columns, job
        self._recurs = cache(self._find_recurring)
        self.head = [trim(row) for row in rows.cells[: HEAD + 1000]]
        self.width = Counter(map(len, reversed(self.head))).most_common(1)[0][0]

    def find(self) -> tuple[Row | None, int]:
        """The header, if any, and the first row of data."""
        job, cells, lines = self.job, self.rows.cells, self.rows.lines
        if job.header is False:
            return None, 0
        for index, (row, following) in enumerate(zip(self.head[:HEAD], [*self.head[1:], ()])):
            is_outdone = words.are_roles(following) and words.known_cells(following) > words.known_cells(row)
            if self._has_ranks(row) or (not is_outdone and self._judge(index) == (True, True)):
                is_clear = all(sum(map(bool, title)) < len(row) for title in self.head[:index])
                is_clear |= words.has_keys(row) and max(map(words.known_cells, [(), *self.head[:index]])) < 2
                if is_clear or self._has_ranks(row):
                    return cells[index], index + 1
                if job.header is None:
                    took = f"took line {lines[index]}, {show(row)}, for the header and skipped all above it"
                    job.warnings.append(f"{took}: put # before a title, or pass header=True for the first")
                    return cells[index], index + 1
            if sum(map(bool, row)) > 1 and any(self._recurs(index)):
                break
        for line in [line for line in self.rows.comments if line < lines[0]][: -HEAD - 1 : -1]:
            first, *others = self.rows.comments[line]
            row = (first.lstrip("#/% "), *others)[first in ("#", "%") and self.rows.delimiter == " " :]
            is_header = words.known_cells(row) > 1 or self._has_ranks(row)
            if is_header and len(trim(row)) == max(map(len, self.head)):
                return row, 0
        start = self._count_titles()
        is_header, is_proven = self._judge(start)
        if job.header or not is_proven:
            is_header = job.guess_header(lines[start], self.head[start], is_header)
        if start and not is_header:
            took = f"took line {lines[0]}, {show(self.head[0])}, for a title"
            job.warnings.append(f"{took}: put # before it, or pass header=False if it is data")
        return cells[start] if is_header else None, start + is_header

    def _has_ranks(self, row: Row) -> bool:
        ranks = self.job.ranks or []
        return not all(map(is_index, ranks)) and set(map(fold, ranks)) <= set(map(fold, row))

    def _find_recurring(self, index: int) -> list[bool]:
        """For each cell, whether its column has it in another row. In an edge list, either column counts."""
        row = self.head[index]
        copies = self.rows.cells.count(self.rows.cells[index]) if words.are_roles(row) else 1
        if self.width > 2 and len(row) > 1:
            return [bool(cell) and column.count(cell) > copies for cell, column in zip(row, self.columns)]
        counts = [sum(column.count(cell) for column in self.columns[:3]) for cell in row[:3]]
        return [bool(cell) and count > copies * row.count(cell) for cell, count in zip(row, counts)]

    def _count_titles(self) -> int:
        """Leading rows that share nothing with the rest, and have another shape or stand apart."""
        cells, lines, count = self.rows.cells, self.rows.lines, 0
        widths = set(map(len, cells[min(5, len(cells) // 3) : 1000]))
        gaps = [i for i in range(len(self.head) - 1) if lines[i + 1] > lines[i] + 1]
        for index, row in enumerate(self.head[: min(HEAD, len(cells) - 2)]):
            if any(self._recurs(index)) or (len(row) == self.width and self._judge(index) == (False, True)):
                break
            is_cut = len(cells[index]) not in widths and (len(widths) == 1 or len(row) > max(widths))
            is_odd = is_cut or sum(map(bool, row)) == 1 < self.width
            is_apart = gaps == [index] and lines[index] + 1 not in self.rows.comments
            if (is_odd and count == index) or (is_apart and (index or count) and not self.job.header):
                count = index + 1
        return count

    def _judge(self, index: int) -> tuple[bool, bool]:
        """Whether a row is likelier a header than data, and whether the content proves that."""
        row, below = self.head[index], self.head[index + 1 :]
        columns = [list(filter(None, column[index + 1 : index + 1000])) for column in self.columns[:100]]
        numbers = row[not row[0] :]
        if len(numbers) > 1 and numbers == tuple(map(str, range(len(numbers)))):  # a data frame's default
            rest = list(chain.from_iterable(columns[not row[0] :]))
            if "0" not in rest and 2 * sum(map(is_index, rest)) < len(rest):
                return True, "1" not in rest
        known, is_plain = words.known_cells(row), [words.is_plain(cell) for cell in row]
        plain, has_roles = sum(is_plain), words.are_roles(row)
        if not below or self.width < 2:
            return plain == len(row), True
        alike = [_looks_like(cell, column) for cell, column in zip(row, columns)]
        fits = [a or b for a, b in zip(alike, self._recurs(index))]
        is_coded = [len(column) > 1 and all(map(DIGITS.search, column)) for column in columns]
        is_word = [bool(cell) and (known or not DIGITS.search(cell)) for cell in row]
        is_typed = any(word and coded and not same for word, coded, same in zip(is_word, is_coded, alike))
        if any(fits):
            free = sum(a and not b for a, b in zip(is_plain, fits))
            if is_typed and known and not any(alike):
                return True, free > 1
            if has_roles and any(map(words.is_parent, row)):
                return not any(alike) and (plain == len(row) or not fits[0]), False
            return not fits[0] and free + has_roles > max(1, sum(fits)), all(fits) or plain < 2

        first, last = set(columns[0]), set(columns[1])
        is_tree = len(row) == 2 and min(ends := (len(first - last), len(last - first))) == 1 < max(ends)
        has_one_root = is_tree or any(len(set(column)) == 1 < len(column) for column in columns)
        is_quiet = 50 * sum(map(words.is_plain, chain.from_iterable(below[:100]))) < len(below[:100])
        is_told = self.job.format in ("parent-child", "child-parent", "paths") or bool(self.job.ranks)
        is_plain_enough = known + plain >= max(4, len(row)) and (is_quiet or has_one_root)
        if has_roles:  # unless the names below are such words too
            return True, is_quiet or is_typed or has_one_root or not row[0] or any(map(words.is_parent, row))
        if (is_typed and known) or (is_plain_enough and (self.job.ranks or not is_told)):
            return True, True
        if known > plain and len(below) > 1 and all(words.known_cells(other) >= known for other in below[:3]):
            return False, True  # as "group A,item X" above "group B,item Y"
        if is_told:
            return known + plain >= max(4, len(row)) or is_typed, False
        counts = Counter(chain.from_iterable(below))
        lonely = sum(all(counts[cell] == 1 for cell in other if cell) for other in below)
        is_full = len(row) >= self.width and all(row[1:]) and bool(known or below[0][0])
        return is_full and bool(known or is_typed or has_one_root or 4 * lonely <= len(below)), False


def _looks_like(cell: str, column: list[str]) -> bool:
    """A number, a code or a path like those below it."""
    is_code = DIGITS.search(cell) and DIGITS.sub("0", cell) in {DIGITS.sub("0", other) for other in column}
    if is_code or NUMBER.fullmatch(cell):
        return True
    paths = [other for other in column if TREE_MARK.search(other)]
    is_start = bool(cell) and any(other.startswith(cell) for other in paths)
    return len(paths) > len(column) / 2 and (is_start or bool(TREE_MARK.search(cell)))
