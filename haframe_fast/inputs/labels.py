"""A column of labels, whatever holds it, as the distinct labels and each row's place among them."""

import re
from typing import Any, NamedTuple

import numpy as np

from .._core.names import PATH_JOINER, Name, as_name, as_text, is_blank, is_index
from .forest import BLANK_RANK, Ints

WHOLE_FLOAT = re.compile(r"\d{1,15}\.0+|\d\.\d{18}e\+0\d")  # as pandas and numpy.savetxt write integers


class Labels(NamedTuple):
    source: str  # for messages
    names: list[Any]  # distinct and sorted: names, or paths as tuples
    places: Ints  # [rows], into `names`
    classes: list[Name] | None = None  # the order that the source states, in which integers are positions

    @property
    def are_numbers(self) -> bool:
        return all(type(name) is int or (type(name) is str and is_index(name)) for name in self.names)

    def paths(self) -> list[tuple[str, ...]]:
        rows = (name if type(name) is tuple else str(name).split(PATH_JOINER) for name in self.names)
        return list(map(_path, rows))


def as_labels(column: Any, source: str = "y", classes: list[Name] | None = None) -> Labels:
    """From names, integers, paths of any lengths, or a column for each rank."""
    column = column.to_numpy() if hasattr(column, "to_numpy") else column
    rows = column.tolist() if hasattr(column, "tolist") else list(column)
    if {list, tuple, np.ndarray}.intersection(map(type, rows)):
        rows = [list(row) if isinstance(row, list | tuple | np.ndarray) else [row] for row in rows]
        is_column = all(len(row) == 1 for row in rows)
        rows = [row[0] for row in rows] if is_column else _paths(rows, source)
    distinct = set(rows)
    if any(name == () or is_blank(name) for name in distinct):
        row = next(row for row, name in enumerate(rows) if name == () or is_blank(name))
        raise ValueError(f"row {row} of {source} is blank or NaN, where a label should be")
    plain = {name: _plain(name, source) for name in distinct}
    are_floats = all(type(name) is str and WHOLE_FLOAT.fullmatch(name) for name in distinct)
    if are_floats and all(float(name).is_integer() for name in distinct):
        plain = {name: str(int(float(name))) for name in distinct}
    names = sorted(set(plain.values()), key=lambda name: (type(name) is str, name))
    index = {name: place for place, name in enumerate(names)}
    return Labels(source, names, np.array([index[plain[row]] for row in rows], np.int64), classes)


def _path(row: Any) -> tuple[str, ...]:
    return tuple(name for name in map(as_text, row) if name and not BLANK_RANK.fullmatch(name))


def _paths(rows: list[list[Any]], source: str) -> list[tuple[str, ...]]:
    paths = list(map(_path, rows))
    if {name for path in paths for name in path} <= {"0", "1", "False", "True", "-1"}:
        raise ValueError(
            f"{source} is a matrix of 0 and 1, but a row has one class or one path: give the class's name, "
            "or its position with argmax(1) where a row has a single 1"
        )
    return paths


def _plain(name: Any, source: str) -> Any:
    if isinstance(name, tuple | bool):
        return name if type(name) is tuple else str(name)
    try:
        return as_name(name)
    except ValueError:
        raise ValueError(f"{source}: expected integers or names as labels, got {name!r}") from None
