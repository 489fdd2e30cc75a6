"""A hierarchy as its source gives it, before parents and classes are chosen."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.names import Name, as_name, is_blank
from . import limits

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Ids = tuple[Sequence[str], Sequence[int]]  # values, and the node that each stands for


def number_names(*columns: Sequence[Name]) -> tuple[list[Name], list[Ints]]:
    """The distinct names, and each column as indices into them, with -1 for a blank."""
    index: dict[Name, int] = defaultdict(count().__next__, {"": -1})
    numbered = [np.fromiter(map(index.__getitem__, column), np.int64, len(column)) for column in columns]
    return list(index)[1:], numbered


@dataclass
class Forest:
    """Nodes and edges in the source's order. A node may have several parents, and names may repeat."""

    names: list[Name]
    above: Ints  # [edges]
    below: Ints  # [edges]
    ids: list[Ids] = field(default_factory=list)  # what else `classes=` may call a node
    class_nodes: list[int] | None = None  # where the source itself gives the labels
    heights: Floats | None = None
    ranks: Sequence[str] = ()
    node_ranks: Ints | None = None  # [nodes], an index into `ranks` or -1
    aliases: Sequence[Name] = ()  # of a written taxonomy: [nodes], "" for none
    has_tree: bool = False  # of a written taxonomy: each node's first edge leads to its parent in the tree
    doubt: str = ""  # what the reader met that the format does not settle
    numbered: int = 0  # the length of a run of numbers that look like labels, but do not fit the leaves

    @classmethod
    def from_parents(cls, names: list[Name], parents: ArrayLike) -> Forest:
        parent = np.asarray(parents, dtype=np.int64)
        below = np.flatnonzero(parent >= 0)
        return cls(names, parent[below], below)

    @classmethod
    def from_edges(cls, names: list[Name], above: Ints, below: Ints) -> Forest:
        """A parent of -1 marks a root."""
        return cls(names, above[above >= 0], below[above >= 0])

    @classmethod
    def from_paths(
        cls, paths: Iterable[Sequence[Any]], ranks: Sequence[str] = ()
    ) -> tuple[Forest, list[int]]:
        """A node is its path. Also gives the node on which each path ends, -1 for an empty one.

        A blank rank makes no node, since what shares a blank has nothing known in common.
        """
        index: dict[tuple[Any, ...], int] = {}
        names: list[Name] = []
        parents, ends, places = array("q"), array("q"), array("q")
        for path in paths:
            node = -1
            blanks: tuple[int, ...] = ()  # keeps a genus apart from a family of the same name
            for place, name in enumerate(path):
                if type(name) is not str and type(name) is not int:
                    name = "" if is_blank(name) else as_name(name)
                if name == "":
                    blanks = (blanks[0] + 1,) if blanks else (1,)
                    continue
                child = index.setdefault((node, name, blanks) if blanks else (node, name), len(names))
                if child == len(names):
                    names.append(name)
                    parents.append(node)
                    places.append(place)
                node, blanks = child, ()
            ends.append(node)
            limits.check_nodes(len(names))
        del index
        forest = cls.from_parents(names, parents)
        if ranks:
            forest.ranks, forest.node_ranks = ranks, np.array(places, dtype=np.int64)
        return forest, ends.tolist()

    def is_leaf(self) -> np.ndarray:
        return np.bincount(self.above, minlength=len(self.names)) == 0

    def roots(self) -> list[int]:
        return np.flatnonzero(np.bincount(self.below, minlength=len(self.names)) == 0).tolist()


@dataclass
class Matrix:
    """Distances as a source gives them."""

    values: Floats
    names: list[Name] | None = None
    doubt: str = ""
