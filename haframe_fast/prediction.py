"""Predictions that use the taxonomy. On a tree, each takes O(K) time and memory a row.

All take `logits` of shape (..., K), a tensor or a NumPy array, from a frame or any other classifier.
For probabilities, pass their logarithm. A class whose logit is -inf is never predicted.
`class_dim=1` takes (N, K, H, W), and puts a result's last dimension there too, as `torch.topk` does.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ._core.blocks import row_chunks
from ._core.checks import classes_back
from ._core.scores import Array, clamp_k, class_scores
from ._core.tensors import as_labels, no_autocast, sum_type, widest_float
from .taxonomy import Name, Taxonomy
from .taxonomy.lookup import Subtree, find_classes, find_rank, find_subtree
from .taxonomy.node_sums import node_tables

__all__ = ["Prediction", "back_off", "expected_distance", "node_probabilities", "rerank", "restrict", "top_k"]


@dataclass(frozen=True, eq=False)
class Prediction:
    """Predicted nodes. A place with nothing left to predict has node -1 and the name None.

    Attributes:
        nodes: Indices into the arrays of `taxonomy.tree`; the labels where there is no tree.
        labels: Class labels, and -1 where the node is a group of classes.
        probabilities: Of each predicted node.

    Example:
        >>> import torch, haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> logits = torch.tensor([0.35, 0.25, 0.4]).log()
        >>> found = hf.prediction.back_off(logits, taxonomy, 0.5)
        >>> found.names, int(found.labels), int(found.encoded)
        ('pet', -1, 5)
    """

    nodes: Tensor
    labels: Tensor
    probabilities: Tensor
    taxonomy: Taxonomy = field(repr=False)

    @property
    def names(self) -> list | Name | None:
        """The names of the nodes, nested as ``nodes.tolist()`` is."""
        known = self.taxonomy.tree.names if self.taxonomy.is_tree else self.taxonomy.classes
        flat = [None if node < 0 else known[node] for node in self.nodes.reshape(-1).tolist()]
        return np.array(flat, dtype=object).reshape(self.nodes.shape).tolist()

    @property
    def encoded(self) -> Tensor:
        """Labels as `Taxonomy.encode` gives them, with K and upwards for groups. An empty place has -1."""
        return _encode(self.nodes, self.taxonomy) if self.taxonomy.is_tree else self.labels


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
    tables = node_tables(taxonomy.tree, device)
    if isinstance(level, str):
        candidates = torch.as_tensor(find_rank(taxonomy, level), device=device)
    elif 1 <= operator.index(level) <= tables.depth:
        candidates = tables.level_nodes(level)
    else:
        raise ValueError(f"expected a level from 1 to {tables.depth}, got {level}")
    k = clamp_k(k, len(candidates))

    def best(rows: Tensor) -> tuple[Tensor, Tensor]:
        values, places = tables.probabilities(rows)[candidates].T.topk(k)
        return torch.where(values > 0, candidates[places], -1), values

    return _nodes(logits, taxonomy, class_dim, best)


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
            tables = node_tables(taxonomy.tree, rows.device)
            gain = tables.path_sums(tables.subtree_sums(probabilities) * tables.rises[:, None]).contiguous()
        else:
            gain = -_matrix_risk(probabilities, taxonomy)
        return _top_k_with_ties(gain.masked_fill_(rows == -torch.inf, -torch.inf), rows, k)

    return _classes(logits, taxonomy, class_dim, best)


def back_off(
    logits: Array, taxonomy: Taxonomy, threshold: float, *, class_dim: int | None = None
) -> Prediction:
    """The deepest node whose probability is at least `threshold`, with shape (...).

    The root always qualifies. Of several nodes at that depth, the most probable wins.

    Example:
        >>> import torch, haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> logits = torch.tensor([0.35, 0.25, 0.4]).log()
        >>> hf.prediction.back_off(logits, taxonomy, threshold=0.5).names
        'pet'
    """
    if not 0 < threshold <= 1:
        raise ValueError(f"expected a threshold above 0 and at most 1, got {threshold}")

    def best(rows: Tensor) -> tuple[Tensor, Tensor]:
        tables = node_tables(taxonomy.tree, rows.device)
        values, depths = tables.probabilities(rows), tables.depths[:, None]
        deepest = depths.where(values >= threshold, 0).amax(0)
        values, nodes = values.where(depths == deepest, -1).max(0)
        return torch.where(values > 0, nodes, -1), values

    return _nodes(logits, taxonomy, class_dim, best)


def node_probabilities(logits: Array, taxonomy: Taxonomy, *, class_dim: int | None = None) -> Tensor:
    """The probability of every node, (..., nodes), in the order of ``taxonomy.tree.names``.

    Example:
        >>> import torch, haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> logits = torch.tensor([0.35, 0.25, 0.4]).log()
        >>> probabilities = hf.prediction.node_probabilities(logits, taxonomy)
        >>> probabilities[taxonomy.tree.names.index("pet")]
        tensor(0.6000)
    """

    def of_nodes(rows: Tensor) -> list[Tensor]:
        return [node_tables(taxonomy.tree, rows.device).probabilities(rows).T]

    return _in_chunks(logits, taxonomy, class_dim, of_nodes)[0]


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
        tables = node_tables(taxonomy.tree, rows.device)
        return [tables.path_sums(tables.outside_sums(_softmax(rows)) * tables.rises[:, None])]

    return _in_chunks(logits, taxonomy, class_dim, risk)[0]


def restrict(
    logits: Array,
    taxonomy: Taxonomy,
    *,
    subtree: Subtree | None = None,
    subtrees: Iterable[Subtree] | None = None,
    classes: Iterable[Name] | Tensor | None = None,
    class_dim: int | None = None,
) -> Tensor:
    """A copy of `logits` with -inf for every class outside the subtrees or not in `classes`.

    Args:
        subtree: A node's name, or the end of its path: ``"Pets > Birds"`` or ``("Pets", "Birds")``.
            Where that is a class and a group, the whole group is kept.
        subtrees: Several of those. A class under any of them is kept.
        classes: Class names, or a tensor of labels.

    Example:
        >>> import torch, haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> logits = torch.tensor([0.35, 0.25, 0.4]).log()
        >>> hf.prediction.restrict(logits, taxonomy, subtree="pet").softmax(-1)
        tensor([0.5833, 0.4167, 0.0000])
    """
    logits = class_scores("logits", logits, taxonomy.num_classes, class_dim)
    if subtree is None and subtrees is None and classes is None:
        raise ValueError("expected a subtree or classes to restrict the predictions to")
    allowed = np.full(taxonomy.num_classes, classes is None)
    if classes is not None:
        labels = classes if isinstance(classes, Tensor) else find_classes(taxonomy, classes)
        allowed[as_labels(labels, taxonomy.num_classes).cpu().numpy()] = True
    if subtree is not None or subtrees is not None:
        wanted = [subtrees] if isinstance(subtrees, Name) else [] if subtrees is None else list(subtrees)
        tree, inside = taxonomy.tree, np.zeros_like(allowed)
        for each in wanted if subtree is None else [subtree, *wanted]:
            node = find_subtree(taxonomy, each)
            inside[tree.begins[node] : tree.ends[node]] = True
        allowed &= inside[tree.positions]
    if not allowed.any():
        raise ValueError("no class is left to predict" + ("" if subtree is None else f" under {subtree!r}"))
    excluded = torch.as_tensor(~allowed, device=logits.device)
    return classes_back(torch.where(excluded, -torch.inf, logits), class_dim)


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


def _in_chunks(
    logits: Array, taxonomy: Taxonomy, class_dim: int | None, apply: Callable[[Tensor], Sequence[Tensor]]
) -> list[Tensor]:
    """Join what `apply` gives for each chunk of rows. Floats come back in float32, or float64 for float64."""
    logits = class_scores("logits", logits, taxonomy.num_classes, class_dim)
    rows = logits.reshape(-1, taxonomy.num_classes)
    with no_autocast(rows.device):
        results = [
            [each.to(sum_type(rows.dtype)) if each.is_floating_point() else each for each in apply(chunk)]
            for chunk in rows.split([chunk.stop - chunk.start for chunk in row_chunks(*rows.shape)])
        ]
    joined = [torch.cat(same).reshape((*logits.shape[:-1], *same[0].shape[1:])) for same in zip(*results)]
    return [classes_back(each, class_dim) if each.dim() == logits.dim() else each for each in joined]


def _encode(nodes: Tensor, taxonomy: Taxonomy) -> Tensor:
    return torch.where(nodes < 0, -1, node_tables(taxonomy.tree, nodes.device).labels[nodes])


def _nodes(
    logits: Array, taxonomy: Taxonomy, class_dim: int | None, best: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> Prediction:
    with torch.no_grad():
        nodes, probabilities = _in_chunks(logits, taxonomy, class_dim, best)
    labels = _encode(nodes, taxonomy)
    return Prediction(nodes, labels.where(labels < taxonomy.num_classes, -1), probabilities, taxonomy)


def _classes(
    logits: Array, taxonomy: Taxonomy, class_dim: int | None, best: Callable[[Tensor, Tensor], Tensor]
) -> Prediction:
    def choose(rows: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = _softmax(rows)
        labels = best(rows, probabilities)
        values = probabilities.gather(1, labels)
        return torch.where((rows.gather(1, labels) == -torch.inf) | values.isnan(), -1, labels), values

    with torch.no_grad():
        labels, probabilities = _in_chunks(logits, taxonomy, class_dim, choose)
    nodes = labels
    if taxonomy.is_tree:
        nodes = torch.where(labels < 0, -1, node_tables(taxonomy.tree, labels.device).class_nodes[labels])
    return Prediction(nodes, labels, probabilities, taxonomy)
