"""Splitting text into rows: the delimiter, quotes and comments."""

from __future__ import annotations

import csv
import re
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, repeat

from ...errors import TaxonomyError
from ..names import show
from . import words

DELIMITERS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars", " ": "spaces"}
COMMENTS = ("#", "// ", "% ")
RULE = re.compile(r"[-=:+]{3,}")  # under the header of a Markdown or printed table
HINT = re.compile(r'"?sep=([\t,;|])"?\s*')  # a first line that tells Excel the delimiter
BLOCK = 2**16  # characters
Row = tuple[str, ...]


@dataclass
class Rows:
    """Stripped cells without trailing blanks, and the line on which each row starts."""

    cells: list[Row] = field(default_factory=list)
    lines: MutableSequence[int] = field(default_factory=lambda: array("q"))
    comments: dict[int, Row] = field(default_factory=dict)  # by line
    delimiter: str = ","
    padded: set[int] = field(default_factory=set)  # those of the first lines that had trailing blanks

    def add(self, cells: Sequence[str], line: int) -> None:
        end = len(cells)
        while end and not cells[end - 1]:
            end -= 1
        if end:
            self.cells.append(tuple(cells[:end]))
            self.lines.append(line)
            if end < len(cells) and len(self.lines) < 100:
                self.padded.add(line)


def content_lines(text: str) -> Iterator[tuple[int, str]]:
    """Numbered, stripped lines that are neither empty nor comments."""
    for number, line in enumerate(_lines(text), 1):
        if (line := line.strip()) and not line.startswith(COMMENTS):
            yield number, line


def sample_lines(text: str) -> list[str]:
    """The first lines with content, enough to tell a format by."""
    sample: list[str] = []
    size = 0
    for line in _lines(text):
        if line.strip(" \t,;") and not line.lstrip().startswith(COMMENTS):
            sample.append(line)
            size += len(line)
            if len(sample) == 1000 or (size > 200_000 and len(sample) > 10):
                break
    return sample


def split_sample(sample: Sequence[str], delimiter: str) -> list[list[str]]:
    """Line by line, so that a stray quote does not hide the rest."""
    try:
        return [_split(line, iter(()), delimiter, strict=False)[0] for line in sample]
    except csv.Error:
        return [line.split(delimiter) for line in sample]


def choose_delimiter(sample: Sequence[str]) -> str | None:
    if sample and (told := HINT.fullmatch(sample[0])):
        return told[1]
    scores = {}
    for delimiter in "\t,;|":
        rows = split_sample(sample, delimiter)
        is_used = [len(row) > 1 for row in rows]
        titles = is_used.index(True) if any(is_used[:10]) else 0
        widths = Counter(len(row) for row in rows if any(row[1:]))
        share = sum(is_used) / max(1, len(rows) - titles)
        if share >= 0.5 and sum(is_used) >= min(2, len(rows)):
            has_header = any(words.known_cells(row) > 1 for row in rows[:10])
            is_tight = sum(f"{delimiter} " in line for line in sample) < sum(is_used) / 2
            evenness = max(widths.values(), default=0) / sum(is_used)
            scores[delimiter] = (has_header, round(share, 1), delimiter == "\t", is_tight, round(evenness, 1))
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    if len(ranked) > 1 and scores[ranked[0]] == scores[ranked[1]]:
        raise TaxonomyError(
            f"both {DELIMITERS[ranked[0]]} and {DELIMITERS[ranked[1]]} could separate the fields of "
            f"{show(sample[-1])}: put the names in quotes, or add a header"
        )
    if ranked:
        return ranked[0]
    return " " if sum(len(line.split()) > 1 for line in sample) > len(sample) / 2 else None


def split_rows(text: str, delimiter: str) -> Rows:
    rows = Rows(delimiter=delimiter)
    shared: dict[str, str] = {}  # one string for a name that stands on many rows
    share, separator = shared.setdefault, delimiter.strip(" ") or None
    block: deque[str] = deque()
    blocks, number = _blocks(text), 0

    def pending() -> Iterator[str]:
        """The lines to come, for a quoted cell that runs over several."""
        while True:
            if not block:
                block.extend(next(blocks, ()))
            if not block:
                return
            yield block.popleft()

    while True:
        if len(shared) > 50_000:  # repeats are mostly near each other, and a small dict is quicker
            shared.clear()
        if not block:
            if (fresh := next(blocks, None)) is None:
                break
            if number > 100 and (even := _even_rows(fresh, delimiter, share)):
                rows.cells += even
                rows.lines.extend(range(number + 1, number + len(even) + 1))
                number += len(even)
                continue
            block.extend(fresh)
        line = block.popleft()
        number += 1
        if number > 100 and '"' not in line and "#" not in line and line.lstrip()[:1] not in "/%":
            rows.add([share(cell, cell) for cell in map(str.strip, line.split(separator))], number)
        elif line.lstrip().startswith(COMMENTS):
            rows.comments[number] = tuple(split_sample([line], delimiter)[0])
        elif number > 1 or not HINT.fullmatch(line):
            try:
                cells, further = _split(line, pending(), delimiter, strict=True)
            except csv.Error as error:
                raise TaxonomyError(
                    f"line {number} has a quote that is not closed properly ({error})"
                ) from None
            if number > 100 or not all(RULE.fullmatch(cell) for cell in cells if cell):
                rows.add(cells, number)
            number += further
    if rows.cells and not any(row[0] for row in rows.cells):  # a table that starts further right
        margin = min(next(i for i, cell in enumerate(row) if cell) for row in rows.cells)
        rows.cells = [row[margin:] for row in rows.cells]
    return rows


def _even_rows(lines: list[str], delimiter: str, share: Callable[[str, str], str]) -> list[Row] | None:
    """The usual block, split at once: equally many cells on each line, no quote, comment or blank end."""
    joined, widths = "\n".join(lines), set(map(str.count, lines, repeat(delimiter)))
    if len(widths) > 1 or any(mark in joined for mark in ('"', *COMMENTS)):
        return None
    cells, width = list(map(str.strip, joined.replace("\n", delimiter).split(delimiter))), widths.pop() + 1
    if not all(cells[width - 1 :: width]) or (delimiter == " " and joined.split() != cells):
        return None
    return list(zip(*[map(share, cells, cells)] * width))


def _blocks(text: str) -> Iterator[list[str]]:
    """Lines, a block at a time: a sample then costs little, and a whole file is not held twice."""
    start = 0
    while (end := text.find("\n", start + BLOCK)) >= 0:
        yield text[start:end].split("\n")
        start = end + 1
    yield text[start:].split("\n")


def _lines(text: str) -> Iterator[str]:
    return chain.from_iterable(_blocks(text))


def _split(line: str, rest: Iterator[str], delimiter: str, strict: bool) -> tuple[list[str], int]:
    """The cells of the row that starts on `line`, and how many lines of `rest` it took."""
    if '"' not in line:
        return line.split() if delimiter == " " else [cell.strip() for cell in line.split(delimiter)], 0
    taken = [(line.replace("\t", " ").strip() if delimiter == " " else line) + "\n"]

    def feed() -> Iterator[str]:
        yield taken[0]
        for more in islice(rest, 10_000):
            taken.append(more + "\n")
            yield taken[-1]

    cells = next(csv.reader(feed(), delimiter=delimiter, skipinitialspace=True))
    if strict and (len(taken) > 1 or cells[-1].endswith("\n")):  # a stray quote would swallow rows
        next(csv.reader(taken, delimiter=delimiter, skipinitialspace=True, strict=True))
    return [cell.strip() for cell in cells], len(taken) - 1
