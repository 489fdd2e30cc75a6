"""The readings of a table: the first detector that finds any gives them all."""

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
from .roles import name_column, or_ranks, stated
from .separators import branches, likeliest_separator, strong_separator

CODE = re.compile(r"[A-Z]{1,3}|/?[A-Za-z]{0,8}[-_:]?\d(?:[\w.:/-]|(?<=\.) +){0,60}")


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
    needed = [("taxonid", "id"), ("parentnameusageid", "taxonrank")]
    is_known = (given.format == "darwin-core" or darwin_core.has_terms(table)) and not given.columns
    return (
        [given.settle("darwin-core")]
        if is_known and all(any(darwin_core.cells(table, *n)) for n in needed)
        else []
    )


def _titled_ranks(table: Table, given: Reading) -> list[Reading]:
    if not (ladder := ranks.titled(table)):
        return []
    is_chained = len(ladder) == 2 and ladder[1].is_text and parents.chaining(table, *ladder) >= 0.5
    rivals = parents.edges(table, given, *ladder) if is_chained and not given.format else []
    return rivals + ranks.propose(table, given)


def _parent_rows(table: Table, given: Reading) -> list[Reading]:
    first, last = table.used[0], table.used[-1]
    is_rows = (
        len(table.used) == 2 and last.is_integer and "-1" in last.values and not first.values & last.values
    )
    return [given.settle("parent-rows")] if is_rows or given.format else []


def _depths(table: Table, given: Reading) -> list[Reading]:
    """A column of depths that never goes down more than one step."""
    for column in stated(table, given, "depth", [c for c in table.used if len(set(c.sample)) < 30]):
        levels, name = depths(column), name_column(table, given, [column])
        if not (levels and name):
            continue
        found = [given.settle("outline", depth=column, name=name)]
        order = sorted(set(levels.values()))
        steps = [b - a for a, b in pairwise([-1, *(order.index(levels[cell]) for cell in column.cells)])]
        is_titled = words.has(column.title, {*words.DEPTHS, "rank", "indent"}) or not column.is_numeric
        is_counted = order in (list(range(len(order))), list(range(1, len(order) + 1)))
        is_outline = len(order) > 1 and max(steps) == 1 and (min(steps) < 0 or (is_titled and steps[1] == 1))
        if "depth" in given.columns or (
            is_outline and (is_titled or (is_counted and len(ranks.likely(table)) < 2))
        ):
            rivals = [reading for reading in _codes(table, given) if not (given.format or reading.doubt)]
            return found + rivals if is_titled else or_ranks(found + rivals, table, given)
    return []


def _codes(table: Table, given: Reading) -> list[Reading]:
    for column in stated(table, given, "code", table.used):
        is_tree, doubt = judge_codes(column)
        others = [c for c in table.used[:40] if c.cells != column.cells] if is_tree else []
        links = [c for c in others if not (table.has_header and c.is_integer)]
        if "code" in given.columns or (
            is_tree and all(2 * len(c.values & column.values) < len(c.values) for c in links)
        ):
            name = name_column(table, given, [column])
            found = [given.settle("codes", doubt, code=column, name=name)]
            groups = [c for c in others if c.is_text and 2 * len(c.values) <= len(table) and not depths(c)]
            is_open = any(c is name or ranks.is_level(c) or not table.has_header for c in groups)
            return or_ranks(found, table, given) if is_open else found
    return []


def judge_codes(column: Column) -> tuple[bool, str]:
    """Whether most codes extend another, and what speaks against taking that for the hierarchy."""
    if not all(map(CODE.fullmatch, column.sample)) or 2 * len(column.values) <= len(column.cells):
        return False, ""
    codes = sorted(column.values)
    above, has_marks = parents_of(codes)
    numbers = {int(re.sub(r"\D", "", code)[:18] or 0) for code in codes}
    is_running = len(codes) == len(numbers) > (max(numbers) - min(numbers)) / 2  # 1 to 99 nest too
    if not has_marks and (is_running or 2 * above.count(-1) > len(codes)):
        return False, ""
    roots = [code for code, parent in zip(codes, above) if parent < 0]
    forms = {
        re.sub(r"\d+" if has_marks else r"\d", "0", re.sub(r"[A-Za-z]+", "A", code)): code for code in roots
    }
    return True, f"codes of several forms, {show(list(forms.values()))}, have no parent" if len(
        forms
    ) > 1 else ""


def _path_column(table: Table, given: Reading) -> list[Reading]:
    columns = stated(table, given, "path", [c for c in table.used if _holds_paths(c, table, given)])
    if not columns and given.format and (not table.has_header or len(table.used) == 1):
        return [given]  # each row is a path
    if not columns and len(table.used) == 1:
        problem = (
            f"only one column has values, such as {show(table.used[0].sample[0])}, so there is no hierarchy"
        )
        raise TaxonomyError(f"{problem}: name its delimiter=, or pass format='paths' for a flat list")
    found = []
    for column in [column for column in columns if words.has(column.title, words.PATHS)] or columns:
        names: list[Column | None] = [None]
        doubt = ""
        for other in (
            [] if given.columns else [c for c in ranks.likely(table) if c not in columns and not c.is_id]
        ):
            splits = ranks.nesting(column.codes, other.codes) < 1
            if 2 * sum(map(str.__contains__, column.cells, other.cells)) > len(table):
                continue  # it repeats a name on the path
            if splits and words.is_name(other.title):  # names that share a path are its classes
                names = [other]
                break
            if words.joined(other.title) == "name" or (splits and other.number > 1 and not other.is_coded):
                names.append(other)
            elif ranks.is_level(other) and len(other.values) < len(column.values):
                doubt = f"column {show(other.key)} could be a rank too"
        reading = given.but(separator=given.separator or likeliest_separator(column.sample))
        found += [reading.settle("paths", doubt, path=column, name=name) for name in names]
    return found


def _holds_paths(column: Column, table: Table, given: Reading) -> bool:
    values, is_titled = column.sample, words.has(column.title, words.PATHS) or len(table.used) == 1
    if words.is_remark(column.title) or (column.is_id and not is_titled):
        return False
    if column.is_list and not is_titled:  # lineages keep each name under one parent, as tags do not
        pairs = {pair for value in values for pair in pairwise(["", *split(value, ">")])}
        is_tree = len({name for _, name in pairs if not name.isdigit()}) >= 0.9 * len(pairs)
        return is_tree and branches(values, ">") and not any(map(ranks.is_level, table.used))
    has_ids = len(table.used) == 2 and any(
        c.is_unique and (c.number < column.number or c.is_integer) for c in table.used
    )
    is_likely = is_titled or has_ids or branches(values, "--") or (given.format and table.has_header)
    return bool(
        strong_separator(values)
        or (
            is_likely and (column.is_text or column.is_list) and branches(values, likeliest_separator(values))
        )
    )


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
