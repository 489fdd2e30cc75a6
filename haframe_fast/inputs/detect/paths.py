"""Lines that are paths, perhaps with an id before them or a label after them."""

import re
from collections import Counter
from collections.abc import Sequence

from ..._core.names import is_index, show
from ...errors import TaxonomyError
from .. import words
from ..reading import EDGE_FORMATS, Proposal, Reading, sound
from ..rows import FIELD_MARKS, Rows, delimiters, sample_rows, split_each, unquote
from ..source import Text
from ..table import Table
from . import margins, parents
from .separators import WEAK, branches, likeliest_separator, strong_separator, tops

ID = r"[^\s\d,;>/|]{0,40}\d[^\s,;>/|]{0,80}?|\S{1,200}(?= +[-:] )"
LEADING_ID = re.compile(rf"({ID})( +[-\u2013:] +|\s*[\t,]\s*|:\s+|\.? +)([^\s>|].*)")


def propose(text: Text, given: Reading) -> list[Proposal]:
    if not text.sample or not (separators := _separators(text.sample, given)):
        return []
    rows = split_each(text, lambda line: (unquote(line.strip().rstrip(",")).strip(),))
    bodies = [(mark, *body) for mark in separators for body in margins.of_lines(rows, given, mark)]
    return sound(bodies, lambda body: _split_at(*body))


def _separators(sample: list[str], given: Reading) -> list[str]:
    """`delimiter=" "` sets an id off from the path. One that no table would have is the separator."""
    mark, strong = given.delimiter or " ", strong_separator(sample)
    if mark != " ":
        is_stated = given.format == "paths" and (mark not in FIELD_MARKS or mark == given.separator)
        return [mark] if is_stated or len(mark) > 1 or mark in ">/\\.:" else []
    if given.separator and (given.delimiter or not _is_table(sample, given.separator)):
        return [given.separator]
    if strong or given.format in EDGE_FORMATS:
        return [strong] if strong and not _is_table(sample, strong) else []
    return _weak_separators(sample, given)


def _weak_separators(sample: list[str], given: Reading) -> list[str]:
    after_ids = {m[1]: m[3] for m in map(LEADING_ID.fullmatch, sample) if m and set(m[2]).isdisjoint(",\t")}
    paths = list(after_ids.values())
    if 5 * len(paths) > 4 * len(sample) and branches(paths, likeliest_separator(paths)):
        return [likeliest_separator(paths)]
    mark = likeliest_separator(sample)
    if mark in FIELD_MARKS:  # a table, unless a spreadsheet has quoted whole lines
        is_quoted = any(mark in line and unquote(line) != line for line in sample)
        return [mark] if is_quoted and not _is_table(sample, mark) else []
    if 2 * sum(mark in line for line in sample) >= len(sample):
        return [] if _is_table(sample, mark) else [m for m in WEAK if branches(sample, m)] or [mark]
    if given.delimiter or delimiters(sample) not in ([], [" "]):
        return []
    rare = [" - "] if any(line.count(" - ") > 1 for line in sample) else []
    if given.format or not delimiters(sample):  # one column, of names or paths
        rare += ["___", ":", "."]
    return [mark for mark in rare if branches(sample, mark)] or ([">"] if given.format else [])


def _is_table(sample: Sequence[str], separator: str) -> bool:
    """Whether the lines are rows of fields, of which one may be a path. A name has a space after a comma."""
    for delimiter in FIELD_MARKS.replace(separator, ""):
        rows = sample_rows(sample, delimiter) or [()]
        if not any(any(row[1:]) for row in rows):
            continue
        if len(rows[0]) > 2 and words.count_titles(rows[0]) > 1:
            return True
        is_spaced = all(f"{delimiter} " in line for line in sample if delimiter in line)
        is_tight = delimiter == "\t" or not is_spaced
        if is_tight and separator in WEAK[2:] and min(map(len, rows)) > 1:
            return True
        width, count = Counter(map(len, rows)).most_common(1)[0]
        is_even = width > 1 and 3 * count > 2 * len(rows) and all(len(row) <= width for row in rows[3:])
        has_keys = len({row[0] for row in rows if row and separator not in row[0]}) == len(rows)
        if is_even and (is_tight or has_keys):
            return True
    pairs = [line.split() for line in sample]  # edges between names such as /m/0bl9f
    if set(map(len, pairs)) != {2}:
        return False
    return all(re.match(r"/|\w+://", b) for _, b in pairs) or not dict(pairs).keys().isdisjoint(
        b for _, b in pairs
    )


def _split_at(separator: str, given: Reading, rows: Rows) -> list[Proposal]:
    paths, proposals = [row[0] for row in rows.cells], []
    may_have_ids = given.delimiter in (None, " ")
    if may_have_ids and (found := _ids(paths, rows, separator) or _labels(paths, separator)):
        columns, is_sure = found
        reading = given.but(delimiter=" ", separator=separator).settle("paths")
        proposals.append((reading, Table(None, columns, rows.lines, ["path"])))
        if is_sure or given.delimiter:
            return proposals
    reading = given.but(delimiter=separator, separator=separator if separator in FIELD_MARKS else None)
    if given.format != "paths" and all(path.count(separator) == 1 for path in paths):
        sides = [[path.split(separator)[side].strip() for path in paths] for side in (0, 1)]
        pairs = Table(None, sides, rows.lines)
        if given.format or parents.chaining(pairs, *pairs.columns) >= 0.5:
            return proposals + [(each, pairs) for each in parents.edges(pairs, reading, *pairs.columns)]
    if given.format in EDGE_FORMATS:
        raise TaxonomyError(f"expected two names a line, but the lines are paths, as {show(paths[-1])} is")
    doubt, first = "", paths[:1000]
    if len(tops(first, separator)) == len(first) and not all(separator in path for path in first):
        doubt = "no two lines start alike, so they may be no paths"
    elif 2 * sum(bool(re.search(r"\t|,\S", path)) for path in first) > len(first):
        doubt = "the lines could be rows of fields too"
    reading = reading.settle("paths", "" if given.delimiter else doubt)
    return [*proposals, (reading, Table(None, [paths], rows.lines, ["path"]))]


def _ids(lines: list[str], rows: Rows, separator: str) -> tuple[list[Sequence[str]], bool] | None:
    """The paths and ids, and whether those are sure. Ids, unlike the first words of paths, do not repeat."""
    if not any(map(LEADING_ID.fullmatch, lines[:20])):
        return None
    mark, every = separator.strip(), map(LEADING_ID.fullmatch, lines)
    matches = [m if m and mark not in m[1] and not m[3].startswith(f"{mark} ") else None for m in every]
    ids, gaps, paths = ([match[group] for match in matches if match] for group in (1, 2, 3))
    is_marked = all(gap.strip(" ") for gap in set(gaps))
    is_sure = len(ids) >= 8 or is_marked or " " not in "".join(paths)
    if len(set(ids)) < max(2, (0.7 if is_sure else 1) * len(set(lines))):
        return None
    if None in matches:
        odd = f"line {rows.lines[matches.index(None)]}, {show(lines[matches.index(None)])}"
        raise TaxonomyError(f"most lines start with an id, but {odd}, does not")
    count = len(tops(paths, mark))
    is_shared = count < len(set(paths)) and (count > 1 or not "".join(ids).isdigit())  # not "1991 Season"
    return [list(map(unquote, paths)), ids], is_marked or (is_sure and is_shared)


def _labels(lines: list[str], separator: str) -> tuple[list[Sequence[str]], bool] | None:
    """Numbers after the paths are labels if they count from 0, unless names such as "room 0" need them."""
    if not all(is_index(line.rpartition(" ")[2]) for line in lines):
        return None
    paths, _, ids = zip(*(line.rpartition(" ") for line in lines))
    names = {path.rpartition(separator)[2].strip() for path in paths}
    if len(set(paths)) < len(paths) or len(names) < 2 or sorted(map(int, ids)) != list(range(len(lines))):
        return None
    return [paths, ids], " " not in "".join(paths)
