"""NCBI's ``nodes.dmp``: a taxon id and its parent's, then other fields, between bars."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...errors import TaxonomyError
from ..forest import Forest
from ..names import show
from .delimited import content_lines
from .edges import Pairs
from .parent_ids import check_parents
from .reading import Reading
from .table import Table

ROW = re.compile(r"(\d+)\s*\|\s*(\d+)\s*(?:\||$)")


def is_ncbi(sample: Sequence[str]) -> bool:
    rows = sum(bool(re.match(r"\s*\d+[ \t]+\|[ \t]+\d+[ \t]+\|", line)) for line in sample)
    return rows > len(sample) / 2 or sum("\t|\t" in line for line in sample) > len(sample) / 2


def read_ncbi(text: str, reading: Reading) -> Forest:
    ids: list[str] = []
    parents, lines = [], []
    for number, line in content_lines(text):
        if row := ROW.match(line):
            ids.append(row[1])
            parents.append(row[2])
            lines.append(number)
        elif ids or number > 10 or line[0].isdigit():
            raise TaxonomyError(
                f"line {number}, {show(line)}, does not start with two taxon ids, as in nodes.dmp"
            )
        else:
            reading.notes.append(f"skipped the title {show(line)}")
    table = Table(["id", "parent"], [ids, parents], lines=lines)
    reading.found = "ncbi"
    return Pairs(table, check_parents(table, ids, parents), ids).forest()
