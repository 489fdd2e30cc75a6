"""What surrounds a fused kernel: its records, the pivots, the reduction over rows, and backward."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from haframe_fast._core.tensors import check_label_range
from haframe_fast.interface import backend, common
from haframe_fast.interface.backend import LossResult

from .launch import INTERPRETED, Block, Kernel, Pointer, Untyped, resident_programs
from .rows import (
    DIVISOR_COUNTED,
    DIVISOR_GIVEN,
    DIVISOR_ONE,
    TYPE_CODES,
    Call,
    Outputs,
    as_mask,
    class_weight,
    load_untyped,
    mean_divisor,
    store_untyped,
    term_weights,
)

PIVOT_BLOCK = Block(rows=1, columns=1024, warps=8, registers=64)
REDUCE_BLOCK = Block(rows=1, columns=4096, warps=16)
SCALE_BLOCK = Block(rows=1, columns=1024, warps=8, registers=64)
MOST_COUNTED_ROWS = 4096  # for more, the mean's divisor is counted once and not by every program


def make_call(
    given: backend.Call, classes: int, num_labels: int, divisor: Tensor, source: tl.constexpr
) -> Call:
    _, target, weight, term_weights, options = given
    soft, (kept, floor) = target.is_floating_point(), options.target_shares(classes)
    if INTERPRETED and not soft:  # it runs no device assertions
        check_label_range(target[target != options.ignore_index].cpu(), num_labels)
    rows, missing = target.shape[0], divisor  # any float32 tensor stands in for a missing one
    call = Call(
        labels=target.new_empty(rows, dtype=torch.int64) if soft else target,
        probabilities=target if soft else missing,
        rests=target.new_empty(rows) if soft else missing,
        weight=missing if weight is None else weight,
        term_weights=term_weights,
        divisor=divisor,
        rows=rows,
        classes=classes,
        num_labels=num_labels,
        ignore_index=-1 if soft else options.ignore_index,
        kept=float(kept),
        floor=float(floor),
        soft=int(soft),
        weighted=int(weight is not None),
        need_grad=int(options.need_grad),
        divisor_source=source.value,
    )
    if soft:
        find_pivots.launch((rows, 1), PIVOT_BLOCK, call.labels, call)
    return call


class Batch:
    """The `Call` and the `Outputs` of a kernel that takes a whole batch, and the result made of them."""

    def __init__(
        self, features: Tensor, given: backend.Call, classes: int, num_labels: int, out: Tensor | None
    ) -> None:
        options = given.options
        count, by_row = features.shape[0], options.reduction == "none"
        self.mean = options.reduction == "mean"
        self.grad, self.grad_scale = common.empty_grad(features, options, out)
        terms = features.new_empty((count, 2), dtype=torch.float32)
        self.outputs = Outputs(
            grad=features if self.grad is None else self.grad,
            grad_scale=terms if self.grad_scale is None else self.grad_scale,
            terms=terms,
            losses=terms.new_empty((count,) if by_row else ()),
            by_row=int(by_row),
        )
        if not (self.mean and options.need_grad):
            divisor, source = terms, DIVISOR_ONE
        elif count <= MOST_COUNTED_ROWS or given.target.is_floating_point():
            divisor, source = terms, DIVISOR_COUNTED
        else:
            divisor, source = common.divisor_of(given, torch.float32), DIVISOR_GIVEN
        self.call = make_call(given, classes, num_labels, divisor, source)

    def result(self, logits: Tensor | None) -> LossResult:
        row_terms, loss = self.outputs.terms, self.outputs.losses
        terms = row_terms.T if self.outputs.by_row else row_terms.new_empty(2)
        if not self.outputs.by_row:
            reduce_rows.launch((1, 1), REDUCE_BLOCK, row_terms, terms, loss, self.call, int(self.mean))
        return LossResult(loss, terms, self.grad, self.grad_scale, logits)


@Kernel
def find_pivots(labels: Pointer, call: Call, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """Fill in a probability target's labels and rests, which all tiles of a row need before they start."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    probabilities = call.probabilities + row * call.classes
    most, rest = tl.full((COLUMNS,), 0, tl.float32), tl.full((COLUMNS,), 0, tl.float32)
    pivot, start = tl.full((COLUMNS,), 0, tl.int32), 0
    while start < call.classes:
        label = start + lane
        valid = label < call.classes
        mass = tl.load(probabilities + label, valid, 0.0) * class_weight(call, label, valid)
        greater = tl.abs(mass) > tl.abs(most)
        rest += tl.where(greater, most, mass)
        most, pivot = tl.where(greater, mass, most), tl.where(greater, label, pivot)
        start += COLUMNS
    winner = lane == tl.min(tl.where(tl.abs(most) == tl.max(tl.abs(most)), lane, COLUMNS))
    tl.store(labels + row, tl.sum(tl.where(winner, pivot, 0)))
    tl.store(call.rests + row, tl.sum(rest + tl.where(winner, 0.0, most)))


@Kernel
def reduce_rows(
    row_terms: Pointer, terms: Pointer, loss: Pointer, call: Call, mean: tl.int32,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program adds up the rows, so the order of the sum is fixed."""
    cross_entropies = tl.full((COLUMNS,), 0, tl.float32)
    cosines = tl.full((COLUMNS,), 0, tl.float32)
    start = tl.full((), 0, tl.int64)
    while start < call.rows:
        index = start + tl.arange(0, COLUMNS)
        cross_entropies += tl.load(row_terms + 2 * index, index < call.rows, 0.0)
        cosines += tl.load(row_terms + 2 * index + 1, index < call.rows, 0.0)
        start += COLUMNS
    cross_entropy, cosine = tl.sum(cross_entropies), tl.sum(cosines)
    if mean != 0:
        divisor = mean_divisor(call, COLUMNS)
        cross_entropy, cosine = tl.div_rn(cross_entropy, divisor), tl.div_rn(cosine, divisor)
    alpha, beta = term_weights(call, 1.0)
    tl.store(terms, cross_entropy)
    tl.store(terms + 1, cosine)
    tl.store(loss, beta * cross_entropy + alpha * cosine)


@Kernel
def scale_rows(
    grad: Untyped, out: Untyped, type_code: tl.int32, elements: tl.int64, width: tl.int32,
    grad_scale: Pointer, scaled: tl.int32, upstream: Pointer, by_row: tl.int32, in_place: tl.int32,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Takes the batch as one run of elements, so short rows fill a block too."""
    start = tl.program_id(0).to(tl.int64) * COLUMNS
    # The usual `loss.backward()` has nothing to do, but only the device knows that the factor is 1.
    if (scaled != 0) | (by_row != 0) | (in_place == 0) | (tl.load(upstream) != 1):
        while start < elements:
            offset = tl.arange(0, COLUMNS)
            valid = offset < tl.minimum(elements - start, COLUMNS).to(tl.int32)
            row = start // width + ((start % width).to(tl.int32) + offset) // width
            factor = tl.load(upstream + row * by_row, valid, 0.0)
            factor *= tl.load(grad_scale + row, valid & as_mask(scaled != 0), 1.0)
            values = load_untyped(grad, type_code, start + offset, valid)
            store_untyped(out, type_code, start + offset, values * factor, valid)
            start += tl.num_programs(0).to(tl.int64) * COLUMNS


def scale_grad(grad: Tensor, grad_scale: Tensor | None, upstream: Tensor, reuse: bool) -> Tensor:
    out = grad if reuse else torch.empty_like(grad)
    block = SCALE_BLOCK._replace(columns=2**15) if INTERPRETED and grad.numel() > 2**15 else SCALE_BLOCK
    programs = min(triton.cdiv(grad.numel(), block.columns), resident_programs(grad.device, block))
    values = grad, out, TYPE_CODES[grad.dtype], grad.numel(), grad.shape[1]
    scale = (upstream, 0) if grad_scale is None else (grad_scale, 1)
    scale_rows.launch((programs, 1), block, *values, *scale, upstream, upstream.dim(), int(reuse))
    return out
