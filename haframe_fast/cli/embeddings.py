"""Reading stored embeddings and their labels, from NumPy's files and from tables."""

from __future__ import annotations

import argparse
import os
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..taxonomy import Name
from .labels import Labels, labels_of_array, labels_of_texts
from .tables import read_label_file, read_table

UNREADABLE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error)


class Rows(NamedTuple):
    features: Tensor
    columns: list[str] | None  # the features' names in a table
    ids: tuple[str, list[Any]] | None = None
    labels: Labels | None = None


def read_rows(
    path: str,
    options: argparse.Namespace,
    columns: list[str] | None = None,
    labels_from: str | None = None,
) -> Rows:
    """The features of `path`: of a table, the `columns` if given. The labels may lie in that file too."""
    labels, own_labels = None, labels_from == path
    if _is_numpy(path):
        arrays = _arrays(path, ["features", "labels"] if own_labels else ["features"])
        rows = Rows(_features(path, arrays["features"]), None)
        if own_labels:
            labels = labels_of_array(path, arrays["labels"], _classes(path, arrays))
    else:
        table = read_table(path, options)
        if own_labels:
            labels = labels_of_texts(path, table.labels())
        columns = columns or table.feature_names()
        rows = Rows(_features(path, table.features(columns)), columns, None if labels_from else table.ids())
    if labels_from is not None and not own_labels:
        labels = _read_labels(labels_from, options)
    if labels is not None and labels.values.shape != (len(rows.features),):
        raise ValueError(
            f"{labels.path}: expected labels of shape ({len(rows.features)},), one for each row of {path}, "
            f"got {labels.values.shape}"
            + ("" if own_labels else f"; a header must name the column {options.label_column!r}")
        )
    return rows._replace(labels=labels)


def _read_labels(path: str, options: argparse.Namespace) -> Labels:
    if not _is_numpy(path):
        return labels_of_texts(path, read_label_file(path, options))
    arrays = _arrays(path, ["labels"])
    return labels_of_array(path, arrays["labels"], _classes(path, arrays))


def _is_numpy(path: str) -> bool:
    with open(os.path.expanduser(path), "rb") as file:
        return file.read(6).startswith((b"PK\3\4", b"\x93NUMPY")) or path.lower().endswith((".npz", ".npy"))


def _arrays(path: str, required: Sequence[str]) -> dict[str, np.ndarray]:
    """Those arrays of an .npz file, and with labels, its `classes`. An .npy file's array is the first."""
    with open(os.path.expanduser(path), "rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
        except UNREADABLE:
            raise ValueError(f"{path} is damaged, or is not an .npz or .npy file of plain arrays") from None
        stored = {required[0]: loaded} if isinstance(loaded, np.ndarray) else loaded
        if missing := [name for name in required if name not in stored]:
            remedy = ". Give them in a file of their own, as with --labels" * (missing == ["labels"])
            raise ValueError(f"{path} has no array named {missing[0]!r}: it holds {list(stored)}{remedy}")
        arrays = {}
        for name in [*required, *["classes"] * ("labels" in required and "classes" in stored)]:
            try:
                arrays[name] = np.asarray(stored[name])
            except UNREADABLE as error:
                pickled = (
                    "holds Python objects, which are never loaded: save it with .astype(str) or as numbers"
                )
                raise ValueError(
                    f"{path}: {name!r} {pickled if 'allow_pickle' in str(error) else f'is damaged ({error})'}"
                ) from None
        return {
            name: np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
            for name, array in arrays.items()
        }


def _classes(path: str, arrays: dict[str, np.ndarray]) -> list[Name] | None:
    if (classes := arrays.get("classes")) is None:
        return None
    if classes.ndim != 1 or classes.dtype.kind not in "Uiu":
        raise ValueError(
            f"{path}: expected classes to be a list of names, got {classes.dtype} of shape {classes.shape}"
        )
    return classes.tolist()


def _features(path: str, features: np.ndarray) -> Tensor:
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
