"""The HAFrame authors' files: an nltk tree, or a dict from pairs of names to distances."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...errors import TaxonomyError
from .. import limits
from ..forest import Forest, Matrix
from ..labels import sorted_order
from ..names import as_name, as_names, show
from ..tree import Floats, Name
from .reading import Reading
from .unpickle import Branch, unpickle


def is_pickle(data: bytes) -> bool:
    return data[:1] == b"\x80" and data[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")


def read_pickle(data: bytes, reading: Reading) -> Forest | Matrix:
    content = unpickle(data)
    reading.found = "pickle"
    if isinstance(content, Branch):
        return _tree(content)
    if isinstance(content, dict) and content and all(type(key) is tuple and len(key) == 2 for key in content):
        return _distances(content, reading)
    raise TaxonomyError(
        f"expected a pickled nltk tree or distances between pairs of names, got {type(content).__name__}"
    )


def _tree(root: Branch) -> Forest:
    names: list[Name] = []
    parents, seen = [], set()
    pending: list[tuple[Any, int, int]] = [(root, -1, 1)]
    while pending:
        node, parent, depth = pending.pop()
        if isinstance(node, Branch):
            if id(node) in seen:
                raise TaxonomyError(f"the pickled tree holds the branch {show(node.label)} more than once")
            seen.add(id(node))
            limits.check_nesting(depth)
            pending.extend((child, len(names), depth + 1) for child in reversed(node))
            node = node.label
        names.append(as_name(node))
        parents.append(parent)
        limits.check_nodes(len(names))
    return Forest.from_parents(names, parents)


def _distances(pairs: dict[tuple[Any, Any], Any], reading: Reading) -> Matrix:
    """Each pair may be given one way round or both. The classes are sorted by name."""
    listed = as_names(list(dict.fromkeys(name for pair in pairs for name in pair)))
    count = len(listed)
    if len(pairs) < count * (count - 1) // 2:
        raise TaxonomyError(f"{count:,} names need more distances than the {len(pairs):,} in the pickle")
    if not set(map(type, pairs.values())) <= {int, float} or max(map(abs, pairs.values())) > 1e300:
        raise TaxonomyError("expected a finite number for each pair of names in the pickle")
    index = {name: row for row, name in enumerate(listed)}
    values = np.full((count, count), np.nan)
    np.fill_diagonal(values, 0)
    values[[index[a] for a, _ in pairs], [index[b] for _, b in pairs]] = list(pairs.values())
    values = np.where(np.isnan(values), values.T, values)
    if _lists_inner_nodes(values):
        reading.doubt_labels(
            f"the {count:,} names seem to include inner nodes, and all of them became classes: "
            "list the classes in classes="
        )
    order = sorted_order(listed)
    return Matrix(values[np.ix_(order, order)], [listed[row] for row in order])


def _lists_inner_nodes(values: Floats) -> bool:
    """In a listing of all nodes, each before its descendants, the first is equally far from all others."""
    return len(values) > 20 and bool(np.ptp(values[0, 1:]) == 0 < np.ptp(values[-1, :-1]))
