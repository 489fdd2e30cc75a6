"""Which column of a table holds paths, and whether another names classes below them."""

from collections import Counter
from itertools import pairwise

from ..._core.names import show
from .. import words
from ..formats.paths import split
from ..reading import Reading
from ..table import Column, Table
from . import codes, parents, ranks
from .roles import MOST, stated
from .separators import branches, likeliest_separator, strong_separator


def propose(table: Table, given: Reading) -> list[Reading]:
    found = [c for c in table.used[:MOST] if _holds_paths(c, table) and not codes.are_codes(c)]
    columns = stated(table, given, "path", found)
    if not columns and given.format and (not table.has_header or len(table.used) == 1):
        return [given]  # each row is a path
    titled = [column for column in columns if words.has(column.title, words.PATHS)]
    return [reading for column in titled or columns for reading in _readings(table, column, given)]


def _readings(table: Table, column: Column, given: Reading) -> list[Reading]:
    given = given.but(separator=given.separator or likeliest_separator(column.sample))
    names, doubt = [], ""
    for other in [] if given.columns else ranks.likely(table):
        if 2 * sum(map(str.__contains__, column.cells, other.cells)) > len(table):
            continue  # it repeats a name on the path
        splits = ranks.nesting(column.codes, other.codes) < 1
        if splits and words.is_name(other.title):  # names that share a path are its classes
            return [given.settle("paths", path=column, name=other)]
        if words.joined(other.title) == "name" or (splits and other.number > 1 and not other.is_coded):
            names.append(other)
        elif ranks.is_level(other) and len(other.values) < len(column.values):
            doubt = f"column {show(other.key)} could be a rank too"
    return [given.settle("paths", doubt, path=column, name=name) for name in [None, *names]]


def _holds_paths(column: Column, table: Table) -> bool:
    is_titled = words.has(column.title, words.PATHS) or len(table.used) == 1
    if words.is_remark(column.title) or (column.is_id and not is_titled):
        return False
    if strong_separator(column.sample) and (is_titled or not column.is_list):
        return True
    separator = likeliest_separator(column.sample)
    if column.is_foreign or not branches(column.sample, separator):
        return False
    # A lineage keeps each name under one parent, as tags do not. Ids such as /m/0bl9f have one parent in all.
    paths = (filter(None, split(value, separator)) for value in column.sample)
    pairs = {pair for path in paths for pair in pairwise(["", *path])}
    counts = Counter(name for _, name in pairs)
    is_tree = sum(count == 1 and not name.isdigit() for name, count in counts.items()) >= 0.8 * len(counts)
    if is_titled or not is_tree or len({parent for parent, _ in pairs}) < 3 or ranks.titled(table):
        return is_titled
    others = (c for c in table.used[:MOST] if c is not column and not set(c.sample).isdisjoint(column.sample))
    return not any(parents.chaining(table, column, other) >= 0.5 for other in others)
