"""What the other columns of a table say of its nodes: names, ids, labels and ranks."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from ..._core.names import is_index, show
from ...errors import TaxonomyError
from .. import words
from ..forest import Forest
from ..reading import Reading
from ..table import Column, Table


def take_names(forest: Forest, table: Table, column: Column | None, nodes: Sequence[int]) -> None:
    """`nodes` has the node of each row, -1 for none. A node with no name keeps its id."""
    given: dict[int, str] = {}
    for row, (node, name) in enumerate(zip(nodes, table.names(column) if column else ())):
        if node >= 0 and name and given.setdefault(node, name) != name:
            problem = f"{table.where(row)} names the id {show(forest.names[node])} {show(name)}"
            raise TaxonomyError(f"{problem}, but an earlier row names it {show(given[node])}")
    if given:
        forest.names = [given.get(node, key) for node, key in enumerate(forest.names)]


def take_ids(
    forest: Forest, table: Table, reading: Reading, columns: list[Column], nodes: Sequence[int]
) -> None:
    """Other keys for `classes=`. One that numbers the classes from 0 gives their labels."""
    label = table.role(reading, "label")
    columns = [
        c for c in dict.fromkeys([*columns, label]) if c and (c is label or not words.is_remark(c.title))
    ]
    found = {column: column.cells for column in columns}
    if columns and -1 in nodes:
        has_node = [node >= 0 for node in nodes]
        nodes, found = (
            list(compress(nodes, has_node)),
            {c: list(compress(c.cells, has_node)) for c in columns},
        )
    for column in columns:
        forest.ids.append((found[column], nodes))
        if all(cell.endswith(".0") for cell in column.sample):  # as a data frame writes integers
            found[column] = [cell.removesuffix(".0") for cell in found[column]]
            forest.ids.append((found[column], nodes))
    if label:
        take_labels(forest, found[label], nodes, "label")
        if forest.class_nodes is None:
            raise TaxonomyError(f"column {show(label.key)} does not number the classes from 0, each once")
    for column in sorted(columns, key=lambda column: words.joined(column.title) not in words.LABELS):
        take_labels(forest, found[column], nodes, column.title)


def ids_first(table: Table, taken: Sequence[Column | None]) -> list[Column]:
    """The columns that are not `taken`."""
    others = [column for column in table.used if column not in taken]
    return sorted(others, key=lambda c: (words.joined(c.title) != "id", not words.is_id(c.title)))


def take_labels(forest: Forest, values: Sequence[str], nodes: Sequence[int], title: str) -> None:
    """Make `values` the labels if they number the classes from 0, and nothing else has."""
    if forest.class_nodes is not None or "0" not in values or not all(map(is_index, filter(None, values))):
        return
    pairs = {(int(value), node) for value, node in zip(values, nodes) if value}
    is_leaf, is_label = forest.is_leaf().tolist(), words.joined(title) in words.LABELS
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
    elif _counts_up(pairs):  # other ids do too, where they number all nodes or many rows for each
        count = len({node for _, node in pairs})
        forest.numbered = len(pairs) if is_label or count < len(pairs) < 2 * count else forest.numbered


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
