"""The functional form of the loss."""

from __future__ import annotations

from typing import Literal, NamedTuple, cast, overload

import torch
from torch import Tensor

from .._core.checks import check_rows
from .._core.tensors import sum_type, widest_float
from ..backends import choose
from ..frame import DenseFrame, Frame, TreeFrame
from ..frame.dense import check_vectors
from ..interface.backend import LossOptions, LossResult
from ..ops.loss import Call, apply_fused_loss, num_classes, run
from ..ops.operator import run_operator
from ..ops.product import choose_while_tracing
from ..tables.dense import DenseTables
from ..tables.tree import TreeTables
from . import checks


class LossDetails(NamedTuple):
    """``loss == beta * cross_entropy + alpha * cosine``. Only `loss` carries a gradient."""

    loss: Tensor
    cross_entropy: Tensor
    cosine: Tensor
    logits: Tensor


class Settings(NamedTuple):
    weight: Tensor | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    backend: str = "auto"


@overload
def fixed_frame_loss(
    features: Tensor, target: Tensor, frame: Frame | Tensor, alpha: float = ..., *, beta: float | None = ...,
    weight: Tensor | None = ..., ignore_index: int = ..., reduction: str = ..., label_smoothing: float = ...,
    backend: str = ..., details: Literal[False] = ...,
) -> Tensor: ...  # fmt: skip
@overload
def fixed_frame_loss(
    features: Tensor, target: Tensor, frame: Frame | Tensor, alpha: float = ..., *, beta: float | None = ...,
    weight: Tensor | None = ..., ignore_index: int = ..., reduction: str = ..., label_smoothing: float = ...,
    backend: str = ..., details: Literal[True],
) -> LossDetails: ...  # fmt: skip
def fixed_frame_loss(
    features: Tensor,
    target: Tensor,
    frame: Frame | Tensor,
    alpha: float = 0.4,
    *,
    beta: float | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    backend: str = "auto",
    details: bool = False,
) -> Tensor | LossDetails:
    """``beta * cross_entropy + alpha * cosine loss`` of `features` against a fixed frame.

    See `FixedFrameLoss` for the arguments. A bare K x D tensor is read afresh on each call, which
    costs a third matrix product; the module and `DenseFrame.from_vectors` keep its cosines instead.
    """
    tables, device = tables_of(frame, features)
    term_weights = term_weights_tensor(
        checks.as_number("alpha", alpha), None if beta is None else checks.as_number("beta", beta), device
    )
    settings = Settings(
        weight,
        checks.as_index(ignore_index),
        reduction,
        checks.as_number("label_smoothing", label_smoothing),
        backend,
    )
    return evaluate(features, target, tables, device, term_weights, settings, details)


def tables_of(frame: Frame | Tensor, features: Tensor) -> tuple[TreeTables | DenseTables, torch.device]:
    """The tables that suit `features`, which are not checked yet, and the device that they must be on."""
    if isinstance(frame, TreeFrame):
        return frame.tables, frame.device_for(features)
    dtype = getattr(features, "dtype", torch.float32)
    if isinstance(frame, DenseFrame):
        return frame.tables_for(dtype), frame.device
    check_vectors(frame)
    return DenseTables.of(cast(Tensor, frame).to(sum_type(dtype))), frame.device


def term_weights_tensor(alpha: float, beta: float | None, device: torch.device) -> Tensor:
    """[alpha, beta] on `device`."""
    alpha, beta = checks.resolve_term_weights(alpha, beta)
    dtype = widest_float(device)
    if device.type == "cpu" and not torch.compiler.is_compiling():
        return torch.tensor([alpha, beta], dtype=dtype, device=device)
    # Arithmetic, not a copy: a GPU does not wait for the host, and a compiled graph keeps both variable.
    second = torch.arange(2, dtype=dtype, device=device)
    return (1 - second) * alpha + second * beta


def evaluate(
    features: Tensor,
    target: Tensor,
    tables: TreeTables | DenseTables,
    device: torch.device,
    term_weights: Tensor,
    settings: Settings,
    details: bool,
) -> Tensor | LossDetails:
    """Check the arguments, flatten the leading dimensions, and run a back end. `device` is the frame's."""
    weight, ignore_index, reduction, label_smoothing, backend = settings
    classes = num_classes(tables)
    key, dim = (tables.key, classes) if isinstance(tables, TreeTables) else (None, tables.vectors.shape[1])
    check_rows("features", features, dim, device)
    checks.check_settings(reduction, label_smoothing, ignore_index)
    target = checks.flat_target(target, features, classes)
    if weight is not None:
        checks.check_weight(weight, classes, device)
        weight = weight.to(sum_type(features.dtype))

    rows = features if features.dim() == 2 else features.reshape(-1, dim)
    need_grad = features.requires_grad and torch.is_grad_enabled()
    options = LossOptions(ignore_index, reduction, float(label_smoothing), need_grad, details)
    if torch.compiler.is_compiling():
        name = choose_while_tracing(backend, device, features.dtype, key)
        result = run_operator(rows, Call(tables, target, weight, term_weights, options, name))
        loss = result.loss
    elif torch._C._are_functorch_transforms_active():
        raise RuntimeError("the fused loss does not run under torch.func; write it with frame(x), which does")
    else:
        call = Call(
            tables,
            target,
            weight,
            term_weights,
            options,
            choose(backend, device, features.dtype, key is None),
        )
        if need_grad:
            results: list[LossResult] = []
            loss, result = apply_fused_loss(rows, call, results), results.pop()
        else:
            result = run(_without_tangent(rows), call)
            loss = result.loss

    shape = features.shape[:-1] if reduction == "none" else ()
    if reduction == "none" and rows is not features:
        loss = loss.reshape(shape)
    if not details or result.logits is None:
        return loss
    terms, logits = result.terms.reshape((2, *shape)), result.logits.reshape(*features.shape[:-1], classes)
    return LossDetails(loss, terms[0], terms[1], logits)


def _without_tangent(rows: Tensor) -> Tensor:
    if torch.autograd.forward_ad.unpack_dual(rows).tangent is not None:
        raise RuntimeError("the fused loss has no forward-mode derivative")
    return rows
