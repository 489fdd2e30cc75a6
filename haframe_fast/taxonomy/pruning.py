"""Classes that are groups too, and the taxonomy in which they are only groups."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..inputs.forest import Forest
from .parents import with_extra_parents
from .taxonomy import Taxonomy
from .tree import Ints, arrange_tree


def are_groups(taxonomy: Taxonomy) -> np.ndarray:
    """For each class, whether it is a group of other classes too."""
    if not taxonomy.is_tree:
        return np.zeros(taxonomy.num_classes, dtype=bool)
    tree, groups = taxonomy.tree, taxonomy._codes.class_groups
    children = np.bincount(tree.all_edges()[0], minlength=taxonomy.num_nodes)
    return np.isin(tree.class_nodes, [leaf for leaf, group in groups.items() if children[group] > 1])


def groups_as_ancestors(taxonomy: Taxonomy, is_group: np.ndarray) -> tuple[Taxonomy, Ints]:
    """Remove the classes that `is_group` marks, each of which is a leaf under the group that it names.

    Returns the smaller taxonomy, and each old class's new label: for such a class, that of its group.
    """
    old, groups = taxonomy.tree, taxonomy._codes.class_groups
    names = list(old.all_names)
    parents = np.append(old.parents, np.zeros(len(names) - old.num_nodes, dtype=np.int64))
    leaves = old.class_nodes[~is_group]
    heights = old.heights if old.extra is None else None  # in an ontology, a whole branch may go
    new, sources = arrange_tree(parents, names, leaves, heights, None, old.ranks, old.node_ranks)
    if old.extra is not None:
        new, sources = with_extra_parents(Forest(names, *old.all_edges()), new, sources)
    if old.aliases:
        new = replace(new, aliases=tuple(old.aliases[source] for source in sources.tolist()))

    labels = np.full(len(names), len(leaves))  # a group above the new root says no more than the root
    labels[sources[new.label_nodes]] = np.arange(len(sources))
    nodes = old.class_nodes.copy()
    nodes[is_group] = [groups.get(leaf, old.parents[leaf]) for leaf in nodes[is_group].tolist()]
    return Taxonomy(new, has_order=taxonomy.has_order), labels[nodes]
