"""A path for each row: in one cell, as ``A > B > C`` or ``k__A; p__B``, or with a column for each rank."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from .. import limits, words
from ..forest import Forest
from ..reading import Reading
from ..table import Table
from .columns import ids_first, take_ids, take_labels, take_ranks

PREFIXES = {f"{rank[0]}__": rank for rank in ("domain", *words.MAIN_RANKS) if rank != "tribe"}


def read(table: Table, reading: Reading) -> Forest:
    """A name lies below its path, unless the path ends on it. With no column of paths, a row is one."""
    column, name = table.role(reading, "path"), table.role(reading, "name")
    if column is None:
        return _forest(zip(*map(table.names, table.used)), reading)[0]
    rows: Sequence[Any] = list(zip(table.names(column), table.names(name))) if name else table.names(column)
    distinct, separator = dict.fromkeys(rows), reading.separator or reading.delimiter or ">"

    def names(row: tuple[str, str]) -> list[str]:
        path = split(row[0], separator)
        return path if path[-1] == row[1] else [*path, row[1]]

    forest, ends = _forest((names(row) if name else split(row, separator) for row in distinct), reading)
    if others := ids_first(table, [column]):
        take_ids(forest, table, reading, others, list(map(dict(zip(distinct, ends)).__getitem__, rows)))
    return forest


def read_ranks(table: Table, reading: Reading) -> Forest:
    ranks = [table.find(key) for key in reading.ranks]
    columns, titles = list(map(table.names, ranks)), [rank.title or str(rank.number) for rank in ranks]
    forest, ends = _forest(zip(*columns), reading, titles if table.has_header else ())
    take_ids(forest, table, reading, ids_first(table, ranks), ends)
    take_labels(forest, columns[-1], ends, titles[-1])
    return forest


def _forest(paths: Iterable[Any], reading: Reading, ranks: Sequence[str] = ()) -> tuple[Forest, list[int]]:
    """Where no titles name the ranks, prefixes such as ``g__`` may."""
    forest, ends = Forest.from_paths(paths, ranks, reading.missing or ())
    if not ranks and all(str(name)[:3] in PREFIXES for name in forest.names[:100]):
        take_ranks(forest, [PREFIXES.get(str(n)[:3], "") for n in forest.names], range(len(forest.names)))
    return forest, ends


def split(path: str, separator: str) -> list[str]:
    """Where spaces set the separator off, one without them is part of a name, as in "Size >5"."""
    mark = f" {separator} " if separator in ">/" and f" {separator} " in path else separator
    if '"' in path:
        end = rf"(?={re.escape(mark)}|$)"
        fields = re.findall(rf'(?:^|{re.escape(mark)})(?:\s*"((?:[^"]|"")*)"\s*{end}|(.*?){end})', f"{path} ")
        parts = [quoted.replace('""', '"').strip() or bare.strip() for quoted, bare in fields]
    else:
        parts = [part.strip() for part in f"{path} ".split(mark)]
    limits.check_nesting(len(parts))
    return parts[1:] if len(parts) > 1 and not parts[0] and path.lstrip().startswith(separator) else parts
