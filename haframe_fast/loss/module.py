"""`FixedFrameLoss`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor, nn

from .._core import private
from ..frame import DenseFrame, Frame
from ..interface.backend import LossOptions
from ..ops.loss import Call
from . import checks
from .functional import LossDetails, evaluate, prepare, tables_of, term_weights_tensor


def _option(name: str) -> Any:
    """An attribute that stands for a field of `options`, and is checked when it is assigned."""

    def assign(self: FixedFrameLoss, value: Any) -> None:
        self.options = self.options._replace(**{name: value}).checked()

    return property(lambda self: getattr(self.options, name), assign)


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
    ignore_index: int = _option("ignore_index")
    reduction: str = _option("reduction")
    label_smoothing: float = _option("label_smoothing")
    partial_labels: bool = _option("partial_labels")
    class_dim: int | None = _option("class_dim")
    backend: str = _option("backend")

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
        self.options = LossOptions(
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            partial_labels=partial_labels,
            class_dim=class_dim,
            backend=backend,
        ).checked()
        if weight is not None:
            checks.check_weight(weight, self.frame.num_classes, getattr(weight, "device", self.frame.device))
        if partial_labels:
            checks.check_partial_labels(self.frame.tables)
        self.register_buffer("weight", weight)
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
        state = super().__getstate__() | {"_source": None}
        options = state.pop("options")
        return state | options._asdict()  # by name, so that the record may change

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = {name: value for name, value in state.items() if name in LossOptions._fields}
        dropped = {*options, "_mix"}  # older pickles hold `_mix`
        super().__setstate__({name: value for name, value in state.items() if name not in dropped})
        self.options = LossOptions(**options).checked()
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
        return evaluate(features, *self._given(features, target), details)

    if TYPE_CHECKING:
        __call__ = forward

    def _prepare(self, features: Tensor, target: Tensor) -> Call:
        """The checked call, for a layer that runs it. The classes come last; no feature is read."""
        return prepare(features, *self._given(features, target))

    def _given(self, features: Tensor, target: Tensor) -> tuple[Call, torch.device]:
        """The call, whose tensors are not checked yet, and the device that they must be on."""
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
        return Call(tables, target, self._buffers["weight"], term_weights, self.options), device

    def extra_repr(self) -> str:
        return f"alpha={self.alpha:g}, beta={self.beta:g}, reduction={self.reduction!r}"
