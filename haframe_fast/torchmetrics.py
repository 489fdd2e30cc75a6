"""The metrics of `haframe_fast.metrics` as torchmetrics classes, which add up over batches and processes.

`update` takes what the functions take. Other keyword arguments go to `torchmetrics.Metric`.
"""

from __future__ import annotations

import hashlib
from typing import Any

import torch
from torch import Tensor

from . import metrics
from ._core.scores import clamp_k
from .taxonomy import Taxonomy

try:
    from torchmetrics import Metric
except ImportError as error:
    raise ImportError("haframe_fast.torchmetrics needs torchmetrics: pip install torchmetrics") from error

__all__ = ["DistanceAtK", "LevelAccuracy", "MistakeSeverity", "TopKAccuracy"]


class _Ratio(Metric):
    is_differentiable = False
    full_state_update = False

    total: Tensor
    count: Tensor
    rows: Tensor

    def __init__(
        self, total: Tensor, taxonomy: Taxonomy | None, k: int, ignore_index: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.k, self.ignore_index = clamp_k(k, k), ignore_index
        # A MetricCollection updates only one of any two metrics whose states match after the first
        # batch, as top-1 and top-5 easily do. This state matches only where the settings do.
        settings = hashlib.sha256(f"{type(self).__name__} {k} {ignore_index}".encode())
        if taxonomy is not None:
            tree = taxonomy.tree if taxonomy.is_tree else None
            for array in (
                (tree.parents, tree.heights, tree.class_nodes)
                if tree
                else [taxonomy.distance_matrix().numpy()]
            ):
                settings.update(array.tobytes())
        self.add_state("settings", torch.tensor(list(settings.digest()[:8])), dist_reduce_fx="max")
        self.add_state("total", total, dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("rows", torch.tensor(0), dist_reduce_fx="sum")

    def _add(self, sums: metrics.Sums) -> None:
        self.total += sums[0]
        self.count += sums[1]
        self.rows += sums[2]

    def compute(self) -> Tensor:
        return metrics.ratio(self.total, self.count, self.rows)


class TopKAccuracy(_Ratio):
    """See `metrics.top_k_accuracy`."""

    higher_is_better = True

    def __init__(self, k: int = 1, *, ignore_index: int = -100, **kwargs: Any) -> None:
        super().__init__(torch.tensor(0), None, k, ignore_index, **kwargs)

    def update(self, preds: Tensor, target: Tensor) -> None:
        self._add(metrics.top_k_sums(preds, target, self.k, self.ignore_index))


class MistakeSeverity(_Ratio):
    """See `metrics.mistake_severity`."""

    higher_is_better = False

    def __init__(self, taxonomy: Taxonomy, *, ignore_index: int = -100, **kwargs: Any) -> None:
        super().__init__(torch.zeros((), dtype=torch.float64), taxonomy, 1, ignore_index, **kwargs)
        self.taxonomy = taxonomy

    def update(self, preds: Tensor, target: Tensor) -> None:
        self._add(metrics.severity_sums(preds, target, self.taxonomy, self.ignore_index))


class DistanceAtK(_Ratio):
    """See `metrics.distance_at_k`."""

    higher_is_better = False

    def __init__(self, taxonomy: Taxonomy, k: int = 1, *, ignore_index: int = -100, **kwargs: Any) -> None:
        super().__init__(torch.zeros((), dtype=torch.float64), taxonomy, k, ignore_index, **kwargs)
        self.taxonomy = taxonomy

    def update(self, preds: Tensor, target: Tensor) -> None:
        self._add(metrics.distance_sums(preds, target, self.taxonomy, self.k, self.ignore_index))


class LevelAccuracy(_Ratio):
    """See `metrics.level_accuracy`. It gives one value a level."""

    higher_is_better = True

    def __init__(self, taxonomy: Taxonomy, *, ignore_index: int = -100, **kwargs: Any) -> None:
        super().__init__(
            torch.zeros(taxonomy.tree.depths.max(), dtype=torch.int64), taxonomy, 1, ignore_index, **kwargs
        )
        self.taxonomy = taxonomy

    def update(self, preds: Tensor, target: Tensor) -> None:
        self._add(metrics.level_sums(preds, target, self.taxonomy, self.ignore_index))
