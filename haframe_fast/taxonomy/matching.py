"""Finding the nodes that `classes=` names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial

from .._core.names import PATH_JOINER, clean, join_some, show, show_some
from .._core.suggest import Suggester
from ..errors import TaxonomyError
from ..inputs.forest import Forest
from .labels import default_classes
from .path_index import PathIndex, split_path
from .tree import Ints, Name

SHOWN = 8
Search = Callable[[Name], int]


def match_classes(forest: Forest, parents: Ints, choices: list[list[Name]]) -> tuple[list[int], list[Name]]:
    """The nodes and names of the first of `choices` (the columns of a class list) that matches whole."""
    finder = _Finder(forest, parents)
    failures = []
    for classes in choices:
        nodes = finder.find(classes)
        if -1 not in nodes:
            check_unrepeated(classes)
            return nodes, classes
        failures.append([name for name, node in zip(classes, nodes) if node < 0])
    best = min(range(len(choices)), key=lambda i: len(failures[i]))
    raise TaxonomyError(finder.explain(failures[best], len(choices[best])))


def check_unrepeated(classes: Sequence[Name]) -> None:
    if len(set(classes)) < len(classes):
        raise TaxonomyError(f"class {show(Counter(classes).most_common(1)[0][0])} is repeated")


class _Finder:
    """Look-ups give a node, or -1. Each index is built when it is first needed."""

    def __init__(self, forest: Forest, parents: Ints) -> None:
        self.forest, self.parents = forest, parents

    def find(self, classes: list[Name]) -> list[int]:
        """One kind of key serves the whole list if it can, so that a name is not taken for an id."""
        by_id: list[Search] = [partial(self._by_id, column) for column in range(len(self.forest.ids))]
        are_integers = all(type(name) is int for name in classes)
        found = [-1] * len(classes)
        for search in [*by_id, self._by_name] if are_integers else [self._by_name, *by_id]:
            nodes = list(map(search, classes))
            if -1 not in nodes:
                return nodes
            found = [new if old < 0 else old for old, new in zip(found, nodes)]
        return found

    def explain(self, missing: list[Name], total: int) -> str:
        if shared := [name for name in missing if name != "" and len(self._paths.find([clean(name)])) > 1]:
            nodes = self._paths.find([clean(shared[0])])[:SHOWN]
            paths = [PATH_JOINER.join(self._paths.path_to(node, 3)) for node in nodes]
            return (
                f"several nodes are named {show_some(shared)}: list such a class by its id or with its "
                f"ancestors, as in {show_some(paths, 4)}"
            )
        known = [*self._cleaned, *(value for index in self._ids for value in index)]
        suggest = Suggester(known)
        shown = (show(name) + suggest(name) for name in missing[:SHOWN])
        message = f"{len(missing):,} of the {total:,} classes are unknown: {join_some(shown, len(missing))}"
        if len(missing) == total:
            examples = default_classes(self.forest, self.parents)[1][:3]
            message += f". The taxonomy has classes such as {show_some(examples)}"
        return message

    def _by_name(self, name: Name) -> int:
        if (node := self._exact.get(name)) is not None:
            return node
        if (text := clean(name)) in self._cleaned:
            return self._cleaned[text]
        nodes = self._paths.find(split_path(text)) if ">" in text else []
        return nodes[0] if len(nodes) == 1 else -1

    def _by_id(self, column: int, name: Name) -> int:
        return self._ids[column].get(clean(name), -1)

    @cached_property
    def _exact(self) -> dict[Name, int]:
        """Unique names, and the names that the classes have by default."""
        names = self.forest.names
        index = dict(zip(names, range(len(names))))
        if len(index) < len(names):
            for name, count in Counter(names).items():
                if count > 1:
                    del index[name]
            nodes, defaults = default_classes(self.forest, self.parents)
            index.update(zip(defaults, nodes))
        index.pop("", None)
        return index

    @cached_property
    def _cleaned(self) -> dict[str, int]:
        return _unambiguous([clean(name) for name in self._exact], list(self._exact.values()))

    @cached_property
    def _ids(self) -> list[dict[str, int]]:
        return [_unambiguous(values, nodes) for values, nodes in self.forest.ids]

    @cached_property
    def _paths(self) -> PathIndex:
        return PathIndex([clean(name) for name in self.forest.names], self.parents.tolist())


def _unambiguous(keys: Sequence[str], nodes: Sequence[int]) -> dict[str, int]:
    index = dict(zip(keys, nodes))
    if len(index) < len(keys):
        for key in {key for key, node in zip(keys, nodes) if index[key] != node}:
            del index[key]
    index.pop("", None)
    return index
