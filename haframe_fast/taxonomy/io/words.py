"""What the title of a column or a JSON key suggests about its values. It proves nothing by itself."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

MAIN_RANKS = ("kingdom", "phylum", "class", "order", "family", "tribe", "genus", "species")
BIOLOGICAL = ("domain", *(start + rank for rank in MAIN_RANKS for start in ("super", "", "sub", "infra")))
LADDERS = (
    BIOLOGICAL,
    ("supercategory", "category", "subcategory", "subsubcategory"),
    ("supergroup", "group", "subgroup"),
    ("coarse", "mid", "middle", "medium", "fine"),
    ("grandparent", "parent", "child", "grandchild"),
)
DEPTHS = {"level", "lvl", "tier", "depth"}
LEVEL_STEMS = {*DEPTHS, "l", "rank", "category", "cat", "col", "column", "v"}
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
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:200]).lower()
    return (name.lower(),) if name.lower() in VOCABULARY else tuple(re.findall(r"[^\W\d_]+|\d+", spaced))


def joined(name: str) -> str:
    return "".join(tokens(name))


def has(name: str, vocabulary: set[str]) -> bool:
    return not vocabulary.isdisjoint(tokens(name))


is_child, is_remark = partial(has, vocabulary=CHILDREN - {"node"}), partial(has, vocabulary=REMARKS)


def is_parent(name: str) -> bool:
    return has(name, PARENTS) and not has(name, {"is", "has", "grand"})


def is_id(name: str) -> bool:
    return bool(tokens(name)) and (tokens(name)[-1] in IDS or tokens(name)[0] == "id")


def is_name(name: str) -> bool:
    return name_order(name) <= len(NAMES)


def name_order(name: str) -> int:
    """Lower for a likelier column of class names."""
    is_other = "name" not in tokens(name) or is_parent(name) or is_remark(name)
    return NAMES.index(joined(name)) if joined(name) in NAMES else len(NAMES) + is_other


def is_plain(name: str) -> bool:
    """Whether it has no word but those that columns are named by, as ``parent_id`` or ``Level 2``."""
    parts = [part for part in tokens(name) if not part.isdecimal()]
    if len(parts) < len(tokens(name)):
        return has(name, LEVEL_STEMS) and set(parts) <= VOCABULARY | LEVEL_STEMS
    return joined(name) in VOCABULARY or (bool(parts) and set(parts) <= VOCABULARY | DEPTHS | {"tax", "sub"})


def has_keys(row: Sequence[str]) -> bool:
    return known_cells(row) > 1 and any(is_plain(c) and (is_parent(c) or joined(c) == "id") for c in row)


def are_roles(row: Sequence[str]) -> bool:
    """Whether the cells name the parts of a hierarchy: a parent and a node, two ends, or ranks."""
    plain = [cell for cell in row[:100] if is_plain(cell)]
    return has_keys(row) or sum(joined(cell) in ENDS for cell in plain) > 1 or bool(ladders(plain))


def ladders(titles: Sequence[str]) -> list[list[list[int]]]:
    """Each run of two or more ranks that the titles name, as the columns of each step from the top."""
    found: dict[Any, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for column, name in enumerate(titles):
        for ladder in LADDERS:
            if (place := step(name, ladder)) is not None:
                found[ladder][place].append(column)
        if (level := numbered(name)) and not is_remark(name):
            found[level[0]][level[1]].append(column)
    return [[steps[place] for place in sorted(steps)] for steps in found.values() if len(steps) > 1]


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
    plain = [cell for cell in row[:100] if len(tokens(cell)) < 5 and not re.search(r"\d", cell)]
    words = sum(has(cell, VOCABULARY) or joined(cell) in VOCABULARY for cell in plain)
    return words + (len(levels) if len(set(levels)) < len(levels) else 0)
