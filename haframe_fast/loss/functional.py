"""The functional form of the loss."""

from __future__ import annotations

from typing import Literal, NamedTuple, cast, overload

import torch
from torch import Tensor

from .._core.checks import check_rows, classes_back, classes_last
from .._core.tensors import sum_type, widest_float
from ..frame import DenseFrame, Frame, TreeFrame
from ..frame.dense import check_vectors
from ..interface.backend import LossOptions
from ..ops.dispatch import Tables, backend_for
from ..ops.loss import Call, frame_shape, fused_loss
from ..tables.dense import DenseTables
from . import checks


class LossDetails(NamedTuple):
    """What the loss returns with ``details=True``. Only `loss` carries a gradient.

    Attributes:
        loss: ``beta * cross_entropy + alpha * cosine``.
        cross_entropy: The first term, reduced like the loss.
        cosine: The second term, reduced like the loss.
        logits: ``frame(features)``.

    Examples:
        >>> import torch, haframe_fast as hf
        >>> frame = hf.build_frame(hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "oak"]), gamma=2.0)
        >>> labels = torch.tensor([2, 0])
        >>> details = hf.FixedFrameLoss(frame)(frame.vectors(labels), labels, details=True)
        >>> details.logits.argmax(-1), bool(details.cosine < 1e-6)
        (tensor([2, 0]), True)
    """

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
    partial_labels: bool = False
    class_dim: int | None = None


@overload
def fixed_frame_loss(
    features: Tensor, target: Tensor, frame: Frame | Tensor, alpha: float = ..., *, beta: float | None = ...,
    weight: Tensor | None = ..., ignore_index: int = ..., reduction: str = ..., label_smoothing: float = ...,
    partial_labels: bool = ..., class_dim: int | None = ..., backend: str = ...,
    details: Literal[False] = ...,
) -> Tensor: ...  # fmt: skip
@overload
def fixed_frame_loss(
    features: Tensor, target: Tensor, frame: Frame | Tensor, alpha: float = ..., *, beta: float | None = ...,
    weight: Tensor | None = ..., ignore_index: int = ..., reduction: str = ..., label_smoothing: float = ...,
    partial_labels: bool = ..., class_dim: int | None = ..., backend: str = ...,
    details: Literal[True],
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
    partial_labels: bool = False,
    class_dim: int | None = None,
    backend: str = "auto",
    details: bool = False,
) -> Tensor | LossDetails:
    """``beta * cross_entropy + alpha * cosine loss`` of `features` against a fixed frame.

    See `FixedFrameLoss` for the arguments and the result. A bare K x D tensor is read afresh on each
    call, which costs a third matrix product; the module and `DenseFrame.from_vectors` keep its cosines.

    Examples:
        >>> import torch, haframe_fast as hf
        >>> frame = hf.build_frame(hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "oak"]), gamma=2.0)
        >>> hf.fixed_frame_loss(torch.zeros(4, frame.dim), torch.tensor([0, 1, 2, 0]), frame, alpha=0.0)
        tensor(1.0986)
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
        partial_labels,
        class_dim,
    )
    return evaluate(features, target, tables, device, term_weights, settings, details)


def tables_of(frame: Frame | Tensor, features: Tensor) -> tuple[Tables, torch.device]:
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


def prepare(
    features: Tensor,
    target: Tensor,
    tables: Tables,
    device: torch.device,
    term_weights: Tensor,
    settings: Settings,
    details: bool,
) -> Call:
    """Check the arguments, whose classes come last, and choose a back end. `device` is the frame's."""
    weight, ignore_index, reduction, label_smoothing, backend, partial_labels, _ = settings
    classes, dim = frame_shape(tables)
    check_rows("features", features, dim, device)
    checks.check_settings(reduction, label_smoothing, ignore_index)
    target = checks.flat_target(target, features, classes)
    if partial_labels is not False:
        checks.check_partial_labels(partial_labels, tables)
        partial_labels = target.dim() == 1
    if weight is not None:
        checks.check_weight(weight, classes, device)
        weight = weight.to(sum_type(features.dtype))
    need_grad = features.requires_grad and torch.is_grad_enabled()
    options = LossOptions(ignore_index, reduction, float(label_smoothing), need_grad, details, partial_labels)
    return Call(tables, target, weight, term_weights, options, backend_for(backend, tables, features))


def evaluate(
    features: Tensor,
    target: Tensor,
    tables: Tables,
    device: torch.device,
    term_weights: Tensor,
    settings: Settings,
    details: bool,
) -> Tensor | LossDetails:
    """Move the classes last, flatten the other dimensions, run a back end, and shape its results."""
    class_dim = settings.class_dim
    if class_dim is None and not details and getattr(features, "ndim", 0) == 2:  # nothing to move or shape
        return fused_loss(
            features, prepare(features, target, tables, device, term_weights, settings, False)
        ).loss
    classes, dim = frame_shape(tables)
    features = classes_last("features", features, dim, class_dim)
    if class_dim is not None and isinstance(target, Tensor) and target.is_floating_point():
        target = classes_last("probabilities", target, classes, class_dim)
    call = prepare(features, target, tables, device, term_weights, settings, details)
    loss, terms, _, _, logits = fused_loss(features.reshape(-1, dim), call)

    shape = features.shape[:-1] if settings.reduction == "none" else ()
    if settings.reduction == "none":
        loss = loss.reshape(shape)
    if logits is None:
        return loss
    terms, logits = terms.reshape((2, *shape)), logits.reshape(*features.shape[:-1], classes)
    return LossDetails(loss, terms[0], terms[1], classes_back(logits, class_dim))
