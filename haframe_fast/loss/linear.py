"""`FrameLinear`: a last layer that owns its Linear and its frame, and never shows the features."""

from __future__ import annotations

import copy
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from .._core.checks import as_integer, check_rows, classes_back, classes_last
from .._core.symbolic import LeafModule
from .._core.tensors import sum_type
from ..frame.base import Frame, check_is_frame
from ..frame.checkpoints import faults_so_far
from ..frame.marks import mark_logits
from ..frame.replicas import compare_with_other_ranks
from ..interface.backend import Call
from ..ops.chunks import Job, Linear, default_chunk_size, even_chunks
from ..ops.linear import linear_loss
from . import class_view, state
from .checks import default_alpha
from .folding import class_dim_of, fold, plain_linear, unfold
from .module import FixedFrameLoss, is_traced
from .relatives import ClassChanges, Relatives


class TopK(NamedTuple):
    """The most probable classes of each row, the best first."""

    labels: Tensor
    probabilities: Tensor


_OPTIONS: list[str] = []


def _option(name: str) -> Any:
    """An attribute that stands for the criterion's."""
    _OPTIONS.append(name)
    return property(lambda self: getattr(self.criterion, name))


class FrameLinear(LeafModule):
    """A classifier's last layer: a Linear into a fixed frame, with the HAFrame loss fused in.

    It replaces ``nn.Linear(in_features, frame.num_classes)``. The options from `alpha` to `backend` are
    as in `FixedFrameLoss`, but `class_dim` holds the input's width and the logits' classes. They, `draws`
    and `chunk_size` can be assigned later, all but `weight`.

    Args:
        in_features: The width of the input.
        frame: The frame. The layer takes a copy, which shares its memory and is loaded and moved apart.
        bias: Whether the Linear has a bias.
        draws: Train with a gradient from this many rival classes a row, drawn from the exact softmax; 32
            suits most. The loss stays exact, and the gradient unbiased. By default the gradient is exact.
        chunk_size: The most rows that the loss and `top_k` work on at once; by default it follows K.
        device: Of the parameters; by default the frame's, unless torch's default device was changed.
        dtype: Of the parameters.

    Attributes:
        weight: (classes, in_features), as of a Linear with these logits. It can be read, assigned and
            written in place, each of which passes through the frame. It is no parameter.
        bias: (classes,) likewise, or None.
        feature_weight: The parameter, (frame.dim, in_features). Its rows are features, not classes.
        feature_bias: The other parameter, (frame.dim,), or None.
        class_changes: For a result of `with_frame`, the names that were `kept`, `added` and `dropped`.

    Examples:
        >>> import torch, haframe_fast as hf
        >>> frame = hf.build_frame(hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "oak"]), gamma=2.0)
        >>> layer, hidden = hf.FrameLinear(8, frame), torch.randn(4, 8)
        >>> layer(hidden, torch.tensor([0, 1, 2, 0])).backward()
        >>> layer(hidden).shape, layer.top_k(hidden, 2).labels.shape
        (torch.Size([4, 3]), torch.Size([4, 2]))
    """

    alpha = _option("alpha")
    beta = _option("beta")
    ignore_index = _option("ignore_index")
    reduction = _option("reduction")
    label_smoothing = _option("label_smoothing")
    margin = _option("margin")
    partial_labels = _option("partial_labels")
    class_dim = _option("class_dim")
    backend = _option("backend")
    draws = _option("draws")
    class_changes: ClassChanges | None = None
    kernel_size: tuple[int, ...] = ()  # of the 1 x 1 convolution that the layer replaced

    def __init__(
        self,
        in_features: int,
        frame: Frame,
        *,
        bias: bool = True,
        alpha: float | None = None,
        beta: float | None = None,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        margin: float = 0.0,
        partial_labels: bool = False,
        class_dim: int | None = None,
        backend: str = "auto",
        draws: int | None = None,
        chunk_size: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_is_frame(frame)
        self.in_features, self.chunk_size = _at_least_one("in_features", in_features), chunk_size
        self.criterion = FixedFrameLoss(
            copy.copy(frame),
            alpha,
            beta=beta,
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            margin=margin,
            partial_labels=partial_labels,
            class_dim=class_dim,
            backend=backend,
        )
        self.draws = draws
        if device is None:
            device = frame.device if torch.get_default_device().type == "cpu" else torch.get_default_device()
        values = torch.empty(frame.dim, self.in_features, device=device, dtype=dtype)
        self.feature_weight = nn.Parameter(values)
        self.feature_bias = nn.Parameter(values.new_empty(frame.dim)) if bias else None
        # On the meta device the frame keeps its place until `to_empty`, which wipes the class weights.
        self._class_weights = weight.detach() if values.is_meta and weight is not None else None
        if not values.is_meta:
            self.criterion.to(values.device)
        self.reset_parameters()

    @classmethod
    def from_linear(cls, linear: nn.Module, frame: Frame, **options: Any) -> FrameLinear:
        """A layer with the logits of a trained classifier.

        Args:
            linear: A Linear, or a 1 x 1 convolution, whose outputs are `frame.classes` in order.
            frame: The frame.
            **options: The layer's, such as `alpha`. A convolution sets ``class_dim=1``, and a Linear -1.

        Examples:
            >>> import torch, haframe_fast as hf
            >>> frame = hf.build_frame(hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "oak"]), gamma=2.0)
            >>> linear, hidden = torch.nn.Linear(8, 3), torch.randn(4, 8)
            >>> torch.allclose(hf.FrameLinear.from_linear(linear, frame)(hidden), linear(hidden), atol=1e-5)
            True
        """
        check_is_frame(frame)
        class_dim = class_dim_of(linear)
        plain: Any = linear
        weight, bias = unfold(frame, plain.weight.flatten(1), plain.bias)
        layer = cls._around(weight, bias, frame, **{"class_dim": class_dim} | options)
        layer.kernel_size = getattr(linear, "kernel_size", ())
        return layer

    @classmethod
    def _around(cls, matrix: Tensor, bias: Tensor | None, frame: Frame, /, **options: Any) -> FrameLinear:
        """A layer that shares the weight and bias of a Linear that gives this frame's features."""
        layer = cls(matrix.shape[1], frame, bias=False, device="meta", **options)
        layer._class_weights = None
        for name, values in {"feature_weight": matrix, "feature_bias": bias}.items():
            is_ready = values is None or isinstance(values, nn.Parameter)
            setattr(layer, name, values if is_ready else nn.Parameter(values))  # type: ignore[arg-type]
        layer.criterion.to(matrix.device)
        return layer

    def reset_parameters(self) -> None:
        """Draw the parameters as `nn.Linear` does."""
        self._draw_parameters()
        weights = self._class_weights
        if weights is not None and not weights.is_meta and not self.feature_weight.is_meta:
            self.criterion.weight, self._class_weights = weights.to(self.feature_weight.device), None

    @property
    def weight(self) -> Any:
        return class_view.class_view(self, "weight")

    @property
    def bias(self) -> Any:
        return class_view.class_view(self, "bias")

    @property
    def frame(self) -> Frame:
        return self.criterion.frame

    @property
    def out_features(self) -> int:
        return self.frame.num_classes

    def forward(self, hidden: Tensor, target: Tensor | None = None) -> Tensor:
        """Logits in class order, or with a `target`, the loss, which holds no rows x K tensor.

        Args:
            hidden: (..., in_features).
            target: Integer labels (...), or probabilities (..., K).

        Returns:
            Logits (..., K); or the loss in float32 or wider, a scalar or (...) with ``reduction="none"``.
        """
        if isinstance(hidden, Proxy):
            return self._traced_call(hidden) if target is None else self._traced_call(hidden, target)
        hidden = self._width_last(hidden)
        if target is None:
            logits = classes_back(self._logits(hidden), self.class_dim)
            if hidden.dim() != 2 or torch.compiler.is_compiling():  # the frame marked another view of them
                mark_logits(logits, hidden)
            return logits
        linear, job = self._job(hidden, target)
        loss = linear_loss(linear, job)
        by_own_row = job.call.options.reduction == "none" and job.team is None
        return loss.reshape(hidden.shape[:-1]) if by_own_row else loss

    if TYPE_CHECKING:
        __call__ = forward

    def loss_from_logits(self, logits: Tensor, target: Tensor, *, reduction: str | None = None) -> Tensor:
        """The loss that ``layer(hidden, target)`` gives, from ``layer(hidden)``, for a loop that has logits.

        They may have been cast, reshaped or averaged on the way, but not masked or put through a softmax.

        Args:
            logits: (..., K), or with the classes in the layer's `class_dim`.
            target: Integer labels (...), or probabilities in the shape of `logits`.
            reduction: In place of the layer's.

        Examples:
            >>> import torch, haframe_fast as hf
            >>> frame = hf.build_frame(hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "oak"]), gamma=2.0)
            >>> layer, hidden, labels = hf.FrameLinear(8, frame), torch.randn(3, 8), torch.arange(3)
            >>> torch.allclose(layer.loss_from_logits(layer(hidden), labels), layer(hidden, labels))
            True
        """
        return self.criterion._from_logits(logits, target, reduction)

    @torch.no_grad()
    def top_k(self, hidden: Tensor, k: int = 1) -> TopK:
        """The most probable classes, found a chunk of rows at a time, with no gradient.

        Args:
            hidden: (..., in_features).
            k: How many, at most K.

        Returns:
            `labels` and their `probabilities`, each (..., k), the best first.
        """
        hidden = self._width_last(hidden)
        if not 1 <= (k := as_integer("k", k)) <= self.out_features:
            raise ValueError(f"expected k from 1 to {self.out_features}, got {k}")
        best = self._top_k(_rows(hidden), k)
        return TopK(*(classes_back(each.reshape(*hidden.shape[:-1], k), self.class_dim) for each in best))

    def to_linear(self) -> nn.Linear:
        """A plain Linear with the same logits. Sharded parameters are gathered, so all ranks must call it."""
        parameters: Any = (self.feature_weight, self.feature_bias)
        weight, bias = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in parameters)
        return plain_linear(*fold(self.frame, weight, bias), self.class_dim)

    def with_frame(self, frame: Frame, **options: Any) -> FrameLinear:
        """A new layer for another taxonomy, class order, gamma or seed, matched by class name.

        Kept classes keep their logits. An added class starts from the mean of its nearest relatives, and
        where there is a bias, at half their probability. A default alpha follows the new class count.

        Args:
            frame: The new frame.
            **options: Those that are to differ from this layer's.

        Returns:
            The layer. Its `class_changes` has the names that were `kept`, `added` and `dropped`.

        Examples:
            >>> import haframe_fast as hf
            >>> old, new = (hf.Taxonomy.from_paths(["pet > cat", "oak", end]) for end in ("fir", "pet > dog"))
            >>> layer = hf.FrameLinear(8, hf.build_frame(old, gamma=2.0))
            >>> layer.with_frame(hf.build_frame(new, gamma=2.0)).class_changes
            kept 2, added 1 ('dog'), dropped 1 ('fir')
        """
        check_is_frame(frame)
        relatives = Relatives(self.frame, frame)
        weight, bias = relatives.carry_linear(self.to_linear())
        kept = {name: getattr(self, name) for name in (*_OPTIONS, "chunk_size")}
        kept["alpha"], kept["beta"] = self.criterion._alpha, self.criterion._beta  # a default stays one
        if self.criterion.weight is not None:
            kept["weight"] = relatives.carry(self.criterion.weight)
        layer = FrameLinear._around(*unfold(frame, weight, bias), frame, **kept | options)
        for new, previous in zip(layer.parameters(), self.parameters()):
            new.requires_grad_(previous.requires_grad)
        layer.class_changes, layer.kernel_size = relatives.changes, self.kernel_size
        return layer.train(self.training)

    def extra_repr(self) -> str:
        has_bias = self.feature_bias is not None
        text = f"in_features={self.in_features}, out_features={self.out_features}, bias={has_bias}"
        return text if self.draws is None else f"{text}, draws={self.draws}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OPTIONS:
            setattr(self.criterion, name, value)
        elif name == "frame":
            raise AttributeError("the weights belong to this frame: use layer.with_frame(frame)")
        elif name in ("weight", "bias"):
            class_view.assign(self, name, value)
        else:
            value = _at_least_one(name, value) if name == "chunk_size" and value is not None else value
            super().__setattr__(name, value)

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        super().__setstate__(pickled)
        is_old = self._buffers.pop("weight", None) is not None
        if is_old and self.alpha == default_alpha(self.out_features):  # it held the default as a value
            self.alpha = None

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        state.add_guard(self, destination, prefix)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **named: Any
    ) -> None:
        state.take_guard(state_dict, prefix)
        if state.may_load(self, state_dict, prefix, *faults_so_far(*rest, **named)):
            super()._load_from_state_dict(state_dict, prefix, *rest, **named)

    def _settle_frame(self) -> None:
        """Bring the frame to the parameters, which FSDP moves alone, and compare it with other ranks."""
        frame, device = self.frame, self.feature_weight.device
        if frame.device != device and device.type != "meta" and not is_traced():
            with torch.inference_mode(False):
                frame.to_empty(device=device)  # which loses nothing, and also leaves the meta device
                self.criterion.to(device)
        compare_with_other_ranks(frame, self)

    def _width_last(self, hidden: Tensor) -> Tensor:
        self._settle_frame()
        hidden = classes_last("hidden", hidden, self.in_features, self.criterion.class_dim)
        check_rows("hidden", hidden, self.in_features, self.feature_weight.device)
        return hidden

    def _product_type(self, hidden: Tensor) -> torch.dtype:
        """The type in which `nn.Linear` would multiply."""
        kind, types = hidden.device.type, (hidden.dtype, self.feature_weight.dtype)
        if kind != "meta" and torch.is_autocast_enabled(kind) and torch.float64 not in types:
            return torch.get_autocast_dtype(kind)
        if types[0] != types[1]:
            raise TypeError(f"expected hidden of the layer's type, {types[1]}, got {types[0]}")
        return hidden.dtype

    def _chunk_size(self, dtype: torch.dtype) -> int:
        dim = max(self.frame.dim, self.out_features)
        return self.chunk_size or default_chunk_size(dim, dtype, self.feature_weight.device)

    def _call(self, hidden: Tensor, target: Tensor) -> Call:
        """The loss's checked arguments, from a stand-in for the features that takes no memory."""
        one = hidden.new_empty((), dtype=self._product_type(hidden))
        call = self.criterion._prepare(one.expand(*hidden.shape[:-1], self.frame.dim), target)
        if call.options.draws is None or self.training or torch.is_grad_enabled():
            return call
        return call._replace(options=call.options._replace(draws=None))  # evaluation takes no random numbers

    # The sharded layer overrides these four. Their input is checked, and its width comes last.

    def _draw_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_features)
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def _logits(self, hidden: Tensor) -> Tensor:
        self._product_type(hidden)
        features = F.linear(_rows(hidden), self.feature_weight, self.feature_bias)
        logits = self.frame(features, backend=self.backend)
        return logits if hidden.dim() == 2 else logits.reshape(*hidden.shape[:-1], self.out_features)

    def _job(self, hidden: Tensor, target: Tensor) -> tuple[Linear, Job]:
        dtype = self._product_type(hidden)
        linear = Linear(_rows(hidden), self.feature_weight, self.feature_bias)
        return linear, Job(self._call(hidden, target), dtype, self._chunk_size(dtype))

    def _top_k(self, rows: Tensor, k: int) -> TopK:
        dtype = sum_type(self._product_type(rows))
        labels = rows.new_empty(len(rows), k, dtype=torch.int64)
        probabilities = rows.new_empty(len(rows), k, dtype=dtype)
        for chunk in even_chunks(len(rows), self._chunk_size(dtype)):
            logits = self._logits(rows[chunk]).to(dtype)
            best, labels[chunk] = logits.topk(k)
            total = logits.sub_(best[:, :1]).exp_().sum(1, keepdim=True)
            probabilities[chunk] = (best - best[:, :1]).exp() / total
            del logits  # before the next are made
        return TopK(labels, probabilities)


def _rows(hidden: Tensor) -> Tensor:
    """A needless view, with its node in the graph, would be a tenth of a small call."""
    return hidden if hidden.dim() == 2 else hidden.reshape(-1, hidden.shape[-1])


def _at_least_one(name: str, value: Any) -> int:
    if (size := as_integer(name, value)) < 1:
        raise ValueError(f"expected {name} of at least 1, got {size}")
    return size
