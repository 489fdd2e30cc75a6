"""What the name of a column or of a JSON key says about its values."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache

_MAIN_RANKS = ("kingdom", "phylum", "class", "order", "family", "tribe", "genus", "species")
BIOLOGICAL = (
    "domain",
    *(prefix + rank for rank in _MAIN_RANKS for prefix in ("super", "", "sub", "infra")),
)
LADDERS = (
    BIOLOGICAL,
    ("supercategory", "category", "subcategory", "subsubcategory"),
    ("supergroup", "group", "subgroup"),
    ("coarse", "mid", "middle", "medium", "fine"),
    ("grandparent", "parent", "child", "grandchild"),
)
LEVEL_STEMS = {"level", "lvl", "l", "tier", "rank", "depth", "category", "cat", "col", "column", "v"}
# In falling order of preference.
NAMES = ("name", "scientificname", "classname", "displayname", "title", "label", "preflabel", "leaf", "text")
LABELS = ("label", "labelid", "labelindex", "classid", "classindex", "classidx", "target", "index", "idx")
PARENTS = {"parent", "parents", "parentid", "parentname", "pid", "hypernym", "hypernyms", "broader"}
CHILDREN = {"child", "children", "childid", "childname", "hyponym", "narrower", "node"}
ENDS = {"source", "target", "from", "to", "src", "dst", "head", "tail"}  # either may be the parent
IDS = {"id", "ids", "uid", "uuid", "code", "key", "wnid", "taxid", "index", "idx", "accession", "sku"}
PATHS = {"path", "paths", "lineage", "taxon", "taxonomy", "hierarchy", "breadcrumb", "breadcrumbs"}
REMARKS = {
    *("note", "notes", "comment", "comments", "remark", "remarks", "description", "definition", "gloss"),
    *("url", "uri", "link", "file", "filename", "filepath", "image", "images", "dir", "date", "created"),
    *("updated", "count", "weight", "confidence", "score", "sort", "split", "synonyms", "author", "status"),
}
GROUPINGS = {
    *("department", "section", "segment", "sector", "division", "type", "subtype", "kind", "topic"),
    *("item", "product", "brand", "manufacturer", "maker", "make", "model", "variant", "concept", "term"),
}
VOCABULARY = {*GROUPINGS, *NAMES, *PARENTS, *CHILDREN, *ENDS, *IDS, *PATHS, *REMARKS, *sum(LADDERS, ())}


@lru_cache(maxsize=1024)
def tokens(name: str) -> tuple[str, ...]:
    """``parentTaxID`` and ``Parent tax id`` both give parent, tax, id."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:200])
    whole = name.lower()
    return (whole,) if whole in VOCABULARY else tuple(re.findall(r"[^\W\d_]+|\d+", spaced.lower()))


def joined(name: str) -> str:
    return "".join(tokens(name))


def has(name: str, vocabulary: set[str]) -> bool:
    return not vocabulary.isdisjoint(tokens(name))


def is_parent(name: str) -> bool:
    return has(name, PARENTS) and not has(name, {"is", "has", "grand"})


def is_child(name: str) -> bool:
    return has(name, CHILDREN - {"node"})


def is_id(name: str) -> bool:
    return bool(tokens(name)) and (tokens(name)[-1] in IDS or tokens(name)[0] == "id")


def is_remark(name: str) -> bool:
    return has(name, REMARKS)


def name_preference(name: str) -> int | None:
    """Lower for a likelier column of class names, None for one that is not."""
    if joined(name) in NAMES:
        return NAMES.index(joined(name))
    return len(NAMES) if "name" in tokens(name) and not (is_parent(name) or is_remark(name)) else None


def step(name: str, ladder: Sequence[str]) -> int | None:
    """The place on `ladder` of a name such as ``Sub-Family`` or ``ebird_order``."""
    parts = list(tokens(name))
    while len(parts) > 1 and parts[0] in ("sub", "super", "infra", "grand"):
        parts[:2] = [parts[0] + parts[1]]
    steps = [ladder.index(part) for part in parts if part in ladder]
    return steps[0] if len(steps) == 1 and not is_remark(name) else None


def numbered(name: str) -> tuple[tuple[str, ...], int] | None:
    """``Level 2 name`` gives (level, name) and 2."""
    stem = tuple(part for part in tokens(name) if not part.isdecimal())
    numbers = [part for part in tokens(name) if part.isdecimal()]
    return (stem, int(numbers[0])) if stem and len(numbers) == 1 else None


def known_cells(row: Sequence[str]) -> int:
    """How many cells read like column names."""
    levels = [level[0] for cell in row[:100] if (level := numbered(cell)) and LEVEL_STEMS & set(level[0])]
    plain = [
        cell for cell in row[:100] if len(tokens(cell)) < 5 and not any(map(str.isdecimal, tokens(cell)))
    ]
    words = sum(has(cell, VOCABULARY) or joined(cell) in VOCABULARY for cell in plain)
    return words + (len(levels) if len(set(levels)) < len(levels) else 0)
