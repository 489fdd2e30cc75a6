import gc
import itertools
import math
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import haframe_fast as hf
from haframe_fast import prediction, synthetic
from tests.classifier.trees import (
    NO_TREE,
    membership,
    node_closure,
    node_paths,
    ontologies,
    ragged_trees,
    small_tree,
)

# cat, fern, owl, dog, fish
LOGITS = torch.tensor([0.3, 0.34, 0.06, 0.28, 0.02]).log()


def logits_for(tree, scale=3.0):
    return scale * torch.randn(6, tree.num_classes, dtype=torch.float64)


def test_a_worked_example():
    tree = small_tree()
    assert prediction.top_k(LOGITS, tree, 2).names == ["fern", "cat"]
    assert prediction.rerank(LOGITS, tree, 99).names == ["cat", "dog", "fern", "owl", "fish"]
    groups = prediction.top_k(LOGITS, tree, 99, level=2)
    assert groups.names == ["mammal", "fern", "bird", "fish"]
    assert groups.labels.tolist() == [-1, 1, -1, 4]
    assert groups.probabilities.tolist() == pytest.approx([0.58, 0.34, 0.06, 0.02])
    names = [prediction.back_off(LOGITS, tree, threshold).names for threshold in (0.25, 0.5, 0.6, 1)]
    assert names == ["cat", "mammal", "animal", "(root)"]


@given(ragged_trees, st.sampled_from([1.0, 60.0]))
def test_every_value_is_accurate_however_small(tree, scale):
    logits = logits_for(tree, scale)
    probabilities = logits.softmax(1)
    for actual, expected in (
        (prediction.node_probabilities(logits, tree), probabilities @ membership(tree)),
        (prediction.expected_distance(logits, tree), probabilities @ tree.distance_matrix()),
    ):
        torch.testing.assert_close(actual, expected, rtol=1e-12, atol=0)


@given(ragged_trees, st.integers(1, 70))
def test_reranking_sorts_by_the_dense_risk(tree, k):
    logits = logits_for(tree)
    risk = logits.softmax(1) @ tree.distance_matrix()
    found = prediction.rerank(logits, tree, k)
    torch.testing.assert_close(risk.gather(1, found.labels), risk.sort().values[:, :k], rtol=0, atol=1e-12)
    assert torch.equal(found.probabilities, logits.softmax(1).gather(1, found.labels))


def test_siblings_too_unlikely_to_change_the_risk_go_by_their_logits():
    logits = torch.randn(3, 200) - 100
    logits[:, 17] = 0
    assert torch.equal(
        prediction.rerank(logits, synthetic.flat_taxonomy(200), 20).labels, logits.topk(20).indices
    )


@given(ragged_trees, st.floats(0.05, 0.99))
def test_backing_off_and_levels_equal_a_search(tree, threshold):
    logits, paths, depths = logits_for(tree), node_paths(tree), tree.tree.depths
    level = 1 + int(threshold * depths.max())
    at_level = {path[: level + 1][-1] for path in paths}
    backed, ranked = (
        prediction.back_off(logits, tree, threshold),
        prediction.top_k(logits, tree, 3, level=level),
    )
    for row, values in enumerate((logits.softmax(1) @ membership(tree)).tolist()):
        passing = [node for node, value in enumerate(values) if value >= threshold]
        assert threshold < 0.5 or backed.nodes[row] == max(passing, key=depths.__getitem__)
        assert ranked.nodes[row].tolist() == sorted(at_level, key=values.__getitem__, reverse=True)[:3]


@given(ragged_trees | ontologies)
def test_backing_off_is_nested_and_no_child_of_its_answer_qualifies(taxonomy):
    logits, ancestors, parents = logits_for(taxonomy, 1), node_closure(taxonomy), taxonomy.tree.parent_lists()
    thresholds = [0.01, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.95]
    answers = torch.stack([prediction.back_off(logits, taxonomy, each).nodes for each in thresholds], 1)
    for nodes, values in zip(answers.tolist(), (logits.softmax(1) @ membership(taxonomy)).tolist()):
        assert all(wider in ancestors(node) for node, wider in itertools.pairwise(nodes))
        for node, threshold in zip(nodes, thresholds):
            assert values[node] >= threshold
            assert all(value < threshold for value, above in zip(values, parents) if node in above)


def test_a_deep_tree_takes_few_steps_and_stays_accurate():
    tree = synthetic.chain_taxonomy(5000)
    assert len(tree._node_tables(torch.device("cpu"))._steps) < 120
    logits = -0.015 * torch.arange(5001.0)  # falls to 1e-33
    inner = torch.as_tensor(tree.tree.heights > 0)
    tails = logits.double().softmax(0).flip(0).cumsum(0).flip(0)[:-1]
    torch.testing.assert_close(
        prediction.node_probabilities(logits, tree)[inner], tails.float(), rtol=1e-6, atol=0
    )
    assert prediction.back_off(logits, tree, 0.5).names == f"group {int(math.log(2) / 0.015)}"


def test_100_000_classes_in_several_chunks():
    tree, logits = synthetic.ranked_taxonomy(100_000), 4 * torch.randn(23, 100_000)
    best, risk = prediction.rerank(logits, tree, 2).labels, prediction.expected_distance(logits, tree)
    direct = (tree.distance_matrix(best[:, 0]) * logits.double().softmax(1)).sum(1)
    torch.testing.assert_close(direct.float(), risk.min(1).values)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_leading_dimensions_and_half_types(shape, dtype):
    tree, logits = small_tree(), torch.randn(*shape, 5).to(dtype)
    assert prediction.rerank(logits, tree, 2).labels.shape == (*shape, 2)
    assert prediction.top_k(logits, tree, 2, level=1).probabilities.dtype == torch.float32
    assert prediction.back_off(logits, tree, 0.5).nodes.shape == shape
    assert prediction.node_probabilities(logits, tree).shape == (*shape, 9)
    assert prediction.expected_distance(logits, tree).shape == (*shape, 5)


def test_node_probabilities_and_risk_have_gradients():
    tree = synthetic.ragged_taxonomy(12, depth_bias=0.9)
    logits = logits_for(tree, 1).requires_grad_()
    with torch.inference_mode():  # tables first made here must serve autograd too
        prediction.rerank(logits, tree)
    assert torch.autograd.gradcheck(prediction.node_probabilities, (logits, tree))
    assert torch.autograd.gradcheck(prediction.expected_distance, (logits, tree))


def test_excluded_classes_are_never_predicted():
    tree = small_tree()
    mammals = prediction.restrict(LOGITS, tree, subtree="mammal")
    assert prediction.top_k(mammals, tree, 3).names == ["cat", "dog", None]
    assert prediction.top_k(mammals, tree, 2, level=1).names == ["animal", None]
    assert prediction.back_off(mammals, tree, 1).names == "mammal"
    # The dog is nearer to the cat than the fern is, but is not allowed.
    for classes in (["cat", "fern"], torch.tensor([1, 0])):
        two = prediction.restrict(LOGITS + torch.tensor([9, 0, 0, 0, 0]), tree, classes=classes)
        assert prediction.rerank(two, tree, 3).labels.tolist() == [0, 1, -1]
    both = prediction.restrict(LOGITS, tree, subtree="animal", classes=["owl", "fern"])
    assert both.isfinite().tolist() == [False, False, True, False, False]


def test_a_nan_row_predicts_nothing_and_spares_the_others():
    tree, logits = small_tree(), torch.stack([LOGITS, LOGITS])
    logits[0, 2] = torch.nan
    assert prediction.rerank(logits, tree).names == [[None], ["cat"]]
    assert prediction.top_k(logits, tree).names == [[None], ["fern"]]
    assert prediction.top_k(logits, tree, level=1).names == [[None], ["animal"]]
    assert prediction.back_off(logits, tree, 0.5).names == [None, "mammal"]


def test_repeated_names_need_a_path():
    paths = [
        ("bird", "Morus", "bassanus"),
        ("plant", "Morus", "alba"),
        ("plant", "Morus"),
        ("plant", "Salix", "alba"),
    ]
    tree, logits = hf.Taxonomy.from_paths(paths), torch.zeros(4)
    with pytest.raises(hf.TaxonomyError, match=r"2 nodes are named 'Morus'.*\['bird', 'Morus'\]"):
        prediction.restrict(logits, tree, subtree="Morus")
    kept = prediction.restrict(logits, tree, subtree=("plant", "Morus"))
    assert kept.isfinite().tolist() == [False, True, True, False]


@pytest.mark.parametrize("joiner", [" > ", ">"])
def test_a_path_keeps_the_whole_group_where_inner_nodes_are_classes(joiner, tmp_path):
    paths = [
        "Pets",
        "Pets > Birds",
        "Pets > Birds > Cages",
        "Pets > Fish",
        "Toys > Birds",
        "Toys > Birds > Kits",
    ]
    (tmp_path / "tree.txt").write_text("\n".join(paths))
    classes = [path.replace(" > ", joiner) for path in paths]

    for tree in (hf.Taxonomy.from_paths(paths), hf.Taxonomy.read(tmp_path / "tree.txt", classes=classes)):

        def kept(tree=tree, **options):
            return prediction.restrict(torch.zeros(6), tree, **options).isfinite().nonzero()[:, 0].tolist()

        for path in ("Pets > Birds", "Pets>Birds", ("Pets", "Birds"), ["Pets", "Birds"], "Pets > Birds > *"):
            assert kept(subtree=path) == kept(subtrees=[path]) == [1, 2], path
        assert kept(subtree="Pets") == kept(subtrees="Pets") == [0, 1, 2, 3]
        assert kept(subtrees=["Fish", ("Toys", "Birds"), "Kits"]) == [3, 4, 5]
        assert kept(subtree=tree.classes[3]) == [3]
        assert kept(classes=["Pets > Birds"]) == [1]


def test_a_rank_gives_nodes_of_that_rank_only():
    tree = hf.Taxonomy.from_table(
        {
            "class": ["Aves", "Aves", "Aves", "Mammalia", "Mammalia"],
            "order": ["Strigiformes", "Strigiformes", "", "Carnivora", "Carnivora"],
            "family": ["Strigidae", "Tytonidae", "Anatidae", "Felidae", ""],
            "species": ["a", "b", "c", "d", "e"],
        }
    )
    logits = torch.tensor([0.1, 0.2, 0.25, 0.05, 0.4]).log()
    found = prediction.top_k(logits, tree, 9, level="Family")
    assert found.names == tree.decode(found.encoded) == ["Anatidae", "Tytonidae", "Strigidae", "Felidae"]
    assert found.probabilities.tolist() == pytest.approx([0.25, 0.2, 0.1, 0.05])
    assert prediction.top_k(logits, tree, 9, level="order").names == ["Carnivora", "Strigiformes"]
    assert prediction.top_k(logits, tree, 2, level="species").labels.tolist() == [4, 2]
    with pytest.raises(hf.TaxonomyError, match="unknown rank 'famly' .did you mean 'family'"):
        prediction.top_k(logits, tree, level="famly")


def test_classes_in_dimension_1_and_numpy():
    tree, logits = small_tree(), torch.randn(2, 5, 3, 4)
    for function, place in (
        (lambda x, **dim: prediction.top_k(x, tree, 2, **dim).labels, 1),
        (lambda x, **dim: prediction.top_k(x, tree, 2, level=1, **dim).probabilities, 1),
        (lambda x, **dim: prediction.rerank(x, tree, 2, **dim).nodes, 1),
        (lambda x, **dim: prediction.back_off(x, tree, 0.6, **dim).encoded, -1),
        (lambda x, **dim: prediction.node_probabilities(x, tree, **dim), 1),
        (lambda x, **dim: prediction.expected_distance(x, tree, **dim), 1),
        (lambda x, **dim: prediction.restrict(x, tree, subtree="animal", **dim), 1),
    ):
        expected = function(logits.movedim(1, -1)).movedim(-1, place)
        assert torch.equal(function(logits, class_dim=1), expected)
        assert torch.equal(function(logits.numpy(), class_dim=1), expected)
        with pytest.raises(ValueError, match="class_dim=1"):
            function(logits)
        with pytest.raises(ValueError, match="class_dim=-1 for the last"):
            function(torch.randn(2, 5, 3, 5))


def test_a_tiny_threshold_gives_a_likely_class_and_not_the_deepest():
    assert prediction.back_off(torch.tensor([-61.0, 0, -62, -60, -9]), small_tree(), 1e-40).names == "fern"


def test_distances_that_no_tree_gives():
    taxonomy, logits = (
        hf.Taxonomy.from_distances(NO_TREE, classes=["a", "b", "c"]),
        torch.tensor([0.36, 0.3, 0.34]).log(),
    )
    assert prediction.expected_distance(logits, taxonomy).tolist() == pytest.approx([0.98, 0.87, 1.17])
    assert prediction.rerank(logits, taxonomy, 2).names == ["b", "a"]
    with pytest.raises(hf.TaxonomyError, match="no tree gives"):
        prediction.back_off(logits, taxonomy, 0.5)


@pytest.mark.parametrize("tracer", ["compile", "export", "strict export"])
@pytest.mark.parametrize(
    "function",
    [
        prediction.node_probabilities,
        prediction.expected_distance,
        lambda logits, tree: prediction.rerank(logits, tree, 2).labels,
        lambda logits, tree: prediction.back_off(logits, tree, 0.6).encoded,
    ],
    ids=["node_probabilities", "expected_distance", "rerank", "back_off"],
)
def test_a_trace_gives_the_same_answers_and_leaves_the_taxonomy_usable(function, tracer):
    tree, logits = small_tree(), torch.randn(3, 5)

    class Model(torch.nn.Module):
        def forward(self, logits):
            return function(logits, tree)

    if tracer == "compile":
        torch.compiler.reset()
        traced = torch.compile(Model(), backend="eager", fullgraph=True)
    else:
        traced = torch.export.export(Model(), (logits,), strict=tracer == "strict export").module()
    expected = function(logits, small_tree())
    assert torch.equal(traced(logits), expected)
    assert torch.equal(function(logits, tree), expected)


def test_the_cached_tables_die_with_their_taxonomy():
    taxonomy = small_tree()
    prediction.rerank(prediction.restrict(LOGITS, taxonomy, subtree="bird"), taxonomy)
    tree = weakref.ref(taxonomy.tree)
    del taxonomy
    gc.collect()
    assert tree() is None


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (prediction.top_k, {"level": 4}, "level from 1 to 3, got 4"),
        (prediction.rerank, {"k": 0}, "k of at least 1"),
        (prediction.back_off, {"threshold": 80}, "at most 1, got 80"),
        (prediction.restrict, {}, "a subtree or classes"),
        (prediction.restrict, {"classes": []}, "no class is left"),
        (prediction.restrict, {"subtree": "mamal"}, "node 'mamal' .did you mean 'mammal'"),
        (prediction.restrict, {"subtree": ["fern", "cat"]}, "A list is one path: give several subtrees"),
        (prediction.restrict, {"subtrees": []}, "no class is left"),
        (prediction.top_k, {"level": "family"}, "no rank names"),
        (prediction.restrict, {"classes": ["mammal"]}, "unknown class 'mammal'"),
    ],
)
def test_bad_arguments_are_named(function, options, message):
    with pytest.raises(ValueError, match=message):
        function(LOGITS, small_tree(), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_probabilities_are_not_taken_for_logits(dtype):
    tree, probabilities = small_tree(), torch.randn(30, 5).softmax(1).to(dtype)
    for call in (
        lambda x: prediction.back_off(x, tree, 0.5),
        lambda x: prediction.restrict(x, tree, subtree="bird"),
        lambda x: prediction.calibrate(x, torch.arange(30) % 5, tree),
        lambda x: hf.metrics.back_off_curve(x, torch.arange(30) % 5, tree),
    ):
        with pytest.raises(ValueError, match="pass their logarithm"):
            call(probabilities)
        call(probabilities.log())
    assert prediction.top_k(torch.eye(5), tree).labels[:, 0].tolist() == [0, 1, 2, 3, 4]
