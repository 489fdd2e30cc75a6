"""Labelled rows."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Examples(NamedTuple):
    features: Tensor  # [rows, in_features] of any float type, on the CPU
    labels: Tensor  # [rows], as `Taxonomy.encode` gives them
    weights: Tensor | None = None  # float32 [rows], above 0

    def split(self, share: float) -> tuple[Examples, Examples]:
        """The rows that stay, and a random `share` held out: the same ones whatever the training seed."""
        held = round(len(self.labels) * share)
        if not 1 <= held <= len(self.labels) - 2:
            raise ValueError(f"{len(self.labels)} rows are too few to hold out {share:.0%} of them")
        order = torch.randperm(len(self.labels), generator=torch.Generator().manual_seed(0))
        return self.take(order[held:]), self.take(order[:held])

    def take(self, rows: Tensor | slice) -> Examples:
        weights = None if self.weights is None else self.weights[rows]
        return Examples(self.features[rows], self.labels[rows], weights)

    def shares(self) -> Tensor:
        """What each row counts for: 1 on average."""
        return torch.ones(len(self.labels)) if self.weights is None else self.weights / self.weights.mean()

    def of_classes(self, num_classes: int) -> Examples:
        """Without the rows that have an ancestor label."""
        known = self.labels < num_classes
        return self if known.all() else self.take(known)
