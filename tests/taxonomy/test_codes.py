"""Labels of inner nodes, rank names, and equality."""

import pickle
import random

import numpy as np
import pytest
import torch

from haframe_fast import Taxonomy, TaxonomyError

SHOP = ["Pets > Birds > Cages", "Pets > Birds > Seed", "Toys > Birds > Kite", "Toys > Ball", "Pets > Birds"]
RANKED = {
    "order": ["Carnivora", "Carnivora", "Carnivora", "Primates"],
    "family": ["Felidae", "Felidae", "", "Hominidae"],
    "genus": ["Felis", "Lynx", "Nandinia", "Homo"],
}


def node_of(taxonomy, label):
    return np.flatnonzero(taxonomy.tree.heights > 0)[label - taxonomy.num_classes]


def test_classes_come_first_and_inner_nodes_follow_in_the_trees_order():
    taxonomy = Taxonomy.from_paths(SHOP)
    labels = taxonomy.encode(["Kite", "Birds", "Pets > Birds", ["Toys", "Ball", None], "Toys"])
    assert labels.dtype == torch.int64
    assert labels[:4].tolist() == [2, 4, 4, 3]
    assert taxonomy.tree.names[node_of(taxonomy, labels[4])] == "Toys"
    tree = taxonomy.tree
    for path, below in {"Pets > Birds > *": {0, 1, 4}, "Toys > Birds": {2}}.items():
        node = node_of(taxonomy, int(taxonomy.encode(path)))
        assert set(tree.labels[tree.begins[node] : tree.ends[node]]) == below


def test_bad_names_and_labels_are_explained():
    taxonomy = Taxonomy.from_paths(SHOP[:4])
    with pytest.raises(TaxonomyError, match="several nodes are named 'Birds'.*Pets > Birds"):
        taxonomy.encode(["Birds"])
    with pytest.raises(TaxonomyError, match="'Kyte' .did you mean 'Kite'"):
        taxonomy.encode(["Kyte"])
    with pytest.raises((ValueError, IndexError), match="9"):
        taxonomy.decode([9])


@pytest.mark.parametrize("seed", range(20))
def test_encode_takes_back_what_decode_gives(seed):
    rng = random.Random(seed)
    words = ["a", "b", "*", "a > b", "#7", 3, "3"][: 2 + seed % 6]
    paths = {tuple(rng.choices(words, k=rng.randint(1, 4))): None for _ in range(15)}
    taxonomy = Taxonomy.from_paths(list(paths))
    labels = torch.arange(taxonomy.tree.num_nodes)
    assert torch.equal(taxonomy.encode(taxonomy.decode(labels)), labels)
    assert taxonomy.decode(labels[:2, None]) == [[name] for name in taxonomy.classes[:2]]


def test_ranks_stay_right_past_a_blank_and_survive_storage(tmp_path):
    taxonomy = Taxonomy.from_table(RANKED)
    copies = [taxonomy, pickle.loads(pickle.dumps(taxonomy))]
    for suffix in ["json", "csv"]:
        taxonomy.write(tmp_path / f"tree.{suffix}")
        copies.append(Taxonomy.read(tmp_path / f"tree.{suffix}"))
    for copy in copies:
        assert copy.ranks == ["order", "family", "genus"]
        ranks = dict(zip(copy.tree.names, copy.node_ranks))
        assert [ranks[name] for name in ("(root)", "Primates", "Felidae", "Nandinia")] == [-1, 0, 1, 2]


def test_equal_taxonomies_compare_equal_and_hash_alike():
    matrix = [[0, 1, 3], [1, 0, 2.5], [3, 2.5, 0]]
    made = [
        [Taxonomy.from_paths(SHOP), Taxonomy.from_paths(SHOP[::-1]), Taxonomy.from_distances(matrix)]
        for _ in range(2)
    ]
    assert [[a == b for a in made[0]] for b in made[1]] == np.eye(3, dtype=bool).tolist()
    assert len({*made[0], *made[1]}) == 3
