"""What a source says of its nodes besides their parents: ids, labels and ranks."""

from collections.abc import Sequence

import numpy as np

from ..._core.names import is_index, show
from ...inputs.forest import Forest
from . import words
from .job import Job
from .table import Table


def add_id_columns(forest: Forest, table: Table, columns: list[int], nodes: Sequence[int], job: Job) -> None:
    """Other keys for `classes=`, and perhaps the labels. `nodes` has the node of each row, -1 for none."""
    if -1 in nodes:
        job.guess(f"left out rows that name no node, such as {table.where(nodes.index(-1))}", "classes=")
    rows = [row for row, node in enumerate(nodes) if node >= 0] if columns else []
    kept, titles = [nodes[row] for row in rows], table.header
    found = {i: [table.columns[i][row] for row in rows] for i in columns if not words.is_remark(titles[i])}
    ids_first = sorted(found, key=lambda i: not words.is_id(titles[i]))
    for i in sorted(ids_first, key=lambda i: words.joined(titles[i]) != "id"):
        forest.ids.append((found[i], kept))
        if all(value.endswith(".0") for value in found[i] if value):  # as a data frame writes integers
            found[i] = [value[:-2] for value in found[i]]
            forest.ids.append((found[i], kept))
    for i in sorted(ids_first, key=lambda i: words.joined(titles[i]) not in words.LABELS):
        take_labels(forest, found[i], kept, titles[i], job)


def take_labels(forest: Forest, values: Sequence[str], nodes: Sequence[int], name: str, job: Job) -> None:
    """Make `values` the labels if they number the classes from 0, and nothing else has."""
    if forest.class_nodes is not None or not all(map(is_index, filter(None, values))):
        return
    pairs = {(int(value), node) for value, node in zip(values, nodes) if value}
    is_leaf, is_label = forest.is_leaf().tolist(), words.joined(name) in words.LABELS
    on_leaves = {pair for pair in pairs if is_leaf[pair[1]]}
    if len({node for _, node in on_leaves}) < sum(is_leaf):
        return
    # Where every inner node has a number too, the numbers are ids of nodes and not labels.
    roots = forest.roots()
    numbered = {node for _, node in pairs}.union(roots if len(roots) == 1 else ())
    lists_all = len(numbered) == len(is_leaf)
    chosen = on_leaves if lists_all and not (is_label and "" in values) else pairs
    if _counts_up(chosen) and len({node for _, node in chosen}) == len(chosen):
        forest.class_nodes = [node for _, node in sorted(chosen)]
        job.notes += [f"labels from {show(name)}, which runs from 0 to {len(chosen) - 1}"] * (not job.classes)
    elif _counts_up(pairs) and (not lists_all or is_label or len(numbered) < len(pairs)):
        problem = f"{show(name)} runs from 0 to {len(pairs) - 1}, but not over the leaves alone"
        job.guess(f"{problem}, so the classes are the leaves sorted by name", "classes=")


def take_ranks(forest: Forest, values: Sequence[str], nodes: Sequence[int]) -> None:
    """Keep the biological ranks among `values`. Others, such as "clade", have no order."""
    known = {value: value.lower() for value in set(values) if value.lower() in words.BIOLOGICAL}
    if ranks := sorted(set(known.values()), key=words.BIOLOGICAL.index):
        places = {value: ranks.index(rank) for value, rank in known.items()}
        node_ranks = np.full(len(forest.names) + 1, -1)
        node_ranks[nodes] = [places.get(value, -1) for value in values]
        forest.ranks, forest.node_ranks = ranks, node_ranks[:-1]


def _counts_up(pairs: set[tuple[int, int]]) -> bool:
    return {number for number, _ in pairs} == set(range(len(pairs)))
