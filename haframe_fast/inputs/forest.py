"""A hierarchy as its source gives it, before parents and classes are chosen."""

from __future__ import annotations

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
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
BLANK_RANK = re.compile(r"(?:[A-Za-z]{1,2}|D_\d+)?__")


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
    def from_keys(cls, edges: Sequence[tuple[str, str]], names: Mapping[Any, str]) -> Forest:
        """From the ids of a parent and a child. A node with no name keeps its id."""
        keys, (below, above) = number_names([edge[1] for edge in edges], [edge[0] for edge in edges])
        forest = cls.from_edges([names.get(key) or key for key in keys], above, below)
        forest.ids.append((list(map(str, keys)), range(len(keys))))
        return forest

    @classmethod
    def from_paths(
        cls, paths: Iterable[Sequence[Any]], ranks: Sequence[str] = (), missing: Sequence[str] = ()
    ) -> tuple[Forest, list[int]]:
        """A node is its path. Also gives the node on which each path ends, -1 for an empty one.

        A blank rank makes no node, since what shares a blank has nothing known in common.
        """
        index: dict[tuple[int, Name, int], int] = {}
        names: list[Name] = []
        parents, ends, places, blank = array("q"), array("q"), array("q"), {"", *missing}
        for path in paths:
            node, skipped = -1, 0  # which keeps a genus apart from a family of the same name
            for place, name in enumerate(path):
                if type(name) is not str and type(name) is not int:
                    name = "" if is_blank(name) else as_name(name)
                key = node, name, skipped
                if (child := index.get(key)) is None:
                    if name in blank or (type(name) is str and "__" in name and BLANK_RANK.fullmatch(name)):
                        skipped += 1
                        continue
                    child = index[key] = len(names)
                    names.append(name)
                    parents.append(node)
                    places.append(place)
                node, skipped = child, 0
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
