"""Codes that extend their parent's, as ``A1-2`` does ``A1``, or ``3112`` does ``311``."""

import re
from collections.abc import Sequence
from itertools import product

from . import Forest, Job, Table, TaxonomyError, Text, add_id_columns, named_ranks, show, words
from .paths import path_column, strong_separator

CODE = re.compile(r"[A-Z]{1,3}|[A-Za-z]{0,8}[-_:]?\d[\w.:/-]{0,60}")
LINE = re.compile(r"\s*([^\s,;|]+?)[.):]? +(?:- +)?(\S[^\t]*)")
BREAK = re.compile(r"(?<=\w)[-._/](?=\w)")


def parents_of(codes: Sequence[str], is_forced: bool = False) -> list[int] | None:
    """The row of each code's longest start that is a code too. None unless the codes make a tree."""
    is_padded = len(set(map(len, codes))) == 1  # as 1100 is under 1000
    rows = {code.rstrip(".0" if is_padded else "."): row for row, code in enumerate(codes)}
    if len(rows) < len(codes) or not all(CODE.fullmatch(c) or (is_forced and len(c) < 80) for c in codes):
        return None
    numbers = {int(re.sub(r"\D", "", code)[:18] or 0) for code in codes}
    is_running = len(rows) == len(numbers) > (max(numbers) - min(numbers)) / 2  # 1 to 99 nest too
    if is_running and not is_forced and not any(map(BREAK.search, codes)):
        return None
    broken, plain = (
        [next((rows[code[:end]] for end in ends(code)[::-1] if code[:end] in rows), -1) for code in rows]
        for ends in (lambda code: [m.start() for m in BREAK.finditer(code)], lambda code: range(1, len(code)))
    )
    # 1.11 follows 1.10 where there is one, and is under 1.1 where there is none. 1.01 is under 1.0.
    differ = [code for code, a, b in zip(rows, broken, plain) if a != b]
    nests = any(BREAK.split(c)[-1][0] == "0" or (c[-1] == "1" and c[:-1] + "0" not in rows) for c in differ)
    if 3 * broken.count(-1) <= 2 * len(rows) and not nests:
        return broken
    return plain if is_forced or (2 * plain.count(-1) <= len(rows) and not is_running) else None


def read_lines(text: Text, job: Job) -> Table | None:
    """A code, a space and a name on each line, perhaps under a title."""
    found = [LINE.fullmatch(line.rstrip()) for line in text.sample]
    has_title = len(found) > 1 and not (found[0] and CODE.fullmatch(found[0][1]))
    pairs = [match.groups() for match in found[has_title:] if match]
    if not pairs or len(pairs) + has_title < len(found) or job.delimiter or strong_separator(text.sample):
        return None
    codes, names = zip(*pairs)
    if any(name.split()[0] in codes for name in names) or not parents_of(codes, bool(job.format)):
        return None
    lines = list(text.lines())
    lines = lines[job.guess_header(*lines[0], True) :] if has_title or job.header else lines
    cells = [m.groups() if (m := LINE.fullmatch(line.rstrip())) else (line.strip(), "") for _, line in lines]
    return Table(["code", "name"], list(zip(*cells)), lines=[number for number, _ in lines])


def read(table: Table, job: Job) -> Forest | None:
    if not job.format and (named_ranks(table) or path_column(table, job) is not None):
        return None
    for is_forced, (key, codes) in product(sorted({False, bool(job.format)}), enumerate(table.columns[:40])):
        others, head = [i for i in range(len(table.header))[:40] if i != key], set(codes[:1000])
        if len(head) < len(codes[:1000]) or not (is_forced or all(map(CODE.fullmatch, head))):
            continue
        links = [i for i in others if not (table.has_header and table.is_integer(i))]
        values = [set(table.sample(i)) for i in links if table.columns[i] != codes and not job.format]
        names_parents = any(2 * len(found.intersection(codes)) >= len(found) for found in values)
        if not names_parents and (parents := parents_of(codes, is_forced)) and max(parents) >= 0:
            break
    else:
        if job.format:
            raise TaxonomyError(f"no column has distinct codes that extend one another; {table.listing()}")
        return None
    texts = {i: len(set(table.columns[i])) for i in others if not table.is_numeric(i) | table.is_foreign(i)}
    has_breaks = all(up < 0 or BREAK.match(c, len(codes[up].rstrip("."))) for c, up in zip(codes, parents))
    # A column that groups the rows, other than by their depth, may be the hierarchy instead.
    sizes = [len(BREAK.findall(code)) if has_breaks else len(code) for code in codes]
    repeats = [table.columns[i] for i in texts if 3 * texts[i] <= 2 * len(table)]
    has_groups = any(len(set(zip(sizes, cells))) > len(set(sizes)) for cells in repeats)
    what = f"the codes in column {show(table.header[key])}"
    has_names = 2 * max(texts.values(), default=len(table)) > len(table)
    if not job.format and ((has_groups and not has_breaks) or not has_names):
        job.guess(f"took {what} for no hierarchy", 'format="ranks"', 'pass format="codes"')
        return None
    if has_groups or not has_breaks or len(texts) > 2 or 2 * parents.count(-1) > len(parents):
        job.guess(f"took {what} for the hierarchy", 'format="codes"')
    name = min(texts, key=lambda i: (words.name_order(table.header[i]), -texts[i]), default=key)
    forest = Forest.from_parents([text or code for text, code in zip(table.names(name), codes)], parents)
    add_id_columns(forest, table, [key, *others], range(len(table)), job)
    job.notes.append(f"codes in {show(table.header[key])}, names in {show(table.header[name])}")
    return forest
