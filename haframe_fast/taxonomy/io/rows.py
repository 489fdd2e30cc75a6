"""Delimited text as rows of cells. The csv module splits the fields."""

import csv
import re
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, compress, islice, repeat

from ..._core.names import show
from ...errors import TaxonomyError
from ...inputs import limits
from . import words
from .job import Job
from .text import COMMENT_WARNING, COMMENTS, Text, split_lines

DELIMITERS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars", " ": "spaces"}
RULE = re.compile(r"[-=:+]{3,}|")  # under the header of a Markdown or printed table
HINT = re.compile(r'"?sep=([\t,;|])"? *')  # a first line that tells Excel the delimiter
QUOTED = r'"[^"]*(?:""[^"]*)*"'
Row = tuple[str, ...]


@dataclass
class Rows:
    """Stripped cells, and the line of each row. No row is blank, and neither is the first column."""

    cells: list[Row]
    lines: Sequence[int]
    delimiter: str = ""
    comments: dict[int, Row] = field(default_factory=dict)  # by line

    def __post_init__(self) -> None:
        is_data = list(map(any, self.cells))
        is_data[:30] = [not all(map(RULE.fullmatch, row)) for row in self.cells[:30]]
        if not all(is_data):
            self.cells, self.lines = list(compress(self.cells, is_data)), list(compress(self.lines, is_data))
        if not self.cells:
            raise TaxonomyError("the file has nothing but comments and separators")
        if not any(row[0] for row in self.cells):
            margin = min(next(i for i, cell in enumerate(row) if cell) for row in self.cells)
            self.cells = [row[margin:] for row in self.cells]


def read(text: Text, job: Job) -> Rows:
    delimiter = job.delimiter or choose_delimiter(text.sample, job) or ","
    if len(delimiter) > 1:
        raise TaxonomyError(f"expected one character as a table's delimiter, got {delimiter!r}")
    job.notes.append(f"fields separated by {DELIMITERS.get(delimiter, repr(delimiter))}")
    body = text.text.replace("\t", " ") if delimiter == " " else text.text
    limits.check_cells(body.count(delimiter) if delimiter != " " else 0)
    body = body[hint.end() :] if (hint := HINT.match(body)) else body
    comments: dict[int, Row] = {}
    quoted, line, position = rf"(?<![^\n{re.escape(delimiter)}]) *{QUOTED}", 1, 0

    def lift_comment(found: re.Match[str]) -> str:
        nonlocal line, position
        if found[1]:
            line, position = line + body.count("\n", position, found.start()), found.start()
            comments[line] = tuple(split_sample([found[1]], delimiter)[0])
        return "" if found[1] else found[0]

    if any(mark in body for mark in COMMENTS):
        body = re.sub(rf"(?m)^[ \t]*((?:#|// |% ).*)|{quoted}", lift_comment, body)
    # R quotes all text, so a bare NA beside it can only be a missing value.
    bare = re.sub(QUOTED, "", body[:100_000].rpartition("\n")[0]) if body.lstrip()[:1] == '"' else "text"
    job.is_bare = bool(re.search(r"[^\W\deE]", re.sub("NA|TRUE|FALSE", "", bare)))
    if not job.is_bare and job.missing is None and "NA" in body:
        body = re.sub(rf"({quoted})|\bNA\b", lambda found: found[1] or '""', body)
    cells, lines = _split(body, delimiter, strict=True)
    # A line that starts with a name such as #1 is data if that name stands in other rows too.
    starts = {row[0] for row in comments.values() if len(row) > 1 and re.match(r"#[^\s#]", row[0])}
    names = starts.intersection(chain.from_iterable(cells) if starts else ())
    for line in [line for line, row in comments.items() if row[0] in starts]:
        if comments[line][0] in names:
            cells[bisect_left(lines, line)] = comments.pop(line)
        elif words.known_cells(comments[line]) < 2 and not job.ranks:
            job.warnings += [COMMENT_WARNING.format(line)] * (len(job.warnings) < 3)
    return Rows(cells, lines, delimiter, comments)


def _split(text: str, delimiter: str, strict: bool) -> tuple[list[Row], Sequence[int]]:
    """Text after a closing quote is let pass, unless a cell runs over lines and so may swallow rows."""
    reader = csv.reader(split_lines(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    rows: list[Row] = []
    lines = array("q", [1])  # and last, the line of the row to come
    try:
        while block := list(map(tuple, islice(reader, 500))):  # lists would set off full collections
            cells = list(map(str.strip, raw := list(chain.from_iterable(block))))
            shared = map(dict[str, str]().setdefault, cells, cells)  # one string for each repeated name
            is_clean = len(block[0]) < 3 and cells == raw  # as edges mostly are
            rows += block if is_clean else map(tuple, map(islice, repeat(shared), map(len, block)))
            is_plain = reader.line_num - lines[-1] < len(block) and strict
            spans = [1] * len(block) if is_plain else [1 + "".join(row).count("\n") for row in block]
            lines.extend(accumulate(spans, initial=lines.pop()))
            for line in () if strict else compress(lines[-len(block) - 1 :], [span > 1 for span in spans]):
                raise TaxonomyError(f"line {line} has a quote that is not closed properly")
    except csv.Error as error:
        if not strict:
            raise TaxonomyError(f"line {reader.line_num} ends a quote or a cell that is too long") from error
        return _split(text + "\n", delimiter, strict=False)
    return rows, lines[:-1]


def split_sample(sample: Sequence[str], delimiter: str) -> list[list[str]]:
    """Line by line, so that a stray quote does not hide the rest."""
    lines = ([line[:100_000].strip(" ")] for line in sample)
    readers = (csv.reader(line, delimiter=delimiter, skipinitialspace=True) for line in lines)
    return [[cell.strip() for cell in next(reader, [""])] for reader in readers]


def choose_delimiter(sample: Sequence[str], job: Job) -> str | None:
    if sample and (told := HINT.fullmatch(sample[0])):
        return told[1]
    scores, even = {}, []
    for delimiter in "\t,;|":
        rows = split_sample(sample, delimiter)
        is_used = [len(row) > 1 for row in rows]
        share = sum(is_used) / max(1, len(rows) - (is_used.index(True) if any(is_used[:10]) else 0))
        if share >= 0.5 and sum(is_used) >= min(2, len(rows)):
            has_header = any(words.known_cells(row) > 1 for row in rows[:10])
            is_tight = sum(f"{delimiter} " in line for line in sample) < sum(is_used) / 2
            evenness = max(Counter(len(r) for r in rows if any(r[1:])).values(), default=0) / sum(is_used)
            scores[delimiter] = (has_header, round(share, 1), delimiter == "\t", is_tight, round(evenness, 1))
            even += [delimiter] * (share == evenness == 1)
    if not scores:
        return " " if sum(len(line.split()) > 1 for line in sample) > len(sample) / 2 else None
    best, *others = sorted(scores, key=scores.__getitem__, reverse=True)
    is_sure = best == "\t" or scores[best][0]
    for other in [mark for mark in others if scores[mark] == scores[best] or (mark in even and not is_sure)]:
        rivals = f"both {DELIMITERS[best]} and {DELIMITERS[other]} could separate the fields"
        job.guess(f"{rivals} of {show(sample[-1])}; took the first", f"delimiter={best!r}")
    return best


def trim(row: Row) -> Row:
    """Without blank cells at its end."""
    return row[: next((len(row) - i for i, cell in enumerate(reversed(row)) if cell), 0)]
