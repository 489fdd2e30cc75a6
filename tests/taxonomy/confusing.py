"""Random trees in each form, with names and extra columns chosen to confuse."""

import csv
import io
import json
import re

import yaml

WORDS = re.split(" ", "oak fir wolf fox kite saw mug hoe rye elm yak cod awl jam urn ink fig owl bee ant")
HEADER_WORDS = re.split(" ", "parent child name id family genus class type label level data children code")
PHRASES = [
    "Child care",
    "Weight class",
    "2 Star Hotels",
    "Toys & Games",
    "A320",
    "AC/DC",
    "Misc.",
    "no",
    "007",
]
ODD = ["1", "2", "10", "737", "3.5", "n01", "n02", "T1", "T1-1", "a, b", "x; y", "-1", "#1", "NA", "Level 1"]
TITLES = [
    None,
    ["level1", "level2", "level3", "level4"],
    ["order", "family", "genus", "species"],
    ["department", "author", "weight class", "variant"],
    ["Reich", "Stamm", "Gattung", "Art"],
    ["genre", "group", "type", "name"],
]
EXTRAS = {
    "id": lambda rng, row: str(row + 101),
    "count": lambda rng, row: str(rng.randint(1, 50)),
    "score": lambda rng, row: f"{rng.random():.2f}",
    "notes": lambda rng, row: rng.choice(["", "", "check this one"]),
    "definition": lambda rng, row: f"Number {row}.\nIncludes:\n  - this, and that\n  - 1.1 more",
    "photographer": lambda rng, row: f"p{rng.randint(1, 99):02}",
    "in_use": lambda rng, row: str(rng.randint(0, 1)),
    "colour": lambda rng, row: rng.choice(["red", "blue"]),
    "tags": lambda rng, row: [rng.choice(WORDS), rng.choice(WORDS)],
    "rgb": lambda rng, row: [rng.randint(0, 3), rng.randint(0, 255)],
}


def random_paths(rng):
    """The leaves' paths. Names are distinct, and the tree has one root or several."""
    pool = WORDS + [f"{a} {b}" for a in WORDS[:6] for b in WORDS[6:12]] * rng.randint(0, 1)
    pool += [word + end for word in WORDS for end in ("s", "let")]
    odd = rng.choice([[], HEADER_WORDS, PHRASES, ODD, list(map(str, range(1, 60))), HEADER_WORDS + ODD])
    names = iter(sorted(pool + odd, key=lambda name: rng.random() * (0.3 if name in odd else 1)))
    paths, is_ragged = [()], rng.random() < 0.4
    for depth in range(rng.randint(2, 3)):
        paths = [
            longer
            for path in paths
            for longer in (
                [path]
                if len(path) < depth
                or (is_ragged and path != paths[0] and len(paths) > 2 and rng.random() < 0.2)
                else [
                    (*path, next(names))
                    for _ in range(rng.randint(1 if depth and path != paths[0] else 2, 3))
                ]
            )
        ]
    root = (next(names),) * (rng.random() < 0.5 or min(map(len, paths)) == 1)  # an edge needs a parent
    return rng.sample([root + path for path in paths], len(paths))


def saved_somehow(text, rng):
    text = text.replace("\r\n", "\n") + rng.choice(["", "\n", "\n\n  \n"])
    text = rng.choice(["", "", "\n", "# made today\n"]) + text
    return text.replace("\n", rng.choice(["\n", "\r\n"])).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))


def distances(taxonomy):
    rows = zip(taxonomy.classes, taxonomy.distance_matrix().tolist())
    return {name: dict(zip(taxonomy.classes, row)) for name, row in rows}


def spellings(paths, rng):
    """The name of each form, and the tree in it, or None where the form cannot hold it."""
    nodes = sorted({path[:end] for path in paths for end in range(1, len(path) + 1)})
    ids = {node: str(number + 1) for number, node in enumerate(rng.sample(nodes, len(nodes)))}
    edges = [node[-2:] for node in rng.sample(nodes, len(nodes)) if len(node) > 1]
    delimiter, depth = rng.choice(",;\t"), max(map(len, paths))

    def below(node):
        return [other for other in nodes if other[:-1] == node]

    def table(titles, rows):
        rows = [list(row) + [""] * (len(titles or ()) - len(row)) for row in rows]
        titles = titles and list(titles)
        if not titles:  # anyone would take a first row of such words for a header
            rows.sort(key=lambda row: not set(row).isdisjoint(HEADER_WORDS))
            if not set(rows[0]).isdisjoint(HEADER_WORDS):
                return None
        for extra in rng.sample(sorted(EXTRAS), rng.randint(0, 2)) if titles else ():
            if extra not in titles:
                titles.insert(place := rng.choice([0, len(titles)]), extra)
                for number, row in enumerate(rows):
                    row.insert(place, EXTRAS[extra](rng, number))
        if titles and rng.random() < 0.3:
            return json.dumps([dict(zip(titles, row)) for row in rows])
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerows([titles, *rows] if titles else rows)
        return text.getvalue()

    def keyed(node):
        return {child[-1]: keyed(child) for child in below(node)} or None

    def objects(node):
        return [{"name": child[-1], "children": objects(child)} for child in below(node)]

    def newick(node):
        return f"({','.join(map(newick, below(node)))})" * bool(below(node)) + f"'{''.join(node[-1:])}'"

    titles = rng.choice(TITLES)
    yield "ranks", table(titles and titles[-depth:], paths)
    yield "edges", table(rng.choice([None, ["parent", "child"], ["Oberbegriff", "Begriff"]]), edges)
    yield "child-parent", table(rng.choice([None, ["name", "parent"]]), [edge[::-1] for edge in edges])
    yield "parents", table(["id", "parent_id", "name"], [(ids[n], ids.get(n[:-1], ""), n[-1]) for n in nodes])
    if depth > 2:
        yield "children", table(None, [(n[-1], *(c[-1] for c in below(n))) for n in nodes if below(n)])
    codes = {n: ".".join(str(below(n[:end]).index(n[: end + 1]) + 1) for end in range(len(n))) for n in nodes}
    yield "codes", table(["code", "title"], [(codes[node], node[-1]) for node in nodes])
    yield "depths", table(["level", "name"], [(len(node), node[-1]) for node in nodes])
    yield "stairs", table(TITLES[1][:depth], [[*("" for _ in node[1:]), node[-1]] for node in nodes])
    yield "path column", table(["id", "path"], [(ids[path], " > ".join(path)) for path in paths])
    separator = rng.choice([" > ", "--", "|", "::"])
    yield "paths", "\n".join(map(separator.join, rng.choice([paths, nodes])))
    yield "paths with ids", "\n".join(f"{ids[node]} - {' > '.join(node)}" for node in nodes)
    step, bullet = rng.choice([("  ", ""), ("\t", ""), ("  ", "- "), ("--", " ")])
    yield "outline", "\n".join(f"{step * (len(node) - 1)}{bullet}{node[-1]}" for node in nodes)
    yield "keys", json.dumps(keyed(()))
    yield "yaml", yaml.safe_dump(keyed(()))
    yield "objects", json.dumps(objects(()))
    yield "newick", newick(()) + ";"
    terms = (
        f"id: X:{ids[n]}\nname: {n[-1]}\n" + f"is_a: X:{ids.get(n[:-1])}\n" * (len(n) > 1) for n in nodes
    )
    yield "obo", "".join(f"[Term]\n{term}\n" for term in terms)
