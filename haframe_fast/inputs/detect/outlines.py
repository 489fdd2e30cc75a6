"""Lines whose indentation, bullets or drawn branches give their depth."""

import re
from collections.abc import Sequence

from ..reading import Proposal, Reading
from ..rows import NUMBER, QUOTED, Row, Rows, unquote
from ..source import Text
from ..table import Table
from . import margins

BULLETS = "-*+>=.\u00b7\u2022\u2013\u2014\u25e6\u25aa\u25cb\u25cf"
# Blank cells, drawn branches, and bullets that are doubled or have a space after them. "-1" is a name.
LEAD = rf"(?:[\s,;\u2500-\u257f]|[|`+\\]-+|\|(?=\s)|([{BULLETS}])(?:\1+|(?=\s)))*"
TIGHT = "[-*\u2013\u2014\u2022]"  # bullets also without a space, where many lines have them
NUMBERING = re.compile(r"(?:(?:\d{1,4}|[A-Za-z]|[ivxIVX]{2,5})[.)] +(?=\S))?")
SOURCE_CODE = re.compile(r"[{}\[=]$|[^\s\d]\s?=\s?\S|</|-+>|: -?\d+\.\d+$")
PROSE = re.compile(r"(?:\S+ +){12}|(?:\S+ +){3}.*[.,;!?]$")


def propose(text: Text, given: Reading) -> list[Proposal]:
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
    doubt = "only a few lines are indented" if is_few else ""
    if 4 * sum(bool(SOURCE_CODE.search(name) or PROSE.match(name)) for name in names) > len(names):
        doubt = "the lines look like prose, source code or markup, and not like names"
    items = {number: _item(line, lead) for number, line in text.lines()}
    for number, line in enumerate(text.text.split("\n") if is_markdown else (), 1):
        if heading := re.match(r"(#{1,6}) +(\S.*)", line):
            items[number] = len(heading[1]) - 7, heading[2].strip()
    proposals: list[Proposal] = []
    lines, top = sorted(items), min(depth for depth, _ in items.values())
    cells: list[Row] = []
    for depth, name in map(items.__getitem__, lines):
        cells.append((name or ".",) if depth == top else ("", name or "."))
    for reading, rows in margins.of_lines(Rows(cells, lines), given):
        depths = tuple(items[line][0] for line in rows.lines)
        columns = [list(map(str, depths)), [row[-1].removesuffix(":") or row[-1] for row in rows.cells]]
        reading = reading.settle("outline", doubt or _misaligned(rows.lines, depths))
        proposals.append((reading, Table(None, columns, rows.lines, ["depth", "name"])))
    return proposals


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
