"""Small trees written out by hand, and the design's rules applied by brute force."""

import ast
import re
from itertools import pairwise

from hypothesis import strategies as st

# The sample that most files in these tests spell out. Its names are ones that readers tend to mangle.
PATHS = [
    ("life", "animal", "cat", "007"),
    ("life", "animal", "cat", "lion"),
    ("life", "animal", "dog", "NA"),
    ("life", "animal", "dog", "wolf"),
    ("life", "plant", "café", "null"),
    ("life", "plant", "café", "piñón"),
    ("life", "plant", "oak", "red"),
]
EDGES = list(dict.fromkeys(pair for path in PATHS for pair in pairwise(path)))


def lineages(taxonomy):
    """For each class in label order, the names from below the root down to it, joined by '/'."""
    tree, result = taxonomy.tree, []
    for node in tree.class_nodes:
        names = []
        while node > 0:
            names.append(str(tree.names[node]))
            node = tree.parents[node]
        result.append("/".join(reversed(names)))
    return result


def assert_sample(taxonomy):
    assert lineages(taxonomy) == ["/".join(path[1:]) for path in sorted(PATHS, key=lambda path: path[-1])]


def assert_same(actual, expected):
    assert actual.classes == expected.classes
    assert actual.distance_matrix().equal(expected.distance_matrix())


def offered(error):
    """The options of each reading that a refusal lists, as a user would paste them."""
    calls = [
        ast.parse(f"read({text})", mode="eval")
        for text in re.findall(r"(?m)^  .*?: (format=.*)$", str(error))
    ]
    return [{option.arg: ast.literal_eval(option.value) for option in call.body.keywords} for call in calls]


def chain_up(parents, node):
    chain = [node]
    while chain[-1] in parents:
        chain.append(parents[chain[-1]])
    return chain


def brute_distances(parents, classes):
    """`parents` maps a child to its parent."""
    chains = [[*chain_up(parents, name), "top"] for name in classes]
    inner = {name for chain in chains for name in chain[1:]}
    chains = [[("leaf", chain[0]), *chain] if chain[0] in inner else chain for chain in chains]
    height = {}
    for chain in chains:
        for steps, name in enumerate(chain):
            height[name] = max(height.get(name, 0), steps)
    return [[height[next(name for name in a if name in b)] for b in chains] for a in chains]


@st.composite
def forests(draw, several_roots=True):
    """A child-to-parent mapping with at least two leaves, in a random order."""
    parents = {"n1": "n0", "n2": "n0"}
    for node in range(3, draw(st.integers(3, 30))):
        above = draw(st.integers(-1 if several_roots else 0, node - 1))
        parents[f"n{node}"] = f"n{above}" if above >= 0 else f"root{node}"
    return dict(draw(st.permutations(list(parents.items()))))


def edges_of(parents):
    return [(parent, child) for child, parent in parents.items()]
