"""One hierarchy in every text format."""

import json

from tests.taxonomy.helpers import EDGES, PATHS

NAMES = ["life", *(child for _, child in EDGES)]
IDS = {name: 101 + number for number, name in enumerate(NAMES)}
PARENT = {child: parent for parent, child in EDGES}
RANKS = ("domain", "kingdom", "genus", "species")


def lines(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def children(name):
    return [child for parent, child in EDGES if parent == name]


def as_objects(name):
    return {"name": name, "children": [as_objects(child) for child in children(name)]}


def as_keys(name):
    return {child: as_keys(child) for child in children(name)}


def as_newick(name):
    return f"({','.join(map(as_newick, children(name)))}){name}:0.5" if children(name) else f"{name}:1e-2"


def as_outline(name, step, lead=""):
    return f"{lead}{name}\n" + "".join(as_outline(child, step, step + lead) for child in children(name))


def as_term(name):
    above = f"is_a: T:{IDS[PARENT[name]]} ! {PARENT[name]}\n" if name in PARENT else ""
    return f"[Term]\nid: T:{IDS[name]}\nname: {name}\n{above}\n"


def dump(value):
    return json.dumps(value, ensure_ascii=False, indent=1) + "\n"


RECORDS = [{"id": IDS[name], "name": name, "parent_id": IDS.get(PARENT.get(name))} for name in NAMES]
LINE_SAMPLES = {
    "edges.csv": lines([("parent", "child"), *EDGES]),
    "edges-bare.csv": lines(EDGES),
    "edges-semicolons.csv": lines([("child", "parent"), *(edge[::-1] for edge in EDGES)], ";"),
    "edges-child-first.tsv": lines((edge[::-1] for edge in EDGES), "\t"),
    "edges-spaces.txt": lines(EDGES, " "),
    "paths-arrows.txt": lines(PATHS, " > "),
    "paths-slashes.txt": lines(PATHS, "/"),
    "paths-ids.txt": lines(((IDS[path[-1]], " > ".join(path)) for path in PATHS), " - "),
    "paths-column.csv": lines([("id", "path"), *((IDS[path[-1]], "/".join(path)) for path in PATHS)]),
    "ranks.csv": lines([RANKS, *PATHS]),
    "ranks-bare.csv": lines(PATHS),
    "ranks-unknown.tsv": lines([("world", "realm", "kind", "name"), *PATHS], "\t"),
    "paths-dashes.txt": lines(PATHS, "--"),
    "children.tsv": lines(((name, *children(name)) for name in NAMES if children(name)), "\t"),
    "parents.csv": lines([RECORDS[0], *((r["id"], r["name"], r["parent_id"] or "") for r in RECORDS)]),
}
SAMPLES = LINE_SAMPLES | {
    "ranks.json": dump([dict(zip(RANKS, path)) for path in PATHS]),
    "parents.json": dump({"version": "1", "categories": RECORDS}),
    "parents.jsonl": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS),
    "objects.json": dump(as_objects("life")),
    "keys.json": dump({"life": as_keys("life")}),
    "lists.json": dump({name: children(name) for name in NAMES if children(name)}),
    "child-to-parent.json": dump(PARENT),
    "pairs.json": dump(EDGES),
    "indented.txt": as_outline("life", "  "),
    "bullets.md": as_outline("life", "    ", "- "),
    "keys.yaml": as_outline("life", "  ").replace("\n", ":\n"),
    "terms.obo": "".join(map(as_term, NAMES)),
    "tree.nwk": as_newick("life") + ";\n",
}


def _distance(a, b):
    return sum(x != y for x, y in zip(a, b))


_ROWS = sorted(PATHS, key=lambda path: path[-1])
# These cannot hold the sample's names, so they are compared with their own clean reading.
OTHER_SAMPLES = {
    "nodes.dmp": lines(((IDS[n], IDS[PARENT.get(n, n)], "no rank\t|") for n in NAMES), "\t|\t"),
    "prefixed.tsv": lines(((IDS[p[-1]], "k__{1}; g__{2}; s__{3}".format(*p)) for p in PATHS), "\t"),
    "matrix.csv": lines(
        [("", *(p[-1] for p in _ROWS)), *((a[-1], *(_distance(a, b) for b in _ROWS)) for a in _ROWS)]
    ),
}
