"""Each node's other name: its id, or its title where the classes go by their ids."""

from __future__ import annotations

from collections.abc import Sequence

from .._core.names import clean, is_index
from ..inputs.forest import Forest
from .tree import Ints, Name, Tree, pick


def find_aliases(forest: Forest, tree: Tree, sources: Ints, nodes: Ints) -> tuple[Name, ...]:
    """One for each of `tree.all_names`, or none.

    `sources` has their nodes in `forest`, and `nodes` those of the classes. Ids that are plain numbers are
    kept only where they name the classes. Elsewhere they would be taken for labels.
    """
    if not forest.ids and not forest.aliases:
        return ()
    by_id = _classes_named_by_id(forest, tree, nodes)
    has_terms = any(
        len(values) == len(forest.names) and not any(map(is_index, values)) for values, _ in forest.ids
    )
    if not (by_id or has_terms or forest.aliases) or not (ids := _own_ids(forest)):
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


def _classes_named_by_id(forest: Forest, tree: Tree, nodes: Ints) -> dict[int, tuple[int, Name]]:
    """For the node in `forest` of each such class, its leaf and its name."""
    classes, titles = pick(tree.names, tree.class_nodes), pick(forest.names, nodes)
    if classes == titles:
        return {}
    known = {clean(value) for value in forest.aliases}.union(*(values for values, _ in forest.ids))
    rows = zip(nodes.tolist(), tree.class_nodes.tolist(), classes, titles)
    return {node: (leaf, name) for node, leaf, name, title in rows if name != title and clean(name) in known}


def _own_ids(forest: Forest) -> dict[int, Name]:
    """The ids of the first column that has at most one a node. Other columns list items, such as genomes."""
    columns: Sequence[tuple[Sequence[Name], Sequence[int]]] = forest.ids
    if forest.aliases:
        columns = [(forest.aliases, range(len(forest.aliases)))]
    for values, nodes in columns:
        if len(ids := dict(zip(nodes, values))) == len(values):
            return ids
    return {}
