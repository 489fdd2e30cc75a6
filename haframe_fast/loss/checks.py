"""Argument checks, made once, above the back ends."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._core import private
from .._core.checks import as_real
from .._core.tensors import INTEGER_TYPES, sum_type
from ..frame import Frame


def default_alpha(num_classes: int) -> float:
    """The cosine term sums over the classes, so its weight falls as they grow."""
    return float(f"{min(0.5, 50 / num_classes):.2g}")


def resolve_term_weights(alpha: Any, beta: Any) -> tuple[float, float]:
    """Check alpha and beta, and fill in the default beta."""
    alpha, beta = as_real("alpha", alpha), None if beta is None else as_real("beta", beta)
    if not 0 <= alpha < math.inf:
        raise ValueError(f"expected alpha to be finite and at least 0, got {alpha}")
    if beta is None:
        return alpha, 1.0 if alpha > 1 else 1.0 - alpha
    if not 0 <= beta < math.inf:
        raise ValueError(f"expected beta to be finite and at least 0, got {beta}")
    return alpha, beta


def check_constant(name: str, tensor: Any, device: torch.device) -> None:
    """Check a tensor that goes beside the features and gets no gradient."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected {name} to be a tensor, got {type(tensor).__name__}")
    if tensor.device != device:
        raise ValueError(f"expected {name} on the features' device, {device}, got {tensor.device}")
    if tensor.layout != torch.strided:
        raise TypeError(f"expected {name} to be a dense tensor, got layout {tensor.layout}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"the loss gives no gradient for {name}, but it requires grad: detach it")


def flat_target(target: Tensor, features: Tensor, num_classes: int) -> Tensor:
    """int64 [rows] labels, or [rows, K] probabilities in the features' `sum_type`."""
    check_constant("target", target, features.device)
    leading = features.shape[:-1]
    if target.dtype in INTEGER_TYPES:
        if target.shape != leading:
            raise ValueError(f"expected labels of shape {tuple(leading)}, got {tuple(target.shape)}")
        labels = target if target.dim() == 1 else target.reshape(-1)
        return labels if labels.dtype == torch.int64 else labels.long()
    if not target.is_floating_point():
        raise TypeError(f"expected integer labels or floating-point probabilities, got {target.dtype}")
    if target.shape != (*leading, num_classes):
        raise ValueError(
            f"expected probabilities of shape {(*leading, num_classes)} or integer labels of shape "
            f"{tuple(leading)}, got {target.dtype} of shape {tuple(target.shape)}"
        )
    return target.reshape(-1, num_classes).to(sum_type(features.dtype))


def check_plain_logits(logits: Tensor, alpha: float) -> None:
    """Refuse logits from which the features cannot be had back, although a frame's inverse takes them."""
    step = "" if torch.compiler.is_compiling() else type(logits.grad_fn).__name__
    if step == "SoftmaxBackward0" or (step == "LogSoftmaxBackward0" and alpha > 0):
        raise ValueError("expected the layer's logits, got the output of a softmax: take it out of the model")
    if logits.numel():
        low, high = logits.detach().aminmax()
        private.assert_async(
            ~(low < -100 * (high.abs() + 5)),
            "the logits are masked, and a frame would spread the mask over all classes: use F.cross_entropy",
        )


def check_partial_labels(frame: Frame | Tensor, ignore_index: int) -> None:
    if not isinstance(frame, Frame) or frame.tables.ancestor_spans is None:
        raise ValueError(
            "partial_labels=True needs a frame whose taxonomy is a tree: use build_frame, or "
            "DenseFrame.from_vectors(vectors, taxonomy=taxonomy)"
        )
    taxonomy: Any = frame.taxonomy
    if ignore_index >= frame.num_classes and ignore_index < (labels := taxonomy.num_nodes):
        raise ValueError(
            f"ignore_index={ignore_index} is also the label of the inner node "
            f"{taxonomy.decode(ignore_index)!r}, whose rows would be dropped: mark the rows to ignore "
            f"with -100, or another number outside 0 to {labels - 1}"
        )


def check_weight(weight: Tensor, num_classes: int, device: torch.device) -> None:
    check_constant("weight", weight, device)
    if weight.shape != (num_classes,):
        raise ValueError(f"expected weight of shape ({num_classes},), got {tuple(weight.shape)}")
