"""Labelled rows, and the labels among them that name only an ancestor of the class."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..taxonomy import Taxonomy
from ..taxonomy.tree import build_tree, pick


class Examples(NamedTuple):
    features: Tensor  # [rows, in_features] of any float type, on the CPU
    labels: Tensor  # [rows], as `Taxonomy.encode` gives them

    def split(self, share: float) -> tuple[Examples, Examples]:
        """The rows that stay, and a random `share` held out: the same ones whatever the training seed."""
        held = round(len(self.labels) * share)
        if not 1 <= held <= len(self.labels) - 2:
            raise ValueError(f"{len(self.labels)} rows are too few to hold out {share:.0%} for validation")
        order = torch.randperm(len(self.labels), generator=torch.Generator().manual_seed(0))
        return self.take(order[held:]), self.take(order[:held])

    def take(self, rows: Tensor | slice) -> Examples:
        return Examples(self.features[rows], self.labels[rows])

    def of_classes(self, num_classes: int) -> Examples:
        """Without the rows that have an ancestor label."""
        known = self.labels < num_classes
        return self if known.all() else self.take(known)


def groups_as_ancestors(taxonomy: Taxonomy, is_group: np.ndarray) -> tuple[Taxonomy, np.ndarray]:
    """Remove the classes that `is_group` marks, each of which is a leaf under the group that it names.

    Returns the smaller taxonomy, and each old label's new one: for such a class, its group's ancestor label.
    """
    old = taxonomy.tree
    new = build_tree(
        old.parents, range(old.num_nodes), old.class_nodes[~is_group], None, None, old.ranks, old.node_ranks
    )
    sources, count = np.array(new.names), len(new.class_nodes)
    labels = np.full(old.num_nodes, count)  # a group above the new root says no more than the root
    labels[sources[np.append(new.class_nodes, np.flatnonzero(new.heights > 0))]] = np.arange(new.num_nodes)
    nodes = np.where(is_group, old.parents[old.class_nodes], old.class_nodes)
    return Taxonomy(replace(new, names=tuple(pick(old.names, sources)))), labels[nodes]
