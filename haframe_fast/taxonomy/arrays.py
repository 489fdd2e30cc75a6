"""A tree as named arrays, for frame files and pickles.

A right checksum rules out damage, but not a faulty writer, and the kernels trust these arrays.
"""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

import numpy as np

from .ontology import Ontology
from .tree import Name, Tree, arrange_tree

Arrays = dict[str, np.ndarray]


def require(holds: bool | np.bool_, what: str) -> None:
    if not holds:
        raise ValueError(f"expected {what}")


def json_array(value: Any, width: int = 0) -> np.ndarray:
    return np.frombuffer(json.dumps(value, separators=(",", ":")).ljust(width).encode(), dtype=np.uint8)


def names_from(array: np.ndarray) -> list[Name]:
    names = json.loads(array.tobytes())
    require(isinstance(names, list) and set(map(type, names)) <= {str, int}, "a list of names")
    return names


def tree_arrays(tree: Tree, ranks: bool) -> Arrays:
    """Without `ranks`, they leave out what equality ignores: the ranks and the aliases."""
    arrays = {"parents": tree.parents, "heights": tree.heights, "class_nodes": tree.class_nodes}
    if ranks and tree.node_ranks is not None:
        arrays |= {"ranks": json_array(tree.ranks), "node_ranks": tree.node_ranks}
    if ranks and tree.aliases:
        arrays["aliases"] = json_array(tree.aliases)
    if tree.extra is not None:
        arrays |= {"extra_edges": tree.extra.edges, "outside_names": json_array(tree.extra.names)}
    return arrays | {"names": json_array(tree.names)}


def tree_from(arrays: Arrays) -> Tree:
    """Raises ValueError or KeyError unless they hold a canonical tree."""
    parents, heights, leaves = arrays["parents"], arrays["heights"], arrays["class_nodes"]
    count = len(names := names_from(arrays["names"]))
    require(parents.shape == heights.shape == (count,), "one parent, height and name a node")
    require(parents.dtype == leaves.dtype == np.int64, "int64 nodes")
    require(heights.dtype == np.float64, "float64 heights")
    require(((parents >= -1) & (parents < np.arange(count))).all(), "every parent before its children")
    require(leaves.ndim == 1 and ((leaves >= 0) & (leaves < count)).all(), "classes that are nodes")
    tree, _ = arrange_tree(parents, names, leaves, heights)
    same = np.array_equal(tree.parents, parents) and np.array_equal(tree.class_nodes, leaves)
    require(same, "one tree in canonical order, whose leaves are the classes")
    grows = (heights[parents[1:]] > heights[1:]).all() and np.isfinite(heights[0])
    require(grows and not heights[leaves].any(), "heights that grow from 0 to the root")
    if "ranks" in arrays:
        ranks, node_ranks = tuple(map(str, names_from(arrays["ranks"]))), arrays["node_ranks"]
        require(node_ranks.dtype == np.int64 and node_ranks.shape == (count,), "one int64 rank a node")
        require(((node_ranks >= -1) & (node_ranks < len(ranks))).all(), "ranks that have names")
        tree = replace(tree, ranks=ranks, node_ranks=node_ranks)
    if "extra_edges" in arrays:
        tree = _with_ontology(tree, names_from(arrays["outside_names"]), arrays["extra_edges"])
    if "aliases" in arrays:
        tree = replace(tree, aliases=tuple(names_from(arrays["aliases"])))
        require(len(tree.aliases) == len(tree.all_names), "one alias a node")
    return tree


def needs_ontology_format(arrays: Arrays) -> bool:
    """Whether they hold what the formats from before ontologies would drop unseen."""
    return "extra_edges" in arrays or "aliases" in arrays


def _with_ontology(tree: Tree, names: list[Name], edges: np.ndarray) -> Tree:
    count = tree.num_nodes + len(names)
    require(edges.dtype == np.int64 and edges.shape[1:] == (2,) and len(edges) > 0, "int64 extra edges")
    require(((edges >= 0) & (edges < count)).all(), "extra edges between nodes")
    require((np.diff(edges[:, 1] * count + edges[:, 0]) > 0).all(), "extra edges in order")
    extra = Ontology(tree.parents, tuple(names), edges)
    tree = replace(tree, extra=extra)
    groups = np.sort(tree.label_nodes[len(tree.class_nodes) :])
    require(
        np.array_equal(np.unique(tree.all_edges()[0]), groups), "no empty group, and no class with a child"
    )
    require((extra.levels[1:] > 0).all(), "every node below the root, with no cycle")
    return tree
