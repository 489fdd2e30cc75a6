"""Delimited text as rows of cells. The csv module splits the fields."""

import contextlib
import csv
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from operator import itemgetter

from ..errors import TaxonomyError
from . import limits, words
from .source import COMMENT, Text, split_lines

FIELD_MARKS = "\t,;|"
RULE = re.compile(r"[-=:+]{3,}|[,;]*")  # under the header of a Markdown or printed table
HINT = re.compile(r'\s*?"?sep=([\t,;|])"? *')  # a first line that tells Excel the delimiter
NUMBER = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
TOTAL = re.compile(r"(?i)(?:grand )?totals?:?|sum|summe|gesamt")
QUOTED = r'"[^"]*(?:""[^"]*)*"'
R_VALUE = rf"{QUOTED}|NA|TRUE|FALSE"
Row = tuple[str, ...]
_reader = partial(csv.reader, skipinitialspace=True)


@dataclass
class Rows:
    """Stripped cells, and the line of each row. No row is blank, and neither is the first column."""

    cells: list[Row]
    lines: Sequence[int]

    def __post_init__(self) -> None:
        is_data = list(map(any, self.cells))
        is_data[:30] = [not all(map(RULE.fullmatch, row)) for row in self.cells[:30]]
        if not all(is_data):
            self.cells, self.lines = list(compress(self.cells, is_data)), list(compress(self.lines, is_data))
        if not self.cells:
            raise TaxonomyError("the file has no rows of data, nothing but comments, separators or a header")
        if not any(row[0] for row in self.cells):
            margin = min(next(i for i, cell in enumerate(row) if cell) for row in self.cells)
            self.cells = [row[margin:] for row in self.cells]

    def after(self, count: int) -> "Rows":
        return Rows(self.cells[count:], self.lines[count:]) if count else self

    def columns(self) -> list[list[str]]:
        """Of rows that are all as long as the first."""
        return [list(map(itemgetter(place), self.cells)) for place in range(len(self.cells[0]))]

    def sample(self, start: int) -> "Rows":
        return Rows(self.cells[start : start + 1000], self.lines[start : start + 1000])

    def without(self, lines: Sequence[int]) -> "Rows":
        if not (skipped := set(lines)):
            return self
        kept = [line not in skipped for line in self.lines]
        return Rows(list(compress(self.cells, kept)), list(compress(self.lines, kept)))


def split_each(text: Text, fields: Callable[[str], Row]) -> Rows:
    """For formats in which a row is a line."""
    lines = dict(text.lines())
    return Rows(list(map(fields, lines.values())), list(lines))


def split(text: str, delimiter: str) -> Rows:
    if len(delimiter) > 1:
        raise TaxonomyError(f"expected one character as a table's delimiter, got {delimiter!r}")
    limits.check_cells(text.count(delimiter) if delimiter != " " else 0)
    if "NA" in text and text.lstrip()[:1] == '"' and not re.search(r"[^\W\deE]", re.sub(R_VALUE, "", text)):
        text = re.sub(rf"({QUOTED})|\bNA\b", lambda found: found[1] or '""', text)  # R quotes all its text
    text = _without_comments(text.replace("\t", " ") if delimiter == " " else text, delimiter)
    reader = _reader(split_lines(text + "\n\n"), delimiter=delimiter)
    # Edges are mostly clean and distinct. Other cells need stripping, and the names of ranks repeat.
    padding = {'"', "\t", "\f", " \n", f" {delimiter}"} - {delimiter}
    is_clean = text.isascii() and text[-1:] != " " and not any(mark in text for mark in padding)
    try:
        if is_clean and text.count(delimiter) < 2 * text.count("\n"):
            cells = list(map(tuple, reader))
        else:
            cells = [tuple(map(sys.intern, map(str.strip, row))) for row in reader]
        if reader.line_num == len(cells):
            return Rows(cells, range(1, len(cells) + 1))
        # A cell runs over lines, and may have swallowed rows. Then every quote must be in its place.
        reader = _reader(split_lines(text), delimiter=delimiter, strict=True)
        lines = [1]
        for _ in reader:
            lines.append(reader.line_num + 1)
    except csv.Error as error:
        line = lines[-1] if reader.dialect.strict else reader.line_num
        raise TaxonomyError(f"line {line} has a quote that is not closed properly ({error})") from None
    return Rows(cells[: len(lines) - 1], lines[:-1])


def _without_comments(text: str, delimiter: str) -> str:
    """A line that starts with # stays if it is the header, or if its first name stands in other rows too."""
    mark = re.escape(delimiter)
    quoted = rf"(?<![^\n{mark}]) *{QUOTED}"
    if hint := HINT.match(text):
        text = text[hint.end() :]
    if not any(start in text for start in ("#", "// ", "% ")):
        return text
    names = set(re.findall(rf"(?m){mark} *(#[^\s#][^\n{mark}]*)", text))
    if top := re.match(rf"(?:{COMMENT}.*\n+){{0,30}}?[#% ]+(.*)\n+(?!{COMMENT})(.*)", text):
        header, first = (trim(row) for row in [*sample_rows(top.groups(), delimiter), (), ()][:2])
        if words.count_titles(header) > max(1, words.count_titles(first)) and len(header) == len(first):
            text = "\n" * text.count("\n", 0, top.start(1)) + text[top.start(1) :]

    def blank(found: re.Match[str]) -> str:
        return "" if found[1] and found[1].partition(delimiter)[0].strip() not in names else found[0]

    return re.sub(rf"(?m)^({COMMENT}.*)|{quoted}", blank, text)


def sample_rows(lines: Sequence[str], delimiter: str) -> list[Row]:
    """The rows of a few lines, as far as they can be split."""
    rows = []
    with contextlib.suppress(csv.Error):
        for row in _reader((line.strip(" ") + "\n" for line in lines), delimiter=delimiter):
            rows.append(tuple(map(str.strip, row)))
    return rows


def field_mark(sample: Sequence[str]) -> str:
    """The likeliest delimiter other than a space."""
    return next((mark for mark in delimiters(sample) if mark != " "), ",")


def delimiters(sample: Sequence[str]) -> list[str]:
    """The marks that could part the fields of these lines, the likeliest first."""
    if sample and (hint := HINT.fullmatch(sample[0])):
        return [hint[1]]
    scores = {}
    for mark in FIELD_MARKS:
        rows = sample_rows(sample, mark)
        widths = [len(row) for row in rows if len(row) > 1]
        start = next((i for i, row in enumerate(rows[:10]) if len(row) > 1), 0)  # below any title
        if widths and len(widths) >= max((len(rows) - start) / 2, min(2, len(rows))):
            has_header = any(words.count_titles(row) > 1 for row in rows[:10])
            is_tight = sum(f"{mark} " in line for line in sample) < len(widths) / 2
            share, evenness = len(widths) / (len(rows) - start), max(Counter(widths).values()) / len(widths)
            scores[mark] = (has_header, round(share, 1), mark == "\t", is_tight, round(evenness, 1), -start)
    if scores:
        return [mark for mark, score in scores.items() if score == max(scores.values())]
    return [" "] if sum(len(line.split()) > 1 for line in sample) > len(sample) / 2 else []


def trim(row: Row) -> Row:
    """Without blank cells at its end."""
    return row[: next((len(row) - i for i, cell in enumerate(reversed(row)) if cell), 0)]


def texts_of(row: Row) -> list[str]:
    return [cell for cell in row if cell and not NUMBER.fullmatch(cell)]


def is_total(row: Row) -> bool:
    """Whether it is the row of sums with which a spreadsheet closes a table."""
    return len(row) > 1 and len(texts_of(row)) == 1 and bool(TOTAL.fullmatch(texts_of(row)[0]))


def unquote(line: str) -> str:
    """A spreadsheet quotes the whole of a line that has a comma."""
    return line[1:-1].replace('""', '"') if line[:1] == '"' and re.fullmatch(QUOTED, line) else line
