"""Reading CSV and Parquet tables of features, and text files of labels."""

from __future__ import annotations

import argparse
import csv
import io
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .._core.files import decode_text
from .._core.names import as_text, show, show_some
from .._core.suggest import Suggester
from .arguments import note

DELIMITERS = ",\t;"
UNNAMED = re.compile(r"|Unnamed: \d+|__index_level_\d+__")  # a row index, as pandas and R write it
NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")


def add_table_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the columns of a CSV or Parquet table").add_argument
    add("--label-column", default="label", metavar="NAME", help="(default: %(default)s)")
    add("--id-column", metavar="NAME", help="names the rows, and is no feature (default: id, if present)")
    add("--ignore-columns", default="", metavar="A,B,C", help="other columns that are no features")


@dataclass(frozen=True)
class Table:
    path: str
    columns: dict[str, Any]  # pyarrow arrays
    options: argparse.Namespace

    def column(self, name: str, remedy: str) -> Any:
        if name not in self.columns:
            near = Suggester(self.columns)(name) or f", only {show_some(list(self.columns))}"
            raise ValueError(f"{self.path} has no column {name!r}{near}: {remedy}")
        return self.columns[name]

    def labels(self) -> list[str]:
        column = self.column(self.options.label_column, "name the labels' column with --label-column")
        return [as_text(label) for label in column.to_pylist()]

    def ids(self) -> tuple[str, list[Any]] | None:
        """The id column's name and values."""
        if self.options.id_column is None and "id" not in self.columns:
            return None
        name = _id_name(self.options)
        return name, self.column(name, "check --id-column").to_pylist()

    def feature_names(self) -> list[str]:
        others = {name: "--ignore-columns" for name in self.options.ignore_columns.split(",") if name}
        for name, option in (others | {self.options.id_column: "--id-column"}).items():
            if name is not None:
                self.column(name, f"check {option}")
        skipped = {*others, self.options.label_column, _id_name(self.options)}
        names = [name for name in self.columns if name not in skipped]
        if not names:
            raise ValueError(f"{self.path} has no column of features, only {show_some(list(self.columns))}")
        for name in names:
            column = self.columns[name]
            if "int" in str(column.type)[:4] and 20 <= len(column) == len(column.unique()):
                note(
                    f"{self.path}: the column {name!r} has a different integer in each row, and is taken as "
                    "a feature: if it is an id, pass --id-column"
                )
        return names

    def features(self, names: list[str]) -> np.ndarray:
        """These columns side by side. A column of equally long lists gives one feature for each place."""
        return np.hstack([self._numbers(name) for name in names])

    def _numbers(self, name: str) -> np.ndarray:
        import pyarrow as pa

        column = self.column(name, "the model was trained on it").combine_chunks()
        rows, where = len(column), f"{self.path}: the column {name!r}"
        if column.null_count:
            raise ValueError(f"{where} has no value in row {column.is_null().index(True)}")
        if hasattr(column, "value_lengths"):
            if len(lengths := column.value_lengths().unique()) > 1:
                raise ValueError(f"{where} has lists of several lengths: {show_some(lengths.to_pylist())}")
            column = column.flatten()
        if not _holds_numbers(column):
            cells = column.to_pylist()
            odd = next((cell for cell in cells if not NUMBER.fullmatch(str(cell).strip())), cells[0])
            raise ValueError(
                f"{where} holds {show(odd)}, which is no number: if it is no feature, name it with "
                "--label-column, --id-column or --ignore-columns"
            )
        return column.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False).reshape(rows, -1)


def read_table(path: str, options: argparse.Namespace) -> Table:
    try:
        import pyarrow as pa
        import pyarrow.parquet
    except ImportError:
        raise ValueError(f"{path}: a table needs the 'tables' extra: pip install pyarrow") from None

    data = Path(path).expanduser().read_bytes()
    try:
        if data.startswith(b"PAR1"):
            table = pyarrow.parquet.ParquetFile(pa.BufferReader(data)).read()
        else:
            if data.startswith(b"\x1f\x8b"):
                data = pa.input_stream(pa.py_buffer(data), compression="gzip").read()
            table = _read_csv(_text(path, data), {options.label_column, _id_name(options)})
    except (pa.ArrowException, OSError, csv.Error) as error:
        raise ValueError(f"{path} cannot be read as a table: {show(str(error))}") from None

    columns = [(name.strip(), column) for name, column in zip(table.column_names, table.columns)]
    if not len(table):
        raise ValueError(f"{path} has no rows")
    numbered = [name for name, _ in columns if NUMBER.fullmatch(name)]
    if 2 * len(numbered) > len(columns) and not all(map(str.isdigit, numbered)):
        raise ValueError(f"{path} starts with a row of numbers, but needs a header that names the columns")
    for name, column in columns:
        if UNNAMED.fullmatch(name) and name != options.id_column and column.null_count < len(column):
            note(f"{path}: the unnamed column {name!r} is taken for a row index, and left out")
    columns = [each for each in columns if not UNNAMED.fullmatch(each[0]) or each[0] == options.id_column]
    if repeated := [name for name, count in Counter(name for name, _ in columns).items() if count > 1]:
        raise ValueError(
            f"{path} has several columns named {repeated[0]!r}: it needs a header of unique names"
        )
    return Table(path, dict(columns), options)


def read_label_file(path: str, options: argparse.Namespace) -> list[str]:
    """A table's label column, or the lines of a file that has no header."""
    with open(os.path.expanduser(path), "rb") as file:
        first_line = file.readline(2**16).replace(b"\0", b"")
    names = {name.strip(' "') for name in re.split(r"[,\t;\r\n]", first_line.decode("utf-8-sig", "ignore"))}
    if options.label_column in names or first_line.startswith((b"PAR1", b"\x1f\x8b")):
        return read_table(path, options).labels()
    return read_lines(path)


def read_lines(path: str) -> list[str]:
    """One name a line, without the quotes that a spreadsheet puts around some."""
    lines = re.split(r"\r\n|\r|\n", _text(path, Path(path).expanduser().read_bytes()).strip())
    return [
        as_text(line[1:-1].replace('""', '"') if line[:1] == line[-1:] == '"' else line) for line in lines
    ]


def _id_name(options: argparse.Namespace) -> str:
    return "id" if options.id_column is None else options.id_column


def _text(path: str, data: bytes) -> str:
    try:
        text, guess = decode_text(data)
    except ValueError:
        raise ValueError(f"{path} is not text: expected CSV in UTF-8, Parquet, .npz or .npy") from None
    if guess:
        note(f"{path}: {guess.partition(':')[0]}: if that is wrong, save it as UTF-8")
    return text


def _read_csv(text: str, text_columns: set[str]) -> Any:
    import pyarrow as pa
    import pyarrow.csv

    header = re.match(r"\s*?([^\r\n]+)|", text)[1] or ""  # type: ignore[index]
    delimiter = max(DELIMITERS, key=re.sub(r'"[^"]*"', "", header).count)
    names = next(csv.reader([header], delimiter=delimiter))
    types = {name: pa.string() for name in names if name.strip() in text_columns}  # 007 stays 007
    # Spreadsheets may end with rows of empty cells.
    last_row_end = re.compile(r"[\r\n]|\Z").search(text, len(text.rstrip(DELIMITERS + " \r\n")))
    data = (text[: last_row_end and last_row_end.start()] + "\n").encode()
    tables = [
        pyarrow.csv.read_csv(
            io.BytesIO(data),
            pyarrow.csv.ReadOptions(block_size=2**24),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=types, decimal_point=point),
        )
        for point in (".," if delimiter == ";" else ".")  # where commas are decimal, semicolons part cells
    ]
    return max(tables, key=lambda table: sum(map(_holds_numbers, table.columns)))


def _holds_numbers(column: Any) -> bool:
    from pyarrow import types

    return any(
        test(column.type)
        for test in (types.is_floating, types.is_integer, types.is_boolean, types.is_decimal)
    )
