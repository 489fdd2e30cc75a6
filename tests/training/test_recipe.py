import numpy as np
import pytest
import torch
from tqdm import tqdm

import haframe_fast as hf
from haframe_fast.synthetic import ragged_taxonomy
from haframe_fast.taxonomy.pruning import groups_as_ancestors
from haframe_fast.training.examples import Examples
from haframe_fast.training.recipe import FEW_ROWS, Recipe, default_margin, train_baseline, train_frame
from haframe_fast.training.rivals import CrossEntropy
from haframe_fast.training.temperature import apply_temperature
from tests.support import relative_error

TAXONOMY = ragged_taxonomy(12)


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        (FEW_ROWS, {}, ("means", 768, 0, 5e-4)),
        (FEW_ROWS + 1, {}, ("means", 512, 1, 2e-3)),
        (100, {"blocks": 2, "width": None}, ("means", 512, 2, 5e-4)),
        (100, {"start": "random"}, ("random", 512, 1, 2e-3)),
        (100, {"head": "paper", "learning_rate": 0.1}, ("random", 12, 2, 0.1)),
    ],
)
def test_the_recipe_suits_the_rows(rows, options, expected):
    recipe = Recipe.suited_to(
        Examples(torch.zeros(()).expand(rows, 768), torch.zeros(rows).long()), 12, **options
    )
    assert (recipe.start, recipe.width, recipe.blocks, recipe.learning_rate) == expected


@pytest.mark.parametrize(
    ("rows", "classes", "start"), [(47_005, 18_386, "random"), (39_166, 2207, "means"), (7782, 3500, "means")]
)
def test_only_many_rows_in_small_classes_start_at_random(rows, classes, start):
    assert Recipe.suited_to(Examples(torch.zeros(rows, 1), torch.zeros(rows).long()), classes).start == start


@pytest.mark.parametrize("method", ["tree", "eigen"])
def test_the_frame_and_its_baseline_start_from_the_same_good_logits(method):
    labels = torch.arange(240) % 11  # the last class has no rows
    features = (4 * torch.randn(12, 20)[labels] + torch.randn(240, 20)) * torch.logspace(-1, 3, 20) + 50
    features[:, 3] = 7
    examples, frame = Examples(features, labels), hf.build_frame(TAXONOMY, gamma=3, method=method)
    recipe = Recipe.suited_to(examples, 12, blocks=1)
    plain, framed = (recipe.make_head(examples, 12, each).eval()(features) for each in (None, frame))
    assert relative_error(frame(framed), plain) < 1e-5
    assert torch.equal(plain.argmax(1), labels)


def test_the_start_tells_apart_classes_that_lie_on_a_line():
    labels = torch.arange(300) % 5
    examples = Examples(10 * labels[:, None] + torch.randn(300, 1), labels)
    head = Recipe.suited_to(examples, 5).make_head(examples, 5, None).eval()
    assert torch.equal(head(examples.features).argmax(1), labels)


def test_rows_with_ancestor_labels_teach_both_models():
    taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak", "tree > fir"])
    # The last two features are on only in rows that are labelled with a group.
    labels = taxonomy.encode(["cat", "dog", "oak", "fir", "pet", "tree"]).repeat(20)
    examples = Examples(torch.eye(6).repeat(20, 1) + 0.2 * torch.randn(120, 6), labels)
    settings = Recipe.suited_to(examples, 4, epochs=30, learning_rate=0.2), 0, tqdm(disable=True)
    frame, state = hf.build_frame(taxonomy, gamma=3), torch.get_rng_state()
    for model in (
        train_frame(examples, frame, {"alpha": 0.1}, *settings, []),
        train_baseline(examples, taxonomy, CrossEntropy, {}, *settings),
    ):
        assert (model(torch.eye(6)[4:]).softmax(1).reshape(2, 2, 2).sum(2).diagonal() > 0.95).all()
    assert torch.equal(torch.get_rng_state(), state)


def test_the_default_margin_grows_with_the_classes():
    assert [default_margin(count, None) for count in (10, 100, 200, 2207, 18_386)] == [0, 0, 3.5, 6.7, 7]
    assert default_margin(2207, 32) == 0


@pytest.mark.parametrize("head", [hf.NarrowHead, hf.PaperHead])
def test_a_temperature_goes_into_the_weights(head, tmp_path):
    model, inputs = hf.Classifier(head(5, 12), hf.build_frame(TAXONOMY, gamma=3)), torch.randn(9, 5)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model(inputs + 1)  # moves the BatchNorm statistics
    expected = model.eval()(inputs) / 2.5
    apply_temperature(model, 2.5)
    model.save(tmp_path / "model")
    assert relative_error(hf.load_classifier(tmp_path / "model")(inputs), expected) < 1e-5


def test_groups_become_ancestors_even_above_the_new_root():
    edges = [("life", "animal"), ("animal", "pet"), ("animal", "owl"), ("pet", "cat"), ("pet", "dog")]
    whole = hf.Taxonomy.from_edges(edges, classes=["pet", "owl", "life", "dog", "cat"])
    taxonomy, labels = groups_as_ancestors(whole, np.array([True, False, True, False, False]))
    assert taxonomy == hf.Taxonomy.from_edges(edges, classes=["owl", "dog", "cat"])
    assert taxonomy.decode(labels) == ["pet", "owl", "animal", "dog", "cat"]


def test_groups_become_ancestors_and_stated_heights_stay(tmp_path):
    distances = [[0, 1, 9], [1, 0, 9], [9, 9, 0]]
    whole = hf.Taxonomy.from_distances(distances, classes=["cat", "dog", "oak"])
    whole.write(tmp_path / "tree.json")
    pets = whole.node_names[whole.tree.parents[whole.tree.class_nodes[0]]]
    listed = hf.Taxonomy.read(tmp_path / "tree.json", classes=["cat", "dog", "oak", pets])
    taxonomy, _ = groups_as_ancestors(listed, np.array([False, False, False, True]))
    assert taxonomy.distance_matrix().tolist() == distances
