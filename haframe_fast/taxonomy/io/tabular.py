"""Which kind of table a table is."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

from ...errors import TaxonomyError
from .. import limits
from ..forest import Forest
from ..names import show
from . import saved
from .edges import Pairs, read_edges
from .parent_ids import parent_columns, read_parent_table
from .paths import path_column, read_path_column
from .rank_order import MOST_COLUMNS, content_columns, named_ranks
from .ranks import read_ranks
from .reading import EDGE_FORMATS, Reading
from .table import Table

TABLE_FORMATS = (None, *EDGE_FORMATS, "paths", "ranks", "parents")


def read_table(table: Table, reading: Reading) -> Forest:
    asked = reading.format
    if asked not in TABLE_FORMATS:
        raise TaxonomyError(f'format="{asked}" does not fit a table; {table.listing()}')
    if reading.ranks or asked == "ranks":
        return read_ranks(table, reading)
    if asked == "paths":
        column = path_column(table, reading)
        return read_ranks(table, reading) if column is None else read_path_column(table, column, reading)
    if len(table.header) > limits.MAX_COLUMNS:
        raise TaxonomyError(
            f"the table has more columns than the limit of {limits.MAX_COLUMNS:,}: "
            'pass ranks=, or format="paths" if each row is a path'
        )
    if asked in (None, "parents") and saved.is_saved_table(table):
        return saved.read_saved_table(table, reading)
    if len(table.header) == 1 and (asked or path_column(table, reading) is None):
        raise TaxonomyError(
            f"only one column has values, such as {show(table.columns[0][0])}, so there is no hierarchy: "
            'pass format="paths" for a flat list of classes'
        )
    if asked == "parents" or (asked in (None, "edges") and parent_columns(table)):
        return read_parent_table(table, reading)
    if asked:
        columns = content_columns(table)
        return read_edges(table, columns if len(columns) == 2 and table.has_header else (0, 1), reading)
    return _read_by_content(table, reading)


def _read_by_content(table: Table, reading: Reading) -> Forest:
    if ranks := named_ranks(table):
        if (
            len(ranks) == 2
            and not any(map(table.is_integer, ranks))
            and _pairs(table, ranks).chaining() >= 0.5
        ):
            raise TaxonomyError(
                f"{table.listing()}, which read like ranks, but many names stand in both: "
                'pass format="edges" if those are the same nodes, or format="ranks" if not'
            )
        return read_ranks(table, reading)

    if len(table.header) == 2:
        pairs = _pairs(table, (0, 1))
        if pairs.chaining() > 0:
            return read_edges(table, (0, 1), reading, pairs)
        if not table.has_header and path_column(table, reading) is None:
            return read_edges(table, (0, 1), reading, pairs)
    elif links := _linked_columns(table):
        is_alone = links == [tuple(content_columns(table))]
        if is_alone or (not (table.has_header or all(table.columns[-1])) and links[0] == (0, 1)):
            return read_edges(table, links[0], reading)
        first, second = (show(table.header[i]) for i in links[0])
        raise TaxonomyError(
            f"columns {first} and {second} share many values, as nodes and their parents do: name them id "
            'and parent_id in a header, pass format="edges" for the first two columns, or pass ranks= for '
            f"rank columns; {table.listing()}"
        )
    column = path_column(table, reading)
    return read_ranks(table, reading) if column is None else read_path_column(table, column, reading)


def _linked_columns(table: Table) -> list[tuple[int, int]]:
    content = set(content_columns(table))
    values = [set(column) for column in table.columns[:MOST_COLUMNS]]
    return [
        (a, b)
        for a, b in combinations(range(len(values)), 2)
        if not values[a].isdisjoint(values[b])
        and (not table.has_header or {a, b} <= content or (table.is_integer(a) and table.is_integer(b)))
        and _pairs(table, (a, b)).chaining() >= 0.5
    ]


def _pairs(table: Table, columns: Sequence[int]) -> Pairs:
    return Pairs(table, table.columns[columns[0]], table.columns[columns[1]])
