"""Columns of text, from a delimited file, JSON records or a data frame."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ...errors import TaxonomyError
from ..forest import number_names
from ..names import as_text, fold, show, show_some
from ..tree import Ints
from . import words

NUMBER = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
INTEGER = re.compile(r"-?\d+")


@dataclass
class Table:
    header: list[str]  # "1", "2", ... where the source has none
    columns: list[Sequence[str]]
    has_header: bool = True
    lines: Sequence[int] | None = None  # the line of each row in a text file
    _codes: dict[int, Ints] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Drop empty columns, and the row numbers that a data frame writes under no name."""
        used = [i for i, column in enumerate(self.columns) if any(column)]
        if not used:
            raise TaxonomyError("the table has no rows of data")
        if self.has_header and len(used) > 2 and self.header[0] in ("", "Unnamed: 0") and self.is_integer(0):
            used = [i for i in used if i]
        self.header = [self.header[i] or str(i + 1) for i in used]
        self.columns = [self.columns[i] for i in used]

    @classmethod
    def from_columns(cls, columns: Sequence[tuple[Any, Sequence[Any]]]) -> Table:
        if len({len(values) for _, values in columns}) > 1:
            lengths = {name: len(values) for name, values in columns}
            raise TaxonomyError(f"expected columns of one length, got {show(lengths)}")
        return cls(
            [as_text(name) for name, _ in columns],
            [[_cell(value) for value in cells] for _, cells in columns],
        )

    @classmethod
    def from_records(cls, records: Sequence[Mapping[Any, Any]]) -> Table:
        """A record with a list of parents becomes one row for each."""
        keys = list(dict.fromkeys(key for record in records for key in record))
        check_cells(len(records) * len(keys), sum(map(len, records)))
        for key in [key for key in keys if words.is_parent(str(key))][:1]:
            records = [
                row
                for record in records
                for row in (
                    [{**record, key: parent} for parent in record[key] or [None]]
                    if isinstance(record.get(key), list)
                    else [record]
                )
            ]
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
        return values.count(values[0]) == len(values)

    def is_integer(self, column: int) -> bool:
        return all(map(INTEGER.fullmatch, filter(None, self.columns[column])))

    def is_numeric(self, column: int) -> bool:
        return all(map(NUMBER.fullmatch, filter(None, self.columns[column])))

    def sample(self, column: int) -> list[str]:
        return list(islice(filter(None, self.columns[column]), 1000))


def check_cells(cells: int, filled: int) -> None:
    """Padding a few very wide rows into a table would take memory out of all proportion."""
    if cells > 50 * filled + 1_000_000:
        raise TaxonomyError(f"the rows differ too much in their fields to be one table ({cells:,} cells)")


def table_of(data: Any) -> Table:
    """From a data frame, a mapping of columns, or a list of records."""
    names = getattr(data, "column_names", None) or getattr(data, "columns", None)
    if names is None and isinstance(data, Mapping):
        names = data
    elif names is None:
        names = getattr(getattr(data, "dtype", None), "names", None)
    if names is None:
        if isinstance(data, Sequence) and all(isinstance(record, Mapping) for record in data):
            return Table.from_records(data)
        raise TaxonomyError(
            f"expected a data frame, a dict of columns or a list of records, got {type(data).__name__}"
        )
    names = list(names)
    if len(set(names)) < len(names):
        raise TaxonomyError(f"expected columns with distinct names, got {show_some(names, 40)}")
    if any(getattr(getattr(data, "index", None), "names", ())):  # a named index is a column too
        return table_of(data.reset_index(drop=not set(data.index.names).isdisjoint(names)))
    return Table.from_columns([(name, _values(name, data[name])) for name in names])


def _values(name: Any, column: Any) -> list[Any]:
    for method in ("tolist", "to_pylist", "to_list"):
        if hasattr(column, method):
            column = getattr(column, method)()
            break
    if isinstance(column, (str, bytes)) or not hasattr(column, "__iter__"):
        raise TaxonomyError(f"expected column {show(name)} to be a list of values, got {show(column)}")
    return list(column.values() if isinstance(column, Mapping) else column)


def _cell(value: Any) -> str:
    """A list of names is a path, and an object stands for its id or its name."""
    if isinstance(value, dict):
        return as_text(value.get("id", value.get("name")))
    if isinstance(value, (list, tuple)):
        return " > ".join(map(as_text, value))
    return as_text(value)
