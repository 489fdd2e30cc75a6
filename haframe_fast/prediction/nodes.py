"""Answers that name groups of classes, and keeping predictions within a group."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from .._core.checks import classes_back
from .._core.scores import Array, class_scores
from .._core.tensors import as_labels
from ..taxonomy import Name, Taxonomy
from ..taxonomy.lookup import Subtree, find_classes, find_subtree
from .result import Prediction, in_chunks, of_nodes


def back_off(
    logits: Array, taxonomy: Taxonomy, threshold: float, *, class_dim: int | None = None
) -> Prediction:
    """The most specific node whose probability is at least `threshold`, with shape (...).

    It starts at the root, and steps to the most probable child for as long as that qualifies. So a higher
    threshold gives the same node or an ancestor. For answers that are right as often as stated, use
    `calibrate`.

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
        tables = taxonomy._node_tables(rows.device)
        probabilities = tables.probabilities(rows)
        nodes, reached = tables.descent(probabilities.nan_to_num(0))
        last = (reached[1:] >= threshold).sum(0, keepdim=True)
        nodes = nodes.gather(0, last)
        values = probabilities.gather(0, nodes)[0]
        return torch.where(values > 0, nodes[0], -1), values

    with torch.no_grad():
        nodes, probabilities = in_chunks(logits, taxonomy, class_dim, best)
    return of_nodes(nodes, probabilities, taxonomy)


def node_probabilities(logits: Array, taxonomy: Taxonomy, *, class_dim: int | None = None) -> Tensor:
    """The probability of every node, (..., nodes), in the order of `taxonomy.node_names`.

    Example:
        >>> import torch, haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> logits = torch.tensor([0.35, 0.25, 0.4]).log()
        >>> probabilities = hf.prediction.node_probabilities(logits, taxonomy)
        >>> probabilities[taxonomy.node_names.index("pet")]
        tensor(0.6000)
    """

    def sums(rows: Tensor) -> list[Tensor]:
        return [taxonomy._node_tables(rows.device).probabilities(rows).T]

    return in_chunks(logits, taxonomy, class_dim, sums)[0]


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
        subtree: A node's name or id, or the end of its path: ``"Pets > Birds"`` or ``("Pets", "Birds")``.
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
        wanted = [] if subtree is None else [subtree]
        if subtrees is not None:
            wanted += [subtrees] if isinstance(subtrees, Name) else subtrees
        nodes = np.array([[find_subtree(taxonomy, each) for each in wanted]], dtype=np.int64)
        allowed &= taxonomy._node_tables(torch.device("cpu")).class_mask(torch.from_numpy(nodes))[0].numpy()
    if not allowed.any():
        raise ValueError("no class is left to predict" + ("" if subtree is None else f" under {subtree!r}"))
    excluded = torch.as_tensor(~allowed, device=logits.device)
    return classes_back(torch.where(excluded, -torch.inf, logits), class_dim)
