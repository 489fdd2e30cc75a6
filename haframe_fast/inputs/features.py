"""Tables of features, as delimited text or Parquet, and files of labels."""

import re
import warnings
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from .._core.names import as_text, fold, show, show_some
from .._core.suggest import Suggester
from .rows import NUMBER, Row, field_mark, is_total, sample_rows, texts_of, unquote
from .source import Text, decode, read_bytes, split_lines

UNNAMED = re.compile(r"|Unnamed: \d+|__index_level_\d+__")  # a row index, as pandas and R write it


@dataclass(frozen=True)
class FeatureTable:
    path: str
    columns: dict[str, Any]  # pyarrow arrays

    def find(self, title: str) -> str | None:
        """The column of that title, in another letter case if need be."""
        if title in self.columns:
            return title
        found = [other for other in self.columns if fold(other) == fold(title)]
        return found[0] if len(found) == 1 else None

    def column(self, title: str, remedy: str) -> Any:
        if (found := self.find(title)) is None:
            near = Suggester(self.columns)(title) or f", only {show_some(list(self.columns))}"
            raise ValueError(f"{self.path} has no column {title!r}{near}: {remedy}")
        return self.columns[found].combine_chunks()

    def numbers(self, title: str) -> np.ndarray:
        """[rows, 1], or a feature for each place in a column of equally long lists."""
        column = self.column(title, "the model was trained on it")
        rows, where = len(column), f"{self.path}: the column {title!r}"
        if column.null_count:
            raise ValueError(f"{where} has no value in row {column.is_null().index(True)}")
        if hasattr(column, "value_lengths"):
            if len(lengths := column.value_lengths().unique()) > 1:
                raise ValueError(f"{where} has lists of several lengths: {show_some(lengths.to_pylist())}")
            column = column.flatten()
        if not str(column.type).startswith(("int", "uint", "bool", "half", "float", "double", "decimal")):
            cells = list(map(str, column.to_pylist()))
            odd = next((cell for cell in cells if not NUMBER.fullmatch(cell.strip())), cells[0])
            raise ValueError(
                f"{where} holds {show(odd)}, which is no number: if it is no feature, name it with "
                "--label-column, --id-column or --ignore-columns"
            )
        return column.cast("float32", safe=False).to_numpy(zero_copy_only=False).reshape(rows, -1)


def read_table(path: str, texts: list[str], encoding: str | None = None) -> FeatureTable:
    """The columns titled as in `texts` stay text, so that 007 stays 007."""
    try:
        import pyarrow as pa
        import pyarrow.parquet
    except ImportError:
        raise ValueError(f"{path}: a table needs the 'tables' extra: pip install pyarrow") from None
    try:
        data = read_bytes(path, is_limited=False)
        if data.startswith(b"PAR1"):
            table = pyarrow.parquet.ParquetFile(pa.BufferReader(data)).read()
        else:
            table = _read_delimited(decode(data, encoding), set(map(fold, texts)))
    except (pa.ArrowException, ValueError) as error:
        cause = str(error)[:300].replace("encoding=", "--table-encoding ")
        raise ValueError(f"{path} cannot be read as a table: {cause}") from None
    if not len(table):
        raise ValueError(f"{path} has no rows")
    columns = {}
    for place, (title, column) in enumerate(zip(map(str.strip, table.column_names), table.columns)):
        if title in columns:
            raise ValueError(f"{path} has several columns named {title!r}: it needs a header of unique names")
        if title in texts or not UNNAMED.fullmatch(title):
            columns[title] = column
        elif place and not title and column.null_count < len(column):
            raise ValueError(f"{path}: column {place + 1} has values, but no title in the header")
    return FeatureTable(path, columns)


def _read_delimited(text: Text, texts: set[str]) -> Any:
    """The first rows give the layout, as for a taxonomy. pyarrow then takes the millions of numbers."""
    import pyarrow as pa
    import pyarrow.csv

    delimiter = field_mark(text.sample)
    line, header = _header(text, delimiter, texts)
    body = "".join(text.text.split("\n", line)[line:])
    body = re.sub(r"\n[ \t,;]+(?=\n)", "\n", f"\n{body}\n").rstrip("\n")  # without blank rows
    rest, _, last = body.rpartition("\n")
    row = next(iter(sample_rows([last], delimiter)), ())
    if is_total(row) and not re.search(rf"\b{texts_of(row)[0]}(?!\w)", rest):  # a class may be named "sum"
        warnings.warn(f"the last row, {show(last)}, holds totals and is left out", stacklevel=2)
        body = rest
    return pyarrow.csv.read_csv(
        pa.BufferReader(f"{body}\n".encode()),
        pyarrow.csv.ReadOptions(block_size=2**24, column_names=header),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            column_types={title: pa.string() for title in header if fold(title) in texts},
            decimal_point="," if delimiter != "," and _has_decimal_commas(text.sample, delimiter) else ".",
        ),
    )


def _header(text: Text, delimiter: str, titles: set[str]) -> tuple[int, Row]:
    """The first wide row with one of `titles`, or else the first full row, and the number of its line."""
    lines = enumerate(islice(split_lines(text.text), 50), 1)
    head = [(number, row) for number, line in lines for row in sample_rows([line.rstrip("\n")], delimiter)]
    most = max((sum(map(bool, row)) for _, row in head), default=0)
    titled = [(line, row) for line, row in head if 2 * len(row) > most and titles & set(map(fold, row))]
    full = [(line, row) for line, row in head if sum(map(bool, row)) >= most - 1]
    line, header = (titled or full or [(0, ())])[0]
    numbers = list(filter(NUMBER.fullmatch, header))
    if not line or (2 * len(numbers) > most and not all(map(str.isdigit, numbers))):
        raise ValueError("it starts with a row of numbers, but needs a header that names the columns")
    return line, header


def _has_decimal_commas(lines: list[str], delimiter: str) -> bool:
    numbers = "".join(cell for row in sample_rows(lines, delimiter) for cell in row if NUMBER.fullmatch(cell))
    return numbers.count(",") > numbers.count(".")


def read_names(path: str, title: str | None = None, encoding: str | None = None) -> list[str]:
    """A table's column of that title, or else one name a line."""
    data = read_bytes(path, is_limited=False)
    lines = [] if data.startswith(b"PAR1") else decode(data, encoding).text.strip().split("\n")
    cells = {fold(cell.strip(' "')) for line in lines[:1] for cell in re.split("[,\t;]", line)}
    if title is None or (lines and fold(title) not in cells):
        return [as_text(unquote(line)) for line in lines]
    column = read_table(path, [title], encoding).column(title, "name the labels' column with --label-column")
    return list(map(as_text, column.to_pylist()))
