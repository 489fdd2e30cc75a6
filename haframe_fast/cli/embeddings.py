"""Reading stored embeddings and their labels, from NumPy's files and from tables."""

from __future__ import annotations

import argparse
import contextlib
import os
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.names import as_text, show_some
from ..errors import TaxonomyError
from ..inputs.features import FeatureTable, read_names, read_table
from ..inputs.labels import Labels, as_labels
from ..training.labelling import NO_ORDER, Labelling
from .arguments import note
from .taxonomy_options import read_taxonomy, warnings_as_lines

UNREADABLE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error)


class Rows(NamedTuple):
    features: Tensor
    columns: list[str] | None  # the features' names in a table
    ids: tuple[str, list[Any]] | None
    labels: Labels | None


def add_table_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the columns of a CSV or Parquet table").add_argument
    add("--label-column", default="label", metavar="NAME", help="(default: %(default)s)")
    add("--id-column", metavar="NAME", help="names the rows, and is no feature (default: id, if present)")
    add("--ignore-columns", default="", metavar="A,B,C", help="other columns that are no features")
    add("--table-encoding", metavar="NAME", help="of tables and label files that are not Unicode")


@warnings_as_lines()
def read_rows(
    path: str,
    options: argparse.Namespace,
    columns: list[str] | None = None,
    labels_from: str | None = None,
) -> Rows:
    """The features of `path`: of a table, the `columns` if given. The labels may lie in that file too."""
    labels, ids, own_labels = None, None, labels_from == path
    if _is_numpy(path):
        arrays = _arrays(path, ["features", "labels"] if own_labels else ["features"])
        features, columns = arrays["features"], None
        if own_labels:
            labels = _labels(path, arrays)
    else:
        id_title = "id" if options.id_column is None else options.id_column
        table = read_table(path, [options.label_column, id_title], options.table_encoding)
        if own_labels:
            column = table.column(options.label_column, "name the labels' column with --label-column")
            labels = as_labels(map(as_text, column.to_pylist()), path)
        if options.id_column is not None or table.find(id_title):
            ids = id_title, table.column(id_title, "check --id-column").to_pylist()
        columns = columns or _feature_titles(table, options, id_title)
        features = np.hstack([table.numbers(title) for title in columns])
    checked = _features(path, features)
    if labels_from is not None and not own_labels:
        labels = _read_labels(labels_from, options)
    if labels is not None and len(labels.places) != len(features):
        advice = "" if own_labels else f"; a header must name the column {options.label_column!r}"
        raise ValueError(
            f"{labels.source}: expected labels of shape ({len(features)},), one for each row of {path}, "
            f"got {labels.places.shape}{advice}"
        )
    return Rows(checked, columns, ids, labels)


def _read_labels(path: str, options: argparse.Namespace) -> Labels:
    if _is_numpy(path):
        return _labels(path, _arrays(path, ["labels"]))
    return as_labels(read_names(path, options.label_column, options.table_encoding), path)


def read_labelling(train: Labels, args: argparse.Namespace) -> Labelling:
    """The taxonomy, pruned to the classes of the training file."""
    is_listed = train.classes is not None or args.classes is not None
    if train.are_numbers and not is_listed:
        labelling = _labelling_of_numbers(train, args)
    else:
        names = [" > ".join(name) if isinstance(name, tuple) else name for name in train.names]
        taxonomy = read_taxonomy(args.taxonomy, args, train.classes or names)
        labelling = Labelling(taxonomy, args.partial_labels, is_listed)
    if args.partial_labels:
        labelling.drop_groups(labelling.groups())
    elif not is_listed and (groups := labelling.groups()).any():
        shown = show_some([labelling.listed[place] for place in np.flatnonzero(groups)], 3)
        note(
            f"{train.source}: labels that lie above others ({shown}) become classes of their own: if they "
            "stand for an unknown class below them, pass --partial-labels"
        )
    return labelling


def _labelling_of_numbers(train: Labels, args: argparse.Namespace) -> Labelling:
    """They are positions if the taxonomy's file numbers its classes, and else names or ids in it."""
    with contextlib.suppress(TaxonomyError):
        if (whole := read_taxonomy(args.taxonomy, args)).has_order:
            return Labelling(whole, args.partial_labels)
    refusal = NO_ORDER.format(train.source)
    try:
        taxonomy = read_taxonomy(args.taxonomy, args, sorted(train.names, key=int))
    except TaxonomyError as error:
        raise ValueError(f"{refusal}. They are no names or ids either: {error}") from None
    labelling = Labelling(taxonomy, args.partial_labels, has_order=False)
    if max(map(int, train.names)) <= len(train.names) and labelling.groups().any():  # 0, 1, ... by chance
        raise ValueError(f"{refusal}. As names or ids, some would be groups of the others")
    return labelling


def _feature_titles(table: FeatureTable, options: argparse.Namespace, id_title: str) -> list[str]:
    ignored = list(filter(None, options.ignore_columns.split(",")))
    for title in ignored:
        table.column(title, "check --ignore-columns")
    skipped = set(map(table.find, [*ignored, options.label_column, id_title]))
    titles = [title for title in table.columns if title not in skipped]
    if not titles:
        raise ValueError(f"{table.path} has no column of features, only {show_some(list(table.columns))}")
    for title in titles:
        column = table.columns[title]
        if str(column.type).startswith(("int", "uint")) and 20 <= len(column) == len(column.unique()):
            note(
                f"{table.path}: the column {title!r} has a different integer in each row, and is taken as "
                "a feature: if it is an id, pass --id-column"
            )
    return titles


def _labels(path: str, arrays: dict[str, np.ndarray]) -> Labels:
    if (labels := arrays["labels"]).dtype.kind not in "Uiu" or not (labels.ndim and labels.size):
        raise ValueError(
            f"{path}: expected integers or names as labels, got {labels.dtype} of shape {labels.shape}"
        )
    if (classes := arrays.get("classes")) is None:
        return as_labels(labels, path)
    if classes.ndim != 1 or classes.dtype.kind not in "Uiu":
        raise ValueError(
            f"{path}: expected classes to be a list of names, got {classes.dtype} of shape {classes.shape}"
        )
    return as_labels(labels, path, classes.tolist())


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
            remedy = ". Give them in a file of their own, as with --labels" if missing == ["labels"] else ""
            raise ValueError(f"{path} has no array named {missing[0]!r}: it holds {list(stored)}{remedy}")
        wanted = [*required, "classes"] if "labels" in required else required
        return {name: _array(path, stored, name) for name in wanted if name in stored}


def _array(path: str, stored: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(stored[name])
    except UNREADABLE as error:
        if "allow_pickle" in str(error):
            cause = "holds Python objects, which are never loaded: save it with .astype(str) or as numbers"
        else:
            cause = f"is damaged ({error})"
        raise ValueError(f"{path}: {name!r} {cause}") from None
    return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array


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
