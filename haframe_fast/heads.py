"""Heads that turn a backbone's output into a frame's features, and folding the frame into them."""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn

from .frame import Frame
from .loss import FrameLinear
from .loss.folding import CONVOLUTIONS, fold, has_plain_logits, plain_layer, plain_linear, with_parameters

DEFAULT_WIDTH = 512
WINDOW = ("kernel_size", "stride", "padding", "dilation", "padding_mode")  # of a convolution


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

    def ending_in(self, output: nn.Module) -> Head:
        """A head that shares all layers with this one, but for the last."""
        head = object.__new__(type(self))  # a shallow copy would share the hooks too
        nn.Module.__init__(head)
        for name in ("in_features", "out_features", "width", "training", "projection", "norm", "blocks"):
            setattr(head, name, getattr(self, name))
        head.output = output
        return head


class PaperHead(Head):
    """The paper's transformation layer: a projection, BatchNorm and two residual blocks.

    The blocks are `out_features` wide and hold four square matrices, so it suits up to a few
    thousand classes.

    Args:
        in_features: The size of the backbone's output.
        out_features: ``frame.dim``.

    Examples:
        >>> import torch, haframe_fast as hf
        >>> hf.PaperHead(16, 10)(torch.randn(4, 16)).shape
        torch.Size([4, 10])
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

    Examples:
        >>> import torch, haframe_fast as hf
        >>> hf.NarrowHead(16, 1000, blocks=1)(torch.randn(4, 16)).shape
        torch.Size([4, 1000])
    """

    def __init__(
        self, in_features: int, out_features: int, *, width: int | None = None, blocks: int = 2
    ) -> None:
        width = min(in_features, DEFAULT_WIDTH) if width is None else width
        super().__init__(in_features, out_features, width, blocks, project=width != in_features)
        self.output = nn.Linear(width, out_features)


def fold_frame(model: nn.Module, frame: Frame | None = None) -> nn.Module:
    """A copy of `model`, in eval mode, that gives logits with plain layers only.

    Args:
        model: Without `frame`, any module: each `FrameLinear` in it becomes a Linear. With `frame`, a
            head, a Linear, a convolution, or an `nn.Sequential` that ends in one of these.
        frame: The frame whose features `model` gives. It is multiplied into the last layer. A
            `PaperHead` has no last Linear, and gains one.

    Returns:
        A module that shares no parameter with `model`, and gives ``model(x)``, or ``frame(model(x))``.

    Examples:
        >>> import torch, haframe_fast as hf
        >>> frame = hf.build_frame(hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "oak"]), gamma=2.0)
        >>> hf.fold_frame(torch.nn.Sequential(torch.nn.ReLU(), hf.FrameLinear(8, frame)))[1]
        Linear(in_features=8, out_features=3, bias=True)
    """
    if frame is not None:
        folded = _fold_last_layer(model, frame)
    else:
        folded = {
            id(layer): plain_layer(layer) for layer in model.modules() if isinstance(layer, FrameLinear)
        }
    if not folded:
        raise ValueError(
            "the model holds no FrameLinear: if it gives a frame's features, call fold_frame(model, frame)"
        )
    # Seeding the memo swaps the layers while copying, so the widest matrix is never duplicated.
    return copy.deepcopy(model, folded).eval()


def _fold_last_layer(model: nn.Module, frame: Frame) -> dict[int, nn.Module]:
    last = model
    while isinstance(last, Head) or (type(last) is nn.Sequential and len(last)):
        owner, last = last, last.output if isinstance(last, Head) else last[-1]
    if isinstance(last, FrameLinear):
        raise TypeError(
            "a FrameLinear gives logits and has its own frame: call fold_frame(model) without one"
        )
    if isinstance(last, nn.Linear) and has_plain_logits(last):
        return {id(last): plain_linear(*fold(frame, last.weight, last.bias))}
    for kind in CONVOLUTIONS:
        if isinstance(last, kind) and type(last).forward is kind.forward and last.groups == 1:
            window = {name: getattr(last, name) for name in WINDOW}
            empty = kind(last.in_channels, frame.num_classes, **window, device="meta")
            return {id(last): with_parameters(empty, *fold(frame, last.weight, last.bias))}
    if last is not model and isinstance(owner, PaperHead):
        return {id(last): plain_linear(*fold(frame, torch.diag(torch.ones_like(owner.norm.weight)), None))}
    raise TypeError(
        "expected a head, a plain Linear, a plain convolution with one group, or a Sequential that ends in "
        f"one, got {type(last).__name__}: fold the last layer alone, as in model.fc = fold_frame(model.fc, "
        "frame), or end the model with the frame, as in nn.Sequential(model, frame)"
    )
