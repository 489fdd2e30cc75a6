"""`FixedFrameLoss`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast, overload

import torch
from torch import Tensor
from torch.fx import Proxy

from .._core import private
from .._core.checks import as_real
from .._core.symbolic import LeafModule
from .._core.tensors import FLOAT_TYPES, sum_type
from ..frame import DenseFrame, Frame
from ..frame.base import check_is_frame
from ..frame.dense import check_vectors
from ..frame.marks import refuse_logits
from ..frame.replicas import compare_with_other_ranks
from ..interface.backend import Call, LossOptions
from . import checks
from .functional import LossDetails, evaluate, prepare, tables_of, term_weights_tensor


def _option(name: str) -> Any:
    """An attribute that stands for a field of `options`, and is checked when it is assigned."""

    def assign(self: FixedFrameLoss, value: Any) -> None:
        self.options = self.options._replace(**{name: value}).checked()

    return property(lambda self: getattr(self.options, name), assign)


class _Source(NamedTuple):
    """The tensor that was given for a frame, and its values when the frame was last made from it."""

    tensor: Tensor
    seen: Tensor


class FixedFrameLoss(LeafModule):
    """The HAFrame loss: ``beta * cross_entropy(frame(x), y) + alpha * |cos(x, frame) - S[y]|^2``.

    It takes features, which are not logits, although they have their shape: predict from
    ``frame(features)``. Logits that come out of a frame or a `FrameLinear` are refused.

    Args:
        frame: A frame, or a K x D tensor of class vectors, whose later changes the loss follows.
        alpha: The weight of the cosine term; by default ``50 / classes``, at most 0.5. It can be assigned.
        beta: The weight of cross-entropy; by default ``1 - alpha``, or 1 where alpha > 1.
        weight: One weight for each class, applied to both terms.
        ignore_index: Rows with this label count for nothing.
        reduction: "mean", "sum" or "none", as in `torch.nn.CrossEntropyLoss`.
        label_smoothing: Applied to the cross-entropy term alone.
        margin: Cross-entropy takes the logits less ``margin * S[y]``, so the label must beat far classes by
            more than near ones. 7 suits thousands of classes. It sharpens the probabilities: fit a
            temperature afterwards.
        partial_labels: Also take labels from K upwards, which `Taxonomy.encode` gives to inner nodes.
            Such a row scores minus the log of its node's probability, with no cosine term or margin. Its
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
    _alpha: float | None  # None for the default, here and in the next
    _beta: float | None
    _source: _Source | None = None
    ignore_index: int = _option("ignore_index")
    reduction: str = _option("reduction")
    label_smoothing: float = _option("label_smoothing")
    margin: float = _option("margin")
    partial_labels: bool = _option("partial_labels")
    class_dim: int | None = _option("class_dim")
    backend: str = _option("backend")
    draws: int | None = _option("draws")  # only a layer heeds it

    def __init__(
        self,
        frame: Frame | Tensor,
        alpha: float | None = None,
        *,
        beta: float | None = None,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        margin: float = 0.0,
        partial_labels: bool = False,
        class_dim: int | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if isinstance(frame, Frame):
            self._modules["frame"] = frame
        else:
            self._copy_vectors(frame)
        self.options = LossOptions(
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            margin=margin,
            partial_labels=partial_labels,
            class_dim=class_dim,
            backend=backend,
        ).checked()
        if weight is not None:
            checks.check_weight(weight, self.frame.num_classes, getattr(weight, "device", self.frame.device))
        if partial_labels:
            checks.check_partial_labels(self.frame, self.ignore_index)
        self.register_buffer("weight", weight)
        self._alpha = self._beta = None
        self._place_term_weights(self.frame.device)
        self._set_term_weights(alpha, beta)

    @property
    def frame(self) -> Frame:
        self._follow_source()
        return self._modules["frame"]  # type: ignore[return-value]

    @frame.setter
    def frame(self, frame: Frame) -> None:
        check_is_frame(frame)
        self._modules["frame"], self._source = frame, None
        self._set_term_weights(self._alpha, self._beta)  # a default alpha follows the classes

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "frame":  # `nn.Module` would take it past the setter
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def alpha(self) -> float:
        """Assign None for the default."""
        return checks.default_alpha(self.frame.num_classes) if self._alpha is None else self._alpha

    @alpha.setter
    def alpha(self, alpha: float | None) -> None:
        self._set_term_weights(alpha, self._beta)

    @property
    def beta(self) -> float:
        """Follows alpha unless it was given; assign None to make it follow again."""
        return checks.resolve_term_weights(self.alpha, self._beta)[1]

    @beta.setter
    def beta(self, beta: float | None) -> None:
        self._set_term_weights(self._alpha, beta)

    def _set_term_weights(self, alpha: float | None, beta: float | None) -> None:
        alpha = None if alpha is None else as_real("alpha", alpha)
        beta = None if beta is None else as_real("beta", beta)
        used = checks.default_alpha(self.frame.num_classes) if alpha is None else alpha
        # In place, for a captured CUDA graph.
        self._term_weights.copy_(term_weights_tensor(used, beta, self._term_weights.device))
        self._alpha, self._beta = alpha, beta

    def _place_term_weights(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._term_weights = term_weights_tensor(self.alpha, self._beta, device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> FixedFrameLoss:
        super()._apply(fn, recurse)
        if self._term_weights.device != self.frame.device:
            self._place_term_weights(self.frame.device)
        return self

    def _copy_vectors(self, vectors: Tensor) -> None:
        frame = DenseFrame.from_vectors(vectors)
        if isinstance(old := self._modules.get("frame"), Frame):
            frame.to(old.device, old.dtype)
        with torch.inference_mode(False):
            self._modules["frame"], self._source = frame, _Source(vectors, vectors.clone())

    def _follow_source(self) -> None:
        """Make the frame anew if its tensor has changed. A write through `.data` shows only in the values."""
        if self._source is None or is_traced() or self._source.tensor.is_meta:
            return
        tensor, seen = self._source
        if tensor.device != seen.device or not torch.equal(tensor, seen):
            self._copy_vectors(tensor)

    def _current_frame(self) -> Frame | Tensor:
        """The frame for a call. A GPU or a graph must not wait for a comparison, so they take vectors."""
        frame: Any = self._modules["frame"]
        if self._source is None:
            return frame
        tensor, seen = self._source
        check_vectors(tensor)
        if tensor.device != seen.device or (tensor.is_cpu and not is_traced()):
            return self.frame
        return torch.where((tensor != seen).any(), tensor.to(frame.device), frame.tables.vectors)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self._follow_source()
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, *arguments: Any, **named: Any) -> None:
        self._follow_source()  # so that only a later change of the tensor replaces what is loaded
        super()._load_from_state_dict(*arguments, **named)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        options = state.pop("options")
        return state | options._asdict()  # by name, so that the record may change

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = {name: value for name, value in state.items() if name in LossOptions._fields}
        dropped = {*options, "_mix"}  # older pickles hold `_mix`
        super().__setstate__({name: value for name, value in state.items() if name not in dropped})
        self.options = LossOptions(**options).checked()
        self._place_term_weights(self.frame.device)  # a shallow copy must not share it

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
        if isinstance(features, Proxy):
            return self._traced_call(features, target, details=details)
        refuse_logits("features", features)
        compare_with_other_ranks(self._modules["frame"], features)
        return evaluate(features, *self._given(features, target), details)

    if TYPE_CHECKING:
        __call__ = forward

    def _prepare(self, features: Tensor, target: Tensor) -> Call:
        """The checked call, for a layer that runs it. The features' width comes last; none is read."""
        return prepare(features, *self._given(features, target))

    def _from_logits(self, logits: Tensor, target: Tensor, reduction: str | None) -> Tensor:
        """The loss of the features that give `logits`."""
        frame, options = self.frame, self.options
        rank = frame.num_classes - 1 if frame.method == "etf" else frame.num_classes
        if frame.dim > rank and self.alpha > 0:
            raise ValueError(
                f"the cosine term needs the length of all {frame.dim} features, and the logits show only "
                f"{rank} directions: call layer(hidden, target), build the frame with dim={rank}, "
                "or set alpha=0"
            )
        if reduction is not None:
            options = options._replace(reduction=reduction).checked()
        if isinstance(logits, Tensor) and logits.dtype in FLOAT_TYPES:
            checks.check_plain_logits(logits, self.alpha)
            logits = logits.to(sum_type(logits.dtype))  # features of a half type would round them again
            if logits.dim() <= 2:  # as when a model flattens a 1 x 1 convolution's output
                options = options._replace(class_dim=None)
        features = frame.inverse(logits, class_dim=options.class_dim)
        given, device = self._given(features, target)
        return cast(Tensor, evaluate(features, given._replace(options=options), device, False))

    def _given(self, features: Tensor, target: Tensor) -> tuple[Call, torch.device]:
        """The call, whose tensors are not checked yet, and the device that they must be on."""
        frame = self._current_frame()
        if self.options.partial_labels:
            checks.check_partial_labels(frame, self.options.ignore_index)
        (tables, device), term_weights = tables_of(frame, features), self._term_weights
        if term_weights.device != device:  # a tree frame follows its input, and a shared one its other owner
            if not is_traced():
                self._place_term_weights(device)
            term_weights = term_weights_tensor(self.alpha, self._beta, device)
        # `self.weight` would be a failed look-up first, which shows at small K.
        return Call(tables, target, self._buffers["weight"], term_weights, self.options), device

    def extra_repr(self) -> str:
        return f"alpha={self.alpha:g}, beta={self.beta:g}, reduction={self.reduction!r}"


def is_traced() -> bool:
    """Whether tensors may be stand-ins, so that none may be read or kept."""
    return torch.compiler.is_compiling() or bool(private.dispatch_modes())
