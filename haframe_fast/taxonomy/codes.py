"""Names to labels and back: 0 to K - 1 for the classes, and K upwards for the inner nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from .._core.names import PATH_JOINER, as_name, clean, is_blank, is_index, show, show_some
from .._core.suggest import Suggester
from ..errors import TaxonomyError
from .path_index import PathIndex, split_path
from .tree import ADDED_ROOT, Name, Tree

GROUP = "*"  # "dog > *" is the inner node where "dog" is a class too
LONGEST_PATH = 16


class Codes:
    """Each index is built when it is first needed. `tree` is None for a matrix that no tree gives."""

    def __init__(self, classes: list[Name], tree: Tree | None) -> None:
        self.classes, self.tree = classes, tree
        self.inner: list[int] = [] if tree is None else tree.label_nodes[len(classes) :].tolist()
        self._is_cut = tree is not None and tree.names[0] != ADDED_ROOT  # the file may have had more above
        self.class_labels = dict(zip(classes, range(len(classes))))

    def label(self, name: Any) -> int:
        """The label of a name, or of a path as text or as a sequence whose blanks are left out."""
        if isinstance(name, (list, tuple)):
            name = [as_name(part) for part in name if not is_blank(part)]
        else:
            name = as_name(name)
        labels = self._labels(name)
        if len(labels) == 1:
            return labels[0]
        if labels:
            raise TaxonomyError(
                f"several nodes are named {show(name)}: give more of the path, as in "
                + show_some([self.name(label) for label in labels[:4]])
            )
        last = name[-1] if name and isinstance(name, list) else name
        near = Suggester(self.classes if self.tree is None else self.tree.all_names + self.tree.aliases)(last)
        raise TaxonomyError(f"unknown class or node {show(name)}{near}")

    def name(self, label: int) -> Name:
        """The shortest text that `label` takes back."""
        if label < len(self.classes):
            return self.classes[label]
        assert self.tree is not None
        node = self.inner[label - len(self.classes)]
        name = self.tree.all_names[node]
        if name == "":
            return f"#{label}"
        if self._labels(name) == [label]:
            return name
        for length in range(1, LONGEST_PATH):
            path = PATH_JOINER.join(self.paths.path_to(node, length))
            for text in (path, path + PATH_JOINER + GROUP):
                if self._labels(text) == [label]:
                    return text
        return f"{name} #{label}"

    def nodes(self, name: Name | Sequence[Name]) -> list[int]:
        """The nodes that have this name, id or end of a path. Of a class that is also a group, the group."""
        return list(dict.fromkeys(self.class_groups.get(node, node) for node in self._find(name)))

    def _find(self, name: Name | Sequence[Name]) -> list[int]:
        if isinstance(name, (str, int)):
            if found := self.paths.find([clean(name)]):
                return found
            path = split_path(str(name))
        else:
            path = [clean(part) for part in name]
        return (self.paths.find(path, self._is_cut) or self._by_any_route(path)) if path else []

    def _by_any_route(self, path: list[str]) -> list[int]:
        """The nodes whose path ends so through any of their parents, with names and aliases alike."""
        assert self.tree is not None
        if self.tree.extra is None and not self.tree.aliases:
            return []
        named = [{*self.paths.find([part]), *self._aliases.get(part, ())} for part in path]
        found = named[0]
        for nodes in named[1:]:
            found = {node for node in nodes if not found.isdisjoint(self._parent_lists[node])}
        return sorted(found)

    def _labels(self, name: Name | list[Name]) -> list[int]:
        if not isinstance(name, list):
            for key in (name, clean(name)):
                if key in self.class_labels:
                    return [self.class_labels[key]]
            if clean(name) in self._cleaned:
                return [self._cleaned[clean(name)]]
        if self.tree is None or name == "":
            return []
        if found := self._find(name):
            return [self._node_labels[self._own_leaves.get(node, node)] for node in found[:100]]
        path = name if isinstance(name, list) else split_path(str(name))
        if path[-1:] == [GROUP]:
            labels = (self._node_labels[node] for node in self.nodes(path[:-1])[:100])
            return [label for label in labels if label >= len(self.classes)]
        text, mark, number = str(name).rpartition("#")
        if mark and is_index(number) and 0 <= (place := int(number) - len(self.classes)) < len(self.inner):
            return [int(number)] if clean(text) == self.paths.texts[self.inner[place]] else []
        return []

    @cached_property
    def paths(self) -> PathIndex:
        """Classes go by their last name here. The leaf of a class that is also a group has none."""
        assert self.tree is not None
        texts, parents = list(self._texts), self.tree.parents.tolist()
        parents += [self._parent_lists[node][0] for node in range(len(parents), len(texts))]
        for leaf in self._own_leaves.values():
            texts[leaf] = "\n"
        if not self._is_cut:
            parents = [-1 if parent == 0 else parent for parent in parents]
        return PathIndex(texts, parents)

    @cached_property
    def _texts(self) -> list[str]:
        assert self.tree is not None
        texts = [clean(name) for name in self.tree.all_names]
        leaves = self.tree.class_nodes
        for leaf, parent in zip(leaves.tolist(), self.tree.parents[leaves].tolist()):
            if ">" in texts[leaf]:  # without spaces, it is a path only if it passes through the parent
                path = split_path(texts[leaf])
                last = texts[leaf].rpartition(PATH_JOINER)[2]
                texts[leaf] = path[-1] if texts[parent] in path[-2:] else last
        return texts

    @cached_property
    def _own_leaves(self) -> dict[int, int]:
        """For each group that bears the name of a class, the leaf below it that stands for the class."""
        texts = self._texts
        return {group: leaf for leaf, group in self.class_groups.items() if texts[group] == texts[leaf]}

    @cached_property
    def class_groups(self) -> dict[int, int]:
        """For the leaf of each class that is a group too, that group: a parent of its name or alias."""
        tree, texts = self.tree, self._texts
        assert tree is not None
        above, below = tree.all_edges()
        leaves = tree.class_nodes
        is_own = np.isin(below, leaves)
        if tree.node_ranks is not None:  # a species may bear its genus's name
            is_own &= (above >= tree.num_nodes) | np.isin(below, leaves[tree.node_ranks[leaves] < 0])
        aliases = [clean(alias) for alias in tree.aliases] or texts
        pairs = zip(above[is_own].tolist(), below[is_own].tolist())
        return {leaf: group for group, leaf in pairs if texts[leaf] in (texts[group], aliases[group] or None)}

    @cached_property
    def _aliases(self) -> dict[str, list[int]]:
        assert self.tree is not None
        nodes = defaultdict(list)
        for node, alias in enumerate(self.tree.aliases):
            if alias != "":
                nodes[clean(alias)].append(node)
        return nodes

    @cached_property
    def _parent_lists(self) -> list[list[int]]:
        assert self.tree is not None
        return self.tree.parent_lists()

    @cached_property
    def _node_labels(self) -> list[int]:
        assert self.tree is not None
        return np.argsort(self.tree.label_nodes).tolist()

    @cached_property
    def _cleaned(self) -> dict[str, int]:
        return {clean(name): label for name, label in self.class_labels.items()}
