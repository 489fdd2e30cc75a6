"""Tables with one column for each rank."""

from __future__ import annotations

from ...errors import TaxonomyError
from ..forest import Forest
from ..names import show, show_some
from .ids import add_id_columns, take_labels
from .paths import doubt_siblings
from .rank_order import RankOrder
from .reading import Reading
from .table import Table


def read_ranks(table: Table, reading: Reading) -> Forest:
    if reading.ranks:
        ranks = [table.find(name) for name in reading.ranks]
    elif reading.format == "paths" and not table.has_header:
        ranks = list(range(len(table.header)))
    else:
        ranks = RankOrder(table, reading).find()
    _check_merged_cells(table, ranks, reading)
    named = [table.header[column] for column in ranks] if table.has_header else []
    forest, ends = Forest.from_paths(zip(*(table.names(column) for column in ranks)), named)
    others = sorted(set(range(len(table.header))).difference(ranks))
    reading.found = "ranks"
    reading.notes.append(f"ranks: {show_some([table.header[column] for column in ranks], 40)}")
    if others:
        reading.notes.append(f"not ranks: {show_some([table.header[column] for column in others], 20)}")
    if -1 in ends:
        reading.doubt_labels(
            f"{ends.count(-1):,} rows have no rank, the first on {table.where(ends.index(-1))}"
        )
    add_id_columns(forest, table, others, ends, reading)
    take_labels(forest, table.columns[ranks[-1]], ends, table.header[ranks[-1]], reading)
    doubt_siblings(forest, reading)
    return forest


def _check_merged_cells(table: Table, ranks: list[int], reading: Reading) -> None:
    """A sheet may name each group once and leave the cells below it blank, to mean "the same"."""
    top = table.columns[ranks[0]]
    filled = [value for value in top if value]
    if len(set(filled)) < len(filled):
        if len(filled) < len(top) and len(ranks) > 1:
            second = table.columns[ranks[1]]
            placed = {name for above, name in zip(top, second) if above and name}
            for row in [row for row, name in enumerate(second) if not top[row] and name in placed][:1]:
                reading.doubts.append(
                    f"{table.where(row)} has no rank above {show(second[row])}, as other rows do, "
                    "so that name is two nodes"
                )
        return
    for row, value in enumerate(top):
        if not value and any(table.columns[column][row] for column in ranks[1:]):
            problem = (
                f"{table.where(row)} has no top rank, and no top rank is named twice, as merged cells leave "
                "a sheet: write every rank on every row"
            )
            if not reading.ranks:
                raise TaxonomyError(f"{problem}, or pass ranks= if the blanks mean unknown")
            reading.doubts.append(problem)
            return
