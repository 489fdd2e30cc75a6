"""Heads that turn a backbone's output into a frame's features, and folding the frame into them."""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn

from ._core.tensors import sum_type
from .frame import Frame

DEFAULT_WIDTH = 512


class Residual(nn.Sequential):
    """``x + f(x)``, where f is the sequence of layers."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def residual_block(width: int) -> Residual:
    layers: list[nn.Module] = []
    for _ in range(2):
        layers += [nn.Linear(width, width, bias=False), nn.BatchNorm1d(width), nn.PReLU(width)]
    return Residual(*layers)


class Head(nn.Module):
    """A projection to `width`, BatchNorm, residual blocks, then `output`."""

    output: nn.Module

    def __init__(self, in_features: int, out_features: int, width: int, blocks: int, project: bool) -> None:
        super().__init__()
        for name, size in {"in_features": in_features, "out_features": out_features, "width": width}.items():
            if size < 1:
                raise ValueError(f"expected {name} of at least 1, got {size}")
        if blocks < 0:
            raise ValueError(f"expected 0 or more blocks, got {blocks}")
        self.in_features, self.out_features, self.width = in_features, out_features, width
        self.projection = nn.Linear(in_features, width, bias=False) if project else nn.Identity()
        self.norm = nn.BatchNorm1d(width)
        self.blocks = nn.Sequential(*(residual_block(width) for _ in range(blocks)))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.output(self.hidden(inputs))

    def hidden(self, inputs: Tensor) -> Tensor:
        """What `output` is given: (..., width), from inputs (..., in_features)."""
        if inputs.dim() == 0 or inputs.shape[-1] != self.in_features:
            raise ValueError(f"expected inputs of shape (..., {self.in_features}), got {tuple(inputs.shape)}")
        # BatchNorm and PReLU take dimension 1 for the channels, so they must see plain rows.
        hidden = self.blocks(self.norm(self.projection(inputs.reshape(-1, self.in_features))))
        return hidden.reshape(*inputs.shape[:-1], self.width)


class PaperHead(Head):
    """The paper's transformation layer: a projection, BatchNorm and two residual blocks.

    The blocks are `out_features` wide and hold four square matrices, so it suits up to a few
    thousand classes.
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, out_features, 2, project=True)
        self.output = nn.Identity()


class NarrowHead(Head):
    """The paper's blocks at a narrow width, then one Linear to `out_features`.

    Args:
        in_features: The size of the backbone's output.
        out_features: ``frame.dim``.
        width: Of the blocks; by default `in_features`, but at most 512. Where it differs from
            `in_features`, a projection comes first.
        blocks: The number of residual blocks.
    """

    def __init__(
        self, in_features: int, out_features: int, *, width: int | None = None, blocks: int = 2
    ) -> None:
        width = min(in_features, DEFAULT_WIDTH) if width is None else width
        super().__init__(in_features, out_features, width, blocks, project=width != in_features)
        self.output = nn.Linear(width, out_features)


def fold_frame(model: nn.Module, frame: Frame) -> nn.Module:
    """A copy of `model`, in eval mode, that returns ``frame(model(x))`` with plain layers only.

    `model` is a head, an `nn.Linear`, or an `nn.Sequential` that ends in one of these. The frame
    is multiplied into the last Linear. A `PaperHead` has none, and gains one.
    """
    last = model
    while isinstance(last, Head) or (type(last) is nn.Sequential and len(last)):
        owner, last = last, last.output if isinstance(last, Head) else last[-1]
    with torch.no_grad():
        if isinstance(last, nn.Linear):
            folded = _fold_linear(last.weight, last.bias, frame)
        elif last is not model and isinstance(owner, PaperHead):
            like = owner.norm.weight
            folded = _fold_linear(torch.eye(owner.width, dtype=like.dtype, device=like.device), None, frame)
        else:
            raise TypeError(
                f"expected a head, a Linear, or a Sequential that ends in one, got {type(last).__name__}: "
                "fold the model's last layer alone, as in model.fc = fold_frame(model.fc, frame)"
            )
    # Seeding the memo swaps the layer while copying, so the widest matrix is never duplicated.
    return copy.deepcopy(model, {id(last): folded}).eval()


def _fold_linear(weight: Tensor, bias: Tensor | None, frame: Frame) -> nn.Linear:
    if len(weight) != frame.dim:
        raise ValueError(f"expected a model with the frame's {frame.dim} features, got {len(weight)}")

    def through_frame(rows: Tensor) -> Tensor:
        return frame(rows.to(frame.device, sum_type(rows.dtype))).to(rows)

    folded = nn.Linear(weight.shape[1], frame.num_classes, bias=False, device="meta")
    folded.weight = nn.Parameter(through_frame(weight.T).T.contiguous())
    if bias is not None:
        folded.bias = nn.Parameter(through_frame(bias))
    return folded
