"""The baselines: a learned last layer, under cross-entropy or a hierarchical loss.

Each takes O(K) a row. Called with labels, a layer gives each row's loss.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.tensors import no_autocast
from ..loss.folding import map_columns, plain_linear
from ..taxonomy import Taxonomy
from .rings import Lineages, RingSums, path_cross_entropy


class CrossEntropy(nn.Module):
    def __init__(self, linear: nn.Linear, taxonomy: Taxonomy) -> None:
        super().__init__()
        self.linear, self.taxonomy, self.device = linear, taxonomy, linear.weight.device
        self.temperature = 1.0

    def forward(self, hidden: Tensor, labels: Tensor | None = None) -> Tensor:
        outputs = self.linear(hidden).float()
        with no_autocast(self.device):
            if labels is None:
                return self.logits(outputs) / self.temperature
            is_group = labels >= self.taxonomy.num_classes
            losses = self.losses(outputs, labels.masked_fill(is_group, 0))
            if not is_group.any():
                return losses
            logits, below = self.logits(outputs[is_group]), self.taxonomy.class_mask(labels[is_group])
            of_groups = logits.logsumexp(1) - logits.where(below, -torch.inf).logsumexp(1)
            return losses.masked_scatter(is_group, of_groups)

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """For labels of classes. Under every loss, an ancestor label scores its group's probability."""
        return F.cross_entropy(self.logits(outputs), labels, reduction="none")


class HXE(CrossEntropy):
    """Hierarchical cross-entropy (Bertinetto et al., 2020), weighted as in the authors' code.

    Each step down the label's path scores minus the log of its conditional probability, times
    ``exp(-alpha * depth)``. The first step's weight is scaled to 1.
    """

    def __init__(self, linear: nn.Linear, taxonomy: Taxonomy, alpha: float) -> None:
        super().__init__(linear, taxonomy)
        self.alpha, self.lineages = alpha, Lineages(taxonomy.tree, self.device)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        rings = self.lineages.rings(labels)
        steps = (-self.alpha * (rings.depths - 1).to(rings.distances.dtype)).exp().where(rings.depths > 0, 0)
        weights = (steps - F.pad(steps[:, :-1], (1, 0))).clamp_min(0)  # each node is in two steps
        sums = RingSums(self.lineages, rings, outputs.detach())
        losses, grad = path_cross_entropy(sums.logs, weights)
        tangent = torch.linalg.vecdot(outputs, sums.logits_grad(grad))
        return losses.float() + (tangent - tangent.detach())


class SoftLabels(CrossEntropy):
    """Cross-entropy against ``softmax(-beta * distance / height)`` (Bertinetto et al., 2020)."""

    def __init__(self, linear: nn.Linear, taxonomy: Taxonomy, beta: float) -> None:
        super().__init__(linear, taxonomy)
        self.beta, self.lineages = beta, Lineages(taxonomy.tree, self.device)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        rings = self.lineages.rings(labels)
        scores = (-self.beta * rings.distances).float().gather(1, rings.of_positions)
        target = scores.softmax(1).index_select(1, self.lineages.positions)
        return -torch.linalg.vecdot(outputs.log_softmax(1), target)


class ConditionalSoftmax(CrossEntropy):
    """An output for each node, and a softmax among each node's children (Redmon and Farhadi, 2017).

    A node's weights start as the mean of those that `linear` has for its classes.
    """

    def __init__(self, linear: nn.Linear, taxonomy: Taxonomy) -> None:
        super().__init__(linear, taxonomy)
        tree = taxonomy.tree
        self.tables = tables = taxonomy._node_tables(self.device)
        self.groups = torch.tensor(tree.parents + 1, device=self.device)  # the root is alone in group 0
        self.positions = torch.tensor(tree.positions, dtype=torch.int32, device=self.device)
        self.spans = torch.stack([tables.begins, tables.ends]).int()
        self.parent_spans = self.spans[:, tree.parents.clip(0)]

        def node_means(rows: Tensor) -> Tensor:
            return tables.subtree_sums(rows).T / (self.spans[1] - self.spans[0])

        weight, bias = (map_columns(node_means, each, tree.num_nodes) for each in self.linear.parameters())
        self.linear = plain_linear(weight, bias)

    def logits(self, outputs: Tensor) -> Tensor:
        steps = _log_softmax_in_groups(outputs.T.contiguous(), self.groups, len(self.groups))
        return self.tables.path_sums(steps)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Only the children of the label's ancestors bear on it."""
        own, levels = self.positions[labels], self.tables.depth + 1
        rows, nodes = _holds(self.parent_spans, own[:, None]).nonzero().unbind(1)
        groups = rows * levels + self.tables.depths[nodes]
        steps = _log_softmax_in_groups(outputs[rows, nodes, None], groups, len(labels) * levels)[:, 0]
        on_path = _holds(self.spans[:, nodes], own[rows])
        return steps.new_zeros(len(labels)).index_add(0, rows, -steps * on_path)


def _holds(spans: Tensor, positions: Tensor) -> Tensor:
    return (spans[0] <= positions) & (positions < spans[1])


def _log_softmax_in_groups(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """Of [items, columns], over the items that have the same one of `count` groups."""
    zeros, index = values.new_zeros(count, values.shape[1]), groups[:, None].expand_as(values)
    shifted = values - zeros.scatter_reduce(0, index, values.detach(), "amax", include_self=False)[groups]
    return shifted - zeros.scatter_add(0, index, shifted.exp())[groups].log()
