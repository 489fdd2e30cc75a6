"""Finding classes and nodes by name."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

from .._core.suggest import Suggester
from ..errors import TaxonomyError
from . import Name, Taxonomy, Tree

Index = dict[Name, list[int]]

_indices: WeakKeyDictionary[Taxonomy, dict[str, Index]] = WeakKeyDictionary()


def find_classes(taxonomy: Taxonomy, names: Iterable[Name]) -> list[int]:
    wanted = [names] if isinstance(names, str) else names
    return [label for name in wanted for label in _look_up(taxonomy, "class", name)]


def find_node(taxonomy: Taxonomy, path: Name | Sequence[Name]) -> int:
    """The one node whose path ends in `path`."""
    tree = taxonomy.tree
    wanted: list[Name] = [path] if isinstance(path, str) or not isinstance(path, Sequence) else list(path)
    if not wanted:
        raise TaxonomyError("expected a node's name or the end of its path, got an empty path")
    found = [
        node for node in _look_up(taxonomy, "node", wanted[-1]) if path_to(tree, node, len(wanted)) == wanted
    ]
    # A class that is also a group is a leaf under a node of the same name. The name means the group.
    groups = set(found)
    found = [node for node in found if tree.heights[node] > 0 or tree.parents[node] not in groups]
    if not found:
        raise TaxonomyError(f"no node has a path that ends in {wanted}")
    if len(found) > 1:
        paths = [path_to(tree, node, len(wanted) + 1) for node in found[:5]]
        raise TaxonomyError(
            f"{len(found)} nodes are named {wanted[-1]!r}: give more of the path, as in {paths}"
        )
    return found[0]


def path_to(tree: Tree, node: int, length: int) -> list[Name]:
    """The last `length` names on the way from the root to `node`."""
    names: list[Name] = []
    while node >= 0 and len(names) < length:
        names.append(tree.names[node])
        node = tree.parents[node]
    return names[::-1]


def _look_up(taxonomy: Taxonomy, kind: str, name: Name) -> list[int]:
    indices = _indices.setdefault(taxonomy, {})
    if kind not in indices:
        index: Index = {}
        for place, known in enumerate(taxonomy.classes if kind == "class" else taxonomy.tree.names):
            index.setdefault(known, []).append(place)
        indices[kind] = index
    if name not in indices[kind]:
        raise TaxonomyError(f"unknown {kind} {name!r}{Suggester(indices[kind])(name)}")
    return indices[kind][name]
