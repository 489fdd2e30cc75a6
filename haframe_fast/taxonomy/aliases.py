"""Each node's other name: its id, or its title where the classes go by their ids."""

from __future__ import annotations

from collections.abc import Sequence

from .._core.names import clean, is_index
from ..inputs.forest import Forest
from .tree import Ints, Name, Tree


def find_aliases(forest: Forest, tree: Tree, sources: Ints, nodes: Ints) -> tuple[Name, ...]:
    """One for each of `tree.all_names`, or none.

    `sources` has their nodes in `forest`, and `nodes` those of the classes. Ids that are plain numbers are
    kept only where they name the classes. Elsewhere they would be taken for labels.
    """
    ids = _own_ids(forest)
    if not ids:
        return ()
    known = {clean(value) for value in forest.aliases}.union(*(values for values, _ in forest.ids))
    by_id = {
        node: (leaf, tree.names[leaf])
        for node, leaf in zip(nodes.tolist(), tree.class_nodes.tolist())
        if tree.names[leaf] != forest.names[node] and clean(tree.names[leaf]) in known
    }
    are_terms = len(ids) == len(forest.names) and not any(is_index(str(value)) for value in ids.values())
    if not (by_id or are_terms or forest.aliases):
        return ()
    places = {source: place for place, source in enumerate(sources.tolist())}  # a group comes after its class
    aliases: list[Name] = [""] * len(sources)
    for source, place in places.items():
        aliases[place] = ids.get(source, "")
    for node, (leaf, name) in by_id.items():
        if places.get(node, leaf) == leaf:
            aliases[leaf] = forest.names[node]
        else:  # the class is a group too, which this name so reaches
            aliases[places[node]] = name
    return tuple("" if alias == name else alias for alias, name in zip(aliases, tree.all_names))


def _own_ids(forest: Forest) -> dict[int, Name]:
    """The ids of the first column that has at most one a node. Other columns list items, such as genomes."""
    columns: Sequence[tuple[Sequence[Name], Sequence[int]]] = forest.ids
    if forest.aliases:
        columns = [(forest.aliases, range(len(forest.aliases)))]
    for values, nodes in columns:
        if len(ids := dict(zip(nodes, values))) == len(values):
            return ids
    return {}
