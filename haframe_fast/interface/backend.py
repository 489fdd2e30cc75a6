"""What a back end is: a module with the functions of `Backend`.

Arguments are checked above the back ends. Every tensor that reaches one is contiguous, on one
device, and has at least one row; it need not be aligned beyond its element size. No back end
writes to its inputs. With `real` for float64 where the features are float64, and else float32:

    features  [rows, D] of any float type that the back end accepts
    target    int64 [rows] labels (not yet checked for range), or real [rows, K] probabilities
    weight    real [K] or None
    mix       float64 [2]: alpha and beta. A tensor, so that changing them recompiles nothing

The loss of a row, with w the class weights, q the target (one-hot for a label) and e the smoothing:

    tau = w * ((1 - e) * q + e / K)        cross_entropy = -sum(tau * log_softmax(z))
    cosine = sum over k of w[k] * q[k] * |cos - S[k]|^2,   cos = z / |x|, or 0 where |x| < TINY_NORM
    loss = beta * cross_entropy + alpha * cosine

"mean" divides by the sum of w[label] over the rows not ignored, or by the rows for probabilities.
Where that is 0, the loss is NaN and the gradient 0. An ignored row has loss and gradient 0 whatever
its features hold, and still gets its logits.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..tables.dense import DenseTables
from ..tables.tree import TreeTables


class LossOptions(NamedTuple):
    ignore_index: int
    reduction: str  # "mean", "sum" or "none"
    label_smoothing: float
    need_grad: bool
    need_logits: bool


class LossResult(NamedTuple):
    """The gradient of `loss` in row i is ``grad[i] * grad_scale[i]``, the mean's divisor included.

    None for `grad_scale` means 1, which lets backward hand on `grad` untouched. A float16 `grad`
    must come with one: each row is stored near the top of float16's range, so that it neither
    underflows nor overflows before the upstream factor reaches it.
    """

    loss: Tensor  # real; a scalar, or [rows] for "none". Not a view.
    terms: Tensor  # real [2] or [2, rows]: cross-entropy and cosine, reduced alike, before beta and alpha
    grad: Tensor | None  # like the features
    grad_scale: Tensor | None  # real [rows]
    logits: Tensor | None  # [rows, K] in class order, in the features' type


class Backend(Protocol):
    def why_not(self, device: torch.device, dtype: torch.dtype, dense: bool) -> str | None:
        """Why this back end cannot serve such features and frame, with the remedy; None if it can."""

    def prepare_tree(self, tables: TreeTables, device: torch.device) -> Any:
        """The back end's layout of the tables. It is made once a device, before any graph capture."""

    def tree_product(self, layout: Any, rows: Tensor, transpose: bool) -> Tensor:
        """Logits in class order from features, or with `transpose`, ``rows @ W``; in the rows' type."""

    def tree_loss(
        self,
        layout: Any,
        features: Tensor,
        target: Tensor,
        weight: Tensor | None,
        mix: Tensor,
        options: LossOptions,
    ) -> LossResult: ...

    def dense_loss(
        self,
        tables: DenseTables,
        features: Tensor,
        target: Tensor,
        weight: Tensor | None,
        mix: Tensor,
        options: LossOptions,
    ) -> LossResult: ...

    def scale_grad(self, grad: Tensor, grad_scale: Tensor | None, upstream: Tensor, reuse: bool) -> Tensor:
        """``grad * grad_scale * upstream`` by rows, rounded once. With `reuse`, `grad` may be overwritten.

        `upstream` is real and contiguous: a scalar, or [rows].
        """
