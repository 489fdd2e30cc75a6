"""`FrameLinear`: a last layer that owns its Linear and its frame, and never shows the features."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.checks import as_integer, check_rows
from .._core.tensors import sum_type
from ..frame import Frame, TreeFrame
from ..ops.linear import default_chunk_size, even_chunks, linear_loss
from .module import FixedFrameLoss

_OPTIONS = ("alpha", "beta", "ignore_index", "reduction", "label_smoothing", "backend")


class TopK(NamedTuple):
    """The most probable classes of each row, the best first."""

    labels: Tensor
    probabilities: Tensor


def default_alpha(num_classes: int) -> float:
    """The cosine term sums over the classes, so its weight falls as they grow."""
    return float(f"{min(0.5, 50 / num_classes):.2g}")


def plain_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """An `nn.Linear` whose parameters are these tensors."""
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    if bias is not None:
        linear.bias = nn.Parameter(bias)
    return linear


@torch.no_grad()
def map_columns(function: Any, frame: Frame, values: Tensor, size: int) -> Tensor:
    """A map of `frame`, applied to a bias or to each column of a weight, which then have `size` rows."""
    columns = values.reshape(len(values), -1).T
    result, dtype = values.new_empty(size, len(columns)), sum_type(values.dtype)
    for chunk in even_chunks(len(columns), max(1, 2**24 // size)):
        result[:, chunk] = function(columns[chunk].to(frame.device, dtype)).T
    return result.reshape(size, *values.shape[1:])


def _option(name: str) -> Any:
    return property(lambda self: getattr(self.criterion, name))


class FrameLinear(nn.Module):
    """A classifier's last layer: a Linear into a fixed frame, with the HAFrame loss fused in."""

    alpha, beta, ignore_index, reduction, label_smoothing, backend = map(_option, _OPTIONS)
    weight: Tensor

    def __init__(
        self,
        in_features: int,
        frame: Frame,
        *,
        bias: bool = True,
        alpha: float | None = None,
        chunk_size: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(frame, Frame):
            raise TypeError(f"expected a frame, got {type(frame).__name__}: make one with build_frame")
        self.in_features = _at_least_one("in_features", in_features)
        self.chunk_size = chunk_size
        if device is None:
            device = torch.get_default_device() if torch.get_default_device().type != "cpu" else frame.device
        alpha = default_alpha(frame.num_classes) if alpha is None else alpha
        self.criterion = FixedFrameLoss(frame, alpha, **options)
        if torch.device(device).type != "meta":  # there the frame keeps its place until `to_empty`
            self.criterion.to(device)

        self.feature_weight = nn.Parameter(
            torch.empty(frame.dim, self.in_features, device=device, dtype=dtype)
        )
        self.feature_bias = nn.Parameter(self.feature_weight.new_empty(frame.dim)) if bias else None
        # A Linear's key with a shape that no Linear has: loading one into the other fails at any `strict`.
        self.register_buffer("weight", self.feature_weight.new_zeros(()))
        self.reset_parameters()

    @classmethod
    def from_parameters(
        cls, weight: Tensor, bias: Tensor | None, frame: Frame, **options: Any
    ) -> FrameLinear:
        """A layer around the weight and bias of a Linear that gives this frame's features. It shares them."""
        if weight.dim() != 2 or len(weight) != frame.dim:
            raise ValueError(
                f"expected a weight of shape ({frame.dim}, in_features), got {tuple(weight.shape)}"
            )
        layer = cls(weight.shape[1], frame, bias=False, device="meta", **options)
        layer.weight = weight.new_zeros(())
        for name, values in {"feature_weight": weight, "feature_bias": bias}.items():
            shared = values is None or isinstance(values, nn.Parameter)
            setattr(layer, name, values if shared else nn.Parameter(values))  # type: ignore[arg-type]
        layer.criterion.to(weight.device)
        return layer

    def reset_parameters(self) -> None:
        """Draw the parameters as `nn.Linear` does."""
        bound = 1 / math.sqrt(self.in_features)
        for parameter in (self.feature_weight, self.feature_bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)
        nn.init.zeros_(self.weight)

    @property
    def frame(self) -> Frame:
        return self.criterion.frame

    @property
    def out_features(self) -> int:
        return self.frame.num_classes

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OPTIONS:
            setattr(self.criterion, name, value)
        elif name == "frame":
            raise AttributeError("the weights belong to this frame: use layer.with_frame(frame)")
        else:
            value = _at_least_one(name, value) if name == "chunk_size" and value is not None else value
            super().__setattr__(name, value)

    def forward(self, hidden: Tensor, target: Tensor | None = None) -> Tensor:
        """Logits in class order, or with a `target`, the loss."""
        self._check(hidden)
        return self._logits(hidden) if target is None else self._loss(hidden, target)

    @torch.no_grad()
    def top_k(self, hidden: Tensor, k: int = 5) -> TopK:
        """The `k` most probable labels and their probabilities, without holding all logits."""
        self._check(hidden)
        if not 1 <= (k := as_integer("k", k)) <= self.out_features:
            raise ValueError(f"expected k from 1 to {self.out_features}, got {k}")
        best = self._top_k(hidden.reshape(-1, self.in_features), k)
        return TopK(*(values.reshape(*hidden.shape[:-1], k) for values in best))

    def to_linear(self) -> nn.Linear:
        """A plain Linear with the same logits. `fold_frame` calls it."""
        weight, bias = (
            None if values is None else map_columns(self.frame, self.frame, values, self.out_features)
            for values in (self.feature_weight, self.feature_bias)
        )
        assert weight is not None
        return plain_linear(weight, bias)

    def extra_repr(self) -> str:
        has_bias = self.feature_bias is not None
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={has_bias}"

    def _check(self, hidden: Tensor) -> None:
        check_rows("hidden", hidden, self.in_features, self.feature_weight.device)

    def _product_type(self, hidden: Tensor) -> torch.dtype:
        """The type in which `nn.Linear` would multiply."""
        kind, types = hidden.device.type, (hidden.dtype, self.feature_weight.dtype)
        if kind != "meta" and torch.is_autocast_enabled(kind) and torch.float64 not in types:
            return torch.get_autocast_dtype(kind)
        if types[0] != types[1]:
            raise TypeError(f"expected hidden of the layer's type, {types[1]}, got {types[0]}")
        return hidden.dtype

    def _chunk_size(self, dtype: torch.dtype) -> int:
        return self.chunk_size or default_chunk_size(self.frame.dim, dtype)

    def _logits(self, hidden: Tensor) -> Tensor:
        features, frame = F.linear(hidden, self.feature_weight, self.feature_bias), self.frame
        return (
            frame(features, backend=self.criterion.backend)
            if isinstance(frame, TreeFrame)
            else frame(features)
        )

    def _loss(self, hidden: Tensor, target: Tensor) -> Tensor:
        dtype = self._product_type(hidden)
        call = self.criterion._prepare(
            hidden.new_empty((), dtype=dtype).expand(*hidden.shape[:-1], self.frame.dim), target
        )
        rows = hidden.reshape(-1, self.in_features)
        loss = linear_loss(rows, self.feature_weight, self.feature_bias, dtype, self._chunk_size(dtype), call)
        return loss.reshape(hidden.shape[:-1]) if call.options.reduction == "none" else loss

    def _top_k(self, rows: Tensor, k: int) -> TopK:
        dtype = self._product_type(rows)
        labels = rows.new_empty(len(rows), k, dtype=torch.int64)
        probabilities = rows.new_empty(len(rows), k, dtype=sum_type(dtype))
        for chunk in even_chunks(len(rows), self._chunk_size(sum_type(dtype))):
            logits = self._logits(rows[chunk]).to(probabilities.dtype)
            best, labels[chunk] = logits.topk(k)
            total = logits.sub_(best[:, :1]).exp_().sum(1, keepdim=True)
            probabilities[chunk] = (best - best[:, :1]).exp() / total
            del logits  # before the next are made
        return TopK(labels, probabilities)


def _at_least_one(name: str, value: Any) -> int:
    if (size := as_integer(name, value)) < 1:
        raise ValueError(f"expected {name} of at least 1, got {size}")
    return size
