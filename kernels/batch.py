"""What surrounds a fused kernel: its outputs, the reduction over rows, and backward."""

from __future__ import annotations

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from haframe_fast._core.tensors import check_label_range
from haframe_fast.interface import common
from haframe_fast.interface.backend import LossOptions, LossResult

from . import rows as row
from .launch import INTERPRETED, Block, Kernel, Pointer, resident_programs
from .rows import COUNT_DIVISOR, Call, as_mask, has, mean_divisor, store_rounded

REDUCE_BLOCK = Block(rows=1, columns=4096, warps=16)
SCALE_BLOCK = Block(rows=1, columns=2048, warps=8, registers=64)
MOST_COUNTED_ROWS = 4096  # for more, the mean's divisor is counted once and not by every program


def call_arguments(
    target: Tensor,
    weight: Tensor | None,
    term_weights: Tensor,
    classes: int,
    labels: int,
    options: LossOptions,
    unused: Tensor,
    flags: int,
) -> tuple[Any, ...]:
    """A kernel's `Call`. The float32 tensor `unused` stands in for a missing weight."""
    if INTERPRETED and not target.is_floating_point():  # it runs no device assertions
        check_label_range(target[target != options.ignore_index].cpu(), labels)
    flags |= row.WEIGHTED.value * (weight is not None) | row.NEED_GRAD.value * options.need_grad
    weight = unused if weight is None else weight
    return (
        target,
        weight,
        term_weights,
        target.shape[0],
        classes,
        labels,
        options.ignore_index,
        options.label_smoothing,
        flags,
    )


class Batch:
    """The outputs of a fused loss kernel, and the arguments with which each such kernel starts."""

    def __init__(
        self,
        features: Tensor,
        target: Tensor,
        weight: Tensor | None,
        term_weights: Tensor,
        classes: int,
        labels: int,
        options: LossOptions,
        out: Tensor | None,
    ) -> None:
        count, self.reduction, self.soft = features.shape[0], options.reduction, target.is_floating_point()
        self.terms = factor = unused = features.new_empty((2, count), dtype=torch.float32)
        self.loss = unused.new_empty((count,) if self.reduction == "none" else ())
        self.grad, self.grad_scale = common.empty_grad(features, options, out)
        self.logits = features.new_empty(count, classes) if options.need_logits else None

        flags = row.NEED_LOGITS.value * options.need_logits | row.ROW_LOSSES.value * (
            self.reduction == "none"
        )
        if self.reduction == "mean" and options.need_grad:
            if self.soft or count <= MOST_COUNTED_ROWS:
                flags |= COUNT_DIVISOR.value
            else:
                flags |= row.LOAD_FACTOR.value
                factor = common.grad_factor(
                    common.mean_divisor(target, weight, options.ignore_index, torch.float32)
                )
        self.call = call_arguments(target, weight, term_weights, classes, labels, options, unused, flags)
        self.arguments = (
            features,
            features if self.grad is None else self.grad,
            unused if self.grad_scale is None else self.grad_scale,
            features if self.logits is None else self.logits,
            self.terms,
            self.loss,
            factor,
            *self.call,
        )

    def result(self) -> LossResult:
        terms = self.terms
        if self.reduction != "none":
            terms, (*call, flags) = terms.new_empty(2), self.call
            flags |= COUNT_DIVISOR.value * (self.reduction == "mean")
            reduce_rows.launch((1, 1), REDUCE_BLOCK, self.terms, terms, self.loss, *call, flags, self.soft)
        return LossResult(self.loss, terms, self.grad, self.grad_scale, self.logits)


@Kernel
def reduce_rows(
    row_terms: Pointer, terms: Pointer, loss: Pointer,
    target: Pointer, weight: Pointer, term_weights: Pointer, count: tl.int64, classes: tl.int32,
    labels: tl.int32, ignore_index: tl.int64, smoothing: tl.float32, flags: tl.int32,
    SOFT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program adds up the rows, so the order of the sum is fixed."""
    cross_entropies = tl.full((COLUMNS,), 0, tl.float32)
    cosines = tl.full((COLUMNS,), 0, tl.float32)
    start = tl.full((), 0, tl.int64)
    while start < count:
        index = start + tl.arange(0, COLUMNS)
        cross_entropies += tl.load(row_terms + index, index < count, 0.0)
        cosines += tl.load(row_terms + count + index, index < count, 0.0)
        start += COLUMNS
    cross_entropy, cosine = tl.sum(cross_entropies), tl.sum(cosines)
    if has(flags, COUNT_DIVISOR):
        call = Call(target, weight, term_weights, count, classes, labels, ignore_index, smoothing, flags)
        divisor = mean_divisor(call, SOFT, COLUMNS)
        cross_entropy, cosine = tl.div_rn(cross_entropy, divisor), tl.div_rn(cosine, divisor)
    tl.store(terms, cross_entropy)
    tl.store(terms + 1, cosine)
    tl.store(
        loss,
        tl.load(term_weights + 1).to(tl.float32) * cross_entropy
        + tl.load(term_weights).to(tl.float32) * cosine,
    )


@Kernel
def scale_rows(
    grad: Pointer, out: Pointer, grad_scale: Pointer, upstream: Pointer, elements: tl.int64, width: tl.int32,
    scaled: tl.int32, by_row: tl.int32, in_place: tl.int32, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Takes the batch as one run of elements, so short rows fill a block too."""
    start = tl.program_id(0).to(tl.int64) * COLUMNS
    # The usual `loss.backward()` has nothing to do, but only the device knows that the factor is 1.
    if (scaled != 0) | (by_row != 0) | (in_place == 0) | (tl.load(upstream) != 1):
        while start < elements:
            offset = tl.arange(0, COLUMNS)
            valid = offset < tl.minimum(elements - start, COLUMNS).to(tl.int32)
            index = start // width + ((start % width).to(tl.int32) + offset) // width
            factor = tl.load(upstream + index * by_row, valid, 0.0)
            factor *= tl.load(grad_scale + index, valid & as_mask(scaled != 0), 1.0)
            values = tl.load(grad + start + offset, valid, 0.0).to(tl.float32)
            store_rounded(out + start + offset, values * factor, valid)
            start += tl.num_programs(0).to(tl.int64) * COLUMNS


def scale_grad(grad: Tensor, grad_scale: Tensor | None, upstream: Tensor, reuse: bool) -> Tensor:
    out = grad if reuse else torch.empty_like(grad)
    block = SCALE_BLOCK._replace(columns=2**15) if INTERPRETED and grad.numel() > 2**15 else SCALE_BLOCK
    programs = min(-(-grad.numel() // block.columns), resident_programs(grad.device, block))
    scale = upstream if grad_scale is None else grad_scale
    flags = int(grad_scale is not None), upstream.dim(), int(reuse)
    scale_rows.launch((programs, 1), block, grad, out, scale, upstream, grad.numel(), grad.shape[1], *flags)
    return out
