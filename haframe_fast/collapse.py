"""How closely the class means of the features have collapsed onto the frame."""

from __future__ import annotations

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ._core.checks import check_rows
from ._core.scores import integer_target
from ._core.tensors import as_labels, no_autocast, widest_float
from .frame import Frame
from .frame.marks import refuse_logits

SUM_VALUES = 2**23  # the default sample keeps this many running sums
MIN_SAMPLE = 16
NAMES = ("angle_mean", "angle_std", "self_duality")


class CollapseStats:
    """The paper's collapse diagnostics, accumulated over batches. All are 0 at perfect collapse.

    Args:
        frame: The frame that the features are trained against, on their device.
        max_classes: With more classes than this, a random sample of this many is tracked. By
            default as many as fit in 64 MB: all up to 2,896 classes, and 83 of 100,000.
        seed: Chooses the sample.
        ignore_index: Rows with this label are left out.

    Example:
        >>> import torch, haframe_fast as hf
        >>> frame = hf.build_frame(hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"]), gamma=2)
        >>> stats, labels = hf.CollapseStats(frame), torch.arange(3)
        >>> stats.update(frame.vectors(labels), labels)  # features that lie on the frame
        >>> round(stats.compute()["angle_mean"], 4)
        0.0
    """

    def __init__(
        self, frame: Frame, *, max_classes: int | None = None, seed: int = 0, ignore_index: int = -100
    ) -> None:
        if max_classes is None:
            max_classes = max(MIN_SAMPLE, SUM_VALUES // frame.dim)
        if max_classes < 2:
            raise ValueError(f"expected max_classes of at least 2, got {max_classes}")
        self.frame, self.ignore_index = frame, ignore_index
        order = torch.randperm(frame.num_classes, generator=torch.Generator().manual_seed(seed), device="cpu")
        self.labels = order[:max_classes].sort().values.to(frame.device)  # the tracked classes
        self._slots = torch.full((frame.num_classes,), -1, device=frame.device)
        self._slots[self.labels] = torch.arange(len(self.labels), device=frame.device)
        self.reset()

    def reset(self) -> None:
        """Forget all rows, and keep the sample of classes."""
        slots, device = len(self.labels) + 1, self.labels.device  # the last slot takes every row
        with torch.inference_mode(False):
            self._sums = torch.zeros(slots, self.frame.dim, dtype=widest_float(device), device=device)
            self._counts = torch.zeros(slots, dtype=torch.int64, device=device)

    def update(self, features: Tensor, target: Tensor) -> None:
        """Add features (..., frame.dim), as they go into the loss, with their labels (...)."""
        check_rows("features", features, self.frame.dim, self.labels.device)
        refuse_logits("features", features)
        target = integer_target(target, features.device)
        if target.shape != features.shape[:-1]:
            raise ValueError(
                f"expected target of shape {tuple(features.shape[:-1])}, got {tuple(target.shape)}"
            )
        kept = target != self.ignore_index
        rows, slots = features.detach()[kept], self._slots[as_labels(target[kept], self.frame.num_classes)]
        tracked = slots >= 0
        self._sums.index_add_(0, slots[tracked], rows[tracked].to(self._sums.dtype))
        self._sums[-1] += rows.sum(0, dtype=self._sums.dtype)
        self._counts[:-1] += torch.bincount(slots[tracked], minlength=len(self.labels))
        self._counts[-1] += len(rows)

    def compute(self, *, all_ranks: bool = False, group: dist.ProcessGroup | None = None) -> dict[str, float]:
        """The diagnostics over the tracked classes seen so far; NaN with fewer than two of them.

        ``angle_mean`` is the mean absolute gap between the cosine of two class means and their
        entry of S, and ``angle_std`` the standard deviation of the signed gap. ``self_duality`` is
        the squared distance between the means and the frame's vectors, each scaled to Frobenius
        norm 1. The keys that start with ``centered_`` first subtract the mean of all rows.

        With `all_ranks`, every rank of `group` must call it, and gets the result for all their rows.
        """
        sums, counts = self._sums, self._counts
        if all_ranks:
            sums, counts = sums.clone(), counts.clone()
            dist.all_reduce(sums, group=group)
            dist.all_reduce(counts, group=group)
        seen = counts[:-1] > 0
        if seen.sum() < 2:
            raw = centered = [torch.nan] * len(NAMES)
        else:
            means = sums[:-1][seen] / counts[:-1][seen, None]
            labels = self.labels[seen]
            vectors = self.frame.vectors(labels).to(means)
            similarity = self.frame.similarity(labels)[:, labels].to(means)
            with no_autocast(means.device):
                raw = _diagnose(means, vectors, similarity)
                centered = _diagnose(means - sums[-1] / counts[-1], vectors, similarity)
        return dict(zip(NAMES, raw)) | {f"centered_{name}": value for name, value in zip(NAMES, centered)}


def _diagnose(means: Tensor, vectors: Tensor, similarity: Tensor) -> list[float]:
    units = F.normalize(means, dim=1).float()
    gaps = (units @ units.T - similarity)[torch.ones_like(similarity, dtype=torch.bool).triu_(1)]
    duality = (F.normalize(means.reshape(-1), dim=0) - F.normalize(vectors.reshape(-1), dim=0)).square().sum()
    return [float(gaps.abs().mean()), float(gaps.std(correction=0)), float(duality)]
