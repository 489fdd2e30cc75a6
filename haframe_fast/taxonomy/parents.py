"""One parent for each node, where the source may give several."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from .._core.names import join_some, show, show_some
from ..errors import TaxonomyError
from ..inputs.forest import Forest
from .tree import Ints, depths

RULES = ("error", "first", "deepest")


def check_rule(rule: str) -> None:
    if rule not in RULES:
        raise TaxonomyError(f"expected multiple_parents to be one of {RULES}, got {show(rule)}")


def choose_parents(forest: Forest, rule: str) -> tuple[Ints, dict[int, list[int]]]:
    """The parent of each node, -1 for a root, and all parents of the nodes that have several."""
    parents = np.full(len(forest.names), -1)
    children, first = np.unique(forest.below, return_index=True)
    parents[children] = forest.above[first]
    involved = np.isin(forest.below, forest.below[parents[forest.below] != forest.above])
    found: dict[int, dict[int, None]] = defaultdict(dict)
    for parent, child in zip(forest.above[involved].tolist(), forest.below[involved].tolist()):
        found[child][parent] = None
    several = {child: list(options) for child, options in found.items()}
    if several:
        depth = _longest_paths(forest)
        if rule == "deepest":
            for child, options in several.items():
                parents[child] = min(options, key=lambda node: (-depth[node], str(forest.names[node])))
    else:
        depths(parents, forest.names)  # refuses a cycle, so that climbing always ends
    return parents, several


def refuse_several(
    forest: Forest, parents: Ints, several: dict[int, list[int]], classes: Sequence[int]
) -> None:
    """Raise if a class or one of its ancestors has several parents. Others get pruned anyway."""
    above, reached = parents.tolist(), set()
    for node in classes:
        while node >= 0 and node not in reached:
            reached.add(node)
            node = above[node]
    if nodes := [node for node in several if node in reached]:
        examples = (
            f"{show(forest.names[node])} is under {show_some([forest.names[up] for up in several[node]], 3)}"
            for node in nodes[:3]
        )
        count = "1 node has" if len(nodes) == 1 else f"{len(nodes):,} nodes have"
        raise TaxonomyError(
            f"{count} several parents ({join_some(examples, len(nodes), '; ')}): "
            'keep one with multiple_parents="first" or multiple_parents="deepest"'
        )


def _longest_paths(forest: Forest) -> list[int]:
    """The most edges from a root to each node."""
    count = len(forest.names)
    children = forest.below[np.argsort(forest.above, kind="stable")].tolist()
    starts = [0, *np.cumsum(np.bincount(forest.above, minlength=count)).tolist()]
    waiting = np.bincount(forest.below, minlength=count).tolist()
    depth, ready = [0] * count, forest.roots()
    for node in ready:
        for child in children[starts[node] : starts[node + 1]]:
            depth[child] = max(depth[child], depth[node] + 1)
            waiting[child] -= 1
            if not waiting[child]:
                ready.append(child)
    if len(ready) < count:
        # Every node that still waits has a parent that does too, so those edges hold a cycle.
        stuck = np.array(waiting)[forest.above] > 0
        parents = np.full(count, -1)
        parents[forest.below[stuck]] = forest.above[stuck]
        depths(parents, forest.names)
    return depth
