"""`FixedFrameLoss`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor, nn

from .._core import private
from .._core.checks import as_integer
from ..backends import check_name
from ..frame import DenseFrame, Frame
from ..ops.dispatch import Tables
from ..ops.loss import Call
from . import checks
from .functional import LossDetails, Settings, evaluate, prepare, tables_of, term_weights_tensor


class FixedFrameLoss(nn.Module):
    """The HAFrame loss: ``beta * cross_entropy(frame(x), y) + alpha * |cos(x, frame) - S[y]|^2``.

    It takes features, which are not logits, although they have their shape: predict from
    ``frame(features)``.

    Args:
        frame: A frame, or a K x D tensor of class vectors. The tensor is copied, and copied
            again by the first eager call after it was changed in place, as by loading a checkpoint.
        alpha: The weight of the cosine term. It can be assigned at any time.
        beta: The weight of cross-entropy; by default ``1 - alpha``, or 1 where alpha > 1.
        weight: One weight for each class, applied to both terms.
        ignore_index: Rows with this label count for nothing.
        reduction: "mean", "sum" or "none", as in `torch.nn.CrossEntropyLoss`.
        label_smoothing: Applied to the cross-entropy term alone.
        partial_labels: Also take labels from K upwards, which `Taxonomy.encode` gives to inner nodes.
            Such a row scores minus the log of its node's probability, with no cosine term. Its
            weight is the mean of those of the classes below the node.
        class_dim: The dimension of the features, and of probabilities, such as 1 for (N, D, H, W).
            By default the last.
        backend: "auto", "reference", "cpu", "triton" or "cuda".

    Examples:
        >>> import torch, haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "oak"])
        >>> criterion = hf.FixedFrameLoss(hf.build_frame(taxonomy, gamma=2.0), partial_labels=True)
        >>> features = torch.randn(2, 3, requires_grad=True)
        >>> criterion(features, taxonomy.encode(["oak", "pet"])).backward()
        >>> features.grad.shape
        torch.Size([2, 3])
    """

    weight: Tensor | None
    _beta: float | None
    partial_labels: bool = False  # a pickle of release 0.1.0 lacks these two
    class_dim: int | None = None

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
        partial_labels: bool = False,
        class_dim: int | None = None,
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
        checks.check_partial_labels(partial_labels, self.frame.tables)
        self.register_buffer("weight", weight)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.partial_labels = partial_labels
        self.class_dim = None if class_dim is None else as_integer("class_dim", class_dim)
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
            self._source = (frame.detach(), private.change_mark(frame))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_source": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "_mix"})  # of 0.1.0
        self._place_term_weights()  # a shallow copy must not share it

    @overload
    def forward(self, features: Tensor, target: Tensor, *, details: Literal[False] = ...) -> Tensor: ...
    @overload
    def forward(self, features: Tensor, target: Tensor, *, details: Literal[True]) -> LossDetails: ...
    @overload
    def forward(self, features: Tensor, target: Tensor, *, details: bool) -> Tensor | LossDetails: ...
    def forward(self, features: Tensor, target: Tensor, *, details: bool = False) -> Tensor | LossDetails:
        """The loss, in float32, or in float64 for float64 features.

        Args:
            features: (..., frame.dim), of any float type.
            target: Integer labels (...), or probabilities (..., frame.num_classes).
            details: Return `LossDetails`, with the two terms and the logits from the same pass.

        Returns:
            A scalar, or (...) with ``reduction="none"``.
        """
        return evaluate(features, target, *self._arguments(features), details)

    if TYPE_CHECKING:
        __call__ = forward

    def _prepare(self, features: Tensor, target: Tensor) -> Call:
        """The checked call, for a layer that runs it. The classes come last; no feature is read."""
        return prepare(features, target, *self._arguments(features), False)

    def _arguments(self, features: Tensor) -> tuple[Tables, torch.device, Tensor, Settings]:
        if self._source and not torch.compiler.is_compiling():
            source, mark = self._source
            if private.change_mark(source) != mark:
                self.frame = DenseFrame.from_vectors(source).to(self.frame.device, self.frame.dtype)
                self._follow(source)
        # `self.frame` and `self.weight` would each be a failed look-up first, which shows at small K.
        frame: Any = self._modules["frame"]
        (tables, device), term_weights = tables_of(frame, features), self._term_weights
        if term_weights.device != device:  # the frame is shared, and was moved with a model
            if not (torch.compiler.is_compiling() or private.dispatch_modes()):
                self._place_term_weights()
            term_weights = self._term_weights.to(device)
        settings = Settings(
            self._buffers["weight"],
            self.ignore_index,
            self.reduction,
            self.label_smoothing,
            self.backend,
            self.partial_labels,
            self.class_dim,
        )
        return tables, device, term_weights, settings

    def extra_repr(self) -> str:
        return f"alpha={self.alpha:g}, beta={self.beta:g}, reduction={self.reduction!r}"
