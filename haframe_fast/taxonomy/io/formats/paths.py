"""Paths: ``A > B > C``, ``A/B/C``, ``A--B--C`` and ``k__A; p__B``, a line or a cell each."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from ..ids import add_id_columns, take_labels, take_ranks
from ..rows import DELIMITERS, QUOTED, choose_delimiter, split_sample
from . import EDGE_FORMATS, Forest, Job, Table, TaxonomyError, Text, limits, named_ranks, show, words

RANKED = re.compile(r"\w__[^;|]{0,200}([;|])\s*\w{0,4}__")
BLANK_RANK = re.compile(r"(?:[A-Za-z]{1,2}|D_\d+)?__")
ARROWS = (" >> ", " -> ", " > ", " \u203a ", " \u2192 ", " \u00bb ")
WEAK = (">", "::", "/", "\\", "--", "|", ";")  # also found inside names, or between fields
LEADING_ID = re.compile(
    r"((?=[^\s,;>/]{0,80}\d)[^\s,;>/]{1,80}?|\S{1,200}(?=\t| +[-:] ))"
    r"(?: +[-\u2013:] +|\s*[\t,;:]\s*|\.? +)(\S.*)"
)
TRAILING_ID = re.compile(r"(.*\S) (\d{1,9})")
PREFIXES = {f"{rank[0]}__": rank for rank in ("domain", *words.MAIN_RANKS) if rank != "tribe"}
MISSING = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "\\N"}
MAYBE_MISSING = {"None", "none", "null", "-", "?"}
Paths = Callable[[], Iterable[Sequence[str]]]


def strong_separator(values: Sequence[str]) -> str | None:
    """A separator that marks paths beyond doubt, and that a fair share of `values` has."""
    counts = Counter(found[1] for value in values if "__" in value and (found := RANKED.search(value)))
    counts.update({arrow.strip(): sum(arrow in value for value in values) for arrow in ARROWS})
    separator, count = counts.most_common(1)[0]
    return separator if count > len(values) / 4 else None


def likeliest_separator(values: Sequence[str]) -> str:
    sample = values[:: len(values) // 1000 + 1]
    return strong_separator(sample) or max(WEAK, key=lambda mark: sum(mark in value for value in sample))


def branches(values: Sequence[str], separator: str, share: float = 0.5) -> bool:
    """Whether a `share` of `values` hold the separator, and different ones start alike."""
    tops = Counter(value.lstrip(separator).split(separator)[0].strip() for value in set(values))
    return sum(separator in value for value in values) >= share * len(values) and len(tops) < tops.total()


def split(path: str, separator: str) -> list[str]:
    """The names on a path, with an empty one for each blank rank."""
    if '"' in path:
        mark = re.escape(separator)
        fields = re.findall(rf'(?:^|{mark})(?:\s*"((?:[^"]|"")*)"\s*(?={mark}|$)|(.*?)(?={mark}|$))', path)
        parts = [quoted.replace('""', '"').strip() or bare.strip() for quoted, bare in fields]
    else:
        # Where spaces set the separator off, one without them is part of a name, as in "Size >5".
        mark = f" {separator} " if separator in ">/" and f" {separator} " in path else separator
        parts = [part.strip() for part in f"{path} ".split(mark)]
    if "__" in path:
        parts = ["" if part[-2:] == "__" and BLANK_RANK.fullmatch(part) else part for part in parts]
    limits.check_nesting(len(parts))
    return parts[1:] if len(parts) > 1 and not parts[0] and path.lstrip().startswith(separator) else parts


def are_path_lines(sample: Sequence[str]) -> bool:
    """Whether whole lines are paths, rather than rows of a table that may have a column of them."""
    lines = [line.strip() for line in sample]
    strong = strong_separator(lines)
    separator = strong or max(WEAK[:5], key=lambda mark: sum(mark in line for line in lines))
    if not strong and sum(separator in line for line in lines) * 2 < len(lines):
        ids = {found[1] for line in lines if (found := re.match(r"([^\s;]{1,80}\d) [^;]+;[^;]+;", line))}
        return len(ids) == len(lines) > 1  # as in "AB1.1 Bacteria;Firmicutes;Bacilli"
    body = sample[next((i for i, line in enumerate(lines[:10]) if separator in line), 0) :]
    for delimiter in "\t,;|".replace(separator, ""):
        rows = split_sample([line.rstrip() for line in sample], delimiter)
        header = next((i for i, row in enumerate(rows[:10]) if words.known_cells(row) > 1), None)
        rows = rows[len(sample) - len(body) if header is None else header + 1 :]
        widths = {len(row) for row in rows}
        if min(widths, default=0) < 2 or not any(any(row[1:]) for row in rows):
            continue
        if header is not None:  # after an id, a path may hold the delimiter unquoted
            return len(widths) > 1 and len(split_sample([sample[header]], delimiter)[0]) == 2
        is_tight = not any(f"{delimiter} " in line.strip() for line in body[:3])
        is_even = len(widths) == 1 or (is_tight and not strong)
        if is_even and (is_tight or len({row[0] for row in rows}) == len(rows)):
            return False
    rows = [line.split() for line in body]
    if not strong and {len(row) for row in rows} == {2}:  # edges between names such as /m/0bl9f
        is_chained = not {row[0] for row in rows}.isdisjoint(row[1] for row in rows)
        return not (is_chained or all(re.match(r"/|\w+://", cell) for row in rows for cell in row))
    return True


def read_lines(text: Text, job: Job) -> Forest | Table | None:
    given, sample = job.delimiter, text.sample
    separator = given if given not in DELIMITERS else None
    if separator and len(separator) == 1 and separator not in ">/\\.:" and job.format != "paths":
        return None
    is_table = given not in (None, " ") or (job.format in EDGE_FORMATS and not strong_separator(sample))
    if not sample or (is_table and not separator):
        return None
    if not separator and not are_path_lines(sample):  # one column, which may hold paths of a rarer kind
        marks = ["___", ":", ".", *[" - "] * any(line.count(" - ") > 1 for line in sample)]
        separator = next((mark for mark in marks if branches(sample, mark)), None)
        is_spaced = job.format or separator == " - "
        has_fields = given or choose_delimiter(sample, Job()) not in (None, is_spaced and " ")
        if has_fields or not (separator or job.format):
            return None
        if separator:
            job.guess(f"split the names at {separator!r}", f"delimiter={separator!r}")
    numbered, job.is_bare = dict(text.lines()), True
    numbers, lines = list(numbered), [unquote(line.strip().rstrip(",")).strip() for line in numbered.values()]
    rivals = [] if separator or strong_separator(sample) else [m for m in WEAK if branches(sample, m)]
    separator = separator or likeliest_separator(lines)
    for mark in [mark for mark in rivals if mark != separator][:1]:
        job.guess(f"split at {separator!r}, not at {mark!r}", f"delimiter={separator!r}")
    text.warn_of_comments(job, separator)
    start, ids, paths = _leading_ids(lines, separator, job)
    if ids is None:
        start = _count_titles(numbers, lines, separator, job)
        ids, paths = _trailing_ids(lines[start:], separator, job)
        if not (given or all(separator in path for path in paths) or branches(paths, separator, share=0)):
            job.guess(f"split at {separator!r}, though no two lines start alike", 'format="paths"')
        if all(re.search(r"\t|,\S", path) for path in paths):
            job.guess("took whole lines for paths, and not for rows of fields", f"delimiter={separator!r}")
    elif start:
        job.guess_header(numbers[0], lines[0], True, "a title")
    if job.format != "paths" and ids is None and paths and all(path.count(separator) == 1 for path in paths):
        above, below = ([path.split(separator)[i].strip() for path in paths] for i in (0, 1))
        if job.format:
            return Table(["", ""], [above, below], has_header=False, lines=numbers[start:])
        shared = set(above) & {b for a, b in zip(above, below) if a != b}
        if 2 * len(shared) >= min(len(set(above)), len(set(below))):
            problem = f"lines such as {show(lines[-1])} could be edges or paths"
            raise TaxonomyError(f'{problem}: pass format="edges" or format="paths"')
    if job.format in EDGE_FORMATS:
        raise TaxonomyError(f"expected two names a line, but the lines are paths, such as {show(lines[-1])}")
    job.notes.append(f"{len(paths):,} paths, separated by {separator!r}")
    forest, ends = forest_of(lambda: (split(path, separator) for path in paths), job)
    if ids is not None:
        if -1 in ends:
            raise TaxonomyError(f"line {numbers[start + ends.index(-1)]} has an id but no path")
        forest.ids.append((ids, ends))
        take_labels(forest, ids, ends, "id", job)
    return forest


def path_column(table: Table, job: Job) -> int | None:
    found = []
    for column, name in enumerate(table.header):
        values = table.sample(column)
        is_named = words.has(name, words.PATHS) or job.format == "paths" or len(table.header) == 1
        is_list = name in table.lists and not is_named and not _are_lineages(values, table)
        if words.is_remark(name) or (words.is_id(name) and not is_named) or is_list:
            continue
        if strong_separator(values):
            found.append((not is_named, column))
        elif branches(values, likeliest_separator(values)):
            has_ids = len(table.header) == 2 and len(set(table.columns[1 - column])) == len(table)
            if is_named or branches(values, "--") or (has_ids and (column or table.is_integer(1))):
                found.append((not is_named, column))
    best = [column for is_unnamed, column in found if is_unnamed == min(found)[0]]
    return best[0] if len(best) == 1 else None


def _are_lineages(values: Sequence[str], table: Table) -> bool:
    """Lists may as well be colours or tags. Lineages branch, and keep each name under one parent."""
    edges = {pair for value in values for pair in zip(["", *split(value, ">")], split(value, ">"))}
    is_tree = len({n for _, n in edges}) >= 0.9 * len(edges) and not any(n.isdigit() for _, n in edges)
    has_groups = any(words.step(t, ranks) is not None for t in table.header for ranks in words.LADDERS)
    return is_tree and not has_groups and branches(values, ">")


def read_column(table: Table, job: Job) -> Forest | None:
    if (not job.format and named_ranks(table)) or (column := path_column(table, job)) is None:
        return None
    paths, separator = table.names(column), likeliest_separator(table.sample(column))
    others = [i for i in range(len(table.header)) if i != column]
    leaves: Sequence[str] = [""] * len(table)
    is_list = table.header[column] in table.lists and not words.has(table.header[column], words.PATHS)
    for other in [i for i in others if not table.is_numeric(i) and not table.is_foreign(i)]:
        title, values = table.header[other], table.columns[other]
        splits = len(set(zip(paths, values))) > len(set(paths))
        tops = [path.lstrip(separator).partition(separator)[0] for path in paths]
        is_above = 1 < len(set(values)) < len(set(zip(tops, values))) == len(set(tops))
        # Names that end no path may be the classes, and lists beside a column of groups may be mere tags.
        is_below = words.joined(title) == "name" and not any(map(str.endswith, paths, values))
        is_rival = is_list and 1 < len(set(values)) < len(table)
        is_after = (splits or not table.has_header) and other > 0 and not table.has_ids(other)
        if splits and words.is_name(title) and not any(leaves):  # names that share a path are its classes
            leaves = table.names(other)
        elif is_above or is_below or is_rival or is_after:
            job.guess(f"left out column {show(title)} beside the paths", 'format="paths"', "pass ranks=")
    job.notes.append(f"{len(paths):,} paths in {show(table.header[column])}, separated by {separator!r}")
    distinct = dict.fromkeys(zip(paths, leaves))
    forest, ends = forest_of(lambda: ([*split(path, separator), n] for path, n in distinct), job)
    nodes = dict(zip(distinct, ends))
    add_id_columns(forest, table, others, [nodes[pair] for pair in zip(paths, leaves)], job)
    return forest


def forest_of(paths: Paths, job: Job, ranks: Sequence[str] = ()) -> tuple[Forest, list[int]]:
    """The forest of `paths()` and the node of each, without the names that stand for a missing rank."""
    forest, ends = Forest.from_paths(paths(), ranks)
    names: list[Any] = forest.names
    missing = {*(job.missing or ()), *(n for n in names if n[-2:] == "__" and BLANK_RANK.fullmatch(n))}
    for mark in sorted((MISSING | MAYBE_MISSING).intersection(names)) if job.missing is None else ():
        if len(nodes := [node for node, name in enumerate(names) if name == mark]) > 1:
            is_nested = np.isin(forest.above[np.isin(forest.below, nodes)], nodes).any()
            is_open = forest.is_leaf()[nodes].any() or any(rank.lower() in words.BIOLOGICAL for rank in ranks)
            if job.is_bare and (is_nested or (is_open and mark in MISSING)):
                missing.add(mark)
                job.guess(f"took {mark!r} for a missing rank", f"missing={mark!r}", 'pass missing=""')
            else:
                job.guess(f"took {mark!r} for a name", 'missing=""', f"pass missing={mark!r}")
    if not missing.isdisjoint(names):
        forest, ends = Forest.from_paths((["" if n in missing else n for n in p] for p in paths()), ranks)
    if not ranks and all(name[:3] in PREFIXES or name in missing for name in names[:100]):
        take_ranks(forest, [PREFIXES.get(str(n)[:3], "") for n in forest.names], range(len(forest.names)))
    return forest, ends


def unquote(line: str) -> str:
    """A spreadsheet quotes the whole of a line that has a comma."""
    return line[1:-1].replace('""', '"') if line[:1] == '"' and re.fullmatch(QUOTED, line) else line


def _leading_ids(lines: list[str], separator: str, job: Job) -> tuple[int, list[str] | None, list[str]]:
    """The number of title lines, the ids and the paths. Ids, unlike first words of paths, do not repeat."""
    mark = separator.strip()
    every = map(LEADING_ID.fullmatch, lines)
    matches = [m if m and mark not in m[1] and not m[2].startswith(f"{mark} ") else None for m in every]
    start = next((i for i, line in enumerate(lines[:10]) if matches[i] or separator in line), 0)
    found = [match for match in matches[start:] if match]
    ids, paths = [match[1] for match in found], [unquote(match[2]) for match in found]
    is_marked = all(m.string[m.end(1) : m.start(2)].strip(" ") for m in found)
    is_sure = len(found) >= 20 or is_marked or all(len(m.string.split()) == 2 for m in found)
    if len(set(ids)) < max(2, (0.7 if is_sure else 1) * len(set(lines[start:]))):
        return 0, None, lines
    # Without the ids the paths share their starts. With them, none would.
    tops = len({path.lstrip(mark).split(mark)[0].strip() for path in paths})
    is_sure &= is_marked or tops > 1 or not "".join(ids).isdigit()  # not "1991 Season", "1992 Season"
    if not is_sure or tops == len(set(paths)):
        are_ids = job.delimiter == " " or (not job.delimiter and (is_sure or tops > 1 or not job.format))
        took, this, other = ("an id", " ", mark) if are_ids else ("part of a name", mark, " ")
        job.guess(f"took {show(ids[0])} for {took}", f"delimiter={this!r}", f"pass delimiter={other!r}")
        if not are_ids:
            return 0, None, lines
    for line in [line for line, match in zip(lines[start:], matches[start:]) if not match][:1]:
        raise TaxonomyError(f"most lines start with an id, but the line {show(line)} does not")
    return start, ids, paths


def _trailing_ids(lines: list[str], separator: str, job: Job) -> tuple[list[str] | None, list[str]]:
    """Numbers after the paths are labels if they count from 0, unless names such as "room 0" need them."""
    found = [match for match in takewhile(bool, map(TRAILING_ID.fullmatch, lines)) if match]
    ids, paths = [match[2] for match in found], [match[1] for match in found]
    are_needed = len(set(paths)) < len(paths) or len({p.rpartition(separator)[2].strip() for p in paths}) < 2
    if job.delimiter not in (None, " ") or are_needed or sorted(map(int, ids)) != list(range(len(lines))):
        return None, lines
    if any(" " in path for path in paths):
        job.guess("took the last numbers for labels", "delimiter=' '", f"pass delimiter={separator!r}")
    return ids, paths


def _count_titles(numbers: list[int], lines: list[str], separator: str, job: Job) -> int:
    """Leading lines that no other path starts with are titles, or classes directly under the root."""
    starts = [line.lstrip(separator).split(separator)[0].strip() for line in lines]
    tops = Counter(starts)
    alone = next((i for i, top in enumerate(starts) if tops[top] > 1), len(lines))
    bare = next((i for i, line in enumerate(lines[:alone]) if separator in line), alone)
    gaps = [i for i in range(1, min(len(lines), 1000)) if numbers[i] > numbers[i - 1] + 1]
    is_apart = len(gaps) == 1 and gaps[0] <= min(alone, 5)
    count = gaps[0] if is_apart else bare if bare < min(6, len(lines)) else 0
    if not count:
        is_plain = alone > 0 and all(map(words.is_plain, split(lines[0], separator)))
        return int(job.guess_header(numbers[0], lines[0], True)) if job.header or is_plain else 0
    if job.header is None and count == 1 and words.is_plain(lines[0]) and words.has(lines[0], words.PATHS):
        return 1
    has_others = not all(separator in line for line in lines[count:])
    is_title = words.has(lines[0], words.PATHS) or (not job.format and (is_apart or not has_others))
    return count * job.guess_header(numbers[0], lines[0], is_title or words.is_plain(lines[0]), "a title")
