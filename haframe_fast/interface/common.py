"""Steps around a kernel, in plain PyTorch, for the back ends that do not fuse them."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.tensors import sum_type
from .backend import LossOptions


def mean_divisor(target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype) -> Tensor:
    """What "mean" divides by. A label out of range is left for the kernel to report."""
    if target.is_floating_point():
        return torch.full((), len(target), dtype=dtype, device=target.device)
    counted = target != ignore_index
    if weight is None:
        return counted.sum().to(dtype)
    return (weight[target.clamp(0, len(weight) - 1)] * counted).sum(dtype=dtype)


def grad_factor(divisor: Tensor) -> Tensor:
    return divisor.reciprocal().nan_to_num_(torch.nan, 0.0, 0.0)  # 0 where nothing counts


def reduce_terms(
    row_terms: Tensor, term_weights: Tensor, divisor: Tensor | None, options: LossOptions
) -> tuple[Tensor, Tensor]:
    """The loss and its two terms, from [2, rows] terms. `divisor` is None except for "mean"."""
    terms = row_terms if options.reduction == "none" else row_terms.sum(1)
    if divisor is not None:
        terms = terms / divisor
    (alpha, beta), (cross_entropy, cosine) = term_weights.unbind(), terms.unbind()
    return torch.addcmul(beta * cross_entropy, alpha, cosine).to(terms.dtype), terms


def store_grad(exact: Tensor, out: Tensor, out_scale: Tensor | None) -> None:
    """Round `exact` into `out`. With `out_scale`, each row is first brought near 2^14."""
    if out_scale is not None:
        exponent = torch.frexp(exact.abs().amax(1).nan_to_num(1.0, 1.0)).exponent
        out_scale.copy_(torch.exp2((exponent - 14).clamp(-120, 120).to(out_scale.dtype)))
        exact = exact / out_scale[:, None]
    out.copy_(exact)


def empty_grad(
    features: Tensor, options: LossOptions, out: Tensor | None = None
) -> tuple[Tensor | None, Tensor | None]:
    """Room for `grad`, which is `out` where that is given, and in float16 for `grad_scale`."""
    if not options.need_grad:
        return None, None
    scaled = features.dtype == torch.float16
    grad = torch.empty_like(features) if out is None else out
    return grad, features.new_empty(len(features), dtype=torch.float32) if scaled else None


def scale_grad(grad: Tensor, grad_scale: Tensor | None, upstream: Tensor, reuse: bool) -> Tensor:
    factor = (upstream if grad_scale is None else upstream * grad_scale).reshape(-1, 1)
    if reuse and grad.dtype == factor.dtype:
        return grad.mul_(factor)
    return (grad.to(sum_type(grad.dtype)) * factor).to(grad.dtype)
