"""Outlines: a name a line, under the last one that is less deep, by indent, bullets or a stated depth."""

import re
from itertools import accumulate, pairwise

from ..rows import QUOTED
from . import NUMBER, Forest, Job, Name, Table, Text, add_id_columns, limits, named_ranks, show, words
from .paths import path_column, unquote

BULLETS = "-*+>=.\u00b7\u2022\u2013\u2014\u25e6\u25aa\u25cb\u25cf"
# Blank cells, drawn branches, and bullets that are doubled or have a space after them. "-1" is a name.
LEAD = rf"(?:[\s,;\u2500-\u257f]|[|`+\\]-+|\|(?=\s)|([{BULLETS}])(?:\1+|(?=\s)))*"
TIGHT = "[-*\u2013\u2014\u2022]"  # bullets also without a space, where many lines have them
NUMBERING = re.compile(r"(?:\d{1,4}|[A-Za-z]|[ivxIVX]{2,5})[.)] +(?=\S)")
BOLD = re.compile(r"\*\*([^\s*][^*]*)\*\*")
DEPTH = re.compile(rf"(?i)({'|'.join(words.DEPTHS)}|l|h)? ?(\d\d?)")
Item = tuple[int, float, str]  # line, depth and name


def read_lines(text: Text, job: Job) -> Forest | None:
    is_tight = 3 * len(re.findall(rf"(?m)^\s*{TIGHT}+[^\W\d]", "\n".join(text.sample))) > len(text.sample)
    lead = re.compile(LEAD + f"{TIGHT}?" * is_tight)
    sample = [_item(0, line, lead) for line in text.sample]
    # Markdown's headings look like comments. Those stand on top, or above lines without bullets.
    headings = list(re.finditer(r"(?m)^(#{1,6}) +(\S.*)", text.text if "#" in text.text else ""))
    is_markdown = len(headings) > 1 and all(line.split()[0] in "-*+" for line in text.sample)
    is_markdown = is_markdown and bool(re.search(r"(?m)^## |^[-*+] .*\n+# ", text.text))
    if not job.format and (job.delimiter or not (is_markdown or _is_outline(sample, job))):
        return None
    items = [_item(number, line, lead) for number, line in text.lines()]
    marks = {"\t", *(line[0] for line in text.sample if line[0] in ",;")}  # which indent, so are in no name
    cells = [_item(0, re.sub(QUOTED, "", line), lead)[2] for line in text.sample]
    has_title = bool(cells and words.known_cells(re.split("[\t,;]", cells[0])))
    if len({depth for _, depth, _ in items}) < 2 - 2 * is_markdown or marks & set("".join(cells[has_title:])):
        return None
    if is_markdown:
        job.guess("took the lines that start with # for headings", 'format="outline"')
        lines = accumulate(text.text.count("\n", *at) for at in pairwise([0, *(m.end() for m in headings)]))
        items = sorted(items + [(i + 1, len(m[1]) - 7, m[2].strip()) for i, m in zip(lines, headings)])
    text.warn_of_comments(job)
    is_summary = re.compile(r"|\d+ director(?:y|ies)(?:, \d+ files?)?").fullmatch  # the last line of `tree`
    return _forest([item for item in items if not is_summary(item[2])], job)[0]


def _is_outline(items: list[Item], job: Job) -> bool:
    """Some lines are deeper than others, and they are names, not fields or pairs that chain."""
    depths, rows = [depth for _, depth, _ in items], [name.split() or [""] for *_, name in items]
    deeper = len(depths) - depths.count(min(depths, default=0))
    firsts, lasts = {row[0] for row in rows if len(row) > 1}, {row[-1] for row in rows if len(row) == 2}
    is_edges = 2 * len(firsts & lasts) >= max(1, min(len(firsts), len(lasts))) and max(map(len, rows)) == 2
    is_numbers = all(len(row) > 1 and NUMBER.fullmatch(row[-1]) for row in rows[1:])
    is_few = 3 * deeper <= len(items)
    fields = r"[\s,;>/|]" if is_few else r"[,;|]\S| -*[>|/] |\t"
    is_table = 2 * sum(bool(re.search(fields, name)) for *_, name in items) >= len(items)
    if deeper and is_few and not (is_edges or is_numbers or is_table):
        job.guess("took the few indented lines for children", 'format="outline"')
    return bool(deeper) and not (is_edges or is_numbers or is_table)


def _item(number: int, line: str, lead: re.Pattern[str]) -> Item:
    line = BOLD.sub(r"\1", unquote(line.rstrip(" \t,;")))
    start = lead.match(line).end()  # type: ignore[union-attr]
    numbering = NUMBERING.match(line, start)
    depth = len((line[:start].rstrip(" \t") or line[:start]).expandtabs(4)) + 0.5 * bool(numbering)
    return number, depth, unquote(line[numbering.end() if numbering else start :]).strip()


def read_table(table: Table, job: Job) -> Forest | None:
    """A column of depths, such as 2, "Tier 2" or "genus", which never goes down more than one step."""
    for column, title in enumerate(table.header[:40]):
        if len(set(table.columns[column][:1000])) > 30 or not (found := _depths(set(table.columns[column]))):
            continue
        levels = sorted(set(found.values()))
        depths = [levels.index(found[value]) for value in table.columns[column]]
        others = [i for i in range(len(table.header)) if i != column]
        texts, steps = [i for i in others if not table.is_numeric(i)], [b - a for a, b in pairwise(depths)]
        if not texts or depths[0] or max(steps, default=0) != 1 or min(steps) == steps[0] == 0:
            continue
        if not job.format:
            if named_ranks(table) or path_column(table, job) is not None:
                return None
            if not words.has(title, words.DEPTHS) and table.is_numeric(column):
                if min(steps) < 0 and len(texts) == 1:
                    job.guess(f"{show(title)} could be depths", 'format="ranks"', 'pass format="outline"')
                continue
        job.guess(f"took column {show(title)} for depths", 'format="outline"', "pass ranks=")
        name = min(texts, key=lambda i: (words.name_order(table.header[i]), table.has_ids(i)))
        job.header = False
        forest, nodes = _forest(list(zip(table.lines or range(len(table)), depths, table.names(name))), job)
        add_id_columns(forest, table, others, nodes, job)
        return forest
    return None


def _depths(values: set[str]) -> dict[str, int] | None:
    """Numbers, or else the steps of one ladder."""
    if len(found := {m.string: int(m[2]) for m in map(DEPTH.fullmatch, values) if m}) == len(values):
        return found
    ladders = (ladder for ladder in words.LADDERS if all(value.lower() in ladder for value in values))
    return next(({value: ladder.index(value.lower()) for value in values} for ladder in ladders), None)


def _forest(items: list[Item], job: Job) -> tuple[Forest, list[int]]:
    flat = next((i for i, (a, b) in enumerate(pairwise(items)) if b[1] > a[1]), 0)  # first lines, childless
    if flat or job.header:
        gap = next((i + 1 for i in range(min(flat, 5)) if items[i + 1][0] > items[i][0] + 1), 0)
        has_others = any(b[1] <= a[1] <= items[0][1] for a, b in pairwise(items[1:] + items[-1:]))
        is_title = bool(gap) or not has_others
        items = items[(gap or 1) * job.guess_header(items[0][0], items[0][2], is_title, "a title") :]
    index: dict[tuple[int, Name], int] = {}
    stack, nodes = [(-99.0, -1)], []
    for line, depth, name in items:
        sibling = depth
        while stack[-1][0] >= depth:
            sibling = stack.pop()[0]
        if sibling != depth:
            job.guess(f"line {line}, {show(name)}, lines up with no line above it", 'format="outline"')
        nodes.append(index.setdefault((stack[-1][1], name.removesuffix(":") or name), len(index)))
        stack.append((depth, nodes[-1]))
        limits.check_nesting(len(stack))
    forest = Forest.from_parents([name for _, name in index], [parent for parent, _ in index])
    return forest, nodes
