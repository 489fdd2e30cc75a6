"""The best classes, by probability or by expected distance."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch
from torch import Tensor

from .._core.scores import Array, clamp_k
from .._core.tensors import widest_float
from ..taxonomy import Taxonomy
from ..taxonomy.lookup import find_rank
from .result import Prediction, in_chunks, of_classes, of_nodes


def top_k(
    logits: Array,
    taxonomy: Taxonomy,
    k: int = 1,
    *,
    level: int | str | None = None,
    class_dim: int | None = None,
) -> Prediction:
    """The `k` most probable classes, or nodes at `level`, best first: (..., k).

    Args:
        level: A depth, where 1 holds the root's children and a class that lies higher up is its own
            node. Or one of `taxonomy.ranks`, such as ``"family"``, which gives nodes of that rank only.

    Example:
        >>> import torch, haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> logits = torch.tensor([0.35, 0.25, 0.4]).log()
        >>> hf.prediction.top_k(logits, taxonomy, 2).names
        ['oak', 'cat']
        >>> hf.prediction.top_k(logits, taxonomy, level=1).names
        ['pet']
    """
    if level is None:
        k = clamp_k(k, taxonomy.num_classes)
        return _classes(logits, taxonomy, class_dim, lambda rows, _: rows.topk(k).indices)
    device = logits.device if isinstance(logits, Tensor) else torch.device("cpu")
    tables = taxonomy._node_tables(device)
    if isinstance(level, str):
        candidates = torch.as_tensor(find_rank(taxonomy, level), device=device)
    elif 1 <= operator.index(level) <= tables.deepest_level:
        candidates = tables.level_nodes(level)
    else:
        raise ValueError(f"expected a level from 1 to {tables.deepest_level}, got {level}")
    k = clamp_k(k, len(candidates))

    def best(rows: Tensor) -> tuple[Tensor, Tensor]:
        values, places = tables.probabilities(rows)[candidates].T.topk(k)
        return torch.where(values > 0, candidates[places], -1), values

    with torch.no_grad():
        nodes, probabilities = in_chunks(logits, taxonomy, class_dim, best)
    return of_nodes(nodes, probabilities, taxonomy)


def rerank(logits: Array, taxonomy: Taxonomy, k: int = 1, *, class_dim: int | None = None) -> Prediction:
    """The `k` classes of least `expected_distance`, best first: (..., k).

    This is conditional risk minimisation (Karthik et al., ICLR 2021). Ties go to the greater logit.

    Example:
        >>> import torch, haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> logits = torch.tensor([0.35, 0.25, 0.4]).log()
        >>> hf.prediction.rerank(logits, taxonomy, 3).names
        ['cat', 'dog', 'oak']
    """
    k = clamp_k(k, taxonomy.num_classes)

    def best(rows: Tensor, probabilities: Tensor) -> Tensor:
        if taxonomy.is_tree:  # the tree's height less the risk; rounding never swaps siblings in this form
            tables = taxonomy._node_tables(rows.device)
            gain = tables.path_sums(tables.subtree_sums(probabilities) * tables.rises[:, None]).contiguous()
        else:
            gain = -_matrix_risk(probabilities, taxonomy)
        return _top_k_with_ties(gain.masked_fill_(rows == -torch.inf, -torch.inf), rows, k)

    return _classes(logits, taxonomy, class_dim, best)


def expected_distance(logits: Array, taxonomy: Taxonomy, *, class_dim: int | None = None) -> Tensor:
    """The risk of naming each class, (..., K): ``softmax(logits) @ taxonomy.distance_matrix()``.

    Example:
        >>> import torch, haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> logits = torch.tensor([0.35, 0.25, 0.4]).log()
        >>> hf.prediction.expected_distance(logits, taxonomy)
        tensor([1.0500, 1.1500, 1.2000])
    """

    def risk(rows: Tensor) -> list[Tensor]:
        if not taxonomy.is_tree:
            return [_matrix_risk(_softmax(rows), taxonomy)]
        # Climbing from a node to its parent is paid for by all the probability outside the node.
        tables = taxonomy._node_tables(rows.device)
        return [tables.path_sums(tables.outside_sums(_softmax(rows)) * tables.rises[:, None])]

    return in_chunks(logits, taxonomy, class_dim, risk)[0]


def _softmax(rows: Tensor) -> Tensor:
    return rows.softmax(1, dtype=widest_float(rows.device))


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


def _classes(
    logits: Array, taxonomy: Taxonomy, class_dim: int | None, best: Callable[[Tensor, Tensor], Tensor]
) -> Prediction:
    def choose(rows: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = _softmax(rows)
        labels = best(rows, probabilities)
        values = probabilities.gather(1, labels)
        return torch.where((rows.gather(1, labels) == -torch.inf) | values.isnan(), -1, labels), values

    with torch.no_grad():
        labels, probabilities = in_chunks(logits, taxonomy, class_dim, choose)
    return of_classes(labels, probabilities, taxonomy)
