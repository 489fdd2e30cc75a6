"""The public `Taxonomy`."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._tensors import as_labels, widest_float
from ..errors import TaxonomyError
from . import readers, ultrametric
from .distances import MatrixDistances, TreeDistances
from .tree import Floats, Name, Tree, build_tree


class Taxonomy:
    """Classes in label order, and the distances between them.

    The distance of two classes is the height of their lowest common ancestor. Make one with
    `read`, `from_edges`, `from_paths` or `from_distances`.
    """

    def __init__(self, source: Tree | Floats, classes: Sequence[Name] = ()) -> None:
        """Wrap a canonical tree, or a checked matrix that no tree gives together with its classes."""
        self._source = source
        if isinstance(source, Tree):
            classes = [source.names[node] for node in source.class_nodes.tolist()]
        self._classes = list(classes)
        self._distances: dict[torch.device, TreeDistances | MatrixDistances] = {}

    @classmethod
    def read(
        cls,
        path: str | os.PathLike[str],
        *,
        classes: Any = None,
        format: str | None = None,
        ranks: Sequence[str] | None = None,
        multiple_parents: str = "error",
    ) -> Taxonomy:
        """From a file."""
        return cls.from_edges(readers.read_edges(path), classes=classes)

    @classmethod
    def from_edges(
        cls, pairs: Iterable[Sequence[Name]], *, classes: Iterable[Name] | None = None
    ) -> Taxonomy:
        """From (parent, child) pairs. Without `classes`, the classes are the leaves sorted by name."""
        index: dict[Name, int] = {}
        edges = [
            index.setdefault(_name(name), len(index)) for parent, child in pairs for name in (parent, child)
        ]
        above, below = np.array(edges, dtype=np.int64).reshape(-1, 2).T
        names = list(index)
        parents = np.full(len(names), -1)
        parents[below] = above
        if (clash := parents[below] != above).any():
            raise TaxonomyError(f"{names[below[clash][0]]!r} has several parents")
        if classes is None:
            leaves = np.flatnonzero(np.bincount(above, minlength=len(names)) == 0).tolist()
            nodes = sorted(leaves, key=lambda node: (isinstance(names[node], str), names[node]))
        else:
            wanted = [_name(name) for name in classes]
            if unknown := [name for name in wanted if name not in index]:
                raise TaxonomyError(f"unknown classes: {unknown[:10]}")
            nodes = [index[name] for name in wanted]
        return cls(build_tree(parents, names, nodes))

    @classmethod
    def from_paths(cls, paths: Iterable[Sequence[Name]]) -> Taxonomy:
        """From one path of names for each class, root first. The classes keep the paths' order."""
        index: dict[tuple[int, Name], int] = {}
        nodes = []
        for path in paths:
            node = -1
            for name in path:
                node = index.setdefault((node, _name(name)), len(index))
            nodes.append(node)
        return cls(build_tree([parent for parent, _ in index], [name for _, name in index], nodes))

    @classmethod
    def from_distances(cls, matrix: Any, *, classes: Iterable[Name] | None = None) -> Taxonomy:
        """From a square matrix whose rows `classes` names (by default 0, 1, ...).

        An ultrametric gives back its tree and heights. Any other matrix is kept as it is:
        `is_tree` is then False, and its frame needs ``method="eigen"``.
        """
        values = ultrametric.as_square(matrix)
        names: list[Name] = list(range(len(values))) if classes is None else [_name(name) for name in classes]
        if len(names) != len(values):
            raise TaxonomyError(f"expected {len(values)} class names, one for each row, got {len(names)}")
        if len(set(names)) < len(names):
            raise TaxonomyError(f"class {Counter(names).most_common(1)[0][0]!r} is repeated")
        ultrametric.check_distances(values, names)
        return cls(ultrametric.recover_tree(values, names) or (values + values.T) / 2, names)

    @property
    def classes(self) -> list[Name]:
        """The class names in label order."""
        return self._classes

    @property
    def num_classes(self) -> int:
        return len(self._classes)

    @property
    def is_tree(self) -> bool:
        """False only for a distance matrix that no tree gives."""
        return isinstance(self._source, Tree)

    @property
    def tree(self) -> Tree:
        """The nodes as flat arrays."""
        if not isinstance(self._source, Tree):
            raise TaxonomyError(ultrametric.why_no_tree(self._source, self._classes))
        return self._source

    @property
    def height(self) -> float:
        """The greatest distance between two classes."""
        return float(self._source.heights[0] if isinstance(self._source, Tree) else self._source.max())

    def distance(self, a: Any, b: Any) -> Tensor:
        """The float64 distances between labels `a` and `b`, which broadcast, on their device."""
        device = next((labels.device for labels in (a, b) if isinstance(labels, Tensor)), None)
        first, second = (as_labels(labels, self.num_classes, device) for labels in (a, b))
        return self._lookup(first.device).pairs(first, second)

    def distance_matrix(self, labels: Any = None) -> Tensor:
        """The float64 distances from `labels` (by default all classes) to every class."""
        rows = torch.arange(self.num_classes) if labels is None else as_labels(labels, self.num_classes)
        return self._lookup(rows.device).rows(rows.reshape(-1)).reshape(*rows.shape, self.num_classes)

    def _lookup(self, device: torch.device) -> TreeDistances | MatrixDistances:
        if device not in self._distances:
            source, dtype = self._source, widest_float(device)
            self._distances[device] = (
                TreeDistances(source, device, dtype)
                if isinstance(source, Tree)
                else MatrixDistances(source, device, dtype)
            )
        return self._distances[device]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, () if self.is_tree else self._classes)

    def __repr__(self) -> str:
        return f"Taxonomy(num_classes={self.num_classes}, height={self.height:g})"


def _name(name: Any) -> Name:
    if isinstance(name, str):
        return str(name)
    if isinstance(name, Integral):
        return int(name)
    raise TaxonomyError(f"a name must be a string or an integer, got {name!r}")
