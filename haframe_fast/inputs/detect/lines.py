"""Text that is read line by line: nodes.dmp, numbered lists, and lists of children."""

import re
import sys

from ..._core.names import show
from ...errors import TaxonomyError
from ..reading import Proposal, Reading
from ..rows import Row, split_each
from ..source import Text
from ..table import Table
from . import margins
from .codes import CODE, are_codes, stray_codes
from .separators import strong_separator

NCBI = re.compile(r"\s*(\d+)\s*\|\s*(\d+)\s*(?:\|\s*([^|]*)|$)")
CODED = re.compile(r"\s*(\d+(?:\. *(?:\d+|-)){2,}|[^\s,;|]+?)[.):]? +(?:- +)?([^\s,;|][^\t]*?)\s*")


def ncbi(text: Text, given: Reading) -> list[Proposal]:
    def fields(line: str) -> Row:
        row = NCBI.match(line)
        return (row[1], row[2], sys.intern((row[3] or "").rstrip())) if row else (line,)

    fitting = sum(bool(re.match(r"\s*\d+[ \t]+\|[ \t]+\d+[ \t]+\||.*\t\|\t", line)) for line in text.sample)
    if not given.format and 2 * fitting <= len(text.sample):
        return []
    reading, rows = margins.of_lines(split_each(text, fields), given)[-1]
    for line, row in zip(rows.lines, rows.cells):
        if len(row) == 1:
            raise TaxonomyError(f"line {line}, {show(row[0])}, does not start with two ids, as in nodes.dmp")
    table = Table(["id", "parent", "rank"], rows.columns(), rows.lines, ["id", "parent"])
    return [(reading.settle("ncbi"), table)]


def codes(text: Text, given: Reading) -> list[Proposal]:
    """A code, a space and a name on each line."""

    def fields(line: str) -> Row:
        found = CODED.fullmatch(line)
        return found.groups() if found and CODE.fullmatch(found[1]) else (line.strip(),)

    pairs = [row for row in map(fields, text.sample) if len(row) == 2]
    are_edges = not {code for code, _ in pairs}.isdisjoint(name.split()[0] for _, name in pairs)
    if 3 * len(pairs) <= 2 * len(text.sample) or are_edges or strong_separator(text.sample):
        return []
    proposals: list[Proposal] = []
    for reading, rows in margins.of_lines(split_each(text, fields), given):
        stray = [line for line, row in zip(rows.lines, rows.cells) if len(row) == 1]
        rows = rows.without(stray)
        table = Table(None, rows.columns(), rows.lines, ["code", "name"])
        column = table.columns[0]
        if given.format or are_codes(column):
            doubt = f"line {stray[0]} has no code, and is left out" if stray else stray_codes(column)
            proposals.append((reading.settle("codes", doubt), table))
    return proposals


def children(text: Text, given: Reading) -> list[Proposal]:
    """``fruit: apple, pear``"""
    keys = {found[1] for line in text.sample if (found := re.fullmatch(r"([^:,\t]+): +[^\t]*", line))}
    if not keys or len(keys) < len(text.sample):
        return []
    mark = max(",;|", key="".join(text.sample).count)
    rows = split_each(text, lambda line: tuple(map(str.strip, line.replace(": ", mark, 1).split(mark))))
    is_map = len({line.partition(": ")[2] for line in text.sample}) < len(text.sample)
    doubt = "several lines end alike, as where format='yaml' gives each name its parent" if is_map else ""
    return [(reading.settle("children", doubt), body) for reading, body in margins.of_lines(rows, given)]
