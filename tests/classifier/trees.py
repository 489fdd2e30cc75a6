"""Small taxonomies, and slow plain ways to walk them."""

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
    matrix = torch.zeros(taxonomy.num_classes, taxonomy.tree.num_nodes, dtype=torch.float64)
    for label, path in enumerate(node_paths(taxonomy)):
        matrix[label, path] = 1
    return matrix
