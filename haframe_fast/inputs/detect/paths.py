"""Lines that are paths, perhaps with an id before them or a label after them."""

import re
from collections.abc import Sequence

from ..._core.names import is_index, show
from ...errors import TaxonomyError
from .. import words
from ..reading import EDGE_FORMATS, Proposal, Reading, sound
from ..rows import FIELD_MARKS, delimiters, sample_rows, unquote
from ..source import Text
from ..table import Table
from . import doubts, parents
from .lines import Line, starts
from .separators import WEAK, branches, likeliest_separator, strong_separator

ID = r"(?=[^\s,;>/]{0,80}\d)[^\s,;>/]{1,80}?|\S{1,200}(?=\t| +[-:] )"
LEADING_ID = re.compile(rf"({ID})( +[-\u2013:] +|\s*[\t,;:]\s*|\.? +)(\S.*)")


def propose(text: Text, given: Reading) -> list[Proposal]:
    if not text.sample or not (separators := _separators(text.sample, given)):
        return []
    lines = [(number, unquote(line.strip().rstrip(",")).strip()) for number, line in text.lines(given.skip)]
    found = sound(separators if lines else [], lambda separator: _split_at(separator, lines, given))
    return doubts.of_comments(found, text, given, separators[0])


def _separators(sample: list[str], given: Reading) -> list[str]:
    """`delimiter=" "` sets an id off from the path. Any other that no table would have is the separator."""
    mark, is_stated, strong = given.delimiter or " ", given.format == "paths", strong_separator(sample)
    if mark != " ":
        is_own = is_stated and (mark not in FIELD_MARKS or mark == given.separator)
        return [mark] if is_own or len(mark) > 1 or mark in ">/\\.:" else []
    if given.format in EDGE_FORMATS:
        return [strong] if strong else []
    if given.separator and (given.delimiter or not set(delimiters(sample)) & set(FIELD_MARKS)):
        return [given.separator]
    if are_paths(sample):
        return (
            [strong] if strong else [m for m in WEAK if branches(sample, m)] or [likeliest_separator(sample)]
        )
    if given.delimiter or delimiters(sample) not in ([], [" "]):
        return []
    rare = ["___", ":", "."] if is_stated or not delimiters(sample) else []  # one column, of names or paths
    rare += [" - "] if any(line.count(" - ") > 1 for line in sample) else []
    return [mark for mark in rare if branches(sample, mark)] or ([">"] if is_stated else [])


def are_paths(sample: Sequence[str]) -> bool:
    """Whether whole lines are paths, rather than rows of a table that may have a column of them."""
    lines = [line.strip() for line in sample]
    strong = strong_separator(lines)
    separator = strong or max(WEAK[:5], key=lambda mark: sum(mark in line for line in lines))
    if not strong and 2 * sum(separator in line for line in lines) < len(lines):
        ids = {found[1] for line in lines if (found := re.match(r"([^\s;]{1,80}\d) [^;]+;[^;]+;", line))}
        return len(ids) == len(lines) > 1  # as in "AB1.1 Bacteria;Firmicutes;Bacilli"
    start = next((i for i, line in enumerate(lines[:10]) if separator in line), 0)
    for delimiter in FIELD_MARKS.replace(separator, ""):
        rows = sample_rows([line.rstrip() for line in sample], delimiter)
        header = next((i for i, row in enumerate(rows[:10]) if words.count_titles(row) > 1), None)
        body = rows[start if header is None else header + 1 :]
        widths = set(map(len, body))
        if min(widths, default=0) < 2 or not any(any(row[1:]) for row in body):
            continue
        if header is not None:  # after an id, a path may hold the delimiter unquoted
            return len(widths) > 1 and len(rows[header]) == 2
        is_tight = not any(f"{delimiter} " in line for line in lines[start : start + 3])
        is_even = len(widths) == 1 or (is_tight and not strong)
        if is_even and (is_tight or len({row[0] for row in body}) == len(body)):
            return False
    pairs = [line.split() for line in lines[start:]]
    if not strong and set(map(len, pairs)) == {2}:  # edges between names such as /m/0bl9f
        is_chained = not {pair[0] for pair in pairs}.isdisjoint(pair[1] for pair in pairs)
        return not (is_chained or all(re.match(r"/|\w+://", cell) for pair in pairs for cell in pair))
    return True


def _split_at(separator: str, lines: list[Line], given: Reading) -> list[Proposal]:
    proposals: list[Proposal] = []
    if given.delimiter in (None, " ") and (
        found := _leading_ids(lines, separator) or _labels(lines, separator)
    ):
        proposals.append((given.but(delimiter=" ", separator=separator).settle("paths"), found[0]))
        if found[1] or given.delimiter:
            return proposals
    tops = [line.lstrip(separator).partition(separator)[0].strip() for _, line in lines]
    alone = next(
        (i for i, top in enumerate(tops[:10]) if separator in lines[i][1] or top in tops[i + 1 :]), 0
    )
    is_header = tops.count(tops[0]) == 1 and all(map(words.is_plain, lines[0][1].split(separator)))
    is_header |= words.is_heading(lines[0][1]) and len(lines) > 1 and lines[1][0] > lines[0][0] + 1
    whole = given.but(delimiter=separator, separator=separator if separator in FIELD_MARKS else None)
    for start, reading in starts(lines, max(alone, 1) if is_header else alone, whole):
        numbers, paths = zip(*lines[start:])
        if given.format != "paths" and all(path.count(separator) == 1 for path in paths):
            pairs = Table(
                None, [[path.split(separator)[i].strip() for path in paths] for i in (0, 1)], numbers
            )
            if given.format or parents.chaining(pairs, *pairs.columns) >= 0.5:
                proposals += [(each, pairs) for each in parents.edges(pairs, reading, *pairs.columns)]
                continue
        if given.format in EDGE_FORMATS:
            raise TaxonomyError(
                f"expected two names a line, but the lines are paths, as {show(paths[-1])} is"
            )
        doubt = ""
        if not (all(separator in path for path in paths) or len(set(tops)) < len(tops)):
            doubt = "no two lines start alike, so they may be no paths"
        elif all(re.search(r"\t|,\S", path) for path in paths):
            doubt = "the lines could be rows of fields too"
        table = Table(None, [paths], numbers, ["path"])
        proposals.append((reading.settle("paths", "" if given.delimiter else doubt), table))
    return proposals


def _leading_ids(lines: list[Line], separator: str) -> tuple[Table, bool] | None:
    """The paths and ids, and whether those are sure. Ids, unlike the first words of paths, do not repeat."""
    if not any(LEADING_ID.fullmatch(line) for _, line in lines[:20]):
        return None
    mark, every = separator.strip(), (LEADING_ID.fullmatch(line) for _, line in lines)
    matches = [
        m.groups() if m and mark not in m[1] and not m[3].startswith(f"{mark} ") else None for m in every
    ]
    start = next((i for i, (_, line) in enumerate(lines[:10]) if matches[i] or separator in line), 0)
    ids, gaps, paths = zip(*(list(filter(None, matches[start:])) or [("", "", "")]))
    is_marked = all(gap.strip(" ") for gap in set(gaps))
    is_sure = len(ids) >= 20 or is_marked or " " not in "".join(paths)
    if len(set(ids)) < max(2, (0.7 if is_sure else 1) * len({line for _, line in lines[start:]})):
        return None
    if None in matches[start:]:
        number, line = lines[matches.index(None, start)]
        raise TaxonomyError(f"most lines start with an id, but line {number}, {show(line)}, does not")
    tops = len({path.lstrip(mark).partition(mark)[0].strip() for path in paths})
    is_shared = tops < len(set(paths)) and (tops > 1 or not "".join(ids).isdigit())  # not "1991 Season"
    table = Table(None, [list(map(unquote, paths)), ids], [number for number, _ in lines[start:]], ["path"])
    return table, is_marked or (is_sure and is_shared)


def _labels(lines: list[Line], separator: str) -> tuple[Table, bool] | None:
    """Numbers after the paths are labels if they count from 0, unless names such as "room 0" need them."""
    has_zero = any(line.endswith(" 0") for _, line in lines)
    if not (has_zero and all(is_index(line.rpartition(" ")[2]) for _, line in lines)):
        return None
    paths, _, ids = zip(*(line.rpartition(" ") for _, line in lines))
    names = {path.rpartition(separator)[2].strip() for path in paths}
    if len(set(paths)) < len(paths) or len(names) < 2 or sorted(map(int, ids)) != list(range(len(lines))):
        return None
    return Table(None, [paths, ids], [number for number, _ in lines], ["path"]), " " not in "".join(paths)
