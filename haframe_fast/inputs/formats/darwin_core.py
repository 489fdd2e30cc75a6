"""Darwin Core taxon tables, as GBIF and the Catalogue of Life export them. Synonyms are left out."""

import re
from collections.abc import Sequence
from functools import partial

from .. import words
from ..forest import Forest
from ..reading import Reading
from ..table import Table
from .columns import take_ranks

MARKS = {"parentnameusageid", "acceptednameusageid", "taxonomicstatus", "status"}
SYNONYM = re.compile("(?i)synonym|misapplied|unaccepted|not accepted|invalid")


def terms_of(table: Table) -> list[str]:
    return [words.joined(re.split("[:/]", title)[-1]) for title in table.titles]


def has_terms(table: Table) -> bool:
    return "scientificname" in terms_of(table) and not MARKS.isdisjoint(terms_of(table))


def cells(table: Table, *terms: str) -> Sequence[str]:
    """Of the first of these columns that has values."""
    columns = dict(zip(terms_of(table), table.columns))
    found = (columns[term].cells for term in terms if columns.get(term) in table.used)
    return next(found, [""] * len(table))


def without_synonyms(table: Table) -> Table:
    keys, accepted = cells(table, "taxonid", "id"), cells(table, "acceptednameusageid")
    rows = zip(keys, accepted, cells(table, "taxonomicstatus", "status"))
    is_synonym = [(key and other not in ("", key)) or SYNONYM.search(status) for key, other, status in rows]
    return table.take([row for row in range(len(table)) if not is_synonym[row]])


def read(table: Table, reading: Reading) -> Forest:
    terms, column = terms_of(table), partial(cells, table)
    # A taxon whose parent has no row hangs from its rank columns, each of which may have a row of its own.
    ranks = [rank for rank in words.BIOLOGICAL if rank in terms or rank == "species"]
    lineages = zip(*(column(rank, rank.replace("species", "specificepithet")) for rank in ranks))
    ids = [key or f"row {row}" for row, key in enumerate(column("taxonid", "id"))]
    levels, known = [rank.lower() for rank in column("taxonrank")], set(ids)
    paths = [tuple(pair for pair in zip(ranks, lineage) if pair[1]) for lineage in lineages]
    owners = {path: key for path, key, rank in zip(paths, ids, levels) if path and path[-1][0] == rank}
    names, rank_of = dict(zip(ids, column("scientificname", "canonicalname"))), dict(zip(ids, levels))
    edges = []
    for key, parent, path, rank in zip(ids, column("parentnameusageid"), paths, levels):
        path = path[: next((i for i, pair in enumerate(path) if pair[0] == rank), len(path))]
        while parent not in known and path:
            edges.append((above := owners.get(path, repr(path)), key))
            if above in names:
                break
            rank_of[above], names[above] = path[-1]
            key, path = above, path[:-1]
        else:
            edges.append(("" if parent == key or (parent not in known and len(ranks) > 1) else parent, key))
    forest = Forest.from_keys(edges, names)
    keys, nodes = forest.ids[0]
    take_ranks(forest, [rank_of.get(key, "") for key in keys], nodes)
    return forest
