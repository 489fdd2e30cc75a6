"""Where a source gives a node several parents: choosing one for the tree, and keeping the others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from .._core.names import join_some, show, show_some
from ..errors import TaxonomyError
from ..inputs.forest import Forest
from .ontology import Ontology, longest_paths
from .tree import Ints, Name, Tree, node_depths, pick, subtree_totals

RULES = ("all", "first", "deepest", "error")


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
        elif rule == "all" and not forest.has_tree:
            order = _namesake_order(forest)
            for child, options in several.items():
                parents[child] = min(options, key=lambda node: (-depth[node], order(node)))
    else:
        _refuse_cycle(parents, forest.names)
    return parents, several


def refuse_several(
    forest: Forest, parents: Ints, several: dict[int, list[int]], classes: Sequence[int]
) -> None:
    """Raise if a class or one of its ancestors has several parents. Others get pruned anyway."""
    classes_below = subtree_totals(parents, np.bincount(classes, minlength=len(parents)), np.add)
    if nodes := [node for node in several if classes_below[node]]:
        examples = (
            f"{show(forest.names[node])} is under {show_some([forest.names[up] for up in several[node]], 3)}"
            for node in nodes[:3]
        )
        count = "1 node has" if len(nodes) == 1 else f"{len(nodes):,} nodes have"
        raise TaxonomyError(
            f"{count} several parents ({join_some(examples, len(nodes), '; ')}): "
            'keep them with multiple_parents="all", or one of them with "first" or "deepest"'
        )


def _longest_paths(forest: Forest) -> list[int]:
    depth = longest_paths(forest.above, forest.below, len(forest.names))
    # Each node that has no depth has a parent with none, so those edges hold a cycle.
    stuck = depth[forest.above] < 0
    if stuck.any():
        parents = np.full(len(depth), -1)
        parents[forest.below[stuck]] = forest.above[stuck]
        _refuse_cycle(parents, forest.names)
    return depth.tolist()


def _refuse_cycle(parents: Ints, names: list[Name]) -> None:
    if not len(endless := np.flatnonzero(node_depths(parents) >= len(parents))):
        return
    node = int(endless[0])
    steps: dict[int, int] = {}
    while node not in steps:
        steps[node], node = len(steps), int(parents[node])
    cycle = [node, *reversed(list(steps)[steps[node] :])]
    shown = " -> ".join(repr(names[node]) for node in cycle[:9])
    raise TaxonomyError(f"the taxonomy has a cycle: {shown}{' -> ...' if len(cycle) > 9 else ''}")


def _namesake_order(forest: Forest) -> Callable[[int], tuple[str, str]]:
    """A key for nodes that does not depend on the order of the source: the name, and then the id."""
    values, nodes = forest.ids[0] if forest.ids and not forest.has_tree else ((), ())
    ids = dict(zip(nodes, values))
    return lambda node: (str(forest.names[node]), ids.get(node, ""))


def with_extra_parents(forest: Forest, tree: Tree, sources: Ints) -> tuple[Tree, Ints]:
    """Give `tree` all other edges of `forest` that lie above its nodes, whose `sources` grow to match."""
    count, placed = len(forest.names), np.flatnonzero(sources >= 0)
    kept = _at_or_above(forest, sources[placed])
    if sources[0] >= 0:  # what is above the root goes, as in a plain tree
        kept &= ~_at_or_above(forest, sources[:1])
        kept[sources[0]] = True
    is_kept = kept[forest.above] & kept[forest.below]
    above, below = forest.above[is_kept], forest.below[is_kept]

    # A class that is a leaf of the tree, but has classes below it by other routes, needs a group too.
    leaves = tree.class_nodes[np.isin(sources[tree.class_nodes], above)]
    outside = np.union1d(np.setdiff1d(np.flatnonzero(kept), sources), sources[leaves])
    outside = np.array(sorted(outside.tolist(), key=_namesake_order(forest)), dtype=np.int64)
    groups = tree.num_nodes + np.arange(len(outside))
    place = np.full(count, -1)
    place[sources[placed]] = placed
    place[outside] = groups

    orphans = np.setdiff1d(groups, place[below])
    parents = np.concatenate([place[above], place[sources[leaves]], np.zeros_like(orphans)])
    children = np.concatenate([place[below], leaves, orphans])
    is_extra = np.append(tree.parents, np.full(len(outside), -1))[children] != parents
    if not is_extra.any():
        return tree, sources
    edges = np.unique(np.stack([children, parents], 1)[is_extra], axis=0)[:, ::-1].copy()
    extra = Ontology(tree.parents, tuple(pick(forest.names, outside)), edges)
    return replace(tree, extra=extra), np.append(sources, outside)


def _at_or_above(forest: Forest, nodes: Ints) -> np.ndarray:
    """Marks `nodes` and their ancestors, by a search from one more node that is below them all."""
    from scipy.sparse import csr_matrix
    from scipy.sparse.csgraph import breadth_first_order

    start = len(forest.names)
    below, above = np.append(forest.below, np.full(len(nodes), start)), np.append(forest.above, nodes)
    graph = csr_matrix((np.ones(len(below)), (below, above)), shape=(start + 1, start + 1))
    marks = np.zeros(start + 1, dtype=bool)
    marks[breadth_first_order(graph, start, return_predecessors=False)] = True
    return marks[:start]
