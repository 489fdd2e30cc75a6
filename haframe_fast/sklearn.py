"""A scikit-learn estimator over the recipe of ``haframe-fast fit``, and a hierarchical scorer."""

from __future__ import annotations

import inspect
import os
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.sparse import issparse
from tqdm import tqdm

from . import metrics
from .classifier import Classifier, logits_in_chunks
from .frame.build import DEFAULT_GAMMA, build_frame
from .inputs.labels import Labels, as_labels
from .inputs.reading import Reading
from .taxonomy import Taxonomy
from .taxonomy.loading import load
from .training.examples import Examples
from .training.labelling import Labelling
from .training.recipe import HEADS, OPTIONS, PRECISIONS, STARTS, Recipe, default_margin, train_frame
from .training.temperature import HELD_SHARE, LEAST_ROWS, apply_temperature, temperature_of

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.pipeline import Pipeline
    from sklearn.utils import check_consistent_length, check_random_state, column_or_1d
    from sklearn.utils._param_validation import Interval, StrOptions
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "haframe_fast.sklearn needs the 'sklearn' extra: pip install 'scikit-learn>=1.6'"
    ) from error

__all__ = ["HAFrameClassifier", "hierarchical_scorer"]

_SCORES = {
    "f1": metrics.hierarchical_f1,
    "precision": metrics.hierarchical_precision,
    "recall": metrics.hierarchical_recall,
}
_RENUMBERED = (
    "cross_val_predict with probabilities, voting, stacking and bagging replace the labels by their places "
    "in sorted order, which hides the classes. Give y as names, and a taxonomy that was read with "
    "classes=sorted(set(y)). Each fold must train on the last of those"
)


@dataclass(eq=False, repr=False)
class HAFrameClassifier(ClassifierMixin, BaseEstimator):
    """A small head on embeddings, trained so that its mistakes are near relatives.

    It scales the features itself. A setting that is None is chosen to suit the data, as in
    ``haframe-fast fit``, whose options of the same names these are.

    Args:
        taxonomy: A `Taxonomy` or the path of its file, whose names `y` holds. With None, `y` gives the
            tree: one column for each rank from the root down, or paths such as ``"pet > cat"``.
        gamma: How fast similarity falls with distance.
        alpha: The cosine term's weight; by default 50 / classes, at most 0.5.
        margin: By which far classes must lose in training; by default from 0 at 100 classes up to 7.
        draws: Rival classes a row, for a drawn gradient. It takes no margin.
        temperature: Divides the logits. By default it is fitted, which takes a second training.
        calibration: The share of rows to keep from training, so that `predict` can take an `accuracy`.
        partial_labels: Whether a label that has classes below it stands for an unknown one of them.
            If not, it is an error with a `taxonomy`, and a class of its own without one.
        method: The kind of frame: "tree" or "eigen".
        head: "narrow" or "paper".
        start: The first weights: "means", from the whitened class means, or "random".
        width: Of the narrow head.
        blocks: The narrow head's residual blocks.
        epochs: Passes over the rows.
        batch_size: Rows a step.
        learning_rate: Of AdamW, with cosine decay.
        weight_decay: Of AdamW.
        random_state: Seeds the frame, the weights and the batches.
        device: Where it trains. The fitted model lies on the CPU.
        precision: Of the matrix products in training: "float32" or "bfloat16".
        verbose: Whether to show a progress bar.

    Attributes:
        classes_: The classes that occur in `y`, sorted: (classes,), or (classes, ranks) for rank columns.
        taxonomy_: The taxonomy that was given, or made from `y`.
        classifier_: The trained `Classifier`, with logits for all classes of `taxonomy_`.

    Example:
        >>> from haframe_fast.sklearn import HAFrameClassifier
        >>> X = [[4, 1, 0], [5, 1, 0], [1, 4, 0], [1, 5, 0], [0, 0, 4], [0, 0, 5]]
        >>> y = [["pet", "cat"]] * 2 + [["pet", "dog"]] * 2 + [["tree", "oak"]] * 2
        >>> HAFrameClassifier().fit(X, y).predict([[1, 6, 0]]).tolist()
        [['pet', 'dog']]
    """

    taxonomy: Taxonomy | str | os.PathLike[str] | None = None
    _: KW_ONLY
    gamma: float = DEFAULT_GAMMA
    alpha: float | None = None
    margin: float | None = None
    draws: int | None = None
    temperature: float | None = None
    calibration: float | None = None
    partial_labels: bool = True
    method: str = "tree"
    head: str = "narrow"
    start: str | None = None
    width: int | None = None
    blocks: int | None = None
    epochs: int = Recipe.epochs
    batch_size: int = Recipe.batch_size
    learning_rate: float | None = None
    weight_decay: float = Recipe.weight_decay
    random_state: int | np.random.RandomState | None = 0
    device: str | torch.device = Recipe.device
    precision: str = Recipe.precision
    verbose: bool = False

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "taxonomy": [Taxonomy, str, os.PathLike, None],
        "gamma": [Interval(Real, 0, None, closed="neither")],
        "alpha": [Interval(Real, 0, None, closed="left"), None],
        "margin": [Interval(Real, 0, None, closed="left"), None],
        "draws": [Interval(Integral, 1, None, closed="left"), None],
        "temperature": [Interval(Real, 0, None, closed="neither"), None],
        "calibration": [Interval(Real, 0, 1, closed="neither"), None],
        "partial_labels": ["boolean"],
        "method": [StrOptions({"tree", "eigen"})],
        "head": [StrOptions(set(HEADS))],
        "start": [StrOptions(set(STARTS)), None],
        "width": [Interval(Integral, 1, None, closed="left"), None],
        "blocks": [Interval(Integral, 0, None, closed="left"), None],
        "epochs": [Interval(Integral, 1, None, closed="left")],
        "batch_size": [Interval(Integral, 2, None, closed="left")],
        "learning_rate": [Interval(Real, 0, None, closed="neither"), None],
        "weight_decay": [Interval(Real, 0, None, closed="left")],
        "random_state": ["random_state"],
        "device": [str, torch.device],
        "precision": [StrOptions(set(PRECISIONS))],
        "verbose": ["verbose"],
    }

    @torch.inference_mode(False)
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> HAFrameClassifier:
        """Train on `X`, (rows, features), and `y`: names or paths, (rows,), or ranks, (rows, ranks).

        `sample_weight` multiplies each row's loss. Only its ratios count, and a row of weight 0 is left out.
        """
        self._validate_params()
        features = torch.tensor(validate_data(self, X, dtype=np.float32, order="C", ensure_min_samples=2))
        y = _checked_targets(y)
        check_consistent_length(features, y)
        num_places = int(y.max()) + 1 if y.dtype.kind == "i" and y.ndim == 1 and _is_renumbered() else None
        weights = None
        if sample_weight is not None:
            weights = _checked_weights(sample_weight, features.numpy())
            counts = weights > 0
            features, y, weights = features[counts], y[counts.numpy()], weights[counts]
        targets = as_labels(y)
        if len(targets.names) < 2:
            raise ValueError("training needs at least 2 classes, but y has 1 class")
        taxonomy, labels = self._encode(targets, num_places)
        with torch.enable_grad():
            self.classifier_ = self._train(Examples(features, torch.from_numpy(labels), weights), taxonomy)

        rows = np.unique(targets.places, return_index=True)[1]
        rows = rows[np.sort(np.unique(labels[rows], return_index=True)[1])]  # one spelling of each class
        rows = rows[labels[rows] < taxonomy.num_classes]
        self.taxonomy_, self.classes_, self._labels = taxonomy, y[rows], labels[rows]
        return self

    def _train(self, examples: Examples, taxonomy: Taxonomy) -> Classifier:
        count, seed, temperature = taxonomy.num_classes, self.random_state, self.temperature
        seed = int(seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31))
        margin = default_margin(count, self.draws) if self.margin is None else self.margin
        options = {"alpha": self.alpha, "margin": margin, "draws": self.draws}
        frame = build_frame(taxonomy, gamma=self.gamma, method=self.method, seed=seed, device=self.device)
        if self.calibration is not None:
            examples, calibration = examples.split(self.calibration)
        recipe = Recipe.suited_to(examples, count, **{name: getattr(self, name) for name in OPTIONS})

        def trained(rows: Examples) -> Classifier:
            with tqdm(total=recipe.steps(rows), unit="step", leave=False, disable=not self.verbose) as bar:
                return train_frame(rows, frame, options, recipe, seed, bar)

        if temperature is None and len(examples.labels) >= LEAST_ROWS:
            kept, held = examples.split(HELD_SHARE)
            temperature = temperature_of(trained(kept), kept, held, taxonomy)
        model = trained(examples)
        apply_temperature(model, temperature or 1.0)
        if self.calibration is not None:
            model.calibrate(calibration.features, calibration.labels)
        return model.cpu()

    def _encode(self, targets: Labels, num_places: int | None) -> tuple[Taxonomy, np.ndarray]:
        """`num_places` is the number of labels, where scikit-learn has replaced them by their places."""
        if self.taxonomy is None:
            taxonomy, labels = Labelling.of_paths(targets, self.partial_labels)
            if taxonomy.height == 1 and taxonomy.num_classes > 2:
                if num_places is not None:
                    raise ValueError(_RENUMBERED)
                warnings.warn(
                    "no taxonomy is given, and y shows none: all mistakes count alike", stacklevel=4
                )
            return taxonomy, labels
        labelling = Labelling(_as_taxonomy(self.taxonomy), self.partial_labels)
        if num_places is not None:
            targets = _named(targets, num_places, labelling.taxonomy)
        labels = labelling.encode(targets)
        if labels.min() >= len(labelling.listed):
            raise ValueError("y holds only groups of classes: to predict those, list them in classes=")
        return labelling.taxonomy, labels

    def predict(self, X: Any, accuracy: float | None = None, max_nodes: int | None = 1) -> np.ndarray:
        """Each row's most probable class, in the form that `y` had: (rows,) or (rows, ranks).

        With an `accuracy`, the name of a node that holds the true class that often, as `taxonomy_.decode`
        gives it. A `max_nodes` of 2 or 3, or None for sets of classes, gives a list of names for each row.
        """
        if accuracy is None:
            if max_nodes != 1:
                raise ValueError("max_nodes needs an accuracy")
            best = torch.cat([logits[:, self._labels].argmax(1) for logits in self._logits(X)])
            return self.classes_[best.numpy()]
        check_is_fitted(self)
        calibration, answers = self.classifier_.calibration(accuracy, max_nodes), []
        for logits in self._logits(X):
            labels = calibration.predict(logits).encoded
            if max_nodes == 1:
                answers += self.taxonomy_.decode(labels)
            else:
                answers += [self.taxonomy_.decode(row[row >= 0]) for row in labels]
        return np.fromiter(answers, object, len(answers))

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probabilities of `classes_`: (rows, classes)."""
        return torch.cat([logits[:, self._labels].softmax(1) for logits in self._logits(X)]).numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows that are right: with rank columns, in every rank."""
        check_is_fitted(self)
        predicted, y = self.predict(X), _checked_targets(y)
        check_consistent_length(predicted, y)
        places = as_labels([*predicted.tolist(), *y.tolist()]).places
        return float(np.average(np.equal(*places.reshape(2, len(predicted))), weights=sample_weight))

    def _logits(self, X: Any) -> Iterator[torch.Tensor]:
        """Of all classes of the taxonomy, a chunk of rows at a time."""
        check_is_fitted(self)
        features = torch.tensor(validate_data(self, X, dtype=np.float32, order="C", reset=False))
        for _, logits in logits_in_chunks(self.classifier_, features, self.taxonomy_.num_classes):
            yield logits


def hierarchical_scorer(
    taxonomy: Taxonomy | str | os.PathLike[str] | None = None, *, metric: str = "f1"
) -> Callable[[Any, Any, Any], float]:
    """A ``scoring=`` for `cross_val_score` and `GridSearchCV`, for any classifier. Greater is better.

    Args:
        taxonomy: By default the estimator's own, also at the end of a `Pipeline`; else the one that the
            rank columns or paths in `y` give.
        metric: Hierarchical "f1", "precision" or "recall"; or "distance", which is minus distance@1
            over the rows whose class is known.

    Returns:
        A function of a fitted estimator, `X` and `y`.

    Example:
        >>> from sklearn.dummy import DummyClassifier
        >>> from haframe_fast.sklearn import hierarchical_scorer
        >>> X, y = [[0], [1], [2]], ["pet > cat", "pet > dog", "tree > oak"]
        >>> always_cat = DummyClassifier().fit(X, y)
        >>> hierarchical_scorer(metric="distance")(always_cat, X, y)
        -1.0
    """
    if metric not in (*_SCORES, "distance"):
        raise ValueError(f"expected metric to be one of {[*_SCORES, 'distance']}, got {metric!r}")
    return partial(_score, None if taxonomy is None else _as_taxonomy(taxonomy), metric)


def _score(taxonomy: Taxonomy | None, metric: str, estimator: Any, X: Any, y: Any) -> float:
    y, predicted = _checked_targets(y), _checked_targets(estimator.predict(X))
    check_consistent_length(y, predicted)
    while isinstance(estimator := getattr(estimator, "best_estimator_", estimator), Pipeline):
        estimator = estimator[-1]
    if taxonomy is None and getattr(estimator, "taxonomy", None) is not None:
        taxonomy = estimator.taxonomy_
    # The classes keep the tree the same whichever of them are predicted. `y` may have others too.
    classes = [estimator.classes_] if isinstance(estimator, HAFrameClassifier) else []
    targets = as_labels([row for part in (y, predicted, *classes) for row in part.tolist()])
    if taxonomy is None:
        taxonomy, labels = Labelling.of_paths(targets, getattr(estimator, "partial_labels", True))
        if taxonomy.height == 1 and not classes:
            raise ValueError("neither the estimator nor y has a taxonomy: give one to hierarchical_scorer")
    else:
        labels = Labelling(taxonomy, partial=True).encode(targets)
    true, found = torch.from_numpy(labels[: 2 * len(y)]).split(len(y))
    if metric != "distance":
        return _SCORES[metric](found, true, taxonomy)
    known = true < taxonomy.num_classes
    return -metrics.distance_at_k(found[known], true[known], taxonomy)


@torch.no_grad()
def _is_renumbered() -> bool:
    """Whether `fit` is called by a part of scikit-learn that hands on numbers of its own for the labels."""
    for call, _ in traceback.walk_stack(inspect.currentframe()):
        name = call.f_code.co_name
        if name in ("_fit_single_estimator", "_parallel_build_estimators"):  # voting, stacking and bagging
            return True
        if name == "_fit_and_predict" and call.f_locals.get("method") != "predict":
            return True
    return False


def _named(targets: Labels, num_places: int, taxonomy: Taxonomy) -> Labels:
    """Undo that numbering, where the names and the positions of the classes would both have led to it."""
    in_order = sorted(taxonomy.classes, key=lambda name: (type(name) is str, name))
    is_settled = in_order == list(range(num_places)) or (taxonomy.has_order and taxonomy.classes == in_order)
    if not is_settled or num_places != len(in_order):
        raise ValueError(_RENUMBERED)
    return targets._replace(names=[in_order[place] for place in targets.names])


def _as_taxonomy(given: Taxonomy | str | os.PathLike[str]) -> Taxonomy:
    if isinstance(given, Taxonomy):
        return given
    return load(Taxonomy, given, None, "all", Reading(), needs_order=False)[0]


def _checked_weights(sample_weight: Any, X: np.ndarray) -> torch.Tensor:
    weights = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
    if not weights.any():
        raise ValueError("expected a sample weight above zero, but all are zero")
    return torch.tensor(weights / weights.max(), dtype=torch.float32)


def _checked_targets(y: Any) -> np.ndarray:
    if y is None:
        raise ValueError("HAFrameClassifier requires y to be passed, but the target y is None")
    if (
        isinstance(y, list | tuple)
        and len({len(row) if isinstance(row, list | tuple) else -1 for row in y}) > 1
    ):
        y = np.fromiter(y, object, len(y))  # paths of several lengths
    if issparse(y):
        raise ValueError("y is a sparse matrix, but a row has one class or one path: give the class's name")
    targets = np.asarray(y)
    if targets.dtype.kind == "U" and not isinstance(y, np.ndarray):  # or a NaN would become "nan"
        targets = np.asarray(y, dtype=object)
    if targets.ndim == 2 and targets.shape[1] > 1:
        return targets
    targets = column_or_1d(targets, warn=True)
    if targets.dtype.kind == "f" and not np.isnan(targets).any():
        with warnings.catch_warnings():  # many classes with few rows each are no sign of a regression here
            warnings.simplefilter("ignore")
            check_classification_targets(targets)
    return targets
