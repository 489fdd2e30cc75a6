"""The readings of a table: the first detector that finds any gives them all."""

import heapq
import re
from itertools import pairwise

from ..._core.names import show
from ...errors import TaxonomyError
from .. import limits, words
from ..formats import darwin_core
from ..formats.outline import depths, parents_of
from ..formats.paths import split
from ..reading import EDGE_FORMATS, Proposal, Reading
from ..table import Column, Table
from . import parents, ranks
from .roles import MOST, name_column, or_ranks, stated
from .separators import branches, likeliest_separator, strong_separator

CODE = re.compile(r"[A-Z]{1,3}|/?[A-Za-z]{0,8}[-_:]?\d(?:[\w.:/-]|(?<=\.) +){0,60}")
SPAN = re.compile(r"[A-Z]\d\d-[A-Z]\d\d|\d\d-\d\d|\d{3}-\d{3}")


def propose(table: Table, given: Reading) -> list[Proposal]:
    if len(table.used) > limits.MAX_COLUMNS and not (given.ranks or given.format == "paths"):
        advice = "pass ranks=, or format='paths' if each row is a path"
        raise TaxonomyError(f"the table has more columns than the limit of {limits.MAX_COLUMNS:,}: {advice}")
    for column in table.used if given.missing else ():
        column.cells = ["" if cell in given.missing else cell for cell in column.cells]
    if darwin_core.has_terms(table):
        table = darwin_core.without_synonyms(table)
    if given.ranks:
        return [(given, table)]
    for detect, formats in DETECTORS:
        if given.format in (None, *formats) and (found := detect(table, given)):
            return [(reading, table) for reading in found]
    advice = "columns= names the column for each role, as in columns={'id': 1, 'parent': 2, 'name': 3}"
    raise TaxonomyError(f"format={given.format!r} does not fit the table, where {table.listing()}; {advice}")


def _darwin_core(table: Table, given: Reading) -> list[Reading]:
    if given.columns or not (given.format == "darwin-core" or darwin_core.has_terms(table)):
        return []
    has_links = any(darwin_core.cells(table, "parentnameusageid", "taxonrank"))
    return (
        [given.settle("darwin-core")] if has_links and any(darwin_core.cells(table, "taxonid", "id")) else []
    )


def _titled_ranks(table: Table, given: Reading) -> list[Reading]:
    if not (ladder := ranks.titled(table)):
        return []
    is_chained = len(ladder) == 2 and ladder[1].is_text and parents.chaining(table, *ladder) >= 0.5
    rivals = parents.edges(table, given, *ladder) if is_chained and not given.format else []
    return rivals + ranks.propose(table, given)


def _parent_rows(table: Table, given: Reading) -> list[Reading]:
    first, last = table.used[0], table.used[-1]
    has_root = len(table.used) == 2 and last.is_integer and "-1" in last.cells
    return (
        [given.settle("parent-rows")] if given.format or (has_root and not first.values & last.values) else []
    )


def _depths(table: Table, given: Reading) -> list[Reading]:
    """A column of depths that never goes down more than one step."""
    if not given.format and any(_holds_paths(column, table, given) for column in table.used[:MOST]):
        return []
    for column in stated(table, given, "depth", [c for c in table.used if len(set(c.sample)) < 30]):
        if not ((levels := depths(column)) and (name := name_column(table, given, column))):
            continue
        order = sorted(set(levels.values()))
        places = {value: order.index(level) for value, level in levels.items()}
        steps = [b - a for a, b in pairwise([-1, *map(places.__getitem__, column.cells)])]
        is_titled = words.has(column.title, {*words.DEPTHS, "rank", "indent"}) or not column.is_numeric
        is_counted = column.is_integer and order[-1] <= len(order) and len(table.used) == 2
        is_outline = len(order) > 1 and max(steps) == 1 and (min(steps) < 0 or (is_titled and steps[1] == 1))
        if "depth" in given.columns or (is_outline and (is_titled or is_counted)):
            doubt = "" if is_titled else f"column {show(column.key)} may hold no depths"
            found = [given.settle("outline", doubt, depth=column, name=name)]
            found += [reading for reading in _codes(table, given) if not (given.format or reading.doubt)]
            found = or_ranks(found, table, given)
            # Titled depths are no rank, and nor are codes that hold the tree themselves.
            no_ranks = {c.key for c in table.used[:MOST] if is_titled and (c is column or are_codes(c))}
            return [each for each in found if no_ranks.isdisjoint(each.ranks or ())]
    return []


def _codes(table: Table, given: Reading) -> list[Reading]:
    for column in stated(table, given, "code", [c for c in table.used if not words.is_remark(c.title)]):
        others = [other for other in table.used[:MOST] if other.sample != column.sample]
        links = (c for c in others if not (table.has_header and c.is_integer))  # columns of parents, perhaps
        is_tree = are_codes(column) and all(2 * len(c.values & column.values) < len(c.values) for c in links)
        is_tree = is_tree and not any(strong_separator(c.sample) for c in others if c.is_text)
        if is_tree or "code" in given.columns:
            name = name_column(table, given, column)
            found = [given.settle("codes", stray_codes(column), code=column, name=name)]
            groups = [c for c in others if c.is_text and 2 * len(c.values) <= len(table) and not depths(c)]
            is_open = any(c is name or ranks.is_level(c) or not table.has_header for c in groups)
            return or_ranks(found, table, given) if is_open else found
    return []


def are_codes(column: Column) -> bool:
    """Whether most cells extend another. In sorted order, the first of them show it."""
    if not all(map(CODE.fullmatch, column.sample)) or 2 * len(column.values) <= len(column.cells):
        return False
    codes = heapq.nsmallest(2000, column.values)
    above, has_marks = parents_of(codes)
    if has_marks or 2 * above.count(-1) > len(codes):
        return has_marks
    numbers = {int(re.sub(r"\D", "", code)[:18] or 0) for code in column.values}
    return not len(column.values) == len(numbers) > (max(numbers) - min(numbers)) / 2  # 1 to 99 nest too


def stray_codes(column: Column) -> str:
    """A doubt where a group's code, as "31-33" or "A", is no start of those that belong under it."""
    above, has_marks = parents_of(codes := sorted(column.values))
    if 0 < 2 * len(spans := list(filter(SPAN.fullmatch, codes))) < len(codes):
        return f"{show(spans[0])} looks like a span of codes, which is not followed"
    if not has_marks and column.is_integer and words.joined(column.title) == "id":
        return "ids may extend one another by chance"
    roots = [code for code, parent in zip(codes, above) if parent < 0]
    digits = r"\d+" if has_marks else r"\d"
    forms = list({re.sub(digits, "0", re.sub("[A-Za-z]+", "A", code)): code for code in roots}.values())
    return f"codes of several forms, {show(forms)}, have no parent" if len(forms) > 1 else ""


def _path_column(table: Table, given: Reading) -> list[Reading]:
    columns = stated(table, given, "path", [c for c in table.used if _holds_paths(c, table, given)])
    if not columns and given.format and (not table.has_header or len(table.used) == 1):
        return [given]  # each row is a path
    if not columns and len(table.used) == 1:
        problem = f"only one column has values, such as {show(table.used[0].sample[0])}"
        raise TaxonomyError(f"{problem}: name its delimiter=, or pass format='paths' for a flat list")
    others = (
        [c for c in ranks.likely(table) if not (c in columns or c.is_id or given.columns)] if columns else []
    )
    titled = [column for column in columns if words.has(column.title, words.PATHS)]
    return [reading for column in titled or columns for reading in _beside_paths(column, others, given)]


def _beside_paths(column: Column, others: list[Column], given: Reading) -> list[Reading]:
    """Another column may name classes below the paths."""
    given = given.but(separator=given.separator or likeliest_separator(column.sample))
    names, doubt = [], ""
    for other in others:
        if 2 * sum(map(str.__contains__, column.cells, other.cells)) > len(column.cells):
            continue  # it repeats a name on the path
        splits = ranks.nesting(column.codes, other.codes) < 1
        if splits and words.is_name(other.title):  # names that share a path are its classes
            return [given.settle("paths", path=column, name=other)]
        if words.joined(other.title) == "name" or (splits and other.number > 1 and not other.is_coded):
            names.append(other)
        elif ranks.is_level(other) and len(other.values) < len(column.values):
            doubt = f"column {show(other.key)} could be a rank too"
    return [given.settle("paths", doubt, path=column, name=name) for name in [None, *names]]


def _holds_paths(column: Column, table: Table, given: Reading) -> bool:
    values, is_titled = column.sample, words.has(column.title, words.PATHS) or len(table.used) == 1
    if words.is_remark(column.title) or (column.is_id and not is_titled):
        return False
    if column.is_list and not is_titled:  # lineages keep each name under one parent, as tags do not
        pairs = {pair for value in values for pair in pairwise(["", *split(value, ">")])}
        is_tree = len({name for _, name in pairs if not name.isdigit()}) >= 0.9 * len(pairs)
        return is_tree and branches(values, ">") and not any(map(ranks.is_level, table.used))
    if strong_separator(values):
        return True
    if not ((column.is_text or column.is_list) and branches(values, likeliest_separator(values))):
        return False
    ids = [c for c in table.used if len(table.used) == 2 and (c.number < column.number or c.is_integer)]
    is_stated = bool(given.format) and table.has_header
    return is_titled or is_stated or branches(values, "--") or any(other.is_unique for other in ids)


DETECTORS = (
    (_darwin_core, ("darwin-core", "parents")),
    (parents.titled, ("parents", *EDGE_FORMATS)),
    (_titled_ranks, ("ranks",)),
    (_parent_rows, ("parent-rows",)),
    (_depths, ("outline",)),
    (_codes, ("codes",)),
    (_path_column, ("paths",)),
    (parents.untitled, ("parents", *EDGE_FORMATS)),
    (ranks.propose, ("ranks", "outline")),
)
