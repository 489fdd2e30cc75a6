"""`FixedFrameLoss`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import check_name
from ..frame import DenseFrame, Frame
from . import checks
from .functional import LossDetails, Settings, evaluate, tables_of, term_weights_tensor


class FixedFrameLoss(nn.Module):
    """The HAFrame loss: ``beta * cross_entropy(frame(x), y) + alpha * |cos(x, frame) - S[y]|^2``.

    Call it as ``criterion(features, target)``, with features of shape (..., frame.dim) and a
    target of labels (...) or of probabilities (..., frame.num_classes). With ``details=True`` the
    same pass returns `LossDetails`: also the two terms and the logits. The loss is float32, or
    float64 for float64 features.

    Args:
        frame: A frame, or a K x D tensor of class vectors. The tensor is copied, and copied
            again by the first eager call after it was changed in place, as by loading a checkpoint.
        alpha: The weight of the cosine term. It can be assigned at any time.
        beta: The weight of cross-entropy; by default ``1 - alpha``, or 1 where alpha > 1.
        weight: One weight for each class, applied to both terms.
        ignore_index: Rows with this label count for nothing.
        reduction: "mean", "sum" or "none", as in `torch.nn.CrossEntropyLoss`.
        label_smoothing: Applied to the cross-entropy term alone.
        backend: "auto", "reference", "cpu", "triton" or "cuda".
    """

    weight: Tensor | None
    _beta: float | None

    def __init__(
        self,
        frame: Frame | Tensor,
        alpha: float = 0.4,
        *,
        beta: float | None = None,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.frame = frame if isinstance(frame, Frame) else DenseFrame.from_vectors(frame)
        self._follow(frame)
        ignore_index, label_smoothing = (
            checks.as_index(ignore_index),
            checks.as_number("label_smoothing", label_smoothing),
        )
        checks.check_settings(reduction, label_smoothing, ignore_index)
        if weight is not None:
            checks.check_weight(weight, self.frame.num_classes, getattr(weight, "device", self.frame.device))
        self.register_buffer("weight", weight)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.backend = check_name(backend)
        self._alpha, self._beta = 0.0, None
        self._place_term_weights()
        self._set_term_weights(alpha, beta)

    @property
    def alpha(self) -> float:
        return self._alpha

    @alpha.setter
    def alpha(self, alpha: float) -> None:
        self._set_term_weights(alpha, self._beta)

    @property
    def beta(self) -> float:
        """Follows alpha unless it was given; assign None to make it follow again."""
        return checks.resolve_term_weights(self._alpha, self._beta)[1]

    @beta.setter
    def beta(self, beta: float | None) -> None:
        self._set_term_weights(self._alpha, beta)

    def _set_term_weights(self, alpha: float, beta: float | None) -> None:
        alpha, beta = (
            checks.as_number("alpha", alpha),
            None if beta is None else checks.as_number("beta", beta),
        )
        # In place, for a captured CUDA graph.
        self._term_weights.copy_(term_weights_tensor(alpha, beta, self._term_weights.device))
        self._alpha, self._beta = alpha, beta

    def _place_term_weights(self) -> None:
        with torch.inference_mode(False):
            self._term_weights = term_weights_tensor(self._alpha, self._beta, self.frame.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> FixedFrameLoss:
        super()._apply(fn, recurse)
        if self._term_weights.device != self.frame.device:
            self._place_term_weights()
        return self

    def _follow(self, frame: Frame | Tensor) -> None:
        self._source: tuple[Tensor, int] | None = None
        if isinstance(frame, Tensor) and not frame.is_inference():
            self._source = (frame.detach(), frame._version)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_source": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "_mix"})  # of 0.1.0
        self._place_term_weights()  # a shallow copy must not share it

    def forward(self, features: Tensor, target: Tensor, *, details: bool = False) -> Tensor | LossDetails:
        eager = not torch.compiler.is_compiling()
        if eager and self._source is not None and self._source[0]._version != self._source[1]:
            self.frame = DenseFrame.from_vectors(self._source[0]).to(self.frame.device, self.frame.dtype)
            self._follow(self._source[0])
        # `self.frame` and `self.weight` would each be a failed look-up first, which shows at small K.
        frame: Any = self._modules["frame"]
        (tables, device), term_weights = tables_of(frame, features), self._term_weights
        if term_weights.device != device:  # the frame is shared, and was moved with a model
            if eager:
                self._place_term_weights()
            term_weights = self._term_weights.to(device)
        settings = Settings(
            self._buffers["weight"], self.ignore_index, self.reduction, self.label_smoothing, self.backend
        )
        return evaluate(features, target, tables, device, term_weights, settings, details)

    def extra_repr(self) -> str:
        return f"alpha={self.alpha:g}, beta={self.beta:g}, reduction={self.reduction!r}"
