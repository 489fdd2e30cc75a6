"""Nested JSON or YAML: objects with a name and children, or names as keys."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._core.names import Name, as_text, show
from ...errors import TaxonomyError
from .. import limits, words
from ..forest import Forest
from ..reading import Reading
from .columns import take_labels

CHILD_KEYS = {"children", "child", "subcategory", "subcategories", "subclasses", "subclass", "subgroups"}
CHILD_KEYS |= {"narrower", "hyponyms", "nodes", "subnodes", "branches", "kids"}
LEAF_KEYS = {"classes", "leaves", "species", "items"}  # may hold children too, or be fields
# Lists of nodes that are related in some other way than "is a".
OTHER_LINKS = {"part", "parts", "related", "attributes", "synonyms", "ancestors", "parents", "examples"}
OTHER_LINKS |= {"aliases", "tags"}
ID_KEYS = ("id", "labelname", "wnid", "taxid", "taxonid", "uid", "uuid", "mid", "code", "key")


def is_node(value: Any) -> bool:
    """An object that describes one node, as opposed to one whose keys are names."""
    return isinstance(value, dict) and _keys(value) != (None, None)


def _is_unnamed_node(value: dict[str, Any]) -> bool:
    """Beside "men" and "women", "children" is a name like them."""
    held = [key for key, item in value.items() if item is None or isinstance(item, (list, dict))]
    return len(held) == 1 and words.joined(held[0]) == "children" and bool(value[held[0]])


def child_keys(node: dict[str, Any]) -> list[str]:
    """The keys under which an object may hold its children."""
    held = [key for key, value in node.items() if value and isinstance(value, (list, dict))]
    known = [key for key in held if words.joined(key) in CHILD_KEYS]
    lists = [key for key in held if isinstance(node[key], list) and isinstance(node[key][0], dict)]
    return known or [key for key in lists if words.joined(key) not in OTHER_LINKS]


def read(document: Any, reading: Reading) -> Forest:
    """A node is its id where all have one, so it can have several parents. Otherwise it is its path."""
    walk = _Walk(reading.columns.get("children", ""))
    pending = [(iter(walk.entries(document)), -1)]
    while pending:
        for name, key, label, content in pending[-1][0]:
            walk.rows.append((pending[-1][1], name, key, label))
            limits.check_nodes(len(walk.rows))
            if content:
                pending.append((iter(walk.entries(content)), len(walk.rows) - 1))
                limits.check_nesting(len(pending))
                break
        else:
            pending.pop()
    forest = _forest(walk.rows)
    forest.doubt = walk.doubt
    return forest


class _Walk:
    def __init__(self, children: str) -> None:
        self.children, self.doubt = children, ""  # a key that holds children, as the user states it
        self.rows: list[tuple[int, str, str, str]] = []  # the parent's row, name, id, label

    def entries(self, content: Any) -> Iterator[tuple[str, str, str, Any]]:
        """The name, id, label and content of each child in `content`."""
        for item in _as_list(content):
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
        if node.get(self.children):  # a known key holds children beside it, unless it is one itself
            is_known = words.joined(self.children) in CHILD_KEYS
            keys = [self.children, *(k for k in keys if words.joined(k) in CHILD_KEYS and not is_known)]
        elif len(keys) > 1:
            problem = f"{show(name or key)} has {keys}, and any may be children"
            raise TaxonomyError(f"{problem}: name them with columns={{'children': {keys[0]!r}}}")
        elif keys and words.joined(keys[0]) not in CHILD_KEYS and _keys(node[keys[0]][0]) != _keys(node):
            self.doubt = f"the objects in {show(keys[0])} differ from their holder, and may be no children"
        if not self.children and (field := _passed_over(node, keys)):
            self.doubt = (
                f"{show(field)} is taken for a field, unless you add columns={{'children': {field!r}}}"
            )
        label = next((value for field, value in node.items() if field.lower() in ("label", "index")), None)
        content = [item for held in keys for item in _as_list(node[held])]
        return name or key, key, str(label) if type(label) is int else "", content

    def _keyed(self, name: str, value: Any) -> tuple[str, str, str, Any]:
        if isinstance(value, dict) and len(value) > 1 and all(type(item) is int for item in value.values()):
            return name, "", "", list(value.items())  # in {"key": 0, "lock": 1}, "key" is a name like "lock"
        if isinstance(value, dict) and (is_node(value) or _is_unnamed_node(value)):
            if len(value) == 1 and isinstance(value.get("children"), dict):
                self.doubt = "the key 'children' could be a field or a name"
            return name, *self._described(value)[1:]
        if isinstance(value, dict) and all(k in words.REMARKS and type(v) is str for k, v in value.items()):
            return name, "", "", None
        if isinstance(value, (str, float)) and value != "":
            self.doubt = (
                f"{show(name)} has the value {show(value)}, which could be a child, an id or a remark"
            )
            return name, "", "", [value]
        label = str(value) if type(value) is int else ""
        return name, "", label, value if isinstance(value, (list, dict)) else None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _passed_over(node: dict[str, Any], followed: list[str]) -> str | None:
    """A key that may hold children too: by its title, or as a leaf's list of names."""
    for key, value in node.items():
        if value and isinstance(value, (list, dict)) and key not in followed:
            has_names = not followed and isinstance(value, list) and str in map(type, value)
            is_other = words.joined(key) in OTHER_LINKS or words.is_remark(key)
            if words.joined(key) in LEAF_KEYS or (has_names and not is_other):
                return key
    return None


def _keys(node: dict[str, Any]) -> tuple[str | None, str | None]:
    """The keys of the name and of the id."""
    fields = {words.joined(key): key for key, value in node.items() if type(value) in (str, int, float)}
    key = next((fields[word] for word in ID_KEYS if word in fields), None)
    texts = [f for word, f in fields.items() if f != key and (type(node[f]) is str or word == "name")]
    return min(filter(words.is_name, texts), key=lambda f: (words.name_order(f), f), default=None), key


def _forest(rows: list[tuple[int, str, str, str]]) -> Forest:
    keys, labels = [key for _, _, key, _ in rows], [label for _, _, _, label in rows]
    named = {(key, name) for _, name, key, _ in rows if key}
    has_ids = len(named) == len({key for key, _ in named})  # else they only count siblings
    index: dict[Any, int] = {}
    parents: list[int] = []
    nodes: list[int] = []
    for row, (above, name, key, _) in enumerate(rows):
        parents.append(nodes[above] if above >= 0 else -1)
        identity = key if key and has_ids else (parents[-1], name, key) if name else row
        nodes.append(index.setdefault(identity, len(index)))
    names: list[Name] = list({node: row[1] for node, row in zip(nodes, rows)}.values())
    forest = Forest.from_edges(names, np.array(parents, np.int64), np.array(nodes, np.int64))
    leaves = [names[leaf] for leaf in np.flatnonzero(forest.is_leaf())]
    if "" in leaves:
        raise TaxonomyError("a nested leaf has no name")
    is_numbered = all(labels[row] for row, node in enumerate(nodes) if names[node] in leaves[:1])
    if 0 < len(set(leaves)) * 2 <= len(leaves) and is_numbered:
        raise TaxonomyError(f"{show(leaves[0])} has a number in many places, so it is a field: add names")
    for title, values in (("label", labels), ("id", keys if has_ids else [])):
        if any(values):
            forest.ids.insert(0, (values, nodes))
            take_labels(forest, values, nodes, title)
    return forest
