"""From labels as a file gives them to the model's classes and labels."""

from __future__ import annotations

import argparse
import re
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.names import is_index, show_some
from ..errors import TaxonomyError
from ..taxonomy import Name, Taxonomy
from ..training.examples import groups_as_ancestors
from .arguments import note
from .taxonomy_options import read_taxonomy

WHOLE_FLOAT = re.compile(r"\d{1,15}\.0+|\d\.\d{18}e\+0\d")  # as pandas and numpy.savetxt write integers


class Labels(NamedTuple):
    path: str
    values: np.ndarray  # integers, one a row
    names: list[Name] | None  # what the values index; None for bare integers
    classes: list[Name] | None = None  # the class order, if the file states one
    in_digits: bool = False  # the names were text in digits, and so may be bare integers


def labels_of_array(path: str, labels: np.ndarray, classes: list[Name] | None) -> Labels:
    if labels.dtype.kind in "iu":
        return Labels(path, labels, classes, classes)
    if labels.dtype.kind != "U":
        raise ValueError(f"{path}: expected integers or names as labels, got {labels.dtype}")
    names, values = np.unique(labels, return_inverse=True)
    return Labels(path, values.reshape(labels.shape), names.tolist(), classes)


def labels_of_texts(path: str, texts: list[str]) -> Labels:
    if "" in texts:
        raise ValueError(f"{path}: row {texts.index('')} has no label")
    if all(WHOLE_FLOAT.fullmatch(text) and float(text).is_integer() for text in set(texts)):
        texts = [str(int(float(text))) for text in texts]
    in_digits = all(map(is_index, set(texts)))
    names: list = sorted(sorted(set(texts)), key=int if in_digits else None)
    places = {name: place for place, name in enumerate(names)}
    return Labels(path, np.array([places[text] for text in texts]), names, None, in_digits)


class Labelling:
    """The taxonomy, pruned to the training file's classes, and the label of each class in that list."""

    def __init__(self, train: Labels, args: argparse.Namespace) -> None:
        self.partial, self.has_list = args.partial_labels, args.classes is not None
        self.taxonomy = taxonomy = self._read(train, args)
        self.listed, self.codes = taxonomy.classes, np.arange(taxonomy.num_classes)
        if self.partial:
            self.codes = np.arange(taxonomy.tree.num_nodes)
            if (groups := _are_groups(taxonomy)).any():
                self.taxonomy, self.codes = groups_as_ancestors(taxonomy, groups)
        elif train.names and not (train.classes or self.has_list) and (groups := _are_groups(taxonomy)).any():
            names = show_some([self.listed[place] for place in np.flatnonzero(groups)], 3)
            note(
                f"{train.path}: labels that lie above others ({names}) become classes of their own: if they "
                "stand for an unknown class below them, pass --partial-labels"
            )

    def _read(self, train: Labels, args: argparse.Namespace) -> Taxonomy:
        try:
            taxonomy = read_taxonomy(args.taxonomy, args, train.classes or train.names)
        except TaxonomyError:
            if not train.in_digits or _has_numbers((taxonomy := read_taxonomy(args.taxonomy, args)).classes):
                raise
        if train.in_digits and not self.has_list and _has_numbers(taxonomy.classes):
            note(f"{train.path}: the labels are numbers, and are taken as names or ids in {args.taxonomy}")
        return taxonomy

    def encode(self, labels: Labels) -> Tensor:
        """Named labels are matched by name, and bare integers are places in the list of classes."""
        path, values, names = labels.path, labels.values, labels.names
        if names is not None and labels.in_digits and not _has_numbers(self.listed):
            values, names = np.array(list(map(int, names)))[values], None
        if names is None and not self.has_list:
            first = ", ".join(f"{label} is {name!r}" for label, name in enumerate(self.listed[:3]))
            note(
                f"{path} has integer labels and no `classes`, so {first}, ...: --classes gives another order"
            )
        codes = self.codes if names is None or names == self.listed else np.zeros(len(names), np.int64)
        if (wrong := (values < 0) | (values >= len(codes))).any():
            row = int(wrong.argmax())
            raise ValueError(f"{path}: row {row} has label {values[row]}, but expected 0 to {len(codes) - 1}")
        if names is not None and codes is not self.codes:
            known = dict(zip(map(str, self.listed), self.codes))
            for place in np.unique(values):
                name = names[place]
                codes[place] = known[str(name)] if str(name) in known else self._label(path, name)
        return torch.from_numpy(codes[values])

    def _label(self, path: str, name: Name) -> int:
        try:
            label = int(self.taxonomy.encode(name))
        except TaxonomyError as error:
            raise ValueError(
                f"{path} has the class {name!r}, which is not among the model's classes: {error}"
            ) from None
        if label >= self.taxonomy.num_classes and not self.partial:
            raise ValueError(
                f"{path} has the label {name!r}, which is a group of the model's classes: if it stands for "
                "an unknown class below it, pass --partial-labels"
            )
        return label


def _has_numbers(classes: list[Name]) -> bool:
    return any(is_index(str(name)) for name in classes)


def _are_groups(taxonomy: Taxonomy) -> np.ndarray:
    """For each class, whether it has other classes below it."""
    if not taxonomy.is_tree:
        return np.zeros(taxonomy.num_classes, dtype=bool)
    parents = taxonomy.tree.parents[taxonomy.tree.class_nodes].tolist()
    return np.array(
        [parent in taxonomy._codes.nodes(name) for name, parent in zip(taxonomy.classes, parents)]
    )
