"""What the title of a column or a JSON key says about its values."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache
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
DEPTHS = {"level", "lvl", "tier", "depth", "ebene", "niveau", "nivel"}
LEVEL_STEMS = {*DEPTHS, "l", "rank", "category", "cat", "col", "column", "v", "child"}
# In falling order of preference.
NAMES = ("name", "scientificname", "classname", "displayname", "title", "label", "preflabel", "leaf", "text")
CAPTIONS = {"description", "titel", "bezeichnung", "libellé", "nom", "nombre"}  # name a code
LABELS = {"label", "labelid", "labelindex", "classid", "classindex", "classidx", "target", "index", "idx"}
PARENTS = {"parent", "parents", "parentid", "parentname", "pid", "hypernym", "hypernyms", "broader"}
PARENTS |= {"isa", "subclassof", "childof", "partof", "belongsto", "oberbegriff", "oberkategorie"}
LINKS = {
    "up",
    "of",
    "under",
    "above",
    "super",
    "upper",
    "father",
    "mother",
    "padre",
    "eltern",
    "ref",
    "subof",
}
CHILDREN = {"child", "children", "childid", "childname", "hyponym", "narrower"}
MEMBERS = {"children", "childids", "members", "subcategories", "subclasses", "hyponyms", "narrower", "items"}
# Either end may be the parent.
ENDS = {"source", "target", "from", "to", "src", "dst", "head", "tail", "subject", "object"}
IDS = {"id", "ids", "uid", "uuid", "code", "key", "wnid", "taxid", "index", "idx", "accession", "sku"}
IDS |= {"uri", "iri"}
PATHS = {"path", "paths", "lineage", "taxon", "taxonomy", "hierarchy", "breadcrumb", "breadcrumbs"}
ALIASES = {"common", "vernacular", "latin", "english", "alias", "acronym", "abbreviation", "short", "slug"}
REMARKS = {
    *("note", "notes", "comment", "comments", "remark", "remarks", "description", "definition", "gloss"),
    *("url", "uri", "link", "file", "filename", "filepath", "image", "images", "dir", "date", "created"),
    *("updated", "count", "weight", "confidence", "score", "sort", "split", "synonyms", "author", "status"),
    *("colour", "color", "price", "tags", "photographer", "annotator", "license", "licence", "source"),
    *("curator", "collector", "observer", "reviewer", "contributor", "uploader", "labeler", "labeller"),
    *("supplier", "vendor", "username", "email", "timestamp", "caption", "sentence", "abstract"),
}
# Mostly facts about an example, but ranks in some taxonomies.
FACTS = {"example", "synonym", "keyword", "keywords", "location", "site", "owner", "user", "sample", "camera"}
FLAGS = {"true", "false", "yes", "no", "y", "n"}
GROUPINGS = {
    *("department", "section", "segment", "sector", "division", "type", "subtype", "kind", "topic", "genre"),
    *("item", "product", "brand", "manufacturer", "maker", "make", "model", "variant", "concept", "term"),
    *("commodity", "theme", "scenario", "intent", "begriff", "obergruppe", "untergruppe"),
    *("breed", "clade", "kategorie", "gruppe", "familie", "gattung", "catégorie", "famille", "categoría"),
    *(word for ladder in LADDERS for word in ladder),
}
LEAVES = {"class", "item", "product", "variant", "breed", "fine", "child", "leaf"}
SUBJECTS = {
    *("system", "subsystem", "component", "defect", "area", "field", "discipline", "industry", "occupation"),
    *("aisle", "bereich", "warengruppe", "artikel", "hauptkategorie", "unterkategorie", "grupo", "categoria"),
    *("schlüssel", "nummer", "titel", "bezeichnung", "string", "classes", "names", "labels", "categories"),
}
VOCABULARY = {
    *SUBJECTS,
    *GROUPINGS,
    *NAMES,
    *PARENTS,
    *CHILDREN,
    *ENDS,
    *IDS,
    *PATHS,
    *REMARKS,
    "node",
    "rank",
}
EVERYDAY = {"family", "order", "class", "kingdom", "domain", "tribe", "child", "children", "fine", "medium"}
EVERYDAY |= {"key", "leaf", "text", "model", "product", "item", "type", "kind", *ENDS, *REMARKS, *SUBJECTS}
HEADING = re.compile(
    r"(?i)taxonom|hierarch|tree of|categories|classes|classification|export|version|\blist\b|\b20\d\d\b"
)


@lru_cache(maxsize=1024)
def tokens(title: str) -> tuple[str, ...]:
    """``parentTaxID`` and ``Parent tax id`` both give parent, tax, id. ``Sub-Family`` is one word."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title[:200]).lower()
    parts = re.findall(r"[^\W\d_]+|\d+", re.sub(r"\b(sub|super|infra|grand)[-_ ]", r"\1", spaced))
    whole = "".join(parts)
    return (whole,) if whole in PARENTS and parts[0] != "parent" else tuple(parts)


def joined(title: str) -> str:
    return "".join(tokens(title))


def has(title: str, vocabulary: Collection[str]) -> bool:
    return joined(title) in vocabulary or any(token in vocabulary for token in tokens(title))


@lru_cache(maxsize=1024)
def is_parent(title: str) -> bool:
    return has(title, PARENTS) and not has(title, {"is", "has"})


def is_id(title: str) -> bool:
    parts = tokens(title)
    return bool(parts) and (parts[-1] in IDS or parts[0] == "id" or joined(title) in {"parentid", "childid"})


def is_remark(title: str) -> bool:
    """The last word counts: a "weight class" is a class, and a "class weight" a weight."""
    return has(title, REMARKS) and tokens(title)[-1] not in GROUPINGS


def is_aside(title: str) -> bool:
    """Whether it says that the column holds depths, or other names for what another column names."""
    return joined(title) in DEPTHS or has(title, ALIASES)


def is_heading(line: str) -> bool:
    """Whether it reads like the title of a whole file."""
    return bool(HEADING.search(line))


def name_order(title: str) -> int:
    """Lower for a likelier column of class names."""
    if joined(title) in NAMES:
        return NAMES.index(joined(title))
    is_named = has(title, {"name", "label", "title"}) and not (is_parent(title) or is_remark(title))
    return len(NAMES) if is_named and not is_id(title) else len(NAMES) + 1


def is_name(title: str) -> bool:
    return name_order(title) <= len(NAMES)


def is_translation(title: str) -> bool:
    return bool(re.fullmatch(r"(?i)(?:name|label|title)[_ ][a-z]{2}", title))


def is_plain(title: str) -> bool:
    """Whether it has no word but those that columns are named by, as ``parent_id`` or ``Level 2``."""
    parts = {part for part in tokens(title) if not part.isdecimal()}
    if re.search(r"\d", title):
        return has(title, LEVEL_STEMS) and parts <= VOCABULARY | LEVEL_STEMS
    return joined(title) in VOCABULARY or (bool(parts) and parts <= VOCABULARY | DEPTHS | {"tax"})


def is_title(cell: str) -> bool:
    """Whether it is plain, and would hardly name a class."""
    return all(map(is_plain, re.split(r"[>/|;]", cell))) and joined(cell) not in EVERYDAY


def count_titles(row: Sequence[str]) -> int:
    """How many cells read like titles of columns."""
    short = [cell for cell in row[:100] if len(tokens(cell)) < 5]
    return sum(is_plain(cell) or (has(cell, VOCABULARY) and not re.search(r"\d", cell)) for cell in short)


def are_roles(row: Sequence[str]) -> bool:
    """Whether the cells name the parts of a hierarchy: a parent and a node, two ends, or ranks."""
    plain = [cell for cell in row[:100] if is_plain(cell)]
    has_keys = count_titles(row) > 1 and any(is_parent(cell) or joined(cell) == "id" for cell in plain)
    return has_keys or sum(joined(cell) in ENDS for cell in plain) > 1 or bool(ladders(plain))


def ladders(titles: Sequence[str]) -> list[list[list[int]]]:
    """Each run of two or more ranks that the titles name, as the columns of each step from the top."""
    found: dict[Any, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for column, title in enumerate(titles):
        parts = () if is_remark(title) else tokens(title)
        if parts[-1:] == ("group",):  # a "species group" is no species
            parts = tuple(part for part in parts if part not in BIOLOGICAL)
        for ladder in LADDERS:
            if len(steps := [ladder.index(part) for part in parts if part in ladder]) == 1:
                found[ladder][steps[0]].append(column)
        if len(numbers := [part for part in parts if part.isdecimal()]) == 1 < len(parts):
            found[tuple(part for part in parts if part not in numbers)][int(numbers[0])].append(column)
    return [[steps[place] for place in sorted(steps)] for steps in found.values() if len(steps) > 1]
