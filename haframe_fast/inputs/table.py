"""Columns of text, from rows of cells, JSON records or a data frame."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, islice
from operator import itemgetter
from typing import Any

from .._core.names import as_text, clean, fold, is_index, show, show_some
from ..errors import TaxonomyError
from . import limits, words
from .forest import Ints, number_names
from .reading import Reading
from .rows import NUMBER, Rows, trim

FILES = "jpe?g|png|gif|tiff?|bmp|webp|wav|mp[34]|flac|txt|npy"
FOREIGN = re.compile(
    rf"\[.*\]|\{{.*\}}|\([\d, ]+\)|#[\da-fA-F]{{6}}|\w+://\S+|.*\.(?i:{FILES})|\d{{4}}-\d\d-\d\d.*"
)


@dataclass(eq=False)
class Column:
    number: int  # from 1
    title: str
    cells: Sequence[str]
    key: str | int = ""  # what options call it
    is_list: bool = False  # its cells were lists

    @cached_property
    def values(self) -> set[str]:
        return set(self.cells) - {""}

    @cached_property
    def codes(self) -> Ints:
        """A number for each distinct value, 0 for a blank."""
        return number_names(self.cells)[1][0] + 1

    @cached_property
    def sample(self) -> list[str]:
        return list(islice(filter(None, self.cells), 1000))

    @cached_property
    def is_numeric(self) -> bool:
        return all(map(NUMBER.fullmatch, self.sample))

    @cached_property
    def is_integer(self) -> bool:
        return all(re.fullmatch(r"-?\d+(?:\.0)?", cell) for cell in self.sample)

    @property
    def is_coded(self) -> bool:
        """Whether each cell is one word with a digit."""
        return all(re.fullmatch(r"[^\d ]*\d[^ ]*", cell) for cell in self.sample)

    @property
    def is_id(self) -> bool:
        return words.is_id(self.title) or self.is_numeric

    @property
    def is_constant(self) -> bool:
        return all(cell == self.cells[0] for cell in self.cells)

    @property
    def is_unique(self) -> bool:
        return len(self.values) == len(self.cells)

    @property
    def is_foreign(self) -> bool:
        """Whether it holds numbers, colours, addresses, files or dates."""
        return self.is_numeric or all(map(FOREIGN.fullmatch, self.sample))

    @cached_property
    def is_text(self) -> bool:
        """Whether it could hold names, as lists and prose do not."""
        is_prose = "".join(self.sample).count(" ") > 9 * len(self.sample)
        return not (self.is_foreign or self.is_list or is_prose)


class Table:
    """`roles` names the first columns where the layout of the text has fixed what they hold."""

    def __init__(
        self,
        titles: Sequence[str] | None,
        columns: Sequence[Sequence[str]],
        lines: Sequence[int] | None = None,
        roles: Sequence[str] = (),
    ) -> None:
        self.has_header, self.lines = titles is not None, lines
        self.titles = [*(titles or ()), *("" for _ in columns)][: len(columns)]
        self.columns = [Column(i + 1, self.titles[i], cells) for i, cells in enumerate(columns)]
        self.roles, counts = dict(zip(roles, self.columns)), Counter(self.titles)
        for column in self.columns:
            is_usable = column.title and "," not in column.title
            column.key = column.title if counts[column.title] == 1 and is_usable else column.number
        self.used = [column for column in self.columns if any(column.cells)]
        if not self.used:
            raise TaxonomyError("the table has no rows of data")
        if titles and titles[0] in ("", "Unnamed: 0") and len(self.used) > 2 and self.columns[0].is_integer:
            self.used = [column for column in self.used if column.number > 1]  # a data frame's row numbers
        self._pairs: dict[frozenset[Column], tuple[list[Any], dict[Column, Ints]]] = {}

    def __len__(self) -> int:
        return len(self.columns[0].cells)

    @classmethod
    def from_rows(cls, rows: Rows, has_header: bool, delimiter: str | None = None) -> Table:
        """Without repeats of the header."""
        header = rows.cells[0] if has_header else None
        first = 1 if has_header else 0
        cells, lines = rows.cells[first:], rows.lines[first:]
        if header and header in cells and sum(header[0] in row for row in cells) == cells.count(header):
            is_data = [row != header for row in cells]  # files that were joined
            cells, lines = list(compress(cells, is_data)), list(compress(lines, is_data))
        widths = Counter(map(len, cells))
        width = max([*widths, len(header or ())])
        limits.check_cells(width * len(cells), sum(size * count for size, count in widths.items()))
        if list(widths) != [width]:
            cells = [row + ("",) * (width - len(row)) for row in cells]
        columns = [list(map(itemgetter(i), cells)) for i in range(width)]
        lacks_title = list(widths) == [len(header or ()) + 1] and all(columns[-1])
        if header and lacks_title and len(set(columns[0])) == len(cells):
            header = ("", *header)  # R's write.table gives the names of rows none
        table = cls(header, columns, lines)
        table.has_header = any(re.search(r"\D", title) for title in header or ())
        if delimiter not in (None, "\t") and (header or delimiter == " "):  # no name holds a tab
            table.check_width(len(header) if header else widths.most_common(1)[0][0])
        return table

    @classmethod
    def from_columns(cls, columns: Mapping[Any, Sequence[Any]]) -> Table:
        lengths = {name: len(cells) for name, cells in columns.items()}
        if len(set(lengths.values())) > 1:
            raise TaxonomyError(f"expected columns of one length, got {show(lengths)}")
        titles = list(map(as_text, columns))
        table = cls(titles, [list(map(as_cell, cells)) for cells in columns.values()])
        table.has_header = titles != list(map(str, range(len(titles))))  # a data frame's default
        for column, cells in zip(table.columns, columns.values()):
            column.is_list = list in map(type, cells[:1000])
        return table

    @classmethod
    def from_records(cls, records: Sequence[Mapping[Any, Any]]) -> Table:
        keys = dict.fromkeys(key for record in records for key in record)
        limits.check_cells(len(records) * len(keys), sum(map(len, records)))
        return cls.from_columns({key: [record.get(key) for record in records] for key in keys})

    def with_columns(self, columns: Sequence[Sequence[str]], lines: Sequence[int] | None = None) -> Table:
        table = Table(self.titles, columns, lines or self.lines)
        table.has_header = self.has_header
        return table

    def take(self, rows: Sequence[int]) -> Table:
        columns = [[column.cells[row] for row in rows] for column in self.columns]
        return self.with_columns(columns, self.lines and [self.lines[row] for row in rows])

    def spread(self, key: str | int, separator: str) -> Table:
        """With a row for each name that a cell of one column lists."""
        lists = [list(filter(None, map(str.strip, cell.split(separator)))) for cell in self.find(key).cells]
        table = self.take([row for row, names in enumerate(lists) for _ in names or [""]])
        table.find(key).cells = [name for names in lists for name in names or [""]]
        return table

    def blank_out(self, marks: Sequence[str] | None) -> None:
        if marks:
            for column in self.used:
                column.cells = ["" if cell in marks else cell for cell in column.cells]

    def check_width(self, width: int) -> None:
        if extra := next((column for column in self.used if column.number > width), None):
            row = extra.cells.index(extra.sample[0])
            count = len(trim(tuple(column.cells[row] for column in self.columns)))
            advice = "put a name that holds the delimiter in quotes, or name the right delimiter="
            raise TaxonomyError(f"{self.where(row)} has {count} fields where {width} are expected: {advice}")

    def where(self, row: int) -> str:
        return f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"

    def listing(self) -> str:
        if self.has_header:
            return f"the columns are {show_some(self.titles, 40)}"
        examples = [f"{column.number} ({show(column.sample[0])})" for column in self.used[:12]]
        return f"there is no header, so the columns are {', '.join(examples)}"

    def find(self, key: str | int) -> Column:
        """By title, in any letter case, or by number from 1."""
        found = [column for column in self.columns if column.key == key]
        found = found or [column for column in self.columns if fold(column.title) == fold(key)]
        if not found and is_index(clean(key)) and int(key):
            found = self.columns[int(key) - 1 : int(key)]
        if len(found) != 1:
            problem = "several columns are" if found else "no column is"
            raise TaxonomyError(f"{problem} named {show(key)}: {self.listing()}")
        return found[0]

    def role(self, reading: Reading, role: str) -> Column | None:
        return self.find(reading.columns[role]) if role in reading.columns else self.roles.get(role)

    def names(self, column: Column) -> Sequence[str]:
        """The cells of a column that names nodes. A name may wrap, but not swallow a row by a stray quote."""
        if "\n" not in "".join(column.cells):
            return column.cells
        for row, name in enumerate(column.cells):
            if self.lines is not None and re.search(r"\n.*[\t,;|]", name):
                raise TaxonomyError(f"{self.where(row)} has a line break inside the name {show(name)}")
        return [" ".join(name.split()) if "\n" in name else name for name in column.cells]

    def numbered(self, first: Column, second: Column) -> tuple[list[Any], Ints, Ints]:
        """The names in two columns, and each column as indices into them, with -1 for a blank."""
        if (pair := frozenset([first, second])) not in self._pairs:
            names, numbers = number_names(self.names(first), self.names(second))
            self._pairs[pair] = names, dict(zip([first, second], numbers))
        names, found = self._pairs[pair]
        return names, found[first], found[second]


def as_cell(value: Any) -> str:
    """A list of names is a path, and an object stands for its id or its name."""
    if type(value) is int:
        return str(value)
    if isinstance(value, (list, tuple)):
        return " > ".join(as_cell(item) if type(item) is dict else as_text(item) for item in value)
    return as_text(value.get("id", value.get("name")) if isinstance(value, dict) else value)
