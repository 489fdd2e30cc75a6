"""The metrics of `haframe_fast.metrics` as torchmetrics classes, which add up over batches and processes.

``update(preds, target)`` takes what the function takes. `ignore_index` and `class_dim` are the
function's too, and other keywords go to `torchmetrics.Metric`. All state is int64, so it goes to any
device and keeps its digits however long the run.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ._core.scores import Array, clamp_k
from ._core.tensors import widest_float
from .metrics import accuracy, curve, distance, overlap
from .metrics.inputs import Predictions, Sums
from .taxonomy import Taxonomy
from .taxonomy.node_sums import node_tables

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
    """Keeps a metric's `Sums`. Its total has the given `shape`, and `setting` is its k or the like."""

    is_differentiable = False
    full_state_update = False

    total: Tensor
    count: Tensor
    rows: Tensor

    def __init__(
        self,
        taxonomy: Any,
        shape: tuple[int, ...],
        setting: object,
        ignore_index: int,
        class_dim: int | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.taxonomy, self.ignore_index, self.class_dim = taxonomy, ignore_index, class_dim
        # A MetricCollection updates only one of any two metrics whose states match after the first
        # batch, as top-1 and top-5 easily do. This state matches only where the settings do.
        settings = hashlib.sha256(f"{type(self).__name__} {setting} {ignore_index} {class_dim}".encode())
        if taxonomy is not None and taxonomy.is_tree:
            for array in (taxonomy.tree.parents, taxonomy.tree.heights, taxonomy.tree.class_nodes):
                settings.update(array.tobytes())
            if taxonomy.tree.extra is not None:
                settings.update(taxonomy.tree.extra.edges.tobytes())
        elif taxonomy is not None:
            settings.update(taxonomy.distance_matrix().numpy().tobytes())
        self.add_state("settings", torch.tensor(list(settings.digest()[:8])), dist_reduce_fx="max")
        self.add_state("total", _digits(torch.zeros(shape)), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("rows", torch.tensor(0), dist_reduce_fx="sum")

    def _add(self, sums: Sums) -> None:
        self.total += _digits(sums.total)
        self.count += sums.divisor
        self.rows += sums.rows

    def _sums(self) -> Sums:
        return Sums((self.total * _units(self.total.device)).sum(-1), self.count, self.rows)

    def compute(self) -> Any:
        return self._sums().ratio()

    # Older pickles and state_dicts hold the total as plain numbers, and older pickles have no class_dim.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "class_dim" not in state:
            self.class_dim, self.total = None, _digits(self.total)
            self._defaults["total"] = torch.zeros_like(self.total)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        dims = self.total.dim()
        super()._load_from_state_dict(*args, **kwargs)
        if self.total.dim() < dims:
            self.total = _digits(self.total)


class _Single(_Ratio):
    """One number that needs a taxonomy and nothing else."""

    def __init__(
        self, taxonomy: Taxonomy, *, ignore_index: int = -100, class_dim: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(taxonomy, (), None, ignore_index, class_dim, **kwargs)


class _Overlap(_Single):
    higher_is_better = True
    score: str

    def update(self, preds: Predictions, target: Array) -> None:
        self._add(
            overlap.overlap_sums(preds, target, self.taxonomy, self.score, self.ignore_index, self.class_dim)
        )


class TopKAccuracy(_Ratio):
    """`metrics.top_k_accuracy` over all batches, as a scalar tensor.

    Example:
        >>> import torch
        >>> from haframe_fast.torchmetrics import TopKAccuracy
        >>> float(TopKAccuracy(k=2)(torch.tensor([[0.5, 0.3, 0.2]]), torch.tensor([1])))
        1.0
    """

    higher_is_better = True

    def __init__(
        self, k: int = 1, *, ignore_index: int = -100, class_dim: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(None, (), k, ignore_index, class_dim, **kwargs)
        self.k = clamp_k(k, k)

    def update(self, preds: Predictions, target: Array) -> None:
        self._add(accuracy.top_k_sums(preds, target, self.k, self.ignore_index, self.class_dim))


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

    def __init__(
        self, taxonomy: Taxonomy, *, ignore_index: int = -100, class_dim: int | None = None, **kwargs: Any
    ) -> None:
        levels = node_tables(taxonomy.tree, torch.device("cpu")).deepest_level
        super().__init__(taxonomy, (levels,), None, ignore_index, class_dim, **kwargs)

    def update(self, preds: Predictions, target: Array) -> None:
        self._add(accuracy.level_sums(preds, target, self.taxonomy, self.ignore_index, self.class_dim))


class MistakeSeverity(_Single):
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

    def update(self, preds: Predictions, target: Array) -> None:
        self._add(distance.severity_sums(preds, target, self.taxonomy, self.ignore_index, self.class_dim))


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

    def __init__(
        self,
        taxonomy: Taxonomy,
        k: int = 1,
        *,
        ignore_index: int = -100,
        class_dim: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(taxonomy, (), k, ignore_index, class_dim, **kwargs)
        self.k = clamp_k(k, k)

    def update(self, preds: Predictions, target: Array) -> None:
        self._add(
            distance.distance_sums(preds, target, self.taxonomy, self.k, self.ignore_index, self.class_dim)
        )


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

    def __init__(
        self,
        taxonomy: Taxonomy,
        thresholds: int | Iterable[float] = 100,
        *,
        ignore_index: int = -100,
        class_dim: int | None = None,
        **kwargs: Any,
    ) -> None:
        points = curve.threshold_list(thresholds)
        super().__init__(taxonomy, (2, len(points)), points, ignore_index, class_dim, **kwargs)
        self.thresholds = points

    def update(self, preds: Array, target: Array) -> None:
        self._add(
            curve.curve_sums(preds, target, self.taxonomy, self.thresholds, self.ignore_index, self.class_dim)
        )

    def compute(self) -> curve.Curve:
        return curve.as_curve(curve.threshold_tensor(self.thresholds, self.total.device), self._sums())
