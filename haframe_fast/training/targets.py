"""The estimator's `y`, as one name a row or one column a rank, turned into labels."""

from __future__ import annotations

import warnings

import numpy as np

from .._core.names import PATH_JOINER, as_text, is_index
from ..errors import TaxonomyError
from ..taxonomy import Taxonomy
from .examples import groups_as_ancestors


def unique_targets(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct names or rows of `y`, sorted, and each row's place among them."""
    if y.ndim == 1:
        return np.unique(y, return_inverse=True)
    paths = np.fromiter(_paths(y), object, len(y))
    if not all(paths):
        raise ValueError(f"row {paths.tolist().index(())} of y is blank in every rank")
    _, firsts, places = np.unique(paths, return_index=True, return_inverse=True)
    return y[firsts], places


def taxonomy_of_targets(targets: np.ndarray, partial_labels: bool) -> tuple[Taxonomy, np.ndarray]:
    """The tree that distinct paths form, and their labels. A path that others continue may be an ancestor."""
    paths = _paths(targets)
    taxonomy = Taxonomy.from_paths(paths)
    above = {path[:end] for path in paths for end in range(1, len(path))} if partial_labels else set()
    is_group = np.array([path in above for path in paths])
    return groups_as_ancestors(taxonomy, is_group) if is_group.any() else (taxonomy, np.arange(len(paths)))


def encode_targets(targets: np.ndarray, taxonomy: Taxonomy, *, warn: bool = False) -> np.ndarray:
    """Labels by name. Where no class is named by a number, integers are the labels themselves."""
    if targets.ndim == 2:
        return taxonomy.encode([list(path) for path in _paths(targets)]).numpy()
    classes = taxonomy.classes
    if isinstance(targets[0], str | bytes) or any(is_index(str(name)) for name in classes):
        return taxonomy.encode(targets).numpy()
    labels = targets.astype(np.int64)
    limit = taxonomy.tree.num_nodes if taxonomy.is_tree else len(classes)
    if len(wrong := labels[(labels < 0) | (labels >= limit)]):
        raise TaxonomyError(
            f"y holds {wrong[0]}, which is no class's name, and no label from 0 to {limit - 1}"
        )
    # Parts of scikit-learn replace names by their places in sorted order. Only sometimes is that the same.
    if warn and (classes != sorted(classes) or labels.tolist() != list(range(len(classes)))):
        warnings.warn(
            f"y holds integers, which are read as the taxonomy's labels: 0 is {classes[0]!r}, 1 is "
            f"{classes[1]!r}, ... If they number the names in y in sorted order, as LabelEncoder and "
            "cross_val_predict do, read the taxonomy with classes=sorted(set(names))",
            stacklevel=4,
        )
    return labels


def _paths(targets: np.ndarray) -> list[tuple[str, ...]]:
    """Blank ranks are left out."""
    rows = targets.tolist()
    if targets.ndim == 1:
        rows = [str(name).split(PATH_JOINER) for name in rows]
    return [tuple(filter(None, map(as_text, row))) for row in rows]
