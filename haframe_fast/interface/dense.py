"""The dense loss as two library matrix products around a back end's fused row kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.blocks import row_chunks
from .._core.tensors import no_autocast, widest_float
from ..tables.dense import DenseTables
from . import common
from .backend import LossOptions, LossResult

CHUNK_ELEMENTS = {"cpu": 2**22, "cuda": 2**26}  # of each scratch matrix


class Chunk(NamedTuple):
    """One call of a row kernel. All tensors but labels are real, and all are contiguous.

    The kernel writes `terms`. Given `grad`, it also replaces `logits` by the loss's gradient in
    them, and fills `grad` with the part that comes through |x|, both times `factor`. It writes
    zeros for an ignored row, and reports a label out of range.
    """

    logits: Tensor  # [rows, K]
    features: Tensor  # [rows, D]
    target: Tensor  # [rows] or [rows, K]
    cosine_targets: Tensor  # [rows, K], or with `by_label` [K, K]
    by_label: bool
    inv_norms: Tensor  # [K]
    weight: Tensor | None
    mix: Tensor
    factor: Tensor  # a scalar
    terms: Tensor  # [rows, 2]; the cosine term is sum(w * q) * |cos - cosine_targets|^2
    grad: Tensor | None  # [rows, D]


class Reducer:
    """What spans the batch: the gradient's `factor` before the chunks, and the loss after them."""

    def __init__(
        self, target: Tensor, weight: Tensor | None, mix: Tensor, options: LossOptions, real: torch.dtype
    ) -> None:
        self.mix, self.options = mix, options
        mean = options.reduction == "mean"
        self.divisor = common.mean_divisor(target, weight, options.ignore_index, real) if mean else None
        self.factor = (
            mix.new_ones((), dtype=real) if self.divisor is None else common.grad_factor(self.divisor)
        )

    def reduce(self, row_terms: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and its two terms, from [rows, 2] terms."""
        return common.reduce_terms(row_terms.T.contiguous(), self.mix, self.divisor, self.options)


class HostReducer:
    """A `Reducer` for "mean" and "sum" on the CPU, in Python floats.

    It saves a dozen small torch operators, which show in the time of a small batch.
    """

    def __init__(
        self, target: Tensor, weight: Tensor | None, mix: Tensor, options: LossOptions, real: torch.dtype
    ) -> None:
        self.mix = mix
        if options.reduction != "mean":
            self.divisor = 1.0
        elif weight is None and not target.is_floating_point():
            self.divisor = float(len(target) - target.tolist().count(options.ignore_index))
        else:
            self.divisor = common.mean_divisor(target, weight, options.ignore_index, real).item()
        self.factor = mix.new_full((), 1 / self.divisor if self.divisor else 0.0, dtype=real)

    def reduce(self, row_terms: Tensor) -> tuple[Tensor, Tensor]:
        terms = [total / self.divisor if self.divisor else math.nan for total in row_terms.sum(0).tolist()]
        alpha, beta = self.mix.tolist()
        return row_terms.new_tensor(beta * terms[0] + alpha * terms[1]), row_terms.new_tensor(terms)


def chunked_loss(
    row_kernel: Callable[[Chunk, LossOptions], None],
    tables: DenseTables,
    features: Tensor,
    target: Tensor,
    weight: Tensor | None,
    mix: Tensor,
    options: LossOptions,
    reducer_type: type[Reducer | HostReducer] = Reducer,
    out: Tensor | None = None,
) -> LossResult:
    vectors, count, soft = tables.vectors, len(features), target.is_floating_point()
    num_classes, real = len(vectors), vectors.dtype
    reducer = reducer_type(target, weight, mix, options, real)
    row_terms = vectors.new_empty(count, 2)
    grad, grad_scale = common.empty_grad(features, options, out)
    logits = features.new_empty(count, num_classes) if options.need_logits else None

    with no_autocast(features.device) if torch.is_autocast_enabled(features.device.type) else nullcontext():
        energy = _row_energy(tables) if soft else None
        for rows in row_chunks(count, max(vectors.shape), CHUNK_ELEMENTS[features.device.type]):
            x, chunk_target, spread = features[rows].to(real), target[rows], None
            z = x @ vectors.T
            if logits is not None:
                logits[rows] = z
            if energy is not None:
                cosines, spread = _mean_targets(tables, chunk_target, weight, energy)
            elif tables.cosine_targets is not None:
                cosines = tables.cosine_targets[rows]
            elif tables.similarity is not None:
                cosines = tables.similarity
            else:
                cosines = tables.similarity_rows(chunk_target.clamp(0, num_classes - 1))
            dx = None if grad is None else grad[rows] if grad.dtype == real else torch.empty_like(x)
            by_label = cosines is tables.similarity
            row_kernel(
                Chunk(
                    z,
                    x,
                    chunk_target,
                    cosines,
                    by_label,
                    tables.inv_norms,
                    weight,
                    mix,
                    reducer.factor,
                    row_terms[rows],
                    dx,
                ),
                options,
            )
            if spread is not None:
                row_terms[rows, 1] += spread
            if grad is not None and dx is not None:
                dx.addmm_(z, vectors)
                if grad.dtype != real:
                    common.store_grad(dx, grad[rows], None if grad_scale is None else grad_scale[rows])

    loss, terms = reducer.reduce(row_terms)
    return LossResult(loss, terms, grad, grad_scale, logits)


def _row_energy(tables: DenseTables) -> Tensor:
    """|S[k]|^2 for each class."""
    wide = widest_float(tables.vectors.device)
    if tables.similarity is not None:
        blocks = (tables.similarity[rows] for rows in row_chunks(len(tables.vectors), len(tables.vectors)))
        return torch.cat([torch.linalg.vector_norm(block, dim=1, dtype=wide) for block in blocks]).square()
    units = tables.vectors * tables.inv_norms[:, None]
    return (units @ (units.T @ units) * units).sum(1, dtype=wide)


def _mean_targets(
    tables: DenseTables, target: Tensor, weight: Tensor | None, energy: Tensor
) -> tuple[Tensor, Tensor]:
    """The mean of S[k] over a probability target, and the part of the cosine term that no feature changes."""
    weighted = target if weight is None else target * weight
    mass = weighted.sum(1, keepdim=True)
    share = weighted / torch.where(mass == 0, 1, mass)
    if tables.similarity is not None:
        mean = share @ tables.similarity
    else:
        mean = ((share * tables.inv_norms) @ tables.vectors @ tables.vectors.T).mul_(tables.inv_norms)
    spread = (
        share.to(energy.dtype) @ energy - torch.linalg.vector_norm(mean, dim=1, dtype=energy.dtype).square()
    )
    return mean, mass[:, 0] * spread.to(mass.dtype)
