"""Predictions that use the taxonomy. On a tree, each takes O(K) time and memory a row.

All take `logits` of shape (..., K), from a frame or from any other classifier. For probabilities,
pass their logarithm. A class whose logit is -inf is never predicted.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ._core.blocks import row_chunks
from ._core.scores import clamp_k, score_rows
from ._core.tensors import as_labels, no_autocast, sum_type, widest_float
from .taxonomy import Name, Taxonomy
from .taxonomy.lookup import find_classes, find_node
from .taxonomy.node_sums import node_tables

__all__ = ["Prediction", "back_off", "expected_distance", "node_probabilities", "rerank", "restrict", "top_k"]

BLOCK_VALUES = 2**21  # rows go through in blocks, which bounds the float64 temporaries


@dataclass(frozen=True, eq=False)
class Prediction:
    """Predicted nodes. A place with nothing left to predict has node -1 and the name None."""

    nodes: Tensor  # indices into the arrays of `taxonomy.tree`; the labels where there is no tree
    labels: Tensor  # -1 where the node is a group of classes
    probabilities: Tensor
    taxonomy: Taxonomy = field(repr=False)

    @property
    def names(self) -> list | Name | None:
        """The names of the nodes, nested as ``nodes.tolist()`` is."""
        known = self.taxonomy.tree.names if self.taxonomy.is_tree else self.taxonomy.classes
        flat = [None if node < 0 else known[node] for node in self.nodes.reshape(-1).tolist()]
        return np.array(flat, dtype=object).reshape(self.nodes.shape).tolist()


def top_k(logits: Tensor, taxonomy: Taxonomy, k: int = 1, *, level: int | None = None) -> Prediction:
    """The `k` most probable classes, or nodes at `level`, best first: (..., k).

    Level 1 holds the root's children. A class that lies higher up than `level` is its own node there.
    """
    if level is None:
        k = clamp_k(k, taxonomy.num_classes)
        return _classes(logits, taxonomy, lambda rows, _: rows.topk(k).indices)
    rows = score_rows("logits", logits, taxonomy.num_classes)
    tables = node_tables(taxonomy.tree, rows.device)
    if not 1 <= operator.index(level) <= tables.depth:
        raise ValueError(f"expected a level from 1 to {tables.depth}, got {level}")
    candidates = tables.level_nodes(level)
    k = clamp_k(k, len(candidates))

    def best(block: Tensor) -> tuple[Tensor, Tensor]:
        values, places = _node_probabilities(block, taxonomy)[candidates].T.topk(k)
        return torch.where(values > 0, candidates[places], -1), values

    return _nodes(logits, taxonomy, best)


def rerank(logits: Tensor, taxonomy: Taxonomy, k: int = 1) -> Prediction:
    """The `k` classes of least `expected_distance`, best first: (..., k).

    This is conditional risk minimisation (Karthik et al., ICLR 2021). Ties go to the greater logit.
    """
    k = clamp_k(k, taxonomy.num_classes)

    def best(rows: Tensor, probabilities: Tensor) -> Tensor:
        if taxonomy.is_tree:  # the tree's height less the risk; rounding never swaps siblings in this form
            tables = node_tables(taxonomy.tree, rows.device)
            gain = tables.path_sums(tables.subtree_sums(probabilities) * tables.rises[:, None]).contiguous()
        else:
            gain = -_matrix_risk(probabilities, taxonomy)
        return _top_k_with_ties(gain.masked_fill_(rows == -torch.inf, -torch.inf), rows, k)

    return _classes(logits, taxonomy, best)


def back_off(logits: Tensor, taxonomy: Taxonomy, threshold: float) -> Prediction:
    """The deepest node whose probability is at least `threshold`, with shape (...).

    The root always qualifies. Of several nodes at that depth, the most probable wins.
    """
    if not 0 < threshold <= 1:
        raise ValueError(f"expected a threshold above 0 and at most 1, got {threshold}")

    def best(block: Tensor) -> tuple[Tensor, Tensor]:
        values = _node_probabilities(block, taxonomy)
        depths = node_tables(taxonomy.tree, block.device).depths[:, None]
        nodes = torch.where(values >= threshold, depths + values / 2, -1).argmax(0)
        values = values.gather(0, nodes[None])[0]
        return torch.where(values > 0, nodes, -1), values

    return _nodes(logits, taxonomy, best)


def node_probabilities(logits: Tensor, taxonomy: Taxonomy) -> Tensor:
    """The probability of every node, (..., nodes), in the order of ``taxonomy.tree.names``."""
    return _in_blocks(logits, taxonomy, lambda block: [_node_probabilities(block, taxonomy).T])[0]


def expected_distance(logits: Tensor, taxonomy: Taxonomy) -> Tensor:
    """The risk of naming each class, (..., K): ``softmax(logits) @ taxonomy.distance_matrix()``."""

    def risk(block: Tensor) -> list[Tensor]:
        if not taxonomy.is_tree:
            return [_matrix_risk(_softmax(block), taxonomy)]
        # Climbing from a node to its parent is paid for by all the probability outside the node.
        tables = node_tables(taxonomy.tree, block.device)
        return [tables.path_sums(tables.outside_sums(_softmax(block)) * tables.rises[:, None])]

    return _in_blocks(logits, taxonomy, risk)[0]


def restrict(
    logits: Tensor,
    taxonomy: Taxonomy,
    *,
    subtree: Name | Sequence[Name] | None = None,
    classes: Iterable[Name] | Tensor | None = None,
) -> Tensor:
    """A copy of `logits` with -inf for every class outside `subtree` or not in `classes`.

    Args:
        subtree: A node's name. Where names repeat, the end of its path: ``("Plantae", "Morus")``.
        classes: Class names, or a tensor of labels.
    """
    score_rows("logits", logits, taxonomy.num_classes)
    if subtree is None and classes is None:
        raise ValueError("expected a subtree or classes to restrict the predictions to")
    allowed = np.ones(taxonomy.num_classes, dtype=bool)
    if classes is not None:
        labels = classes if isinstance(classes, Tensor) else find_classes(taxonomy, classes)
        allowed[:] = False
        allowed[as_labels(labels, taxonomy.num_classes).cpu().numpy()] = True
    if subtree is not None:
        tree, node = taxonomy.tree, find_node(taxonomy, subtree)
        allowed &= (tree.begins[node] <= tree.positions) & (tree.positions < tree.ends[node])
    if not allowed.any():
        raise ValueError("no class is left to predict" + ("" if subtree is None else f" under {subtree!r}"))
    return logits.masked_fill(torch.as_tensor(~allowed, device=logits.device), -torch.inf)


def _softmax(rows: Tensor) -> Tensor:
    return rows.softmax(1, dtype=widest_float(rows.device))


def _node_probabilities(rows: Tensor, taxonomy: Taxonomy) -> Tensor:
    sums = node_tables(taxonomy.tree, rows.device).subtree_sums(_softmax(rows))
    return (sums / sums[0]).clamp(max=1)  # so that a node which holds everything has exactly 1


def _matrix_risk(probabilities: Tensor, taxonomy: Taxonomy) -> Tensor:
    labels = torch.arange(taxonomy.num_classes, device=probabilities.device)
    return probabilities @ taxonomy.distance_matrix(labels)


def _top_k_with_ties(first: Tensor, second: Tensor, k: int) -> Tensor:
    """The indices of the greatest `first`, in order, with `second` deciding between equal ones."""
    edge = first.topk(k).values[:, -1:]
    chosen = (
        torch.where(first > edge, torch.inf, torch.where(first == edge, second, -torch.inf)).topk(k).indices
    )
    for key in (second, first):
        chosen = chosen.gather(1, key.gather(1, chosen).argsort(dim=1, descending=True, stable=True))
    return chosen


def _in_blocks(
    logits: Tensor, taxonomy: Taxonomy, apply: Callable[[Tensor], Sequence[Tensor]]
) -> list[Tensor]:
    """Join what `apply` gives for each block of rows. Floats come back in float32, or float64 for float64."""
    rows = score_rows("logits", logits, taxonomy.num_classes)
    with no_autocast(rows.device):
        parts = [
            [part.to(sum_type(rows.dtype)) if part.is_floating_point() else part for part in apply(block)]
            for block in (rows[chunk] for chunk in row_chunks(*rows.shape, BLOCK_VALUES))
        ]
    return [torch.cat(same).reshape((*logits.shape[:-1], *same[0].shape[1:])) for same in zip(*parts)]


def _nodes(logits: Tensor, taxonomy: Taxonomy, best: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Prediction:
    with torch.no_grad():
        nodes, probabilities = _in_blocks(logits, taxonomy, best)
    labels = node_tables(taxonomy.tree, nodes.device).labels[nodes]
    return Prediction(nodes, torch.where(nodes < 0, -1, labels), probabilities, taxonomy)


def _classes(logits: Tensor, taxonomy: Taxonomy, best: Callable[[Tensor, Tensor], Tensor]) -> Prediction:
    def choose(rows: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = _softmax(rows)
        labels = best(rows, probabilities)
        values = probabilities.gather(1, labels)
        return torch.where((rows.gather(1, labels) == -torch.inf) | values.isnan(), -1, labels), values

    with torch.no_grad():
        labels, probabilities = _in_blocks(logits, taxonomy, choose)
    nodes = labels
    if taxonomy.is_tree:
        nodes = torch.where(labels < 0, -1, node_tables(taxonomy.tree, labels.device).class_nodes[labels])
    return Prediction(nodes, labels, probabilities, taxonomy)
