"""Names to labels and back: 0 to K - 1 for the classes, and K upwards for the inner nodes."""

from __future__ import annotations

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
        self.inner: list[int] = [] if tree is None else np.flatnonzero(tree.heights > 0).tolist()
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
        near = Suggester(self.classes if self.tree is None else self.tree.names)(last)
        raise TaxonomyError(f"unknown class or node {show(name)}{near}")

    def name(self, label: int) -> Name:
        """The shortest text that `label` takes back."""
        if label < len(self.classes):
            return self.classes[label]
        assert self.tree is not None
        node = self.inner[label - len(self.classes)]
        name = self.tree.names[node]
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
        """The nodes that have this name or end of a path. Of a class that is also a group, the group."""
        if isinstance(name, (str, int)):
            return self.paths.find([clean(name)]) or self.paths.find(split_path(str(name)), self._is_cut)
        return self.paths.find([clean(part) for part in name], self._is_cut) if name else []

    def _labels(self, name: Name | list[Name]) -> list[int]:
        if not isinstance(name, list):
            for key in (name, clean(name)):
                if key in self.class_labels:
                    return [self.class_labels[key]]
            if clean(name) in self._cleaned:
                return [self._cleaned[clean(name)]]
        if self.tree is None or name == "":
            return []
        if found := self.nodes(name):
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
        for leaf in self._own_leaves.values():
            texts[leaf] = "\n"
        if not self._is_cut:
            parents = [-1 if parent == 0 else parent for parent in parents]
        return PathIndex(texts, parents)

    @cached_property
    def _texts(self) -> list[str]:
        assert self.tree is not None
        texts = [clean(name) for name in self.tree.names]
        leaves = self.tree.class_nodes
        for leaf, parent in zip(leaves.tolist(), self.tree.parents[leaves].tolist()):
            if ">" in texts[leaf]:  # without spaces, it is a path only if it passes through the parent
                path = split_path(texts[leaf])
                last = texts[leaf].rpartition(PATH_JOINER)[2]
                texts[leaf] = path[-1] if texts[parent] in path[-2:] else last
        return texts

    @cached_property
    def _own_leaves(self) -> dict[int, int]:
        """For each node that is a class and a group, the leaf below it that stands for the class."""
        assert self.tree is not None
        leaves = self.tree.class_nodes
        if self.tree.node_ranks is not None:
            leaves = leaves[self.tree.node_ranks[leaves] < 0]
        pairs = zip(self.tree.parents[leaves].tolist(), leaves.tolist())
        return {node: leaf for node, leaf in pairs if self._texts[node] == self._texts[leaf]}

    @cached_property
    def _node_labels(self) -> list[int]:
        assert self.tree is not None
        return np.argsort(np.append(self.tree.class_nodes, self.inner)).tolist()

    @cached_property
    def _cleaned(self) -> dict[str, int]:
        return {clean(name): label for name, label in self.class_labels.items()}
