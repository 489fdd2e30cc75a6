"""Finding classes, subtrees and ranks by the names that users give them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from .._core.names import fold, show, show_some
from .._core.suggest import Suggester
from ..errors import TaxonomyError
from . import Name, Taxonomy
from .path_index import split_path
from .tree import Ints

Subtree = Name | Sequence[Name]  # a node's name, or the end of its path as text or as a sequence


def find_classes(taxonomy: Taxonomy, names: Iterable[Name]) -> Ints:
    labels = taxonomy.encode(names).reshape(-1).numpy()
    if len(groups := labels[labels >= taxonomy.num_classes]):
        name = show(taxonomy.decode(groups[0]))
        raise TaxonomyError(f"unknown class {name}: that is a group of classes, so give it as a subtree")
    return labels


def find_subtree(taxonomy: Taxonomy, subtree: Subtree) -> int:
    """The node at the top of `subtree`. The name of a class that is also a group means the group."""
    tree, codes = taxonomy.tree, taxonomy._codes
    is_path = isinstance(subtree, Sequence) and not isinstance(subtree, str)
    if not is_path and not isinstance(subtree, Name | np.integer):
        raise TypeError(f"expected a name or a path, got {show(subtree)}: give several as subtrees=[...]")
    found = codes.nodes(subtree if isinstance(subtree, Sequence) else int(subtree))
    if len(found) > 1:
        length = len(subtree) if isinstance(subtree, list | tuple) else len(split_path(str(subtree)))
        paths = [codes.paths.path_to(node, length + 1) for node in found[:5]]
        raise TaxonomyError(
            f"{len(found)} nodes are named {show(subtree)}: give more of the path, as in {show_some(paths)}"
        )
    if found:
        return found[0]
    try:  # the forms that only `decode` writes, such as "Birds > *"
        label = codes.label(subtree)
    except TaxonomyError as error:
        remedy = ". A list is one path: give several subtrees as subtrees=[...]" if is_path else ""
        raise TaxonomyError(f"{error}{remedy}") from None
    node = int(tree.label_nodes[label])
    return codes.class_groups.get(node, node)


def find_rank(taxonomy: Taxonomy, rank: str) -> Ints:
    """The nodes of a rank."""
    ranks = taxonomy.ranks
    if not ranks:
        raise TaxonomyError(f"the taxonomy has no rank names, so level must be a number, got {rank!r}")
    places = [place for place, known in enumerate(ranks) if fold(known) == fold(rank)]
    if not places:
        raise TaxonomyError(f"unknown rank {rank!r}{Suggester(ranks)(rank)}: expected one of {ranks}")
    nodes = np.flatnonzero(np.isin(taxonomy.node_ranks, places))
    if not len(nodes):
        raise TaxonomyError(f"no node has the rank {rank!r}: it is blank, or lies above the root")
    return nodes
