"""Paths: ``A > B > C``, ``A/B/C`` and ``k__A; p__B``, a line or a cell each."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import takewhile

from ...errors import TaxonomyError
from .. import limits
from ..forest import Forest
from ..names import fold, show
from . import words
from .delimited import content_lines, split_sample
from .edges import Pairs, read_edges
from .ids import add_id_columns, take_labels
from .reading import EDGE_FORMATS, Reading
from .table import Table

RANKED = re.compile(r"\w__[^;|]{0,200}([;|])\s*\w{0,4}__")
BLANK_RANK = re.compile(r"(?:[A-Za-z]{1,2}|D_\d+)?__")
ARROWS = (" >> ", " -> ", " > ", " \u203a ", " \u2192 ", " \u00bb ")
WEAK = (">", "::", "/", "\\", "|", ";")  # also found inside names, or between fields
LEADING_ID = re.compile(
    r"((?=[^\s,;>/]{0,80}\d)[^\s,;>/]{1,80}?|\S{1,200}(?=\t| +[-:] ))"
    r"(?: +[-\u2013:] +|\s*[\t,;:]\s*|\.? +)(\S.*)"
)
TRAILING_ID = re.compile(r"(.*\S) (\d{1,9})")


def strong_separator(values: Sequence[str]) -> str | None:
    """A separator that marks paths beyond doubt, and that a fair share of `values` has."""
    counts = Counter(found[1] for value in values if "__" in value and (found := RANKED.search(value)))
    counts.update({arrow.strip(): sum(arrow in value for value in values) for arrow in ARROWS})
    separator, count = counts.most_common(1)[0]
    return separator if count > len(values) / 4 else None


def likeliest_separator(values: Sequence[str]) -> str:
    sample = values[:: len(values) // 1000 + 1]
    return strong_separator(sample) or max(WEAK, key=lambda mark: sum(mark in value for value in sample))


def branches(values: Sequence[str], separator: str) -> bool:
    """Whether most `values` hold the separator, and different ones start alike."""
    tops = Counter(value.lstrip(separator).split(separator)[0] for value in set(values))
    return 2 * sum(separator in value for value in values) >= len(values) and len(tops) < tops.total()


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
        parts = ["" if BLANK_RANK.fullmatch(part) else part for part in parts]
    limits.check_nesting(len(parts))
    return parts[1:] if len(parts) > 1 and not parts[0] and path.lstrip().startswith(separator) else parts


def are_path_lines(sample: Sequence[str]) -> bool:
    """Whether whole lines are paths, rather than rows of a table that may have a column of them."""
    lines = [line.strip() for line in sample]
    strong = strong_separator(lines)
    separator = strong or max(WEAK[:4], key=lambda mark: sum(mark in line for line in lines))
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


def read_path_lines(text: str, reading: Reading) -> Forest:
    numbered = [
        (number, _unquote(line.rstrip(","))) for number, line in content_lines(text) if line.strip(",;")
    ]
    if not numbered:
        raise TaxonomyError("the file has nothing but comments")
    lines = [line for _, line in numbered]
    separator = likeliest_separator(lines)
    if reading.format == "paths" and not any(separator in line for line in lines):
        separator = max("\t,", key=lambda mark: sum(mark in line for line in lines))
    start, ids, paths = _leading_ids(lines, separator)
    if ids is None:
        start = _count_titles(numbered, separator, reading)
        ids, paths = _trailing_ids(lines[start:], separator)
    if reading.format != "paths" and ids is None and all(path.count(separator) == 1 for path in paths):
        table = Table(["", ""], list(zip(*(path.split(separator) for path in paths))), has_header=False)
        table.columns = [[name.strip() for name in column] for column in table.columns]
        if reading.format in EDGE_FORMATS:
            return read_edges(table, (0, 1), reading)
        if len(table.columns) == 2 and Pairs(table, *table.columns).chaining() >= 0.5:
            raise TaxonomyError(
                f"lines such as {show(paths[0])} could be edges or paths, as many names stand on both sides: "
                'pass format="edges" or format="paths"'
            )
    if reading.format in EDGE_FORMATS:
        raise TaxonomyError(
            f"expected two names on each line, but the lines are paths, such as {show(paths[-1])}"
        )
    if start:
        reading.notes.append(f"skipped the title {show(lines[0])}")
    forest, ends = _forest(paths, separator, reading)
    if ids is not None:
        if -1 in ends:
            raise TaxonomyError(f"line {numbered[start + ends.index(-1)][0]} has an id but no path")
        forest.ids.append((ids, ends))
        take_labels(forest, ids, ends, "id", reading)
    return forest


def path_column(table: Table, reading: Reading) -> int | None:
    found = []
    for column, name in enumerate(table.header):
        values = table.sample(column)
        is_named = words.has(name, words.PATHS) or reading.format == "paths" or len(table.header) == 1
        if words.is_remark(name) or (words.is_id(name) and not is_named):
            continue
        if strong_separator(values):
            found.append((not is_named, column))
        elif branches(values, likeliest_separator(values)):
            other = 1 - column
            has_ids = len(table.header) == 2 and len(set(table.columns[other])) == len(table.columns[other])
            if is_named or (has_ids and (other == 0 or table.is_integer(other))):
                found.append((not is_named, column))
    found.sort()
    return found[0][1] if len(found) == 1 or (found and found[0][0] < found[1][0]) else None


def read_path_column(table: Table, column: int, reading: Reading) -> Forest:
    paths, separator = table.names(column), likeliest_separator(table.sample(column))
    others = [i for i in range(len(table.header)) if i != column]
    leaves = None
    for other in others:
        # A path that several names share is their lineage, and they are the classes.
        is_name = words.name_preference(table.header[other]) is not None and not table.is_numeric(other)
        if is_name and leaves is None and len(set(zip(paths, table.columns[other]))) > len(set(paths)):
            leaves = table.names(other)
            reading.notes.append(f"classes in {show(table.header[other])}")
    forest, ends = _forest(paths, separator, reading, leaves)
    if -1 in ends:
        reading.doubt_labels(
            f"{ends.count(-1):,} rows have no path, the first on {table.where(ends.index(-1))}"
        )
    add_id_columns(forest, table, others, ends, reading)
    return forest


def doubt_siblings(forest: Forest, reading: Reading) -> None:
    """A slip in a group's name on one row makes a second group."""
    seen: dict[tuple[int, str], int] = {}
    is_inner = ~forest.is_leaf()
    edges = is_inner[forest.below]
    roots = [(-1, root) for root in forest.roots() if is_inner[root]]
    for parent, node in [*roots, *zip(forest.above[edges].tolist(), forest.below[edges].tolist())]:
        name, first = forest.names[node], seen.setdefault((parent, fold(forest.names[node])), node)
        if forest.names[first] != name:
            reading.doubts.append(
                f"{show(forest.names[first])} and {show(name)} are two nodes; is one misspelt?"
            )
            return


def _forest(
    paths: Sequence[str], separator: str, reading: Reading, leaves: Sequence[str] | None = None
) -> tuple[Forest, list[int]]:
    names: Iterable[list[str]] = (split(path, separator) for path in paths)
    if leaves is not None:
        names = ([*path, leaf] for path, leaf in zip(names, leaves))
    forest, ends = Forest.from_paths(names)
    reading.found = "paths"
    reading.notes.append(f"{len(ends):,} paths, separated by {separator!r}, end on {len(set(ends)):,} nodes")
    doubt_siblings(forest, reading)
    return forest, ends


def _unquote(line: str) -> str:
    """A spreadsheet quotes the whole of a line that has a comma."""
    is_quoted = line.startswith('"') and re.fullmatch(r'"[^"]*(?:""[^"]*)*"', line)
    return line[1:-1].replace('""', '"').strip() if is_quoted else line


def _leading_ids(lines: list[str], separator: str) -> tuple[int, list[str] | None, list[str]]:
    """The number of title lines, the ids and the paths. Ids, unlike first words of paths, do not repeat."""
    matches = [LEADING_ID.fullmatch(line) for line in lines]
    start = next((i for i, line in enumerate(lines[:10]) if matches[i] or separator in line), 0)
    found = [match for match in matches[start:] if match and separator not in match[1]]
    ids = [match[1] for match in found]
    if len(set(ids)) < max(2, 0.7 * len(set(lines[start:]))):
        return 0, None, lines
    if len(found) < len(lines) - start:
        odd = next(
            line for line, match in zip(lines[start:], matches[start:]) if not match or separator in match[1]
        )
        raise TaxonomyError(f"most lines start with an id, but the line {show(odd)} does not")
    return start, ids, [_unquote(match[2]) for match in found]


def _trailing_ids(lines: list[str], separator: str) -> tuple[list[str] | None, list[str]]:
    """Numbers after the paths are labels if they count from 0, as in "/a/abbey 0".

    Not if the names need them, as "room 0" and "room 1" do.
    """
    found = [match for match in takewhile(bool, map(TRAILING_ID.fullmatch, lines)) if match]
    ids, paths = [match[2] for match in found], [match[1] for match in found]
    if (
        sorted(map(int, ids)) != list(range(len(lines)))
        or len(set(paths)) < len(paths)
        or len({path.rpartition(separator)[2].strip() for path in paths}) == 1
    ):
        return None, lines
    return ids, paths


def _count_titles(numbered: list[tuple[int, str]], separator: str, reading: Reading) -> int:
    """Leading lines that no other path starts with are titles, or classes directly under the root."""
    tops = Counter(line.split(separator)[0].strip() for _, line in numbered)
    alone = next((i for i, (_, line) in enumerate(numbered) if tops[line.split(separator)[0].strip()] > 1), 0)
    gaps = [i for i in range(1, len(numbered)) if numbered[i][0] > numbered[i - 1][0] + 1]
    if len(gaps) == 1 and gaps[0] <= min(alone, 5) and reading.format != "paths":
        reading.doubts.append(
            f"took line {numbered[0][0]}, {show(numbered[0][1])}, for a title and skipped it"
        )
        return gaps[0]
    count = next((i for i, (_, line) in enumerate(numbered) if separator in line or tops[line] > 1), 0)
    last = numbered[count - 1][1]
    if (
        not count
        or words.joined(last) in words.VOCABULARY
        or (words.known_cells([last]) and words.has(last, words.PATHS))
    ):
        return count
    if reading.format == "paths":
        return 0
    raise TaxonomyError(
        f"line {numbered[0][0]}, {show(numbered[0][1])}, could be a title or a class: "
        'put # before a title, or pass format="paths" to keep it'
    )
