"""OBO ontologies: terms joined by ``is_a``. Obsolete terms are left out."""

import re

from . import Forest, Job, TaxonomyError, Text, line_at, number_names, show

STANZA = re.compile(r"(?m)^[ \t]*\[Term\][ \t]*(?:!.*)?\n((?:[ \t]*(?:[^\[\s].*)?(?:\n|\Z))*)")
TAG = re.compile(r"(?m)^[ \t]*(id|name|is_a|alt_id|is_obsolete|relationship):[ \t]*(.*)")
TRAILER = re.compile(r"\s(?:!\s|\{\w+=).*")  # a comment, or modifiers


def read(text: Text, job: Job) -> Forest | None:
    if not job.format and not ("[Term]" in text.text and STANZA.search(text.text)):
        return None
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
        edges += [(parent.partition(" ")[0], key) for parent in tags.get("is_a", [""])]
        aliases += [(alias, key) for alias in tags.get("alt_id", ())]
        parts += [names[key]] * ("relationship" in tags and "is_a" not in tags)
    if not edges:
        raise TaxonomyError("expected an OBO file, but there is no [Term] in use")
    if parts:
        job.guess(f"took terms with no is_a, such as {show(parts[0])}, for roots", 'format="obo"')
    keys, (below, above) = number_names([edge[1] for edge in edges], [edge[0] for edge in edges])
    forest = Forest.from_edges([names.get(str(key), key) for key in keys], above, below)
    nodes = {str(key): node for node, key in enumerate(keys)}
    nodes = {alias: nodes[key] for alias, key in aliases} | nodes
    forest.ids.append((list(nodes), list(nodes.values())))
    return forest
