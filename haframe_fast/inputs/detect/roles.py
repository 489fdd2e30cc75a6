"""What the detectors of tables share."""

from .. import words
from ..reading import Reading
from ..table import Column, Table

MOST = 40  # columns that are tried for a role


def stated(table: Table, given: Reading, role: str, others: list[Column]) -> list[Column]:
    """The column that the user gave for a role, or else those to try."""
    return [table.find(given.columns[role])] if role in given.columns else others[:MOST]


def name_column(table: Table, given: Reading, *taken: Column, is_titled: bool = False) -> Column | None:
    """The likeliest column of names but those `taken`. With `is_titled`, its title must say so."""

    def doubts(column: Column) -> tuple[int, ...]:
        title = column.title
        repeats = 2 * len(set(column.sample)) <= min(len(table), 1000)
        order = len(words.NAMES) - 1 if words.joined(title) in words.CAPTIONS else words.name_order(title)
        return repeats, order, column.is_id, words.is_remark(title) or words.is_aside(title), column.is_coded

    texts = [c for c in table.used if c not in taken and (c.is_text or c.title.lower() in ("name", "title"))]
    texts = sorted((column for column in texts if words.is_name(column.title) or not is_titled), key=doubts)
    return next(iter(stated(table, given, "name", texts)), None)
