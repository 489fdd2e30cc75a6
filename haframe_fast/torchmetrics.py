"""The metrics of `haframe_fast.metrics` as torchmetrics classes, which add up over batches and processes.

``update(preds, target)`` takes what the function takes. Every class takes the function's `ignore_index`
and `class_dim`, and other keywords go to `torchmetrics.Metric`. All state is int64, so it goes to any
device and keeps its digits however long the run.
"""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ._core.scores import Array, clamp_k
from ._core.tensors import widest_float
from .metrics import accuracy, curve, distance, overlap
from .metrics.inputs import Batch, Predictions, Sums
from .taxonomy import Taxonomy

try:
    from torchmetrics import Metric
except ImportError as error:
    raise ImportError("haframe_fast.torchmetrics needs torchmetrics: pip install torchmetrics") from error

__all__ = [
    "BackOffCurve",
    "DistanceAtK",
    "HierarchicalF1",
    "HierarchicalPrecision",
    "HierarchicalRecall",
    "LevelAccuracy",
    "MistakeSeverity",
    "TopKAccuracy",
]

BASE = 2.0**32
UNITS = (BASE, 1.0, 1 / BASE, 1 / BASE**2)


def _units(device: torch.device) -> Tensor:
    return torch.tensor(UNITS, dtype=widest_float(device), device=device)


def _digits(values: Tensor) -> Tensor:
    """`values` in fixed point, as a count of each of `UNITS`. Counts add exactly, for 2^31 batches."""
    units = _units(values.device)
    return (values.to(units.dtype)[..., None].fmod(units * BASE) / units).long()


class _Ratio(Metric):
    """Adds up the `Sums` that `_measure` gives for each batch. Their total has the shape `_shape`."""

    is_differentiable = False
    full_state_update = False
    _shape: tuple[int, ...] = ()

    total: Tensor
    count: Tensor
    rows: Tensor

    def __init__(
        self,
        taxonomy: Taxonomy | None,
        *,
        ignore_index: int = -100,
        class_dim: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.taxonomy, self.ignore_index, self.class_dim = taxonomy, ignore_index, class_dim
        # A MetricCollection updates only one of any two metrics whose states match after the first
        # batch, as top-1 and top-5 easily do. This state matches no other metric's.
        self.add_state("settings", torch.tensor(list(os.urandom(8))), dist_reduce_fx="max")
        self.add_state("total", _digits(torch.zeros(self._shape)), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("rows", torch.tensor(0), dist_reduce_fx="sum")

    @abstractmethod
    def _measure(self, batch: Batch) -> Sums: ...

    def update(self, preds: Predictions, target: Array) -> None:
        sums = self._measure(Batch(preds, target, self.taxonomy, self.ignore_index, self.class_dim))
        self.total += _digits(sums.total)
        self.count += sums.divisor
        self.rows += sums.rows

    def _sums(self) -> Sums:
        return Sums((self.total * _units(self.total.device)).sum(-1), self.count, self.rows)

    def compute(self) -> Any:
        return self._sums().ratio()

    # Older pickles and state_dicts hold the total as plain numbers, and older pickles lack attributes.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"taxonomy": None} | state)
        if "class_dim" not in state:
            self.class_dim, self.total = None, _digits(self.total)
            self._defaults["total"] = torch.zeros_like(self.total)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        dims = self.total.dim()
        super()._load_from_state_dict(*args, **kwargs)
        if self.total.dim() < dims:
            self.total = _digits(self.total)


class _Overlap(_Ratio):
    higher_is_better = True
    score: str

    def _measure(self, batch: Batch) -> Sums:
        return overlap.overlap_sums(batch, self.score)


class TopKAccuracy(_Ratio):
    """`metrics.top_k_accuracy` over all batches, as a scalar tensor.

    Example:
        >>> import torch
        >>> from haframe_fast.torchmetrics import TopKAccuracy
        >>> float(TopKAccuracy(k=2)(torch.tensor([[0.5, 0.3, 0.2]]), torch.tensor([1])))
        1.0
    """

    higher_is_better = True

    def __init__(self, k: int = 1, **options: Any) -> None:
        super().__init__(None, **options)
        self.k = clamp_k(k, k)

    def _measure(self, batch: Batch) -> Sums:
        return accuracy.top_k_sums(batch, self.k)


class LevelAccuracy(_Ratio):
    """`metrics.level_accuracy` over all batches, as a tensor with one value a level.

    Example:
        >>> import torch, haframe_fast as hf
        >>> from haframe_fast.torchmetrics import LevelAccuracy
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> LevelAccuracy(taxonomy)(torch.tensor([0, 1]), torch.tensor([0, 0])).tolist()
        [1.0, 0.5]
    """

    higher_is_better = True

    def __init__(self, taxonomy: Taxonomy, **options: Any) -> None:
        self._shape = (taxonomy._node_tables(torch.device("cpu")).deepest_level,)
        super().__init__(taxonomy, **options)

    def _measure(self, batch: Batch) -> Sums:
        return accuracy.level_sums(batch)


class MistakeSeverity(_Ratio):
    """`metrics.mistake_severity` over all batches, as a scalar tensor.

    Example:
        >>> import torch, haframe_fast as hf
        >>> from haframe_fast.torchmetrics import MistakeSeverity
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> severity = MistakeSeverity(taxonomy)
        >>> severity.update(torch.tensor([0, 1]), torch.tensor([0, 0]))
        >>> severity.update(torch.tensor([2]), torch.tensor([0]))
        >>> float(severity.compute())
        1.5
    """

    higher_is_better = False

    def _measure(self, batch: Batch) -> Sums:
        return distance.severity_sums(batch)


class DistanceAtK(_Ratio):
    """`metrics.distance_at_k` over all batches, as a scalar tensor.

    Example:
        >>> import torch, haframe_fast as hf
        >>> from haframe_fast.torchmetrics import DistanceAtK
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> float(DistanceAtK(taxonomy, k=2)(torch.tensor([[0.5, 0.3, 0.2]]), torch.tensor([0])))
        0.5
    """

    higher_is_better = False

    def __init__(self, taxonomy: Taxonomy, k: int = 1, **options: Any) -> None:
        super().__init__(taxonomy, **options)
        self.k = clamp_k(k, k)

    def _measure(self, batch: Batch) -> Sums:
        return distance.distance_sums(batch, self.k)


class HierarchicalPrecision(_Overlap):
    """`metrics.hierarchical_precision` over all batches, as a scalar tensor.

    Example:
        >>> import haframe_fast as hf
        >>> from haframe_fast.torchmetrics import HierarchicalPrecision
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> float(HierarchicalPrecision(taxonomy)(taxonomy.encode(["pet"]), taxonomy.encode(["cat"])))
        1.0
    """

    score = "precision"


class HierarchicalRecall(_Overlap):
    """`metrics.hierarchical_recall` over all batches, as a scalar tensor.

    Example:
        >>> import haframe_fast as hf
        >>> from haframe_fast.torchmetrics import HierarchicalRecall
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> float(HierarchicalRecall(taxonomy)(taxonomy.encode(["pet"]), taxonomy.encode(["cat"])))
        0.5
    """

    score = "recall"


class HierarchicalF1(_Overlap):
    """`metrics.hierarchical_f1` over all batches, as a scalar tensor.

    Example:
        >>> import haframe_fast as hf
        >>> from haframe_fast.torchmetrics import HierarchicalF1
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> float(HierarchicalF1(taxonomy)(taxonomy.encode(["pet"]), taxonomy.encode(["cat"])))
        0.666...
    """

    score = "f1"


class BackOffCurve(_Ratio):
    """`metrics.back_off_curve` over all batches, as a `metrics.Curve`.

    Args:
        thresholds: The thresholds, or n for 1/n, 2/n, ... 1. They are fixed, so the state does not grow.

    Example:
        >>> import torch, haframe_fast as hf
        >>> from haframe_fast.torchmetrics import BackOffCurve
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> curve = BackOffCurve(taxonomy, thresholds=[0.4, 0.7])
        >>> curve.update(torch.tensor([[0.5, 0.3, 0.2]]).log(), torch.tensor([1]))
        >>> curve.compute().correctness.tolist()
        [0.0, 1.0]
    """

    def __init__(self, taxonomy: Taxonomy, thresholds: int | Iterable[float] = 100, **options: Any) -> None:
        self.thresholds = curve.threshold_list(thresholds)
        self._shape = (2, len(self.thresholds))
        super().__init__(taxonomy, **options)

    def _measure(self, batch: Batch) -> Sums:
        return curve.curve_sums(batch, self.thresholds)

    def compute(self) -> curve.Curve:
        return curve.as_curve(self.thresholds, self._sums())
