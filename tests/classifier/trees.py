"""Small taxonomies and ontologies, and slow plain ways to walk them."""

import collections
import functools
import random

import torch
from hypothesis import strategies as st

import haframe_fast as hf
from haframe_fast import synthetic

# Labels 0 to 4. The fern lies two levels above the cat.
PATHS = ["animal/mammal/cat", "fern", "animal/bird/owl", "animal/mammal/dog", "animal/fish"]
NO_TREE = [[0, 1, 2], [1, 0, 1.5], [2, 1.5, 0]]

ragged_trees = st.builds(
    synthetic.ragged_taxonomy, st.integers(2, 60), seed=st.integers(0, 999), depth_bias=st.floats(0, 1)
)


def small_tree():
    return hf.Taxonomy.from_paths(path.split("/") for path in PATHS)


def node_paths(taxonomy):
    """For each class, its nodes from the root down."""
    paths = []
    for node in taxonomy.tree.class_nodes.tolist():
        paths.append([node])
        while (parent := int(taxonomy.tree.parents[paths[-1][0]])) >= 0:
            paths[-1].insert(0, parent)
    return paths


def membership(taxonomy):
    """[classes, nodes], 1 where the class is at or below the node."""
    matrix = torch.zeros(taxonomy.num_classes, taxonomy.num_nodes, dtype=torch.float64)
    ancestors = node_closure(taxonomy)
    for label, leaf in enumerate(taxonomy.tree.class_nodes.tolist()):
        matrix[label, list(ancestors(leaf))] = 1
    return matrix


def random_edges(num_nodes, seed):
    """(parent, child) pairs in which nodes have up to three parents. The root has two leaves of its own."""
    rng = random.Random(seed)
    edges = [("n0", "left"), ("n0", "right")]
    for node in range(1, num_nodes):
        parents = rng.choices(range(max(0, node - rng.choice([4, 99])), node), k=rng.choice([1, 1, 2, 3]))
        edges += [(f"n{parent}", f"n{node}") for parent in parents]
    return edges


def random_ontology(num_nodes, seed, inner_classes=False):
    """Its classes are the leaves, or a random half of all nodes."""
    classes = None
    if inner_classes:
        classes = [
            "left",
            "right",
            *random.Random(seed).sample([f"n{n}" for n in range(num_nodes)], num_nodes // 2),
        ]
    return hf.Taxonomy.from_edges(random_edges(num_nodes, seed), classes=classes)


ontologies = st.builds(random_ontology, st.integers(3, 50), st.integers(0, 999), st.booleans())


def closure(edges):
    """A function from a name to the set of that name and all names above it."""
    parents = collections.defaultdict(list)
    for parent, child in edges:
        parents[child].append(parent)
    ancestors = functools.cache(lambda name: frozenset([name]).union(*map(ancestors, parents[name])))
    return ancestors


def node_closure(taxonomy):
    """`closure` for the numbers of the nodes."""
    return closure((up, node) for node, ups in enumerate(taxonomy.tree.parent_lists()) for up in ups)
