"""What the detectors of tables share."""

import contextlib

from ...errors import TaxonomyError
from .. import words
from ..reading import Reading
from ..table import Column, Table
from . import ranks

MOST = 40  # columns that are tried for a role


def stated(table: Table, given: Reading, role: str, others: list[Column]) -> list[Column]:
    """The column that the user gave for a role, or else those to try."""
    return [table.find(given.columns[role])] if role in given.columns else others[:MOST]


def name_column(table: Table, given: Reading, *taken: Column, is_titled: bool = False) -> Column | None:
    """The likeliest column of names but those `taken`. With `is_titled`, its title must say so."""
    texts = [c for c in table.used if c not in taken and (c.is_text or c.title.lower() in ("name", "title"))]
    texts = [column for column in texts if words.is_name(column.title) or not is_titled]
    texts.sort(key=lambda column: (column.is_id, words.is_remark(column.title), column.is_coded))
    texts.sort(key=lambda column: words.name_order(column.title))
    return next(iter(stated(table, given, "name", texts)), None)


def or_ranks(found: list[Reading], table: Table, given: Reading) -> list[Reading]:
    """These readings, and as their rivals those in which the columns are ranks."""
    with contextlib.suppress(TaxonomyError):
        rivals = [] if given.format else ranks.propose(table, given)
        return found + [rival.but(is_rival=True) for rival in rivals if not rival.doubt]
    return found
