"""The rows that hold no data: titles above the others, and totals and notes below them.

Such a row is *loose*: no other row has one of its names, or a code of its form. A class with no group is
loose too. So a loose row is left out only on further evidence, and else the file has both readings.
"""

import re
from collections import Counter
from itertools import chain, compress

from ..._core.names import show
from .. import words
from ..reading import Reading
from ..rows import NUMBER, Row, Rows, is_total, trim

Body = tuple[Reading, Rows]
MOST = 30  # rows in a margin
FOOTER = re.compile(
    r"(?i)^\W*(?:sources?|notes?|quelle):|(?:^| )\u00a9|^copyright"
    r"|\b(?:updated|exported|generated|printed)\b.*\d"
    r"|^\(?\d+ (?:rows?|director(?:y|ies))\b|^end of\b|^page \d|^confidential$"
    r"|^(?:grand totals?|totals?|sum|summe|gesamt):? \d"
)
SUBTOTAL = re.compile(r"(?i).+ total|total .+")


class End:
    """How many rows at one end are `loose`, how many of those `narrow`, and how many `apart` by a gap."""

    def __init__(self, rows: Rows, places: slice, separator: str | None) -> None:
        lines, cells = rows.lines[places], [_names(row, separator) for row in rows.cells[places]]
        forms = list(map(_forms, cells))
        counts = Counter(chain(*forms))
        tied = [i for i, row in enumerate(forms) if any(counts[form] > 1 for form in row)] or [len(cells)]
        self.loose = max(0, min(tied[0], MOST, len(cells) - 2))
        if places.step is None and self.loose and not cells[self.loose][0]:
            self.loose -= 1  # a row that starts with a blank lies under the one above
        self.sizes = list(map(len, cells))
        usual = min(max(2, sorted(self.sizes)[len(cells) // 4]), max(self.sizes))
        self.narrow = next((i for i in range(self.loose) if self.sizes[i] >= usual), self.loose)
        heights = [1 + "".join(row).count("\n") for row in cells]
        steps = range(1, min(len(cells), tied[-1] + 1))
        gaps = [i for i in steps if abs(lines[i] - lines[i - 1]) > max(heights[i - 1 : i + 1])]
        self.apart = gaps[-1] if gaps and gaps[-1] <= self.loose else 0


def _names(row: Row, separator: str | None) -> Row:
    if separator is None:
        return trim(row)[:100]
    return tuple(map(str.strip, row[0].lstrip(separator).split(separator, 100)))


def _forms(names: Row) -> set[str]:
    """The names, and the place and the form of each code. Only the first may be a blank or a number."""
    forms = set()
    for place, name in enumerate(names):
        if place == 0 or (name and not NUMBER.fullmatch(name)):
            code = re.match(r"[^\s\d]*\d[^\s,;]*", name)
            forms.add(f"{place} {re.sub('[0-9]+', '0', code[0])}" if code else name)
    return forms


def without_titles(rows: Rows, given: Reading, separator: str | None = None) -> list[Body]:
    top, first = End(rows, slice(1000), separator), " ".join(rows.cells[0])
    is_heading = words.is_heading(first)
    count = top.apart if top.apart > 1 or (top.apart and is_heading) else top.narrow
    if not count or given.skip is not None or given.header is False:
        return [(given, rows)]
    if top.apart and (is_heading or count == 1 or top.sizes[0] not in top.sizes[count:]):
        counts = {count}
    else:
        counts = {1, count} if is_heading else {0, 1, count}
        if count > 1:
            given = given.but(doubt=f"the lines above line {rows.lines[count]} may be titles")
    return [(given.but(skip=rows.lines[n] - 1 if n else 0), rows.after(n)) for n in sorted(counts)]


def without_footers(rows: Rows, given: Reading, separator: str | None = None) -> list[Body]:
    if given.skip_lines is not None:
        return [(given, rows.without(given.skip_lines))]
    end = End(rows, slice(-1, -1000, -1), separator)
    last = [" ".join(filter(None, row)) for row in rows.cells[: -MOST - 2 : -1]]
    noted = next((i + 1 for i in reversed(range(end.loose)) if FOOTER.search(last[i])), 0)
    count = max(noted, end.apart) if noted else 0
    if not noted and end.narrow:  # a phrase set apart, or a sentence below names
        least = 2 if end.apart else 7 + last[end.narrow].count(" ")
        count = (end.apart or end.narrow) if last[0].count(" ") >= least else 0
    if not count:
        return [(given, rows)]
    lines = list(rows.lines[-count:])
    if is_total(rows.cells[-count]):
        is_sum = ("" in row and any(map(SUBTOTAL.fullmatch, row)) for row in rows.cells)
        lines = sorted({*compress(rows.lines, is_sum), *lines})
    elif not 0 < noted <= max(end.narrow, end.apart):
        doubt = f"line {lines[0]}, {show(last[count - 1])}, may be a note and no class"
        return [(given.but(skip_lines=each, doubt=doubt), rows.without(each)) for each in (lines, [])]
    return [(given.but(skip_lines=lines), rows.without(lines))]


def of_lines(rows: Rows, given: Reading, separator: str | None = None) -> list[Body]:
    """For formats that have no columns. With a `separator`, each row is one path."""
    found = []
    for reading, upper in without_footers(rows, given, separator):
        for titled, body in [(reading, upper)] if given.header else without_titles(upper, reading, separator):
            if given.header or (given.header is None and _has_header(body, separator)):
                titled, body = titled.but(header=True), body.after(1)
            found.append((titled, body))
    return found


def _has_header(rows: Rows, separator: str | None) -> bool:
    is_plain = all(map(words.is_title, _names(rows.cells[0], separator)))
    return is_plain and End(rows, slice(1000), separator).loose > 0
