"""Id columns: other keys for `classes=`, and the label order where they run from 0 to K - 1."""

from __future__ import annotations

from collections.abc import Sequence

from ..forest import Forest
from ..names import is_index, show
from . import words
from .reading import Reading
from .table import Table


def add_id_columns(
    forest: Forest, table: Table, columns: Sequence[int], nodes: Sequence[int], reading: Reading
) -> None:
    """`nodes` has the node of each row, -1 for none."""
    rows = [row for row, node in enumerate(nodes) if node >= 0]
    kept = [nodes[row] for row in rows]
    found = {
        i: [table.columns[i][row] for row in rows] for i in columns if not words.is_remark(table.header[i])
    }
    for column in sorted(
        found, key=lambda i: (words.joined(table.header[i]) != "id", not words.is_id(table.header[i]))
    ):
        forest.ids.append((found[column], kept))
    for column in sorted(
        found, key=lambda i: (not is_label(table.header[i]), not words.is_id(table.header[i]))
    ):
        take_labels(forest, found[column], kept, table.header[column], reading)


def is_label(name: str) -> bool:
    return words.joined(name) in words.LABELS


def take_labels(
    forest: Forest, values: Sequence[str], nodes: Sequence[int], name: str, reading: Reading
) -> None:
    """Make `values` the labels if they number the classes from 0, and nothing else has."""
    if forest.class_nodes is not None or not all(map(is_index, filter(None, values))):
        return
    pairs = {(int(value), node) for value, node in zip(values, nodes) if value}
    is_leaf = forest.is_leaf().tolist()
    on_leaves = {pair for pair in pairs if is_leaf[pair[1]]}
    if len({node for _, node in on_leaves}) < sum(is_leaf):
        return
    # Where every inner node has a number too, the numbers are ids of nodes and not labels.
    roots = forest.roots()
    numbered = {node for _, node in pairs}.union(roots if len(roots) == 1 else ())
    lists_all = len(numbered) == len(is_leaf)
    chosen = on_leaves if lists_all and not (is_label(name) and "" in values) else pairs
    if _counts_up(chosen) and len({node for _, node in chosen}) == len(chosen):
        forest.class_nodes = [node for _, node in sorted(chosen)]
        if not reading.has_classes:
            reading.notes.append(f"labels from {show(name)}, which runs from 0 to {len(chosen) - 1}")
    elif _counts_up(pairs) and (not lists_all or is_label(name) or len(numbered) < len(pairs)):
        reading.doubt_labels(
            f"{show(name)} runs from 0 to {len(pairs) - 1}, but not over the {sum(is_leaf)} leaves alone, so "
            "the classes are the leaves sorted by name; if the numbers are labels, list them in classes="
        )


def _counts_up(pairs: set[tuple[int, int]]) -> bool:
    return {number for number, _ in pairs} == set(range(len(pairs)))
