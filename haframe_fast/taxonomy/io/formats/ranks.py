"""Tables with one column for each rank."""

from ..rank_order import RankOrder
from . import Forest, Job, Table, TaxonomyError, add_id_columns, show, show_some, take_labels
from .paths import forest_of


def read(table: Table, job: Job) -> Forest:
    if job.ranks:
        ranks = [table.find(name) for name in job.ranks]
    elif job.format == "paths" and not table.has_header:
        ranks = list(range(len(table.header)))
    else:
        ranks = RankOrder(table, job).ranks
    _check_blank_tops(table, ranks, job)
    titles, columns = [table.header[i] for i in ranks], [table.names(i) for i in ranks]
    forest, ends = forest_of(lambda: zip(*columns), job, titles if table.has_header else ())
    job.notes.append(f"ranks: {show_some(titles, 40)}")
    if others := sorted(set(range(len(table.header))).difference(ranks)):
        job.notes.append(f"not ranks: {show_some([table.header[i] for i in others], 20)}")
    add_id_columns(forest, table, others, ends, job)
    take_labels(forest, columns[-1], ends, titles[-1], job)
    return forest


def _check_blank_tops(table: Table, ranks: list[int], job: Job) -> None:
    """A sheet may name each group once and leave the cells below it blank, to mean "the same"."""
    top = table.columns[ranks[0]]
    if job.missing is not None or all(top):
        return
    filled = list(filter(None, top))
    for row, name in ((r, table.columns[i][r]) for r, cell in enumerate(top) if not cell for i in ranks):
        if name:
            problem = f"{table.where(row)} has no rank above {show(name)}"
            if len(set(filled)) == len(filled) and not job.ranks:
                advice = 'write every rank on every row, or pass missing="" if the blanks mean unknown'
                raise TaxonomyError(f"{problem}, as merged cells leave a sheet: {advice}")
            return job.guess(f"{problem}, so it hangs from the root", 'missing=""', "fill in the rank")
