"""Miller and Reif's tree contraction: a sweep over any tree in O(log nodes) vector steps."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .tree import Ints, node_depths

SHALLOW = 10  # up to this depth, a level at a time takes fewer sums than splicing out chains


class Removal(NamedTuple):
    """Nodes that leave the tree together: tips, or links of chains. No two are neighbours."""

    nodes: Ints
    parents: Ints  # at that time
    children: Ints | None  # the one child of each link, which its grandparent adopts


def contract(parent: Ints) -> list[Removal]:
    """Shrink a tree to its root, node 0, in O(log nodes) steps."""
    names, above, removals = np.arange(len(parent)), parent.copy(), []

    def remove(leaving: np.ndarray, children: Ints | None) -> None:
        nonlocal names, above
        removals.append(Removal(names[leaving], names[above[leaving]], children))
        above = np.where(leaving[above], above[above], above)
        names, above = names[~leaving], (np.cumsum(~leaving) - 1)[above[~leaving]]
        above[0] = -1

    while len(names) > 1:
        remove(np.bincount(above[1:], minlength=len(names)) == 0, None)
        depth = node_depths(above)
        links = (np.bincount(above[1:], minlength=len(names)) == 1) & (depth % 2 == 1)
        if depth.max() > SHALLOW and links.any():
            child = np.zeros_like(names)
            child[above[1:]] = names[1:]
            remove(links, child[links])
    return removals
