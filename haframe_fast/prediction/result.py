"""What the prediction functions return, and how they go through their rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from .._core.blocks import row_chunks
from .._core.checks import classes_back
from .._core.scores import Array, class_scores, integer_target
from .._core.tensors import as_labels, no_autocast, sum_type
from ..taxonomy import Name, Taxonomy


@dataclass(frozen=True, eq=False)
class Prediction:
    """Predicted nodes. A place with nothing left to predict has node -1 and the name None.

    Attributes:
        nodes: Indices into `taxonomy.node_names`; the labels where there is no tree.
        labels: Class labels, and -1 where the node is a group of classes.
        probabilities: Of each predicted node.
        set_dim: The dimension along which several nodes make one answer, or None where each is its own.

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
    set_dim: int | None = None

    @property
    def names(self) -> list | Name | None:
        """The names of the nodes, nested as ``nodes.tolist()`` is."""
        known = self.taxonomy.tree.all_names if self.taxonomy.is_tree else self.taxonomy.classes
        flat = [None if node < 0 else known[node] for node in self.nodes.reshape(-1).tolist()]
        return np.array(flat, dtype=object).reshape(self.nodes.shape).tolist()

    @property
    def encoded(self) -> Tensor:
        """Labels as `Taxonomy.encode` gives them, with K and upwards for groups. An empty place has -1."""
        return _encode(self.nodes, self.taxonomy)

    @property
    def sizes(self) -> Tensor:
        """The number of classes that each answer holds."""
        sets, shape = self._sets()
        if not self.taxonomy.is_tree:
            return (sets >= 0).sum(1).reshape(shape)
        tables = self.taxonomy._node_tables(sets.device)
        sizes = tables.sizes[sets].where(sets >= 0, 0).sum(1)
        if self.taxonomy.num_extra_parents and sets.shape[1] > 1:  # groups may overlap
            for rows in row_chunks(len(sets), tables.width):
                sizes[rows] = tables.class_mask(sets[rows]).sum(1)
        return sizes.reshape(shape)

    def holds(self, labels: Array) -> Tensor:
        """Whether each answer holds its label's class, or for an ancestor label all classes below it."""
        sets, shape = self._sets()
        labels = as_labels(integer_target(labels, sets.device), self.taxonomy.num_nodes)
        if labels.shape != shape:
            raise ValueError(
                f"expected one label an answer, in shape {tuple(shape)}, got {tuple(labels.shape)}"
            )
        if not self.taxonomy.is_tree:
            return (sets == labels.reshape(-1, 1)).any(1).reshape(shape)
        return self.taxonomy._node_tables(sets.device).covers(sets, labels.reshape(-1)).reshape(shape)

    def _sets(self) -> tuple[Tensor, torch.Size]:
        """The nodes as [answers, n], and the shape of the answers."""
        nodes = self.nodes[..., None] if self.set_dim is None else self.nodes.movedim(self.set_dim, -1)
        return nodes.reshape(-1, nodes.shape[-1]), nodes.shape[:-1]


def of_nodes(
    nodes: Tensor, probabilities: Tensor, taxonomy: Taxonomy, set_dim: int | None = None
) -> Prediction:
    labels = _encode(nodes, taxonomy)
    return Prediction(
        nodes, labels.where(labels < taxonomy.num_classes, -1), probabilities, taxonomy, set_dim
    )


def of_classes(
    labels: Tensor, probabilities: Tensor, taxonomy: Taxonomy, set_dim: int | None = None
) -> Prediction:
    nodes = labels
    if taxonomy.is_tree:
        nodes = torch.where(labels < 0, -1, taxonomy._node_labels(labels.device).class_nodes[labels])
    return Prediction(nodes, labels, probabilities, taxonomy, set_dim)


def _encode(nodes: Tensor, taxonomy: Taxonomy) -> Tensor:
    if not taxonomy.is_tree:
        return nodes
    return torch.where(nodes < 0, -1, taxonomy._node_labels(nodes.device).labels[nodes])


def in_chunks(
    logits: Array, taxonomy: Taxonomy, class_dim: int | None, apply: Callable[[Tensor], Sequence[Tensor]]
) -> list[Tensor]:
    """Join what `apply` gives for each chunk of rows. Floats come back in float32, or float64 for float64."""
    logits = class_scores("logits", logits, taxonomy.num_classes, class_dim)
    rows = logits.reshape(-1, taxonomy.num_classes)
    width = taxonomy._node_labels(rows.device).width if taxonomy.is_tree else taxonomy.num_classes
    with no_autocast(rows.device):
        results = [
            [each.to(sum_type(rows.dtype)) if each.is_floating_point() else each for each in apply(chunk)]
            for chunk in rows.split([chunk.stop - chunk.start for chunk in row_chunks(len(rows), width)])
        ]
    joined = [torch.cat(same).reshape((*logits.shape[:-1], *same[0].shape[1:])) for same in zip(*results)]
    return [classes_back(each, class_dim) if each.dim() == logits.dim() else each for each in joined]
