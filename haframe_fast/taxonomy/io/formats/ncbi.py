"""NCBI's ``nodes.dmp``: a taxon id, its parent's and its rank, then other fields, between bars."""

import re
import sys

from . import Forest, Job, Table, TaxonomyError, Text, show, take_ranks
from .edges import Pairs
from .parents import check_parents

ROW = re.compile(r"\s*(\d+)\s*\|\s*(\d+)\s*(?:\|\s*([^|]*)|$)")


def read(text: Text, job: Job) -> Forest | None:
    fitting = sum(bool(re.match(r"\s*\d+[ \t]+\|[ \t]+\d+[ \t]+\||.*\t\|\t", line)) for line in text.sample)
    if not job.format and (job.delimiter or 2 * fitting <= len(text.sample)):
        return None
    ids: list[str] = []
    parents, ranks, lines = [], [], []
    for number, line in text.lines():
        if row := ROW.match(line):
            ids.append(row[1])
            parents.append(row[2])
            ranks.append(sys.intern((row[3] or "").rstrip()))
            lines.append(number)
        elif ids or number > 10 or line.lstrip()[0].isdigit():
            raise TaxonomyError(f"line {number}, {show(line)}, does not start with two ids, as in nodes.dmp")
    table = Table(["id", "parent"], [ids, parents], lines=lines)
    pairs = Pairs(table, check_parents(table, ids, parents), ids)
    forest = pairs.forest()
    take_ranks(forest, ranks, pairs.second.tolist())
    return forest
