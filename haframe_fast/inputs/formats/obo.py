"""OBO ontologies: terms joined by ``is_a``. Obsolete terms are left out."""

import re

from ..._core.names import show
from ...errors import TaxonomyError
from ..forest import Forest
from ..reading import Reading
from ..source import Text, line_at

STANZA = re.compile(r"(?m)^[ \t]*\[Term\][ \t]*(?:!.*)?\n((?:[ \t]*(?:[^\[\s].*)?(?:\n|\Z))*)")
TAG = re.compile(r"(?m)^[ \t]*(id|name|is_a|alt_id|is_obsolete|relationship):[ \t]*(.*)")
TRAILER = re.compile(r"\s(?:!\s|\{\w+=).*")  # a comment, or modifiers


def is_obo(text: Text) -> bool:
    return "[Term]" in text.text and bool(STANZA.search(text.text))


def read(text: Text, reading: Reading) -> Forest:
    names: dict[str, str] = {}
    edges, aliases, parts = [], [], []
    for stanza in STANZA.finditer(text.text):
        tags: dict[str, list[str]] = {}
        for tag, value in TAG.findall(stanza[1]):
            tags.setdefault(tag, []).append(re.sub(r"\\(.)", r"\1", TRAILER.sub("", value)).strip())
        if not (key := tags.get("id", [""])[0]):
            raise TaxonomyError(f"the term on line {line_at(text.text, stanza.start())} has no id")
        if "true" in tags.get("is_obsolete", ()):
            continue
        names[key] = tags.get("name", [""])[0] or names.get(key, key)
        edges += [(re.split(r"[\s!]", parent)[0], key) for parent in tags.get("is_a", [""])]
        aliases += [(alias, key) for alias in tags.get("alt_id", ())]
        if "relationship" in tags and "is_a" not in tags:
            parts.append(names[key])
    if not edges:
        raise TaxonomyError("expected an OBO file, but there is no [Term] in use")
    forest = Forest.from_keys(edges, names)
    nodes = dict(zip(*forest.ids[0]))
    nodes = {alias: nodes[key] for alias, key in aliases} | nodes
    forest.ids.append((list(nodes), list(nodes.values())))
    if 10 * len(parts) > len(names):
        forest.doubt = f"only is_a is followed, which leaves terms such as {show(parts[0])} with no parent"
    return forest
