"""A scikit-learn estimator over the recipe of ``haframe-fast fit``, and a hierarchical scorer."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.sparse import issparse
from tqdm import tqdm

from . import metrics
from .frame import build_frame
from .inputs.labels import Labels, as_labels
from .loss.linear import default_alpha
from .taxonomy import Taxonomy
from .training.examples import Examples
from .training.labelling import Labelling
from .training.recipe import DEFAULT_GAMMA, HEADS, STARTS, Recipe, logits_in_chunks, train_frame

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.pipeline import Pipeline
    from sklearn.utils import check_consistent_length, check_random_state, column_or_1d
    from sklearn.utils._param_validation import Interval, StrOptions
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "haframe_fast.sklearn needs the 'sklearn' extra: pip install 'scikit-learn>=1.6'"
    ) from error

__all__ = ["HAFrameClassifier", "hierarchical_scorer"]

_RECIPE = (
    "head",
    "start",
    "width",
    "blocks",
    "epochs",
    "batch_size",
    "learning_rate",
    "weight_decay",
    "device",
)
_SCORES = {
    "f1": metrics.hierarchical_f1,
    "precision": metrics.hierarchical_precision,
    "recall": metrics.hierarchical_recall,
}


class HAFrameClassifier(ClassifierMixin, BaseEstimator):
    """A small head on embeddings, trained so that its mistakes are near relatives.

    It scales the features itself. A setting that is None is chosen to suit the data, as in
    ``haframe-fast fit``, whose options of the same names these are.

    Args:
        taxonomy: A `Taxonomy` or the path of its file, whose names `y` holds. With None, `y` gives the
            tree: one column for each rank from the root down, or paths such as ``"pet > cat"``.
        gamma: How fast similarity falls with distance.
        alpha: The cosine term's weight; by default 50 / classes, at most 0.5.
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

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "taxonomy": [Taxonomy, str, os.PathLike, None],
        "gamma": [Interval(Real, 0, None, closed="neither")],
        "alpha": [Interval(Real, 0, None, closed="left"), None],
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
        "verbose": ["verbose"],
    }

    def __init__(
        self,
        taxonomy: Taxonomy | str | os.PathLike[str] | None = None,
        *,
        gamma: float = DEFAULT_GAMMA,
        alpha: float | None = None,
        partial_labels: bool = True,
        method: str = "tree",
        head: str = "narrow",
        start: str | None = None,
        width: int | None = None,
        blocks: int | None = None,
        epochs: int = Recipe.epochs,
        batch_size: int = Recipe.batch_size,
        learning_rate: float | None = None,
        weight_decay: float = Recipe.weight_decay,
        random_state: int | np.random.RandomState | None = 0,
        device: str | torch.device = Recipe.device,
        verbose: bool = False,
    ) -> None:
        self.taxonomy, self.gamma, self.alpha, self.partial_labels = taxonomy, gamma, alpha, partial_labels
        self.method, self.head, self.start, self.width, self.blocks = method, head, start, width, blocks
        self.epochs, self.batch_size = epochs, batch_size
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.random_state, self.device, self.verbose = random_state, device, verbose

    def fit(self, X: Any, y: Any) -> HAFrameClassifier:
        """Train on `X`, (rows, features), and `y`: names or paths, (rows,), or ranks, (rows, ranks)."""
        self._validate_params()
        features = torch.tensor(validate_data(self, X, dtype=np.float32, order="C", ensure_min_samples=2))
        y = _checked_targets(y)
        check_consistent_length(features, y)
        targets = as_labels(y)
        if len(targets.names) < 2:
            raise ValueError("training needs at least 2 classes, but y has 1 class")
        taxonomy, labels = self._encode(targets)
        count, examples = taxonomy.num_classes, Examples(features, torch.from_numpy(labels))

        seed = self.random_state
        seed = int(seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31))
        recipe = Recipe.suited_to(examples, count, **{name: getattr(self, name) for name in _RECIPE})
        frame = build_frame(taxonomy, gamma=self.gamma, method=self.method, seed=seed, device=self.device)
        alpha = default_alpha(count) if self.alpha is None else self.alpha
        steps = recipe.epochs * recipe.steps_per_epoch(len(y))
        with (
            tqdm(total=steps, unit="step", leave=False, disable=not self.verbose) as bar,
            torch.enable_grad(),
        ):
            self.classifier_ = train_frame(examples, frame, alpha, recipe, seed, bar).cpu()
        self.classifier_.zero_grad()

        rows = np.unique(targets.places, return_index=True)[1]
        rows = rows[np.sort(np.unique(labels[rows], return_index=True)[1])]  # one spelling of each class
        rows = rows[labels[rows] < count]
        self.taxonomy_, self.classes_, self._labels = taxonomy, y[rows], labels[rows]
        return self

    def _encode(self, targets: Labels) -> tuple[Taxonomy, np.ndarray]:
        if self.taxonomy is None:
            taxonomy, labels = Labelling.of_paths(targets, self.partial_labels)
            if taxonomy.height == 1 and taxonomy.num_classes > 2:
                warnings.warn(
                    "no taxonomy is given, and y shows none: all mistakes count alike", stacklevel=3
                )
            return taxonomy, labels
        labelling = Labelling(_as_taxonomy(self.taxonomy), self.partial_labels)
        labels, classes = labelling.encode(targets), labelling.listed
        if labels.min() >= len(classes):
            raise ValueError("y holds only groups of classes: to predict those, list them in classes=")
        # Parts of scikit-learn replace names by their places in sorted order, and fit cannot tell.
        is_alike = classes == sorted(classes, key=str) and len(targets.names) == len(classes)
        if labelling.are_positions and not is_alike:
            warnings.warn(
                f"y holds integers, which are read in the taxonomy's order: 0 is {classes[0]!r}, 1 is "
                f"{classes[1]!r}, ... If they number the names in y in sorted order, as LabelEncoder and "
                "cross_val_predict do, read the taxonomy with classes=sorted(set(names))",
                stacklevel=3,
            )
        return labelling.taxonomy, labels

    def predict(self, X: Any) -> np.ndarray:
        """Each row's most probable class, in the form that `y` had: (rows,) or (rows, ranks)."""
        best = torch.cat([logits.argmax(1) for logits in self._logits(X)])
        return self.classes_[best.numpy()]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probabilities of `classes_`: (rows, classes)."""
        return torch.cat([logits.softmax(1) for logits in self._logits(X)]).numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows that are right: with rank columns, in every rank."""
        check_is_fitted(self)
        predicted, y = self.predict(X), _checked_targets(y)
        check_consistent_length(predicted, y)
        places = as_labels([*predicted.tolist(), *y.tolist()]).places
        return float(np.average(np.equal(*places.reshape(2, len(predicted))), weights=sample_weight))

    def _logits(self, X: Any) -> Iterator[torch.Tensor]:
        check_is_fitted(self)
        features = torch.tensor(validate_data(self, X, dtype=np.float32, order="C", reset=False))
        for _, logits in logits_in_chunks(self.classifier_, features, self.taxonomy_.num_classes):
            yield logits[:, self._labels]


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


def _as_taxonomy(given: Taxonomy | str | os.PathLike[str]) -> Taxonomy:
    return given if isinstance(given, Taxonomy) else Taxonomy.read(given)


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
