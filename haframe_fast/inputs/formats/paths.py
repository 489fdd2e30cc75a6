"""A path for each row: in one cell, as ``A > B > C`` or ``k__A; p__B``, or with a column for each rank."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .. import limits, words
from ..forest import Forest
from ..reading import Reading
from ..table import Table
from .columns import ids_first, take_ids, take_labels, take_ranks

BLANK_RANK = re.compile(r"(?:[A-Za-z]{1,2}|D_\d+)?__")
PREFIXES = {f"{rank[0]}__": rank for rank in ("domain", *words.MAIN_RANKS) if rank != "tribe"}


def read(table: Table, reading: Reading) -> Forest:
    """A name lies below its path, unless the path ends on it. With no column of paths, a row is one."""
    column, name = table.role(reading, "path"), table.role(reading, "name")
    if column is None:
        return _forest(lambda: zip(*map(table.names, table.used)), reading)[0]
    rows: Sequence[Any] = list(zip(table.names(column), table.names(name))) if name else table.names(column)
    distinct, separator = dict.fromkeys(rows), reading.separator or reading.delimiter or ">"

    def names(row: tuple[str, str]) -> list[str]:
        path = split(row[0], separator)
        return path if path[-1] == row[1] else [*path, row[1]]

    forest, ends = _forest(lambda: (names(r) if name else split(r, separator) for r in distinct), reading)
    if others := ids_first([other for other in table.used if other is not column]):
        take_ids(forest, table, reading, others, list(map(dict(zip(distinct, ends)).__getitem__, rows)))
    return forest


def read_ranks(table: Table, reading: Reading) -> Forest:
    ranks = [table.find(key) for key in reading.ranks]
    columns, titles = list(map(table.names, ranks)), [rank.title or str(rank.number) for rank in ranks]
    forest, ends = _forest(lambda: zip(*columns), reading, titles if table.has_header else ())
    take_ids(
        forest, table, reading, ids_first([column for column in table.used if column not in ranks]), ends
    )
    take_labels(forest, columns[-1], ends, titles[-1])
    return forest


def _forest(
    paths: Callable[[], Iterable[Sequence[str]]], reading: Reading, ranks: Sequence[str] = ()
) -> tuple[Forest, list[int]]:
    """The forest of `paths()` and the node of each, without the names that stand for a missing rank."""
    forest, ends = Forest.from_paths(paths(), ranks)
    names = list(map(str, forest.names))
    blank = {*(reading.missing or ()), *(n for n in names if n[-2:] == "__" and BLANK_RANK.fullmatch(n))}
    if not blank.isdisjoint(names):
        forest, ends = Forest.from_paths((["" if n in blank else n for n in path] for path in paths()), ranks)
    if not ranks and all(name[:3] in PREFIXES or name in blank for name in names[:100]):
        take_ranks(forest, [PREFIXES.get(str(n)[:3], "") for n in forest.names], range(len(forest.names)))
    return forest, ends


def split(path: str, separator: str) -> list[str]:
    """The names on a path, with an empty one for each blank rank."""
    if '"' in path:
        mark = re.escape(separator)
        fields = re.findall(rf'(?:^|{mark})(?:\s*"((?:[^"]|"")*)"\s*(?={mark}|$)|(.*?)(?={mark}|$))', path)
        parts = [quoted.replace('""', '"').strip() or bare.strip() for quoted, bare in fields]
    else:
        # Where spaces set the separator off, one without them is part of a name, as in "Size >5".
        mark = f" {separator} " if separator in ">/" and f" {separator} " in path else separator
        parts = [part.strip() for part in f"{path} ".split(mark)]
    if "__" in path:
        parts = ["" if part[-2:] == "__" and BLANK_RANK.fullmatch(part) else part for part in parts]
    limits.check_nesting(len(parts))
    return parts[1:] if len(parts) > 1 and not parts[0] and path.lstrip().startswith(separator) else parts
