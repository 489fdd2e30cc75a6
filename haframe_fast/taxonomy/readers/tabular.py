"""Which kind of table a table is."""

from __future__ import annotations

from itertools import combinations

from ...errors import TaxonomyError
from ..forest import Forest
from ..names import show
from . import saved
from .edges import chaining, read_edges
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
        if column is None and not table.has_header:
            reading.ranks = table.header
        return read_ranks(table, reading) if column is None else read_path_column(table, column, reading)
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
        is_text = not any(map(table.is_integer, ranks))
        if len(ranks) == 2 and is_text and chaining(*(table.columns[i] for i in ranks)) >= 0.5:
            raise TaxonomyError(
                f"{table.listing()}, which read like ranks, but many names stand in both: "
                'pass format="edges" if those are the same nodes, or format="ranks" if not'
            )
        return read_ranks(table, reading)

    count = len(table.header)
    columns = [0, 1] if count == 2 else content_columns(table)
    links = [
        pair
        for pair in combinations(range(min(count, MOST_COLUMNS)), 2)
        if chaining(*(table.columns[i] for i in pair)) >= (0.5 if count > 2 else 1e-9)
        and (not table.has_header or set(pair) <= set(columns) or all(map(table.is_integer, pair)))
    ]
    if not links and (column := path_column(table, reading)) is not None:
        return read_path_column(table, column, reading)
    is_ragged = not all(table.columns[-1])
    if count == 2 and (links or not (table.has_header or is_ragged)):
        return read_edges(table, columns, reading)
    if links and (links == [tuple(columns)] or (is_ragged and not table.has_header and links[0] == (0, 1))):
        return read_edges(table, links[0], reading)
    if links:
        first, second = (show(table.header[i]) for i in links[0])
        raise TaxonomyError(
            f"columns {first} and {second} share many values, as ids and parents do: name them id and "
            f"parent_id in a header, or pass ranks= if the table has rank columns; {table.listing()}"
        )
    return read_ranks(table, reading)
