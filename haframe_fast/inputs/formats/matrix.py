"""Distance matrices, as ``.npy`` or as rows of text with or without names."""

import io
import warnings
from collections import Counter
from collections.abc import Sequence
from tokenize import TokenError
from typing import Any

import numpy as np

from ..._core.files import unescape_cell
from ..._core.names import show, show_some
from ...errors import TaxonomyError
from .. import limits
from ..forest import Floats, Matrix
from ..reading import Reading
from ..rows import NUMBER, Row, Rows, trim
from .saved import ESCAPED

NPY, _is_number = b"\x93NUMPY", NUMBER.fullmatch


def load_npy(data: bytes) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the syntax of a damaged header
            return np.load(io.BytesIO(data), allow_pickle=False)
    except (ValueError, TypeError, EOFError, SyntaxError, TokenError, MemoryError, OverflowError) as error:
        raise TaxonomyError(f"cannot load the .npy array: {error}") from None


def is_matrix(rows: Rows) -> bool:
    """Whether rows of numbers start with the names of a row above, or have zeros down a diagonal."""
    if len(rows.cells) > 2 * max(map(len, rows.cells[:10] + rows.cells[-1:])) + 10:
        return False
    cells = [trim(row) for row in rows.cells]
    for index, header in enumerate(cells[:10]):
        body = cells[index + 1 : index + 1000]
        numbers = [bool(_is_number(cell)) for row in body[:10] for cell in row[1:] if cell]
        names = {row[0] for row in body}
        is_square = len(body) > 1 and len(header) - 1 <= 2 * len(cells) <= 4 * len(header) + 20
        is_named = len(names) == len(body) and 2 * len(names.intersection(header)) > len(names) + 1
        if is_square and is_named and sum(numbers) > len(numbers) / 2 and not all(map(_is_number, header)):
            return True
    counts = len(cells[-1]) - 1, len(cells[-1])
    return any(_has_diagonal(cells, n) and len(cells) <= n + (10 if n > 2 else 1) for n in counts)


def read(rows: Rows | bytes, reading: Reading) -> Matrix:
    if isinstance(rows, bytes):
        if (array := load_npy(rows)).dtype.kind not in "iuf" or array.ndim != 2:
            raise TaxonomyError(f"expected a square matrix of real numbers, got {array.dtype} {array.shape}")
        return Matrix(array)
    table = [trim(row) for row in rows.cells]
    count = len(table[-1]) - 1  # names that are numbers show by a header that lists each row's first cell
    is_listed = len(table) > count and _has_diagonal(table, count) and not _has_diagonal(table, count + 1)
    is_listed = is_listed and sorted(table[-count - 1][-count:]) == sorted(row[0] for row in table[-count:])
    has_names = is_listed or not _is_number(table[-1][0])
    count += 0 if has_names else 1
    before, body, lines = table[:-count], table[-count:], rows.lines[-count:]
    header = before[-1][-count:] if before and len(before[-1]) >= count else None
    is_tall = not has_names and len(before) > 1 and header and all(map(_is_number, header))
    most = len(table) if table[0][0] else len(table) - 1
    if is_tall or not 2 <= count <= most:
        raise TaxonomyError(f"expected a square distance matrix, got {len(table)} rows of {count} distances")
    limits.check_cells(count * count, sum(map(len, table)))
    values = _values([row[1:] if has_names else row for row in body], lines)
    names = [row[0] for row in body] if has_names else header
    if has_names and header and names is not None:
        if set(header) != set(names) or len(set(names)) < count:
            odd = sorted(set(header) ^ set(names)) or [Counter(names).most_common(1)[0][0]]
            raise TaxonomyError(f"rows and columns must have the same names, once each: {show_some(odd)}")
        place = {name: column for column, name in enumerate(header)}
        values = values[:, [place[name] for name in names]]
    is_escaped = bool(before) and before[-1][0] == ESCAPED and has_names
    return Matrix(values, None if names is None else [unescape_cell(n) if is_escaped else n for n in names])


def _values(rows: list[Row], lines: Sequence[int]) -> Floats:
    """Blank cells take their mirror image, so one triangle is enough."""
    values = np.full((len(rows), len(rows)), np.nan)
    for index, (cells, line) in enumerate(zip(rows, lines)):
        if len(cells) > len(rows):
            raise TaxonomyError(f"line {line} has {len(cells)} distances, and the last line has {len(rows)}")
        try:
            values[index, : len(cells)] = [_number(cell) if cell else np.nan for cell in cells]
        except ValueError:
            wrong = next(cell for cell in cells if cell and not _is_number(cell))
            raise TaxonomyError(f"line {line} has {show(wrong)} where a distance should be") from None
        if index >= len(cells) or not cells[index]:
            values[index, index] = 0
    return np.where(np.isnan(values), values.T, values)


def _has_diagonal(cells: list[Row], count: int) -> bool:
    """Whether the last `count` rows and columns have one number, 0 for distances, down their diagonal."""
    if not 2 <= count <= len(cells) or not all(_is_number(cell) for cell in cells[-1][-count:] if cell):
        return False
    start = len(cells[-1]) - count
    diagonal = ["".join(row[start + i : start + i + 1]) for i, row in enumerate(cells[-count:])]
    values = {_number(cell) if _is_number(cell) else None for cell in diagonal}
    return values == {0} or (values == {1} and count > 2)


def _number(cell: str) -> float:
    return float(cell.replace(",", "."))
