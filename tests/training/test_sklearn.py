import importlib
import pickle
import sys

import numpy as np
import pytest
import torch

import haframe_fast as hf
from haframe_fast.cli import main
from tests.cli.fitting import CLASSES, EDGES, arrays, write_files
from tests.support import run_page, shared_file

pd = pytest.importorskip("pandas")
pytest.importorskip("sklearn")

from joblib import parallel_config  # noqa: E402
from sklearn.datasets import load_iris  # noqa: E402
from sklearn.ensemble import BaggingClassifier, StackingClassifier, VotingClassifier  # noqa: E402
from sklearn.linear_model import LogisticRegression  # noqa: E402
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402
from sklearn.preprocessing import StandardScaler  # noqa: E402
from sklearn.utils.estimator_checks import parametrize_with_checks  # noqa: E402

from haframe_fast.sklearn import HAFrameClassifier, hierarchical_scorer  # noqa: E402

TAXONOMY = hf.Taxonomy.from_edges([line.split(",") for line in EDGES.split()[1:]], classes=CLASSES)
ROWS = arrays(120)
X, NAMES = ROWS["features"], ROWS["classes"][ROWS["labels"]]
PATHS = ["animal bird owl", "animal pet cat", "tree  oak", "animal pet dog", "tree  fir", "animal bird hen"]
RANKS = np.array([path.split(" ") for path in PATHS], dtype=object)[ROWS["labels"]]
NOT_REPEATS = {
    "check_sample_weight_equivalence_on_dense_data": "repeated rows make other batches than weights do"
}


@pytest.mark.filterwarnings("ignore:no taxonomy is given")
@parametrize_with_checks([HAFrameClassifier(epochs=1)], expected_failed_checks=lambda _: NOT_REPEATS)
def test_the_checks_of_scikit_learn(estimator, check):
    check(estimator)


def test_it_trains_the_model_that_fit_trains(tmp_path, monkeypatch):
    write_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert main(["fit", "tree.csv", "train.npz", "--test", "test.npz", "--save", "model", "--quiet"]) == 0
    train = arrays(289)
    model = HAFrameClassifier(TAXONOMY).fit(train["features"], train["classes"][train["labels"]])
    expected = hf.load_classifier("model")(torch.tensor(X).float()).softmax(1)[:, np.argsort(CLASSES)]
    assert model.classes_.tolist() == sorted(CLASSES)
    np.testing.assert_allclose(model.predict_proba(X), expected.detach(), atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"start": "random", "epochs": 30, "learning_rate": 0.02}])
def test_sample_weights_settle_rows_that_disagree(options):
    twice, others = np.tile(X, (2, 1)), np.roll(NAMES, 1)
    for weights, expected in {(20, 1): NAMES, (1e-3, 0.02): others}.items():
        model = HAFrameClassifier(TAXONOMY, **options).fit(
            twice, [*NAMES, *others], np.repeat(weights, len(X))
        )
        assert model.score(X, expected) > 0.9


def test_a_weight_counts_as_repeated_rows_do():
    twice, y, counts = np.tile(X, (2, 1)), np.append(NAMES, np.roll(NAMES, 1)), np.repeat([3, 1], len(X))
    model = HAFrameClassifier(TAXONOMY, alpha=0, temperature=1, epochs=100, learning_rate=0.05)
    weighted = model.fit(twice, y, counts).predict_proba(X)
    repeated = model.fit(twice.repeat(counts, 0), y.repeat(counts)).predict_proba(X)
    assert np.abs(weighted - repeated).max() < 0.05


def test_a_row_of_weight_zero_is_left_out():
    seen = NAMES != "cat"
    weighted, cut = (
        HAFrameClassifier(TAXONOMY).fit(X, NAMES, seen),
        HAFrameClassifier(TAXONOMY, temperature=1),
    )
    assert weighted.predict(X).tolist() == cut.fit(X[seen], NAMES[seen]).predict(X).tolist()
    with pytest.raises(ValueError, match="Negative values"):
        cut.fit(X, NAMES, -np.ones(len(X)))


def test_answers_at_a_stated_accuracy():
    train, test = arrays(3000, noise=0.6), arrays(2000, seed=1, noise=0.6)
    model = make_pipeline(StandardScaler(), HAFrameClassifier(TAXONOMY, calibration=0.4))
    model.fit(train["features"], train["classes"][train["labels"]])
    for accuracy in (0.8, 0.95):
        nodes = TAXONOMY.encode(model.predict(test["features"], accuracy=accuracy))
        assert TAXONOMY.holds(nodes, test["labels"]).double().mean() == pytest.approx(accuracy, abs=0.03)
    sets = model.predict(test["features"], accuracy=0.9, max_nodes=None)
    held = [CLASSES[label] in names for label, names in zip(test["labels"], sets)]
    assert np.mean(held) == pytest.approx(0.9, abs=0.03)
    with pytest.raises(ValueError, match="not calibrated"):
        HAFrameClassifier(TAXONOMY).fit(X, NAMES).predict(X, accuracy=0.9)


def test_classes_that_y_lacks_are_not_predicted():
    seen = NAMES != "cat"
    model = HAFrameClassifier(TAXONOMY).fit(pd.DataFrame(X[seen]), pd.Series(NAMES[seen], dtype="category"))
    assert set(model.predict(X)) == set(model.classes_) == set(CLASSES) - {"cat"}
    np.testing.assert_allclose(model.predict_proba(X).sum(1), 1, atol=1e-6)


@pytest.mark.parametrize("taxonomy", [None, TAXONOMY])
def test_rank_columns_with_blanks_and_ancestors(taxonomy):
    y = pd.DataFrame(RANKS.copy())
    y.iloc[:24, 2] = np.nan
    model = HAFrameClassifier(taxonomy).fit(X, y)
    assert model.classes_.tolist() == sorted(path.split(" ") for path in PATHS)
    assert model.score(X, RANKS) == (model.predict(X) == RANKS).all(1).mean() > 0.9
    assert model.taxonomy_.distance(*model.taxonomy_.encode(["cat", "owl"])) == 2
    y = y.fillna("")  # scikit-learn itself cannot sort NaN among names
    assert cross_val_score(model, X, y, cv=2, scoring=hierarchical_scorer(), error_score="raise").min() > 0.7


def test_without_partial_labels_a_short_path_is_a_class():
    paths = ["pet > cat", "pet > dog", "pet", "oak"] * 30
    assert len(HAFrameClassifier().fit(X, paths).classes_) == 3
    assert HAFrameClassifier(partial_labels=False).fit(X, paths).classes_.tolist() == sorted(set(paths))


@pytest.mark.parametrize("taxonomy", [None, TAXONOMY])
def test_ragged_paths(taxonomy):
    y = [list(filter(None, path)) for path in RANKS.tolist()]
    assert len(set(map(len, y))) > 1
    model = HAFrameClassifier(taxonomy).fit(X, y)
    assert model.classes_.tolist() == sorted(map(list, set(map(tuple, y))))
    assert model.score(X, y) == np.mean([a == b for a, b in zip(model.predict(X), y)]) > 0.9
    assert 0.9 < hierarchical_scorer()(model, X, y) <= 1


@pytest.mark.parametrize("kind", [int, float, bool])
def test_a_matrix_of_several_labels_is_not_taken_for_ranks(kind):
    with pytest.raises(ValueError, match="matrix of 0 and 1"):
        HAFrameClassifier().fit(X, (X[:, :3] > 0).astype(kind))


def test_a_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), HAFrameClassifier(TAXONOMY, epochs=1))
    scoring = {name: hierarchical_scorer(metric=name) for name in ("f1", "distance")}
    grid = {"haframeclassifier__start": ["random", "means"]}
    search = GridSearchCV(pipeline, grid, scoring=scoring, refit="distance", cv=2).fit(X, NAMES)
    assert search.best_params_ == {"haframeclassifier__start": "means"}
    found, true = TAXONOMY.encode(search.predict(X + 0.4 * X[::-1])), TAXONOMY.encode(NAMES)
    assert (
        scoring["f1"](search, X + 0.4 * X[::-1], NAMES)
        == hf.metrics.hierarchical_f1(found, true, TAXONOMY)
        < 1
    )


def test_the_scorer_takes_any_classifier():
    model = LogisticRegression().fit(X, NAMES)
    expected = TAXONOMY.distance(TAXONOMY.encode(model.predict(X)), TAXONOMY.encode(NAMES[::-1])).mean()
    assert hierarchical_scorer(TAXONOMY, metric="distance")(model, X, NAMES[::-1]) == pytest.approx(-expected)
    with pytest.raises(ValueError, match="give one to hierarchical_scorer"):
        hierarchical_scorer()(model, X, NAMES)


def taxonomy_of(classes):
    return hf.Taxonomy.from_edges([line.split(",") for line in EDGES.split()[1:]], classes=classes)


@pytest.mark.filterwarnings("error")
def test_integers_are_positions_in_a_stated_order():
    labels = ROWS["labels"]
    with pytest.raises(ValueError, match="bare integers.*classes="):
        HAFrameClassifier(pickle.loads(pickle.dumps(taxonomy_of(None)))).fit(X, labels)
    with pytest.raises(ValueError, match="runs from 1 to 6"):
        HAFrameClassifier(TAXONOMY).fit(X, labels + 1)
    by_name, by_position = (HAFrameClassifier(TAXONOMY).fit(X, y).predict_proba(X) for y in (NAMES, labels))
    np.testing.assert_allclose(by_position[:, np.argsort(CLASSES)], by_name, atol=1e-6)
    assert (cross_val_predict(HAFrameClassifier(TAXONOMY), X, labels, cv=2) == labels).mean() > 0.9


RENUMBERING = {
    "cross_val_predict": lambda model, y: cross_val_predict(model, X, y, cv=2, method="predict_proba"),
    "in a search": lambda model, y: cross_val_predict(
        GridSearchCV(model, {"gamma": [3.0]}, cv=2, error_score="raise"), X, y, cv=2, method="predict_proba"
    ),
    "voting": lambda model, y: VotingClassifier([("ours", model)], n_jobs=2).fit(X, y),
    "stacking": lambda model, y: StackingClassifier([("ours", model)], cv=2).fit(X, y),
    "bagging": lambda model, y: BaggingClassifier(model, 2).fit(X, y),
}


@pytest.mark.parametrize("name", RENUMBERING)
def test_renumbered_labels_that_could_be_other_classes_are_refused(name):
    paths = np.array([" > ".join(filter(None, path)) for path in RANKS])
    fewer = np.where(NAMES == "dog", "cat", NAMES)
    for taxonomy, y in [(TAXONOMY, NAMES), (None, paths), (taxonomy_of(sorted(CLASSES)), fewer)]:
        with parallel_config("threading"), pytest.raises(ValueError, match=r"classes=sorted\(set\(y\)\)"):
            RENUMBERING[name](HAFrameClassifier(taxonomy), y)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("names", [sorted(CLASSES), [1, 2, 3, 9, 10, 11], [3, 0, 5, 1, 4, 2]])
def test_renumbered_labels_train_the_model_that_their_names_train(names):
    edges = [("root", "even"), ("root", "odd"), *zip(["even", "odd"] * 3, names)]
    model, y = (
        HAFrameClassifier(hf.Taxonomy.from_edges(edges, classes=names)),
        np.array(names)[ROWS["labels"]],
    )
    voting = VotingClassifier([("ours", model)], voting="soft").fit(X, y)
    np.testing.assert_array_equal(voting.predict_proba(X), model.fit(X, y).predict_proba(X))


@pytest.mark.parametrize("options", [{}, {"width": 16}])
def test_features_in_small_units_train_as_well(options):
    plain, small = (HAFrameClassifier(TAXONOMY, **options).fit(X * unit, NAMES) for unit in (1, 1e-6))
    assert small.score(X * 1e-6, NAMES) == pytest.approx(plain.score(X, NAMES), abs=0.02)
    assert plain.score(X, NAMES) > 0.9


def test_it_trains_in_inference_mode():
    with torch.inference_mode():
        assert HAFrameClassifier(TAXONOMY).fit(X, NAMES).score(X, NAMES) > 0.9


def test_a_few_measured_quantities():
    with pytest.warns(UserWarning, match="no taxonomy"):
        assert cross_val_score(HAFrameClassifier(), *load_iris(return_X_y=True), cv=3).mean() > 0.95


@pytest.mark.parametrize(
    ("label", "options", "message"),
    [
        ("dgo", {}, "unknown class or node 'dgo'"),
        (None, {}, "row 119 of y is blank"),
        (np.nan, {}, "row 119 of y is blank"),
        ("pet", {"partial_labels": False}, "partial_labels=True"),
        ("cat", {"epochs": 0}, "'epochs' parameter"),
        ("cat", {"width": 10**9}, "lower the width"),
    ],
)
def test_bad_input(label, options, message):
    with pytest.raises(ValueError, match=message):
        HAFrameClassifier(TAXONOMY, **options).fit(X, [*NAMES[:-1], label])


def test_missing_scikit_learn_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "haframe_fast.sklearn")
    monkeypatch.setitem(sys.modules, "sklearn.base", None)
    with pytest.raises(ImportError, match="'sklearn' extra"):
        importlib.import_module("haframe_fast.sklearn")


@pytest.mark.slow
def test_few_rows_of_cifar100_against_logistic_regression():
    train, test = (dict(np.load(shared_file(f"features/cifar100_{part}.npz"))) for part in ("train", "test"))
    taxonomy = hf.Taxonomy.read(shared_file("taxonomies/cifar100.csv"), classes=train["classes"])
    rows = np.random.default_rng(0).permutation(50_000)[:2000]
    scores = []
    for model in (HAFrameClassifier(taxonomy), make_pipeline(StandardScaler(), LogisticRegression(C=0.05))):
        model.fit(train["features"][rows].astype(np.float32), train["labels"][rows])
        predicted = torch.tensor(model.predict(test["features"].astype(np.float32)))
        scores.append(hf.metrics.summary(predicted, torch.tensor(test["labels"]), taxonomy, [1]))
    ours, theirs = scores
    assert ours["top1"] >= theirs["top1"] - 0.005 and ours["distance@1"] < theirs["distance@1"]


def test_the_manual_runs():
    assert run_page("docs/sklearn.md")["search"].best_score_ > -0.3
