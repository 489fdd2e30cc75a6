"""The readings of a table: the detectors in falling order of evidence, until one is sure."""

import contextlib

from ..._core.names import show
from ...errors import TaxonomyError
from .. import limits
from ..formats import darwin_core
from ..reading import EDGE_FORMATS, Proposal, Reading
from ..table import Table
from . import codes, depths, members, parents, path_column, ranks


def propose(table: Table, given: Reading) -> list[Proposal]:
    if len(table.used) > limits.MAX_COLUMNS and not (given.ranks or given.format == "paths"):
        advice = "pass ranks=, or format='paths' if each row is a path"
        raise TaxonomyError(f"the table has more columns than the limit of {limits.MAX_COLUMNS:,}: {advice}")
    table.blank_out(given.missing)
    if darwin_core.has_terms(table):
        table = darwin_core.without_synonyms(table)
    if given.ranks:
        return [(given, table)]
    found: list[Reading] = []
    for detect in (detect for detect, formats in DETECTORS if given.format in (None, *formats)):
        if found:
            with contextlib.suppress(TaxonomyError):
                found += [each.but(is_rival=True) for each in detect(table, given) if not each.doubt]
        else:
            found = detect(table, given)
        if found and (given.format or not (found[-1].is_open or found[-1].doubt)):
            break
    if found:
        return [(reading, table) for reading in found]
    advice = "columns= names the column for each role, as in columns={'id': 1, 'parent': 2, 'name': 3}"
    raise TaxonomyError(f"format={given.format!r} does not fit the table, where {table.listing()}; {advice}")


def _darwin_core(table: Table, given: Reading) -> list[Reading]:
    if given.columns or not (given.format == "darwin-core" or darwin_core.has_terms(table)):
        return []
    has_ids = any(darwin_core.cells(table, "taxonid", "id"))
    has_links = any(darwin_core.cells(table, "parentnameusageid", "taxonrank"))
    return [given.settle("darwin-core")] if has_ids and has_links else []


def _titled_ranks(table: Table, given: Reading) -> list[Reading]:
    if not (ladder := ranks.titled(table)):
        return []
    is_chained = len(ladder) == 2 and ladder[1].is_text and parents.chaining(table, *ladder) >= 0.5
    rivals = parents.edges(table, given, *ladder) if is_chained and not given.format else []
    return rivals + ranks.propose(table, given)


def _parent_rows(table: Table, given: Reading) -> list[Reading]:
    first, last = table.used[0], table.used[-1]
    has_root = len(table.used) == 2 and last.is_integer and "-1" in last.cells
    is_found = given.format or (has_root and first.values.isdisjoint(last.values))
    return [given.settle("parent-rows")] if is_found else []


def _single_column(table: Table, given: Reading) -> list[Reading]:
    if len(table.used) == 1:
        problem = f"only one column has values, such as {show(table.used[0].sample[0])}"
        raise TaxonomyError(f"{problem}: name its delimiter=, or pass format='paths' for a flat list")
    return []


DETECTORS = (
    (_darwin_core, ("darwin-core", "parents")),
    (members.titled, ("children",)),
    (parents.titled, ("parents", *EDGE_FORMATS)),
    (depths.by_blanks, ("outline",)),
    (_titled_ranks, ("ranks",)),
    (_parent_rows, ("parent-rows",)),
    (parents.by_ids, ("parents",)),
    (path_column.propose, ("paths",)),
    (depths.by_number, ("outline",)),
    (codes.propose, ("codes",)),
    (_single_column, ()),
    (members.untitled, ()),
    (parents.untitled, ("parents", *EDGE_FORMATS)),
    (ranks.propose, ("ranks",)),
)
