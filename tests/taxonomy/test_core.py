"""The tree and its distances against brute force."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from haframe_fast import Taxonomy, TaxonomyError
from tests.taxonomy.helpers import (
    EDGES,
    assert_same,
    brute_distances,
    chain_up,
    edges_of,
    forests,
    lineages,
)


@given(forests())
def test_classes_are_the_sorted_leaves(parents):
    taxonomy = Taxonomy.from_edges(edges_of(parents))
    assert taxonomy.classes == sorted(set(parents) - set(parents.values()))
    expected = brute_distances(parents, taxonomy.classes)
    assert taxonomy.distance_matrix().tolist() == expected
    labels = torch.arange(taxonomy.num_classes)
    assert taxonomy.distance(labels[:, None], labels).tolist() == expected
    assert taxonomy.height == np.max(expected)


@given(forests(), st.data())
def test_any_nodes_as_classes_prune_before_heights_are_taken(parents, data):
    nodes = sorted({*parents, *parents.values()})
    classes = data.draw(st.lists(st.sampled_from(nodes), min_size=2, unique=True))
    expected = brute_distances(parents, classes)
    by_edges = Taxonomy.from_edges(edges_of(parents), classes=classes)
    by_paths = Taxonomy.from_paths(chain_up(parents, name)[::-1] for name in classes)
    for taxonomy in (by_edges, by_paths):
        assert taxonomy.classes == classes
        assert taxonomy.distance_matrix().tolist() == expected
        assert taxonomy.height == np.max(expected)


@given(forests(), st.data())
def test_the_order_of_the_edges_changes_nothing(parents, data):
    edges = edges_of(parents)
    first = Taxonomy.from_edges(edges).tree
    second = Taxonomy.from_edges(data.draw(st.permutations(edges + edges[:2]))).tree
    assert first.names == second.names
    for name in ("parents", "heights", "class_nodes"):
        assert np.array_equal(getattr(first, name), getattr(second, name))


@given(forests())
def test_the_arrays_describe_a_depth_first_order(parents):
    tree = Taxonomy.from_edges(edges_of(parents)).tree
    above = dict(enumerate(tree.parents.tolist()))
    del above[0]
    chains = [chain_up(above, leaf) for leaf in tree.class_nodes.tolist()]
    for node in range(tree.num_nodes):
        below = sorted(tree.positions[label] for label, chain in enumerate(chains) if node in chain)
        assert below == list(range(tree.begins[node], tree.ends[node]))
        assert tree.depths[node] == len(chain_up(above, node)) - 1


def test_the_canonical_order_is_fixed():
    """Stored frames lay their features out in it."""
    taxonomy = Taxonomy.from_paths(["b/p/4", "a/2", "3", "b/1", "a/0", "c/5", "b/p/6"])
    assert [taxonomy.classes[label] for label in taxonomy.tree.labels] == list("3514620")


@given(forests(), st.floats(0.3, 3))
def test_an_ultrametric_gives_back_its_tree_and_heights(parents, power):
    source = Taxonomy.from_edges(edges_of(parents))
    matrix = (torch.arange(40.0).double() ** power)[source.distance_matrix().long()]
    recovered = Taxonomy.from_distances(matrix, classes=source.classes)
    assert recovered.is_tree
    assert recovered.classes == source.classes
    assert recovered.distance_matrix().equal(matrix)
    forks = (np.bincount(source.tree.parents[1:]) > 1).sum()
    assert recovered.tree.num_nodes == source.num_classes + forks


def test_distances_that_no_tree_gives_are_kept():
    matrix = [[0, 1, 2], [1, 0, 1.5], [2, 1.5, 0]]
    taxonomy = Taxonomy.from_distances(matrix, classes=list("abc"))
    assert not taxonomy.is_tree
    assert taxonomy.distance_matrix().tolist() == matrix
    with pytest.raises(TaxonomyError, match="not an ultrametric.*'a'"):
        _ = taxonomy.tree


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[0, 1, 1], [1, 0, 1]], "square"),
        ([[0]], "at least two"),
        ([[0, 1], [2, 0]], "symmetric"),
        ([[1, 1], [1, 0]], "diagonal"),
        ([[0, 0], [0, 0]], "positive"),
        ([[0, np.nan], [np.nan, 0]], "finite"),
        ([[0, "a"], [1, 0]], "numbers"),
        (np.array([[0, 1j], [1j, 0]]), "real"),
    ],
)
def test_bad_matrices(matrix, message):
    with pytest.raises(TaxonomyError, match=message):
        Taxonomy.from_distances(matrix)


@pytest.mark.parametrize("rule", ["all", "error", "first", "deepest"])
@pytest.mark.parametrize("loop", [["xy", "yz", "zx"], ["xx"], ["rx", "xy", "yx"]])
def test_a_cycle_is_named(loop, rule):
    with pytest.raises(TaxonomyError, match="cycle.*'x'"):
        Taxonomy.from_edges([tuple(edge) for edge in ["ra", "rb", *loop]], multiple_parents=rule)


def test_several_parents():
    edges = [tuple(edge) for edge in ["rp", "px", "ra", "ab", "bx", "by", "rz"]]
    with pytest.raises(TaxonomyError, match="'x' is under 'p', 'b'.*multiple_parents="):
        Taxonomy.from_edges(edges, multiple_parents="error")
    assert lineages(Taxonomy.from_edges(edges, multiple_parents="first")) == ["p/x", "a/b/y", "z"]
    # 'p' loses its only child, and does not become a class for that.
    assert lineages(Taxonomy.from_edges(edges, multiple_parents="deepest")) == ["a/b/x", "a/b/y", "z"]
    assert lineages(Taxonomy.from_edges(edges, classes=["y", "z"])) == ["a/b/y", "z"]
    with pytest.raises(TaxonomyError, match="expected multiple_parents"):
        Taxonomy.from_edges(edges, multiple_parents="last")


@given(forests(several_roots=False), st.data())
def test_deepest_keeps_the_longest_path_whatever_the_order(parents, data):
    pairs = st.tuples(st.integers(0, len(parents)), st.integers(0, len(parents))).filter(
        lambda p: p[0] < p[1]
    )
    edges = edges_of(parents) + [(f"n{a}", f"n{b}") for a, b in data.draw(st.lists(pairs, max_size=6))]
    edges += [("n0", "spare")]
    longest = {"n0": 0, "spare": 1}
    for node in range(1, len(parents) + 1):
        longest[f"n{node}"] = 1 + max(longest[parent] for parent, child in edges if child == f"n{node}")
    taxonomy = Taxonomy.from_edges(edges, multiple_parents="deepest")
    assert taxonomy.tree.depths[taxonomy.tree.class_nodes].tolist() == [longest[n] for n in taxonomy.classes]
    shuffled = Taxonomy.from_edges(data.draw(st.permutations(edges)), multiple_parents="deepest")
    assert lineages(shuffled) == lineages(taxonomy)


def test_five_thousand_levels():
    edges = [(f"g{level}", name) for level in range(5000) for name in (f"g{level + 1}", f"c{level}")]
    taxonomy = Taxonomy.from_edges(edges, classes=["c0", "c4999", "g5000"])
    assert taxonomy.distance([0, 1], [1, 2]).tolist() == [5000, 1]
    assert Taxonomy.from_paths([range(5000), [*range(4999), "x"], [0, "y"]]).height == 4999


def test_copies_and_the_class_list_are_independent():
    taxonomy = Taxonomy.from_edges(EDGES)
    taxonomy.classes.reverse()
    assert taxonomy.classes[0] == "007"
    assert_same(copy.deepcopy(taxonomy), taxonomy)
    assert_same(pickle.loads(pickle.dumps(taxonomy)), taxonomy)
