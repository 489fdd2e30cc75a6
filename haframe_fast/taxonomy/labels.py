"""The classes and their names where the user lists none."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from .._core.names import PATH_JOINER
from ..inputs.forest import Forest
from .tree import Ints, Name, pick

MOST_QUALIFIERS = 16


def default_classes(forest: Forest, parents: Ints) -> tuple[list[int], list[Name]]:
    """The labels that the source gives, or else the leaves sorted by name."""
    if forest.class_nodes is not None:
        return forest.class_nodes, distinct_names(forest, parents, forest.class_nodes)
    leaves = np.flatnonzero(forest.is_leaf())
    names = distinct_names(forest, parents, leaves.tolist())
    order = np.array(sorted_order(names), dtype=np.int64)
    return leaves[order].tolist(), pick(names, order)


def sorted_order(names: Sequence[Name]) -> list[int]:
    """Integers by value, then text by code point."""
    keys: Sequence = names if len(set(map(type, names))) < 2 else [(type(n) is str, n) for n in names]
    return sorted(range(len(names)), key=keys.__getitem__)


def distinct_names(forest: Forest, parents: Ints, nodes: Sequence[int]) -> list[Name]:
    """Put ancestors before each shared name until it is unique: ``Men > Shoes``.

    Where that fails, the id or a running number follows the name: ``Shoes (2)``.
    """
    names = forest.names
    result = pick(names, np.array(nodes, dtype=np.int64))
    if len(set(result)) == len(result):
        return result
    above, counts = parents.tolist(), Counter(result)
    taken = {name for name, count in counts.items() if count == 1}
    reached = {label: nodes[label] for label, name in enumerate(result) if counts[name] > 1}
    for _ in range(MOST_QUALIFIERS):
        for label, node in reached.items():
            if above[node] >= 0:
                reached[label] = node = above[node]
                if names[node] != "":
                    result[label] = f"{names[node]}{PATH_JOINER}{result[label]}"
        counts = Counter(result[label] for label in reached)
        for label in [i for i in reached if counts[result[i]] == 1 and result[i] not in taken]:
            taken.add(result[label])
            del reached[label]

    ids = dict(zip(forest.ids[0][1], forest.ids[0][0])) if forest.ids and reached else {}
    numbers: Counter[Name] = Counter()
    for label in reached:
        name = names[nodes[label]]
        tag: Name | None = ids.get(nodes[label])
        while not tag or f"{name} ({tag})" in taken:
            tag = numbers[name] = numbers[name] + 1
        result[label] = f"{name} ({tag})"
        taken.add(result[label])
    return result
