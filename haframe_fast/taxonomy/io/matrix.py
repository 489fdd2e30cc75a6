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
    """Whether rows of numbers start with the names of a row above, or have zeros down a diagonal."""
    cells = rows.cells
    for index, header in enumerate(cells[:10]):
        body = cells[index + 1 : index + 1000]
        numbers = [_is_number(cell) for row in body[:10] for cell in row[1:] if cell]
        if (
            len(body) > 1
            and sum(numbers) > len(numbers) / 2
            and len(header) - 1 <= 2 * len(cells) <= 4 * len(header) + 20
        ):
            names = {row[0] for row in body}
            is_named = len(names) == len(body) and 2 * len(names.intersection(header)) > len(names) + 1
            if is_named and not all(map(_is_number, header)):
                return True
    width = len(cells[-1]) if cells else 0
    return any(
        _has_diagonal(cells, count) and len(cells) <= count + (10 if count > 2 else 1)
        for count in (width - 1, width)
    )


def read_matrix(rows: Rows, reading: Reading) -> Matrix:
    """Blank cells take their mirror image, so one triangle is enough."""
    if not rows.cells:
        raise TaxonomyError("the file has no rows of data")
    last = rows.cells[-1]
    has_names = not _is_number(last[0]) or (
        _has_diagonal(rows.cells, len(last) - 1) and _repeats_names(rows.cells)
    )
    count = len(last) - has_names
    if not 2 <= count <= len(rows.cells) - (not rows.cells[0][0]):
        raise TaxonomyError(
            f"expected a square distance matrix, but the last of {len(rows.cells)} rows has {count} distances"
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
        if index >= len(cells) or not cells[index]:
            values[index, index] = 0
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


def _has_diagonal(cells: list[Row], count: int) -> bool:
    """Whether the last `count` rows and columns have one number, 0 for distances, down their diagonal."""
    if not 2 <= count <= len(cells) or not all(_is_number(cell) for cell in cells[-1][-count:] if cell):
        return False
    start = len(cells[-1]) - count
    diagonal = ["".join(row[start + i : start + i + 1]) for i, row in enumerate(cells[-count:])]
    values = {_number(cell) if _is_number(cell) else None for cell in diagonal}
    return values == {0} or (values == {1} and count > 2)


def _repeats_names(cells: list[Row]) -> bool:
    """For names that are numbers: a header then lists the first cell of each row."""
    count = len(cells[-1]) - 1
    if len(cells) <= count or _has_diagonal(cells, count + 1):
        return False
    return sorted(cells[-count - 1][-count:]) == sorted(row[0] for row in cells[-count:])


def _is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell))


def _number(cell: str) -> float:
    return float(cell.replace(",", "."))
