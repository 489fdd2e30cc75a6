"""The call signatures of the HAFrame authors' release, on this package's kernels.

Import these names from here instead of from ``HAFrame.losses`` and ``HAFrame.solve_HAF``.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ._core.checks import as_integer, as_real, check_rows
from ._core.tensors import no_autocast, sum_type
from .frame import arguments, build_frame
from .frame.dense import check_vectors
from .frame.limits import HOST
from .frame.marks import refuse_logits
from .frame.matrix import matrix_floor
from .interface.backend import Call, LossOptions
from .loss import checks
from .loss.functional import evaluate, term_weights_tensor
from .schedules import scheduled_alpha
from .tables.dense import DenseTables
from .tables.mapping import Mapping
from .tables.tree import Branches

__all__ = [
    "GeneralSquareCosineSimilarityLoss",
    "MixedLoss_CEandGeneralSCSL",
    "distance_matrix_to_haf_cls_weights",
    "hdistance_to_similarity_matrix",
    "mixing_ratio_scheduler",
]

REDUCTIONS = {"batchmean": "mean", "sum": "sum"}
NEVER_IGNORED = -(2**31)


class _GivenTargetsLoss(nn.Module):
    """The fused dense loss, with the caller's cosine targets in place of the frame's."""

    def __init__(self, num_classes: int, reduction: str = "batchmean", *, backend: str = "auto") -> None:
        super().__init__()
        self.num_classes = as_integer("num_classes", num_classes)
        self.reduction = reduction
        self.backend = backend
        self._options()

    def _options(self) -> LossOptions:
        if self.reduction not in REDUCTIONS:
            raise ValueError(f"expected reduction to be 'batchmean' or 'sum', got {self.reduction!r}")
        return LossOptions(NEVER_IGNORED, REDUCTIONS[self.reduction], backend=self.backend).checked()

    def _tables(self, fixed_cls: Tensor, x: Tensor, name: str, cosine_targets: Tensor) -> DenseTables:
        """Check the arguments. `fixed_cls` is read afresh on each call, so it may change between them."""
        if isinstance(fixed_cls, Tensor) and not torch.is_grad_enabled():
            fixed_cls = fixed_cls.detach()
        check_vectors(fixed_cls)
        count, dim = fixed_cls.shape
        if count != self.num_classes:
            raise ValueError(f"expected fixed_cls of shape ({self.num_classes}, dim), got {(count, dim)}")
        check_rows("x", x, dim, fixed_cls.device)
        refuse_logits("x", x)
        if x.dim() != 2:
            raise ValueError(f"expected x of shape (rows, {dim}), got {tuple(x.shape)}")
        checks.check_constant(name, cosine_targets, x.device)
        if cosine_targets.is_complex():
            raise TypeError(f"expected {name} to be real, got {cosine_targets.dtype}")
        if cosine_targets.shape != (x.shape[0], count):
            shape = tuple(cosine_targets.shape)
            raise ValueError(f"expected {name} of shape {(x.shape[0], count)}, got {shape}")
        sum_dtype = sum_type(x.dtype)
        return DenseTables.of(fixed_cls.to(sum_dtype))._replace(cosine_targets=cosine_targets.to(sum_dtype))

    def _fused(self, tables: DenseTables, x: Tensor, labels: Tensor, alpha: float, beta: float) -> Tensor:
        term_weights = term_weights_tensor(alpha, beta, x.device)
        loss = evaluate(x, Call(tables, labels, None, term_weights, self._options()), x.device, False)
        assert isinstance(loss, Tensor)
        return loss

    def extra_repr(self) -> str:
        return f"num_classes={self.num_classes}, reduction={self.reduction!r}"


class GeneralSquareCosineSimilarityLoss(_GivenTargetsLoss):
    """The cosine term alone. `reduction` is "batchmean", which divides by the rows, or "sum".

    Examples:
        >>> import torch, haframe_fast as hf
        >>> criterion = hf.compat.GeneralSquareCosineSimilarityLoss(2)
        >>> criterion(torch.eye(2), torch.tensor([[3.0, 4.0]]), torch.tensor([[0.6, 0.0]]))
        tensor(0.6400)
    """

    def forward(self, fixed_cls: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """``sum((cos(x, fixed_cls) - y)^2)`` for [K, D] vectors, [rows, D] features and [rows, K] targets."""
        tables = self._tables(fixed_cls, x, "y", y)
        return self._fused(tables, x, x.new_zeros(x.shape[0], dtype=torch.int64), 1.0, 0.0)


class MixedLoss_CEandGeneralSCSL(_GivenTargetsLoss):
    """Cross-entropy and the cosine term in one pass. `CE` and `GSCSL` give each term alone.

    Examples:
        >>> import torch, haframe_fast as hf
        >>> criterion, eye = hf.compat.MixedLoss_CEandGeneralSCSL(2), torch.eye(2)
        >>> criterion(0.6, 0.4, eye, eye, torch.tensor([0, 1]), eye)
        tensor(0.1880)
    """

    def __init__(self, num_classes: int, reduction: str = "batchmean", *, backend: str = "auto") -> None:
        super().__init__(num_classes, reduction, backend=backend)
        self.CE = nn.CrossEntropyLoss(reduction=REDUCTIONS[reduction])
        self.GSCSL = GeneralSquareCosineSimilarityLoss(num_classes, reduction, backend=backend)

    def forward(
        self, beta: float, alpha: float, fixed_cls: Tensor, x: Tensor, y_scaler: Tensor, y_simlabel: Tensor
    ) -> Tensor:
        """``beta * cross_entropy(x @ fixed_cls.T, y_scaler) + alpha * GSCSL(fixed_cls, x, y_simlabel)``."""
        alpha, beta = checks.resolve_term_weights(alpha, as_real("beta", beta))
        tables = self._tables(fixed_cls, x, "y_simlabel", y_simlabel)
        target = checks.flat_target(y_scaler, x, self.num_classes)
        if self._one_pass_is_exact(target):
            return self._fused(tables, x, target, alpha, beta)
        with no_autocast(x.device):
            cross_entropy = self.CE(x.to(tables.vectors.dtype) @ tables.vectors.T, target)
        return beta * cross_entropy + alpha * self.GSCSL(fixed_cls, x, y_simlabel)

    def _one_pass_is_exact(self, target: Tensor) -> bool:
        """Not for probabilities, a changed term, or rows that `CE` ignores and the cosine term counts."""
        loss, cosine = self.CE, self.GSCSL
        unchanged = (
            type(loss) is nn.CrossEntropyLoss
            and type(cosine) is GeneralSquareCosineSimilarityLoss
            and loss.weight is None
            and not loss.label_smoothing
            and loss.reduction == REDUCTIONS.get(self.reduction)
            and cosine.reduction == self.reduction
        )
        if target.is_floating_point() or not unchanged:
            return False
        if target.device.type == "cpu" and not torch.compiler.is_compiling():
            return not (target == loss.ignore_index).any()
        # A look at the labels would stall a GPU or break a graph. The kernel refuses an ignored one.
        return not 0 <= loss.ignore_index < self.num_classes


def distance_matrix_to_haf_cls_weights(
    hdist: Any, classes: Any, num_features: int, gamma: float, *, seed: int = 0
) -> tuple[np.ndarray, np.ndarray, np.float64]:
    """The [K, num_features] frame, S and s_min, in float64, of a [K, K] distance matrix in label order.

    `classes` is not used, as in the authors' release. `seed` chooses the rotation.

    Examples:
        >>> import haframe_fast as hf
        >>> distances = [[0, 1, 2], [1, 0, 2], [2, 2, 0]]
        >>> weights, similarity, s_min = hf.compat.distance_matrix_to_haf_cls_weights(distances, None, 8, 2.0)
        >>> weights.shape, similarity.shape
        ((3, 8), (3, 3))
    """
    frame = build_frame(
        hdist, gamma=gamma, method="eigen", dim=num_features, seed=seed, device=HOST, dtype=torch.float64
    )
    return frame.vectors().numpy(), frame.similarity().numpy(), np.float64(frame.s_min)


def hdistance_to_similarity_matrix(hd_mat: Any, gamma: float, num_classes: int | None = None) -> np.ndarray:
    """S in float64, without the frame. `num_classes` must be the size of `hd_mat`, which is the default.

    Examples:
        >>> import haframe_fast as hf
        >>> hf.compat.hdistance_to_similarity_matrix([[0, 1, 2], [1, 0, 2], [2, 2, 0]], 2.0).diagonal()
        array([1., 1., 1.])
    """
    taxonomy = arguments.as_taxonomy(hd_mat)
    mapping, count = Mapping.named("exponential", as_real("gamma", gamma)), taxonomy.num_classes
    if num_classes is not None and as_integer("num_classes", num_classes) != count:
        raise ValueError(f"expected num_classes={count}, the size of hd_mat, got {num_classes}")
    if taxonomy.is_tree:
        s_min = Branches.of(taxonomy.tree).floor(mapping, None)
    else:
        s_min = matrix_floor(taxonomy, mapping, None, HOST)
    distances = taxonomy.distance_matrix(torch.arange(count, device=HOST))
    return mapping.similarity(distances / taxonomy.height, s_min).numpy()


def mixing_ratio_scheduler(sargs: Any, epoch: float) -> tuple[float, float]:
    """(beta, alpha) from the options `loss_schedule`, `epochs` and `loss_schedule_period` of `sargs`.

    Examples:
        >>> import argparse, haframe_fast as hf
        >>> options = argparse.Namespace(loss_schedule="linear-increase", epochs=8)
        >>> hf.compat.mixing_ratio_scheduler(options, 2)
        (0.75, 0.25)
    """
    period = getattr(sargs, "loss_schedule_period", None)
    if isinstance(period, str) and "cosine" in str(sargs.loss_schedule):
        period = float(period)  # their command line leaves it as text
    alpha = scheduled_alpha(sargs.loss_schedule, epoch, getattr(sargs, "epochs", None), period=period)
    return checks.resolve_term_weights(alpha, None)[1], alpha
