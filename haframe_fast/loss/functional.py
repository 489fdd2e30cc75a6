"""The functional form of the loss."""

from __future__ import annotations

from typing import Literal, NamedTuple, cast, overload

import torch
from torch import Tensor

from .._core.checks import check_rows, classes_back, classes_last
from .._core.tensors import sum_type, widest_float
from ..frame import DenseFrame, Frame, TreeFrame
from ..frame.dense import check_vectors
from ..frame.marks import mark_logits, refuse_logits
from ..frame.replicas import compare_with_other_ranks
from ..interface.backend import Call, LossOptions
from ..ops.dispatch import Tables, backend_for
from ..ops.loss import frame_shape, fused_loss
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


@overload
def fixed_frame_loss(
    features: Tensor, target: Tensor, frame: Frame | Tensor, alpha: float | None = ..., *,
    beta: float | None = ..., weight: Tensor | None = ..., ignore_index: int = ..., reduction: str = ...,
    label_smoothing: float = ..., margin: float = ..., partial_labels: bool = ...,
    class_dim: int | None = ..., backend: str = ..., details: Literal[False] = ...,
) -> Tensor: ...  # fmt: skip
@overload
def fixed_frame_loss(
    features: Tensor, target: Tensor, frame: Frame | Tensor, alpha: float | None = ..., *,
    beta: float | None = ..., weight: Tensor | None = ..., ignore_index: int = ..., reduction: str = ...,
    label_smoothing: float = ..., margin: float = ..., partial_labels: bool = ...,
    class_dim: int | None = ..., backend: str = ..., details: Literal[True],
) -> LossDetails: ...  # fmt: skip
def fixed_frame_loss(
    features: Tensor,
    target: Tensor,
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
    if alpha is None:
        alpha = checks.default_alpha(int(frame_shape(tables)[0]))
    options = LossOptions(
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        margin=margin,
        partial_labels=partial_labels,
        class_dim=class_dim,
        backend=backend,
    ).checked()
    if partial_labels:
        checks.check_partial_labels(frame, options.ignore_index)
    refuse_logits("features", features)
    if isinstance(frame, Frame):
        compare_with_other_ranks(frame, features)
    given = Call(tables, target, weight, term_weights_tensor(alpha, beta, device), options)
    return evaluate(features, given, device, details)


def tables_of(frame: Frame | Tensor, features: Tensor) -> tuple[Tables, torch.device]:
    """The tables that suit `features`, which are not checked yet, and the device that they must be on."""
    if isinstance(frame, TreeFrame):
        return frame.tables, frame.device_for(features)
    dtype = getattr(features, "dtype", torch.float32)
    if isinstance(frame, DenseFrame):
        return frame.tables_for(dtype), frame.device_for(features)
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


def prepare(features: Tensor, given: Call, device: torch.device, details: bool = False) -> Call:
    """Check the tensors, and choose a back end. The features' width comes last. `device` is the frame's."""
    tables, target, weight, term_weights, options = given
    classes, dim = frame_shape(tables)
    check_rows("features", features, dim, device)
    if options.class_dim is not None and isinstance(target, Tensor) and target.is_floating_point():
        target = classes_last("probabilities", target, classes, options.class_dim)
    target = checks.flat_target(target, features, classes)
    if weight is not None:
        checks.check_weight(weight, classes, device)
        weight = weight.to(sum_type(features.dtype))
    options = options._replace(
        need_grad=features.requires_grad and torch.is_grad_enabled(),
        need_logits=details,
        partial_labels=options.partial_labels and target.dim() == 1,
        backend=backend_for(options.backend, tables, features),
        may_fall_back=options.backend == "auto",
    )
    return Call(tables, target, weight, term_weights, options)


def evaluate(features: Tensor, given: Call, device: torch.device, details: bool) -> Tensor | LossDetails:
    """Move the classes last, flatten the other dimensions, run a back end, and shape its results.

    `given` has checked options, and the tensors as the user gave them.
    """
    class_dim, by_row = given.options.class_dim, given.options.reduction == "none"
    if class_dim is None and not details and getattr(features, "ndim", 0) == 2:  # nothing to move or shape
        return fused_loss(features, prepare(features, given, device)).loss
    classes, dim = frame_shape(given.tables)
    features = classes_last("features", features, dim, class_dim)
    call = prepare(features, given, device, details)
    result = fused_loss(features.reshape(-1, dim), call)

    shape = features.shape[:-1] if by_row else ()
    loss = result.loss.reshape(shape) if by_row else result.loss
    if result.logits is None:
        return loss
    cross_entropy, cosine = result.terms.reshape((2, *shape))
    logits = classes_back(result.logits.reshape(*features.shape[:-1], classes), class_dim)
    mark_logits(logits, classes_back(features, class_dim))
    return LossDetails(loss, cross_entropy, cosine, logits)
