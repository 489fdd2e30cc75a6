"""Distance matrices, as ``.npy`` or as rows of text with or without names."""

from __future__ import annotations

import io
import warnings
from tokenize import TokenError
from typing import Any

import numpy as np

from ...errors import TaxonomyError
from ..forest import Matrix
from ..names import show, show_some
from ..tree import Name
from ..ultrametric import as_square
from .delimited import Row, Rows
from .reading import Reading
from .table import NUMBER, check_cells

NPY = b"\x93NUMPY"


def load_npy(data: bytes) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the syntax of a damaged header
            return np.load(io.BytesIO(data), allow_pickle=False)
    except (ValueError, TypeError, EOFError, SyntaxError, TokenError, MemoryError, OverflowError) as error:
        raise TaxonomyError(f"cannot load the .npy array: {error}") from None


def read_npy(data: bytes, reading: Reading) -> Matrix:
    values = load_npy(data)
    if values.dtype.kind not in "iuf":
        raise TaxonomyError(f"expected a distance matrix of real numbers, got an array of {values.dtype}")
    reading.found = "distances"
    return Matrix(as_square(values))


def is_matrix(rows: Rows) -> bool:
    """Whether the last rows have names that a row above repeats, or zeros down a diagonal."""
    cells = rows.cells
    if len(cells) < 2 or not all(_is_number(cell) for cell in cells[-1][1:] if cell):
        return False
    width = len(cells[-1])
    for count in (width - 1, width):
        body = cells[-count:]
        if 2 <= count <= len(cells) <= count + 10:
            diagonal = [row[i + width - count : i + width - count + 1] for i, row in enumerate(body)]
            if all(cell and _is_number(cell[0]) and _number(cell[0]) == 0 for cell in diagonal):
                return count > 2 or len(cells) <= 3
            if (
                count < width
                and len(cells) > count
                and set(cells[-count - 1][-count:]) == {r[0] for r in body}
            ):
                return True
    return False


def read_matrix(rows: Rows, reading: Reading) -> Matrix:
    """Blank cells take their mirror image, so one triangle is enough."""
    if not rows.cells:
        raise TaxonomyError("the file has no rows of data")
    last = rows.cells[-1]
    has_names = not _is_number(last[0]) or (len(rows.cells) >= len(last) > 2 and _repeats_names(rows.cells))
    count = len(last) - has_names
    if not 2 <= count <= len(rows.cells):
        raise TaxonomyError(
            f"expected a square distance matrix, got {len(rows.cells)} rows of {count} numbers"
        )
    check_cells(count * count, sum(map(len, rows.cells)))
    body, lines = rows.cells[-count:], rows.lines[-count:]
    values = np.full((count, count), np.nan)
    for index, (row, line) in enumerate(zip(body, lines)):
        cells = row[has_names:]
        if len(cells) > count:
            raise TaxonomyError(f"line {line} has {len(cells)} distances, and the last line has {count}")
        try:
            values[index, : len(cells)] = [_number(cell) if cell else np.nan for cell in cells]
        except ValueError:
            wrong = next(cell for cell in cells if cell and not _is_number(cell))
            raise TaxonomyError(f"line {line} has {show(wrong)} where a distance should be") from None
    values = np.where(np.isnan(values), values.T, values)

    before = rows.cells[:-count]
    header = before[-1][-count:] if before and len(before[-1]) >= count else None
    if not has_names and (len(before) > 1 and header and all(map(_is_number, header))):
        raise TaxonomyError(
            f"expected a square distance matrix, got {len(rows.cells)} rows of {count} numbers"
        )
    names = [row[0] for row in body] if has_names else header
    if has_names and header and names is not None:
        if set(header) != set(names) or len(set(names)) < count:
            odd = sorted(set(header) ^ set(names)) or [name for name in names if names.count(name) > 1][:1]
            raise TaxonomyError(
                f"the rows and the columns must have the same names, once each: {show_some(odd)}"
            )
        place = {name: column for column, name in enumerate(header)}
        values = values[:, [place[name] for name in names]]
    reading.found = "distances"
    named: list[Name] | None = None if names is None else list(names)
    return Matrix(values, named)


def _repeats_names(cells: list[Row]) -> bool:
    """For names that are numbers: the header then lists the first cell of each row."""
    count = len(cells[-1]) - 1
    return sorted(cells[-count - 1][-count:]) == sorted(row[0] for row in cells[-count:])


def _is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell))


def _number(cell: str) -> float:
    return float(cell.replace(",", "."))
