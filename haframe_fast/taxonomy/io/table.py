"""Columns of text, from a delimited file, JSON records or a data frame."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ..._core.names import as_text, fold, is_index, show, show_some
from ...errors import TaxonomyError
from ...inputs import limits
from ...inputs.forest import number_names
from ..tree import Ints
from . import words
from .job import Job

NUMBER = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
INTEGER = re.compile(r"-?\d+")
FILES = "jpe?g|png|gif|tiff?|bmp|webp|wav|mp[34]|flac|txt|npy"
FOREIGN = re.compile(rf"\[.*\]|\{{.*\}}|\([\d, ]+\)|#[\da-fA-F]{{6}}|\w+://\S+|.*\.(?i:{FILES})")


@dataclass
class Table:
    header: list[str]  # "1", "2", ... where the source has none
    columns: list[Sequence[str]]
    has_header: bool = True
    lines: Sequence[int] | None = None  # the line of each row in a text file
    delimiter: str = ""
    lists: set[str] = field(default_factory=set)  # titles of columns whose cells were lists
    _codes: dict[int, Ints] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Drop empty columns, and the row numbers that a data frame writes under no name."""
        self.titles = self.header  # of empty columns too
        used = [i for i, column in enumerate(self.columns) if any(column)]
        if not used:
            raise TaxonomyError("the table has no rows of data")
        if self.has_header and len(used) > 2 and self.header[0] in ("", "Unnamed: 0") and self.is_integer(0):
            used = [i for i in used if i]
        self.header = [self.header[i] or str(i + 1) for i in used]
        self.columns = [self.columns[i] for i in used]

    def __len__(self) -> int:
        return len(self.columns[0])

    @classmethod
    def from_columns(cls, columns: Sequence[tuple[Any, Sequence[Any]]]) -> Table:
        if len({len(values) for _, values in columns}) > 1:
            lengths = {name: len(values) for name, values in columns}
            raise TaxonomyError(f"expected columns of one length, got {show(lengths)}")
        lists = {as_text(name) for name, cells in columns if list in map(type, cells[:1000])}
        titles = [as_text(name) for name, _ in columns]
        return cls(titles, [list(map(as_cell, cells)) for _, cells in columns], lists=lists)

    @classmethod
    def from_records(cls, records: Sequence[Mapping[Any, Any]]) -> Table:
        """A record with a list of parents becomes one row for each."""
        keys = list(dict.fromkeys(key for record in records for key in record))
        limits.check_cells(len(records) * len(keys), sum(map(len, records)))
        for key in [key for key in keys if words.is_parent(str(key))][:1]:
            if any(isinstance(record.get(key), list) for record in records):
                lists = [r[key] if isinstance(r.get(key), list) else [r.get(key)] for r in records]
                records = [{**r, key: up} for r, ups in zip(records, lists) for up in ups or [None]]
        return cls.from_columns([(key, [record.get(key) for record in records]) for key in keys])

    def where(self, row: int) -> str:
        return f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"

    def listing(self) -> str:
        if self.has_header:
            return f"the columns are {show_some(self.header, 40)}"
        examples = [f"{name} ({show(column[0])})" for name, column in zip(self.header[:12], self.columns)]
        return f"there is no header, so the columns are {', '.join(examples)}"

    def find(self, name: str) -> int:
        found = [i for i, title in enumerate(self.header) if title == name]
        found = found or [i for i, title in enumerate(self.header) if fold(title) == fold(name)]
        if not found and is_index(name) and 0 < int(name) <= len(self.titles) and self.has_header:
            found = [i for i, title in enumerate(self.header) if title == self.titles[int(name) - 1]]
        if len(found) != 1:
            problem = "several columns are" if found else "no column with values is"
            raise TaxonomyError(f"{problem} named {show(name)}: {self.listing()}")
        return found[0]

    def names(self, column: int) -> Sequence[str]:
        """A column that names nodes, where a line break can only be a mistake."""
        values = self.columns[column]
        if "\n" in "".join(values):
            row = next(row for row, value in enumerate(values) if "\n" in value)
            raise TaxonomyError(f"{self.where(row)} has a line break inside the name {show(values[row])}")
        return values

    def codes(self, column: int) -> Ints:
        """A number for each distinct value, 0 for a blank."""
        if column not in self._codes:
            self._codes[column] = number_names(self.columns[column])[1][0] + 1
        return self._codes[column]

    def is_constant(self, column: int) -> bool:
        values = self.columns[column]
        return values[0] == values[-1] and values.count(values[0]) == len(values)

    def is_integer(self, column: int) -> bool:
        return all(map(INTEGER.fullmatch, filter(None, self.columns[column])))

    def is_numeric(self, column: int) -> bool:
        return all(map(NUMBER.fullmatch, filter(None, self.columns[column])))

    def is_code(self, column: int) -> bool:
        return words.is_id(self.header[column]) or self.is_numeric(column)

    def is_foreign(self, column: int) -> bool:
        """Lists, colours, addresses or files, which name no nodes."""
        return self.header[column] in self.lists or all(map(FOREIGN.fullmatch, self.sample(column)))

    def has_ids(self, column: int) -> bool:
        """Whether it says so, or has another word with a digit on each row."""
        is_coded = all(re.fullmatch(r"\D*\d.*", value) and " " not in value for value in self.sample(column))
        return words.is_id(self.header[column]) or (is_coded and len(set(self.columns[column])) == len(self))

    def sample(self, column: int) -> list[str]:
        return list(islice(filter(None, self.columns[column]), 1000))


def prepare(table: Table, job: Job) -> Table:
    if len(table.header) > limits.MAX_COLUMNS and not (job.ranks or job.format == "paths"):
        advice = 'pass ranks=, or format="paths" if each row is a path'
        raise TaxonomyError(f"the table has more columns than the limit of {limits.MAX_COLUMNS:,}: {advice}")
    if job.missing:
        table.columns = [["" if cell in job.missing else cell for cell in cells] for cells in table.columns]
    return table


def table_of(data: Any) -> Table:
    """From a data frame, a mapping of columns, or a list of records."""
    names = getattr(data, "column_names", None) or getattr(data, "columns", None)
    if names is None:
        names = data if isinstance(data, Mapping) else getattr(getattr(data, "dtype", None), "names", None)
    if names is None:
        if isinstance(data, Sequence) and all(isinstance(record, Mapping) for record in data):
            return Table.from_records(data)
        raise TaxonomyError(f"expected a data frame, a dict of columns or records, got {type(data).__name__}")
    names = list(names)
    if len(set(names)) < len(names):
        raise TaxonomyError(f"expected columns with distinct names, got {show_some(names, 40)}")
    if any(getattr(getattr(data, "index", None), "names", ())):  # a named index is a column too
        return table_of(data.reset_index(drop=not set(data.index.names).isdisjoint(names)))
    return Table.from_columns([(name, _values(name, data[name])) for name in names])


def _values(name: Any, column: Any) -> list[Any]:
    column = next((getattr(column, m)() for m in ("tolist", "to_pylist") if hasattr(column, m)), column)
    if isinstance(column, (str, bytes)) or not hasattr(column, "__iter__"):
        raise TaxonomyError(f"expected column {show(name)} to be a list of values, got {show(column)}")
    return list(column.values() if isinstance(column, Mapping) else column)


def as_cell(value: Any) -> str:
    """A list of names is a path, and an object stands for its id or its name."""
    if isinstance(value, (list, tuple)):
        return " > ".join(as_cell(item) if type(item) is dict else as_text(item) for item in value)
    return as_text(value.get("id", value.get("name")) if isinstance(value, dict) else value)
