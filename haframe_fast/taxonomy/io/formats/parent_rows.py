"""A name and the row of its parent, counted from 0, with -1 for a root. Darknet's ``.tree`` files are so."""

from . import Forest, Job, Table, TaxonomyError


def read(table: Table, job: Job) -> Forest | None:
    last = len(table.header) - 1
    values = table.columns[last]
    if not job.format and (last != 1 or "-1" not in values or set(values) - {"-1"} <= set(table.columns[0])):
        return None
    rows = [int(value[:18]) for value in values] if all(values) and table.is_integer(last) else [-2]
    if min(rows) < -1 or max(rows) >= len(table) or any(row == parent for row, parent in enumerate(rows)):
        if job.format:
            raise TaxonomyError(f"expected the last column to hold the rows of parents; {table.listing()}")
        return None
    job.guess("took the numbers for rows of parents", 'format="parent-rows"', 'pass format="child-parent"')
    forest = Forest.from_parents(list(table.names(0)), rows)
    forest.ids.append((list(map(str, range(len(rows)))), range(len(rows))))
    return forest
