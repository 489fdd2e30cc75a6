"""Taxonomies whose nodes have several parents, against a brute-force closure over their edges."""

import functools
import gzip
import io
import pickle
import random
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import haframe_fast as hf
from haframe_fast import metrics, prediction
from haframe_fast.taxonomy.pruning import are_groups, groups_as_ancestors
from haframe_fast.taxonomy.taxonomy import taxonomy_arrays, taxonomy_from
from tests.classifier.trees import (
    closure,
    membership,
    node_closure,
    ontologies,
    random_edges,
    random_ontology,
)
from tests.support import shared_file

# The dog's parent in the tree is "canid", so "pet" keeps only the cat there, and "guard" nothing.
PETS = [
    ("animal", "pet"),
    ("animal", "wild"),
    ("animal", "guard"),
    ("wild", "canid"),
    ("pet", "cat"),
    ("pet", "dog"),
    ("guard", "dog"),
    ("canid", "dog"),
    ("canid", "wolf"),
]
TERMS = {
    "T:1": ("all", []),
    "T:2": ("nerves", ["T:1"]),
    "T:3": ("growths", ["T:1"]),
    "T:4": ("brain", ["T:2"]),
    "T:5": ("glioma", ["T:3", "T:4"]),
    "T:6": ("seizure", ["T:2"]),
}


def read_terms(tmp_path, **options):
    stanzas = [
        f"[Term]\nid: {key}\nname: {name}\n" + "".join(f"is_a: {parent}\n" for parent in parents)
        for key, (name, parents) in TERMS.items()
    ]
    (tmp_path / "terms.obo").write_text("format-version: 1.2\n\n" + "\n".join(stanzas))
    return hf.Taxonomy.read(tmp_path / "terms.obo", **options)


def kept(taxonomy, subtree):
    allowed = prediction.restrict(torch.zeros(taxonomy.num_classes), taxonomy, subtree=subtree).isfinite()
    return {name for name, is_kept in zip(taxonomy.classes, allowed.tolist()) if is_kept}


def test_a_worked_example():
    taxonomy, logits = hf.Taxonomy.from_edges(PETS), torch.tensor([0.3, 0.4, 0.3]).log()
    assert taxonomy.classes == ["cat", "dog", "wolf"]
    assert taxonomy.node_names == [*taxonomy.tree.names, "guard"]
    assert (taxonomy.num_nodes, taxonomy.num_extra_parents) == (8, 3)
    values = dict(zip(taxonomy.node_names, prediction.node_probabilities(logits, taxonomy).tolist()))
    assert [values[name] for name in ("animal", "pet", "guard")] == pytest.approx([1, 0.7, 0.4])
    assert kept(taxonomy, "pet") == {"cat", "dog"}
    assert kept(taxonomy, "guard") == kept(taxonomy, "pet > dog") == {"dog"}
    assert sorted(prediction.top_k(logits, taxonomy, 9, level=1).names) == ["guard", "pet", "wild"]
    assert taxonomy.decode(taxonomy.encode(["guard", "animal > guard > dog"])) == ["guard", "dog"]
    # The dog's path is dog, pet, guard, canid and wild; the cat's is cat and pet.
    assert metrics.hierarchical_recall(taxonomy.encode(["cat"]), taxonomy.encode(["dog"]), taxonomy) == 1 / 5
    assert taxonomy != hf.Taxonomy.from_edges(PETS, multiple_parents="deepest")


@given(st.integers(3, 50), st.integers(0, 999), st.booleans())
def test_every_true_ancestor_is_kept_whatever_the_order(count, seed, inner_classes):
    taxonomy, edges = random_ontology(count, seed, inner_classes), random_edges(count, seed)
    classes, ancestors, names = taxonomy.classes, closure(edges), taxonomy.node_names
    assert set(names) == set().union(*map(ancestors, classes))
    for name in set(names):
        assert kept(taxonomy, name) == {each for each in classes if name in ancestors(each)}
    found = node_closure(taxonomy)
    for node, name in enumerate(names):
        assert {names[above] for above in found(node)} == ancestors(name)

    given_classes = classes if inner_classes else None
    random.Random(seed).shuffle(edges)
    assert hf.Taxonomy.from_edges(edges, classes=given_classes) == taxonomy
    plain = hf.Taxonomy.from_edges(edges, classes=given_classes, multiple_parents="deepest")
    assert plain.num_extra_parents == 0 and plain.tree.names == taxonomy.tree.names
    assert torch.equal(plain.distance_matrix(), taxonomy.distance_matrix())


@given(ontologies)
def test_sums_and_look_ups_count_each_class_once(taxonomy):
    logits, below = 9 * torch.randn(5, taxonomy.num_classes, dtype=torch.float64), membership(taxonomy)
    probabilities = prediction.node_probabilities(logits, taxonomy)
    torch.testing.assert_close(probabilities, logits.softmax(1) @ below, rtol=1e-12, atol=0)
    labels, nodes, ancestors = (
        torch.arange(taxonomy.num_nodes),
        taxonomy.tree.label_nodes,
        node_closure(taxonomy),
    )
    assert torch.equal(taxonomy.class_mask(labels), below.T[nodes] > 0)
    assert taxonomy.holds(labels[:, None], labels).tolist() == [
        [a in ancestors(b) for b in nodes] for a in nodes
    ]
    assert torch.equal(taxonomy.encode(taxonomy.decode(labels)), labels)

    predicted, target = torch.randint(taxonomy.num_nodes, (2, 30))
    pairs = [(ancestors(a) - {0}, ancestors(b) - {0}) for a, b in zip(nodes[predicted], nodes[target])]
    shared, named, true = np.sum([(len(a & b), len(a), len(b)) for a, b in pairs], axis=0)
    assert metrics.hierarchical_precision(predicted, target, taxonomy) == pytest.approx(shared / named)
    assert metrics.hierarchical_f1(predicted, target, taxonomy) == pytest.approx(2 * shared / (named + true))


@given(ontologies)
def test_a_level_is_right_where_the_two_classes_share_any_node_there(taxonomy):
    ancestors, parents, leaves = (
        node_closure(taxonomy),
        taxonomy.tree.parent_lists(),
        taxonomy.tree.class_nodes,
    )
    level = functools.cache(lambda node: max((level(parent) + 1 for parent in parents[node]), default=0))
    predicted, target = torch.randint(taxonomy.num_classes, (2, 30))
    pairs = list(zip(leaves[predicted], leaves[target]))
    expected = [
        np.mean([a == b or depth in map(level, ancestors(a) & ancestors(b)) for a, b in pairs])
        for depth in range(1, max(map(level, leaves)) + 1)
    ]
    assert metrics.level_accuracy(predicted, target, taxonomy) == pytest.approx(expected)


def test_node_probabilities_have_gradients():
    taxonomy = random_ontology(12, 3)
    logits = torch.randn(2, taxonomy.num_classes, dtype=torch.float64, requires_grad=True)
    assert taxonomy.num_extra_parents
    assert torch.autograd.gradcheck(prediction.node_probabilities, (logits, taxonomy))


@given(st.integers(3, 40), st.integers(0, 999))
def test_classes_that_are_groups_become_ancestor_labels(count, seed):
    taxonomy, ancestors = random_ontology(count, seed, True), closure(random_edges(count, seed))
    classes, is_group = taxonomy.classes, are_groups(taxonomy)
    assert is_group.tolist() == [
        any(name in ancestors(other) - {other} for other in classes) for name in classes
    ]
    smaller, labels = groups_as_ancestors(taxonomy, is_group)
    assert smaller.decode(labels) == classes
    assert smaller.class_mask(labels).tolist() == [
        [a in ancestors(b) for b in smaller.classes] for a in classes
    ]
    assert pickle.loads(pickle.dumps(smaller)) == smaller


def test_namesakes_are_chosen_by_id_and_not_by_line():
    rows = [("r", "", "root"), ("a", "r", "x"), ("b", "r", "x"), ("c", "a", "c"), ("d", "b", "d")]
    rows += [("e", "a", "both"), ("e", "b", "both")]
    first, second = (
        hf.Taxonomy.from_table(dict(zip(["id", "parent_id", "name"], zip(*order))))
        for order in (rows, rows[::-1])
    )
    assert first == second and first.num_extra_parents == 1


def test_a_deep_tree_with_a_second_parent_stays_small():
    edges = [(f"g{depth}", child) for depth in range(3000) for child in (f"g{depth + 1}", f"c{depth}")]
    taxonomy = hf.Taxonomy.from_edges([*edges, ("g0", "side"), ("side", "g1500")])
    assert len(taxonomy.tree.extra.parts) == 2
    assert len(kept(taxonomy, "side")) == 1501


@pytest.mark.parametrize("by_id", [True, False])
def test_an_id_and_a_name_mean_the_same_subtree(tmp_path, by_id):
    names = {key: key if by_id else name for key, (name, _) in TERMS.items()}
    taxonomy = read_terms(tmp_path, classes=list(names.values())[1:])
    frame = hf.build_frame(taxonomy, gamma=2.0)
    frame.save(tmp_path / "frame.safetensors")
    frame.load_state_dict(frame.state_dict())
    stored = [pickle.loads(pickle.dumps(taxonomy)), hf.load_frame(tmp_path / "frame.safetensors").taxonomy]
    for each in (taxonomy, frame.taxonomy, *stored):
        for key, below in {"T:2": "2456", "T:3": "35", "T:6": "6", "T:1": "23456"}.items():
            assert kept(each, key) == kept(each, TERMS[key][0]) == {names[f"T:{digit}"] for digit in below}
        assert each.encode([names["T:2"], "T:6", "seizure"]).tolist() == [0, 4, 4]
        assert are_groups(each).tolist() == [True, True, True, False, False]
    assert kept(read_terms(tmp_path), "T:2") == {"glioma", "seizure"}


@pytest.mark.parametrize("method", ["tree", "eigen"])
def test_the_parents_are_stored_with_frames_classifiers_and_pickles(tmp_path, method):
    taxonomy = random_ontology(30, 1, True)
    frame = hf.build_frame(taxonomy, gamma=2.0, method=method)
    frame.save(tmp_path / "frame.safetensors")
    assert b'"format_version":"3"' in (tmp_path / "frame.safetensors").read_bytes()
    hf.Classifier(hf.NarrowHead(4, frame.dim), frame).save(tmp_path / "model.safetensors")
    torch.save(taxonomy, buffer := io.BytesIO())
    assert len(taxonomy.node_names) > taxonomy.tree.num_nodes
    assert hf.load_frame(tmp_path / "frame.safetensors").taxonomy == taxonomy
    assert hf.load_classifier(tmp_path / "model.safetensors").frame.taxonomy == taxonomy
    assert pickle.loads(pickle.dumps(frame)).taxonomy == taxonomy
    assert torch.load(io.BytesIO(buffer.getvalue()), weights_only=True) == taxonomy


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ([[1, 5], [7, 5], [0, 8]], "between nodes"),
        ([[7, 5], [1, 5], [0, 7]], "in order"),
        ([[1, 5], [0, 7]], "no empty group"),
        ([[2, 5], [7, 5], [0, 7]], "no empty group"),
        ([[1, 5], [7, 5]], "below the root"),
        ([[4, 3], [7, 5], [0, 7]], "no cycle"),
    ],
)
def test_stored_edges_are_checked(edges, message):
    arrays = taxonomy_arrays(hf.Taxonomy.from_edges(PETS))
    assert arrays["extra_edges"].tolist() == [[1, 5], [7, 5], [0, 7]]
    with pytest.raises(ValueError, match=message):
        taxonomy_from(arrays | {"extra_edges": np.array(edges)})


@pytest.mark.parametrize("all_terms", [False, True], ids=["leaves", "all terms by id"])
def test_the_human_phenotype_ontology(all_terms):
    path = shared_file("taxonomies/hp.obo.gz")
    stanzas = gzip.decompress(path.read_bytes()).decode().split("\n\n")
    stanzas = [text for text in stanzas if text.startswith("[Term]") and "is_obsolete: true" not in text]
    titles = dict(re.search(r"id: (.*)\nname: (.*)", text).groups() for text in stanzas)
    ancestors = closure(
        (parent, key)
        for key, text in zip(titles, stanzas)
        for parent in re.findall(r"(?m)^is_a: (\S+)", text)
    )
    taxonomy = hf.Taxonomy.read(path, classes=list(titles)[1:] if all_terms else None)
    keys = {title: key for key, title in titles.items()} | {key: key for key in titles}
    assert len(keys) == 2 * len(titles)
    classes = [keys[name] for name in taxonomy.classes]

    logits = 3 * torch.randn(len(classes), dtype=torch.float64)
    expected = dict.fromkeys(titles, 0.0)
    for key, value in zip(classes, logits.softmax(0).tolist()):
        for above in ancestors(key):
            expected[above] += value
    actual = dict(zip(taxonomy.node_names, prediction.node_probabilities(logits, taxonomy).tolist()))
    leaves = set(titles) - {above for key in titles for above in ancestors(key) - {key}}
    names = {key: key if all_terms and key in leaves else title for key, title in titles.items()}
    np.testing.assert_allclose([actual[names[key]] for key in titles], list(expected.values()), rtol=1e-12)

    for key in ("HP:0002664", "HP:0000707", *random.Random(0).sample(list(titles), 20)):
        below = {name for name, own in zip(taxonomy.classes, classes) if key in ancestors(own)}
        assert kept(taxonomy, key) == kept(taxonomy, titles[key]) == below
    if all_terms:
        assert len(kept(taxonomy, "Neoplasm")) == 709
        return
    predicted, target = torch.randint(len(classes), (2, 2000))
    pairs = [(ancestors(classes[a]), ancestors(classes[b])) for a, b in zip(predicted, target)]
    f1 = sum(2 * (len(a & b) - 1) for a, b in pairs) / sum(len(a) + len(b) - 2 for a, b in pairs)
    assert metrics.hierarchical_f1(predicted, target, taxonomy) == pytest.approx(f1, rel=1e-12)
