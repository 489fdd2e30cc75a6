"""Text that is read line by line: nodes.dmp, numbered lists, lists of children, and outlines."""

import re
import sys
from collections.abc import Sequence
from itertools import pairwise

from ..._core.names import show
from ...errors import TaxonomyError
from .. import words
from ..reading import Proposal, Reading
from ..rows import NUMBER, QUOTED, Rows, unquote
from ..source import Text
from ..table import Table
from . import doubts, tables
from .separators import strong_separator

Line = tuple[int, str]
NCBI = re.compile(r"\s*(\d+)\s*\|\s*(\d+)\s*(?:\|\s*([^|]*)|$)")
CODED = re.compile(r"\s*(\d+(?:\. *(?:\d+|-)){2,}|[^\s,;|]+?)[.):]? +(?:- +)?([^\s,;|][^\t]*?)\s*")
BULLETS = "-*+>=.\u00b7\u2022\u2013\u2014\u25e6\u25aa\u25cb\u25cf"
# Blank cells, drawn branches, and bullets that are doubled or have a space after them. "-1" is a name.
LEAD = rf"(?:[\s,;\u2500-\u257f]|[|`+\\]-+|\|(?=\s)|([{BULLETS}])(?:\1+|(?=\s)))*"
TIGHT = "[-*\u2013\u2014\u2022]"  # bullets also without a space, where many lines have them
NUMBERING = re.compile(r"(?:(?:\d{1,4}|[A-Za-z]|[ivxIVX]{2,5})[.)] +(?=\S))?")
SUMMARY = re.compile(r"|\d+ director(?:y|ies)(?:, \d+ files?)?")  # the last line of `tree`
SOURCE_CODE = re.compile(r"[{}\[=]$|[^\s\d]\s?=\s?\S|</|-+>")


def ncbi(text: Text, given: Reading) -> list[Proposal]:
    fitting = sum(bool(re.match(r"\s*\d+[ \t]+\|[ \t]+\d+[ \t]+\||.*\t\|\t", line)) for line in text.sample)
    if not given.format and 2 * fitting <= len(text.sample):
        return []
    numbers, ids, parents, ranks = [], [], [], []
    for number, line in text.lines(given.skip):
        if row := NCBI.match(line):
            numbers.append(number)
            ids.append(row[1])
            parents.append(row[2])
            ranks.append(sys.intern((row[3] or "").rstrip()))
        elif ids or number > 10 or line.lstrip()[0].isdigit():
            raise TaxonomyError(f"line {number}, {show(line)}, does not start with two ids, as in nodes.dmp")
    table = Table(["id", "parent", "rank"], [ids, parents, ranks], numbers, ["id", "parent"])
    return [(given.settle("ncbi"), table)]


def codes(text: Text, given: Reading) -> list[Proposal]:
    """A code, a space and a name on each line. Lines above the first code are titles."""

    def coded(line: str) -> tuple[str, ...]:
        found = CODED.fullmatch(line)
        return found.groups() if found and tables.CODE.fullmatch(found[1]) else ()

    pairs = list(filter(None, map(coded, text.sample)))
    are_edges = not {code for code, _ in pairs}.isdisjoint(name.split()[0] for _, name in pairs)
    if 3 * len(pairs) <= 2 * len(text.sample) or are_edges or strong_separator(text.sample):
        return []
    lines = {number: coded(line) for number, line in text.lines(given.skip)}
    numbers = [number for number in lines if lines[number]]
    table = Table(None, list(zip(*filter(None, lines.values()))), numbers, ["code", "name"])
    if not (given.format or tables.are_codes(table.columns[0])):
        return []
    doubt = tables.stray_codes(table.columns[0])
    if stray := [number for number in lines if not lines[number] and number > numbers[0]]:
        doubt = f"line {stray[0]} has no code, and is left out"
    return [(given.settle("codes", doubt), table)]


def children(text: Text, given: Reading) -> list[Proposal]:
    """``fruit: apple, pear``"""
    keys = {found[1] for line in text.sample if (found := re.fullmatch(r"([^:,\t]+): +[^\t]*", line))}
    if not keys or len(keys) < len(text.sample) or (not given.format and strong_separator(text.sample)):
        return []
    lines = dict(text.lines(given.skip))
    cells = [tuple(map(str.strip, line.replace(": ", ",", 1).split(","))) for line in lines.values()]
    return [(given.settle("children"), Rows(cells, list(lines)).after(1 if given.header else 0))]


def outline(text: Text, given: Reading) -> list[Proposal]:
    is_tight = 3 * len(re.findall(rf"(?m)^\s*{TIGHT}+[^\W\d]", "\n".join(text.sample))) > len(text.sample)
    lead = re.compile(f"{LEAD}{TIGHT}?" if is_tight else LEAD)
    # Markdown's headings look like comments. Those stand on top, or above lines without bullets.
    is_markdown = all(line.split()[0] in "-*+" for line in text.sample)
    is_markdown = is_markdown and bool(re.search(r"(?m)^## |^[-*+] .*\n+# ", text.text))
    depths, names = zip(*(_item(re.sub(QUOTED, "x", line), lead) for line in text.sample or ["#"]))
    is_few = 3 * (len(depths) - depths.count(min(depths))) <= len(depths) and not is_markdown
    marks = {"\t", *(line[0] for line in text.sample if line[0] in ",;")}  # which indent, so are in no name
    is_indented = len(set(depths)) > 1 and (given.format or _are_names(names, is_few))
    if not (is_markdown or is_indented) or marks & set("".join(names)):
        return []
    items = {number: _item(line, lead) for number, line in text.lines(given.skip)}
    for number, line in enumerate(text.text.split("\n") if is_markdown else (), 1):
        if (heading := re.match(r"(#{1,6}) +(\S.*)", line)) and number > (given.skip or 0):
            items[number] = len(heading[1]) - 7, heading[2].strip()
    lines = [
        (number, items[number][1]) for number in sorted(items) if not SUMMARY.fullmatch(items[number][1])
    ]
    depths = tuple(items[number][0] for number, _ in lines)
    doubt = "only a few lines are indented" if is_few else ""
    if 4 * sum(bool(SOURCE_CODE.search(name)) for name in names) > len(names):
        doubt = "the lines look like source code or markup, and not like names"
    proposals = []
    for start, reading in starts(
        lines, next((i for i, (a, b) in enumerate(pairwise(depths)) if b > a), 0), given
    ):
        numbers = [number for number, _ in lines[start:]]
        cells = [
            list(map(str, depths[start:])),
            [name.removesuffix(":") or name for _, name in lines[start:]],
        ]
        reading = reading.settle("outline", doubt or _misaligned(numbers, depths[start:]))
        proposals.append((reading, Table(None, cells, numbers, ["depth", "name"])))
    return doubts.of_comments(proposals, text, given, "")


def _item(line: str, lead: re.Pattern[str]) -> tuple[float, str]:
    """The depth and the name on a line. A number before the name counts as half a space."""
    line = re.sub(r"\*\*([^\s*][^*]*)\*\*", r"\1", unquote(line.rstrip(" \t,;")))
    name = lead.sub("", line, count=1)
    indent, bare = line[: len(line) - len(name)], NUMBERING.sub("", name, count=1)
    depth = len((indent.rstrip(" \t") or indent).expandtabs(4))
    return depth if bare == name else depth + 0.5, unquote(bare).strip()


def _are_names(names: Sequence[str], is_few: bool) -> bool:
    """Indented lines may also be fields, numbers in line, or pairs that chain."""
    rows = [name.split() or [""] for name in names]
    firsts, lasts = {row[0] for row in rows if len(row) > 1}, {row[-1] for row in rows if len(row) == 2}
    is_edges = 2 * len(firsts & lasts) >= max(1, min(len(firsts), len(lasts))) and max(map(len, rows)) == 2
    is_numbers = all(len(row) > 1 and NUMBER.fullmatch(row[-1]) for row in rows[1:])
    has_fields = re.compile(r"[\s,;>/|]" if is_few else r"[,;|]\S| -*[>|/] |\t").search
    return not (is_edges or is_numbers or 2 * len(list(filter(has_fields, names))) >= len(names))


def _misaligned(numbers: Sequence[int], depths: Sequence[float]) -> str:
    stack: list[float] = []
    for number, depth in zip(numbers, depths):
        sibling = depth
        while stack and stack[-1] >= depth:
            sibling = stack.pop()
        if sibling != depth:
            return f"line {number} lines up with no line above it"
        stack.append(depth)
    return ""


def starts(lines: list[Line], alone: int, given: Reading) -> list[tuple[int, Reading]]:
    """Where the names could start. The first lines, `alone` of which are childless, may be titles."""
    if not given.header and (not alone or given.header is False or given.skip is not None):
        return [(0, given)]
    gaps = [i for i in range(1, min(len(lines), 1000)) if lines[i][0] > lines[i - 1][0] + 1]
    is_apart = len(gaps) == 1 and gaps[0] <= max(1, min(alone, 5))
    count, first = gaps[0] if is_apart else 1, lines[0][1]
    if count >= len(lines):
        raise TaxonomyError("the file has a title but no rows of data")
    titled = count, given.but(skip=lines[count - 1][0], header=False)
    if given.header or (is_apart and count == 1) or words.is_heading(first) or words.is_title(first):
        return [titled]
    return [(0, given.but(header=False)), titled]
