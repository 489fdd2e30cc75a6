"""Nested JSON: objects with a name and children, or names as keys."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...errors import TaxonomyError
from .. import limits
from ..forest import Forest
from ..names import as_text, show, show_some
from ..tree import Name
from . import words
from .ids import take_labels
from .paths import doubt_siblings
from .reading import Reading

CHILD_KEYS = {
    *("children", "child", "subcategory", "subcategories", "subclasses", "subclass", "subgroups"),
    *("narrower", "hyponyms", "nodes", "subnodes", "branches", "kids"),
}
# Lists of nodes that are related in some other way than "is a".
OTHER_LINKS = {
    "part",
    "parts",
    "related",
    "attributes",
    "synonyms",
    "ancestors",
    "parents",
    "examples",
    "aliases",
    "tags",
}
ID_KEYS = ("id", "labelname", "wnid", "taxid", "taxonid", "uid", "uuid", "mid", "code", "key")


def is_node(value: Any) -> bool:
    """An object that describes one node, as opposed to one whose keys are names."""
    return isinstance(value, dict) and _keys(value) != (None, None)


def _is_unnamed_node(value: dict[str, Any]) -> bool:
    """Beside "men" and "women", "children" is a name like them."""
    held = [key for key, item in value.items() if isinstance(item, (list, dict))]
    return len(held) == 1 and words.joined(held[0]) == "children"


def child_keys(node: dict[str, Any]) -> list[str]:
    """The keys under which an object may hold its children."""
    held = [key for key, value in node.items() if value and isinstance(value, (list, dict))]
    known = [key for key in held if words.joined(key) in CHILD_KEYS]
    return known or [
        key
        for key in held
        if isinstance(node[key], list)
        and isinstance(node[key][0], dict)
        and words.joined(key) not in OTHER_LINKS
    ]


def read_nested(data: Any, reading: Reading) -> Forest:
    """A node is its id where all have one, so it can have several parents. Otherwise it is its path."""
    walk = _Walk()
    pending = [(iter(walk.entries(data)), -1)]
    while pending:
        for name, key, label, content in pending[-1][0]:
            walk.rows.append((pending[-1][1], name, key, label))
            if content:
                pending.append((iter(walk.entries(content)), len(walk.rows) - 1))
                limits.check_nesting(len(pending))
                limits.check_nodes(len(walk.rows))
                break
        else:
            pending.pop()
    reading.found = "nested"
    if walk.unused:
        reading.notes.append(f"not followed as children: {show_some(sorted(walk.unused))}")
    if walk.doubtful:
        reading.doubt_labels(
            f"took {show_some(sorted(walk.doubtful))} for fields of leaves, and not for their children"
        )
    return _forest(walk.rows, reading)


class _Walk:
    def __init__(self) -> None:
        self.rows: list[tuple[int, str, str, str]] = []  # the parent's row, name, id, label
        self.unused: set[str] = set()
        self.doubtful: set[str] = set()

    def entries(self, content: Any) -> Iterator[tuple[str, str, str, Any]]:
        """The name, id, label and content of each child in `content`."""
        for item in content if isinstance(content, list) else [content]:
            if is_node(item) or (isinstance(item, dict) and _is_unnamed_node(item)):
                yield self._described(item)
            elif isinstance(item, (dict, tuple)):
                for key, value in item.items() if isinstance(item, dict) else [item]:
                    yield self._keyed(as_text(key), value)
            elif isinstance(item, list) or not as_text(item) or isinstance(item, bool):
                raise TaxonomyError(f"expected a name or an object among the children, got {show(item)}")
            else:
                yield as_text(item), "", "", None

    def _described(self, node: dict[str, Any]) -> tuple[str, str, str, Any]:
        name, key = (as_text(node[field]) if field else "" for field in _keys(node))
        keys = child_keys(node)
        if len(keys) > 1:
            raise TaxonomyError(
                f"{show(name or key)} has {show_some(keys)}, and any could be its children: use 'children'"
            )
        for field, value in node.items():
            if field not in keys and value and isinstance(value, (list, dict)):
                self.unused.add(field)
                if not keys and isinstance(value, list) and words.joined(field) not in OTHER_LINKS:
                    self.doubtful.add(field)
        label = next((value for field, value in node.items() if field.lower() in ("label", "index")), None)
        return name or key, key, str(label) if type(label) is int else "", node[keys[0]] if keys else None

    def _keyed(self, name: str, value: Any) -> tuple[str, str, str, Any]:
        if isinstance(value, dict) and len(value) > 1 and all(type(item) is int for item in value.values()):
            return name, "", "", list(value.items())  # in {"key": 0, "lock": 1}, "key" is a name like "lock"
        if isinstance(value, dict) and (is_node(value) or _is_unnamed_node(value)):
            _, key, label, content = self._described(value)
            return name, key, label, content
        if isinstance(value, (str, float)) and value != "":
            raise TaxonomyError(
                f"{show(name)} has the value {show(value)}, which could be a child, an id or a remark: "
                "put children in a list, and give a leaf null"
            )
        return (
            name,
            "",
            str(value) if type(value) is int else "",
            value if isinstance(value, (list, dict)) else None,
        )


def _keys(node: dict[str, Any]) -> tuple[str | None, str | None]:
    """The keys of the name and of the id."""
    fields = {words.joined(key): key for key, value in node.items() if type(value) in (str, int, float)}
    key = next((fields[word] for word in ID_KEYS if word in fields), None)
    texts = [
        field
        for word, field in fields.items()
        if field != key and (type(node[field]) is str or word == "name")
    ]
    ranked = [(rank, field) for field in texts if (rank := words.name_preference(field)) is not None]
    return min(ranked)[1] if ranked else None, key


def _forest(rows: list[tuple[int, str, str, str]], reading: Reading) -> Forest:
    keys = [key for _, _, key, _ in rows]
    named = {(key, name) for _, name, key, _ in rows if key}
    has_ids = len(named) == len({key for key, _ in named})  # else they only count siblings
    index: dict[Any, int] = {}
    names: list[Name] = []
    nodes: list[int] = []
    edges = []
    for row, (above, name, key, _) in enumerate(rows):
        parent = nodes[above] if above >= 0 else -1
        identity = key if key and has_ids else (parent, name, key) if name else row
        nodes.append(index.setdefault(identity, len(names)))
        if nodes[-1] == len(names):
            names.append(name)
        edges.append(parent)
    forest = Forest.from_edges(names, np.array(edges, dtype=np.int64), np.array(nodes, dtype=np.int64))
    leaves = [names[leaf] for leaf in np.flatnonzero(forest.is_leaf())]
    if "" in leaves:
        raise TaxonomyError("a leaf of the nested JSON has no name")
    labels = [label for *_, label in rows]
    if 0 < len(set(leaves)) * 2 <= len(leaves) and all(
        labels[row] for row, node in enumerate(nodes) if names[node] == leaves[0]
    ):
        raise TaxonomyError(
            f"{show(leaves[0])} has a number under many names, so it is a field: give each object a name"
        )
    for title, values in (("label", labels), ("id", keys if has_ids else [])):
        if any(values):
            forest.ids.insert(0, (values, nodes))
            take_labels(forest, values, nodes, title, reading)
    doubt_siblings(forest, reading)
    return forest
