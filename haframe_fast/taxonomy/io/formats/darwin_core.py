"""Darwin Core taxon tables, as GBIF and the Catalogue of Life export them. Synonyms are left out."""

import re
from collections.abc import Sequence
from itertools import compress

from . import Forest, Job, Table, number_names, take_ranks, words

MARKS = {"parentnameusageid", "acceptednameusageid", "taxonomicstatus"}
SYNONYM = re.compile("(?i)synonym|misapplied|unaccepted|not accepted|invalid")


def read(table: Table, job: Job) -> Forest | Table | None:
    terms = [words.joined(re.split("[:/]", title)[-1]) for title in table.titles]
    if "scientificname" not in terms or {*MARKS, "status"}.isdisjoint(terms):
        return None
    columns = {words.joined(re.split("[:/]", title)[-1]): c for title, c in zip(table.header, table.columns)}

    def column(*names: str) -> Sequence[str]:
        return list(compress(next((columns[n] for n in names if n in columns), [""] * len(kept)), kept))

    kept = [True] * len(table)
    rows = zip(column("taxonid", "id"), column("acceptednameusageid"), column("taxonomicstatus", "status"))
    kept = [not (key and accepted not in ("", key)) and not SYNONYM.search(s) for key, accepted, s in rows]
    job.notes.append(f"left out {kept.count(False):,} synonyms")
    has_links = any(column("parentnameusageid")) or any(column("taxonrank"))
    if job.format == "ranks" or not (has_links and any(column("taxonid", "id"))):
        return None if all(kept) else Table(table.header, [list(compress(c, kept)) for c in table.columns])

    # A taxon whose parent has no row hangs from its rank columns, each of which may have a row of its own.
    ranks = [rank for rank in words.BIOLOGICAL if rank in terms or rank == "species"]
    lineages = zip(*(column(rank, rank.replace("species", "specificepithet")) for rank in ranks))
    ids = [key or f"row {row}" for row, key in enumerate(column("taxonid", "id"))]
    levels, known = [rank.lower() for rank in column("taxonrank")], set(ids)
    paths = [tuple(pair for pair in zip(ranks, lineage) if pair[1]) for lineage in lineages]
    owners = {path: key for path, key, rank in zip(paths, ids, levels) if path and path[-1][0] == rank}
    nodes = dict(zip(ids, zip(column("scientificname", "canonicalname"), levels)))
    edges = []
    for key, parent, path, rank in zip(ids, column("parentnameusageid"), paths, levels):
        path = path[: next((i for i, pair in enumerate(path) if pair[0] == rank), len(path))]
        while parent not in known and path:
            edges.append((above := owners.get(path, repr(path)), key))
            if above in nodes:
                break
            key, nodes[above], path = above, path[-1][::-1], path[:-1]
        else:
            edges.append(("" if parent == key or (parent not in known and len(ranks) > 1) else parent, key))
    keys, (below, above_nodes) = number_names([edge[1] for edge in edges], [edge[0] for edge in edges])
    described = [nodes.get(str(key), (key, "")) for key in keys]
    forest = Forest.from_edges([name or k for k, (name, _) in zip(keys, described)], above_nodes, below)
    forest.ids.append((list(map(str, keys)), range(len(keys))))
    take_ranks(forest, [rank for _, rank in described], range(len(keys)))
    return forest
