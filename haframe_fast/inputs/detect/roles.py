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


def name_column(
    table: Table, given: Reading, taken: list[Column], needs_title: bool = False
) -> Column | None:
    texts = [c for c in table.used if c not in taken and (c.is_text or words.joined(c.title) == "name")]
    texts.sort(
        key=lambda c: (
            words.name_order(c.title),
            c.is_id,
            words.is_remark(c.title),
            c.is_coded,
            -len(c.values),
        )
    )
    return next(
        iter(stated(table, given, "name", [c for c in texts if words.is_name(c.title) or not needs_title])),
        None,
    )


def or_ranks(found: list[Reading], table: Table, given: Reading) -> list[Reading]:
    """These readings, and as their rivals those in which the columns are ranks."""
    with contextlib.suppress(TaxonomyError):
        rivals = [] if given.format else ranks.propose(table, given)
        return found + [rival.but(is_rival=True) for rival in rivals if len(rival.ranks) > 1]
    return found
