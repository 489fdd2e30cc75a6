"""Reading stored embeddings: an .npz file with `features`, and perhaps `labels` and `classes`."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..taxonomy import Name
from ..training.recipe import Examples

UNREADABLE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class Labelled:
    path: str
    features: Tensor
    labels: np.ndarray
    classes: list[Name] | None  # what the labels index, if the file says

    def in_order(self, classes: Sequence[Name]) -> Examples:
        """The rows, labelled by their place in `classes`. A file's own classes are matched by name."""
        count = len(classes if self.classes is None else self.classes)
        if (wrong := (self.labels < 0) | (self.labels >= count)).any():
            row = int(wrong.argmax())
            raise ValueError(
                f"{self.path}: row {row} has label {self.labels[row]}, but expected 0 to {count - 1}"
            )
        labels = self.labels.astype(np.int64)
        if self.classes is not None and self.classes != list(classes):
            places = {str(name): label for label, name in enumerate(classes)}
            labels = np.array([places.get(str(name), -1) for name in self.classes])[labels]
            if (labels < 0).any():
                unknown = self.classes[self.labels[labels.argmin()]]
                raise ValueError(
                    f"{self.path} has the class {unknown!r}, which is not among the model's classes"
                )
        return Examples(self.features, torch.from_numpy(labels))


def read_features(path: str) -> Tensor:
    """The `features` of an .npz file, or the array of an .npy file."""
    return _features(path, _arrays(path, ["features"]))


def read_labelled(path: str) -> Labelled:
    arrays = _arrays(path, ["features", "labels"], optional=["classes"])
    features, labels, classes = _features(path, arrays), arrays["labels"], arrays.get("classes")
    if labels.shape != (len(features),):
        raise ValueError(
            f"{path}: expected labels of shape ({len(features)},), one a row, got {labels.shape}"
        )
    if classes is not None and (classes.ndim != 1 or classes.dtype.kind not in "USiu"):
        raise ValueError(
            f"{path}: expected classes to be a list of names, got {classes.dtype} of shape {classes.shape}"
        )
    names = None if classes is None else _text(classes).tolist()
    if labels.dtype.kind in "US":
        labels, names = _numbered(path, _text(labels), names)
    elif labels.dtype.kind not in "iu":
        raise ValueError(f"{path}: expected integers or names as labels, got {labels.dtype}")
    return Labelled(path, features, labels, names)


def _numbered(path: str, named: np.ndarray, classes: list[Name] | None) -> tuple[np.ndarray, list[Name]]:
    """Labels for one class name a row. Without `classes`, the classes are those names, sorted."""
    unique, inverse = np.unique(named, return_inverse=True)
    used = unique.tolist()
    classes = used if classes is None else classes
    places = {str(name): label for label, name in enumerate(classes)}
    if unknown := [name for name in used if name not in places]:
        raise ValueError(f"{path}: the label {unknown[0]!r} is not among the file's classes")
    return np.array([places[name] for name in used])[inverse], classes


def _text(names: np.ndarray) -> np.ndarray:
    return np.char.decode(names, "utf-8") if names.dtype.kind == "S" else names


def _arrays(path: str, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, np.ndarray]:
    with open(path, "rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
        except UNREADABLE:
            raise ValueError(f"{path} is damaged, or is not an .npz or .npy file of plain arrays") from None
        stored = {"features": loaded} if isinstance(loaded, np.ndarray) else loaded
        if missing := [name for name in required if name not in stored]:
            raise ValueError(f"{path} has no array named {missing[0]!r}: it holds {list(stored)}")
        arrays = {}
        for name in [*required, *(name for name in optional if name in stored)]:
            try:
                arrays[name] = np.asarray(stored[name])
            except UNREADABLE as error:
                pickled = (
                    "holds Python objects, which are never loaded: save it with .astype(str) or as numbers"
                )
                raise ValueError(
                    f"{path}: {name!r} {pickled if 'allow_pickle' in str(error) else f'is damaged ({error})'}"
                ) from None
        return arrays


def _features(path: str, arrays: dict[str, np.ndarray]) -> Tensor:
    features = arrays["features"]
    if features.ndim != 2 or not features.size or features.dtype.kind not in "fiub":
        raise ValueError(
            f"{path}: expected features to be numbers of shape (rows, width), got {features.dtype} of shape "
            f"{features.shape}"
        )
    with np.errstate(over="ignore"):
        features = np.ascontiguousarray(features, np.float16 if features.dtype == np.float16 else np.float32)
    if not (finite := np.isfinite(features).all(1)).all():
        raise ValueError(f"{path}: row {finite.argmin()} of the features is not finite in float32")
    return torch.from_numpy(features)
