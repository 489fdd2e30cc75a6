"""The fused loss of the tree frame.

A program passes over its part of a row four times. Only the first pass reads device memory; the
others find the row in the cache, and computing the logits again is cheaper than keeping them.

    step 0   pass: |x|, and the inputs of the circuit for W;  the circuit within each part
    step 1   the circuit across the parts
    step 2   the rest of the circuit;  pass: the logits, the softmax's sums and the cosine term
    step 3   the loss;  pass: its gradient in the logits, as inputs of the circuit for W.T;  that circuit
    step 4   the circuit across the parts
    step 5   the rest of the circuit;  pass: the gradient in the features
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor, float16

from haframe_fast.interface.backend import LossOptions, LossResult

from . import tree_layout
from .batch import Batch
from .launch import Pointer, kernel, launch
from .rows import (
    LOWEST,
    NEED_GRAD,
    NEED_LOGITS,
    Call,
    Rows,
    Slopes,
    Sums,
    Totals,
    add_tile,
    as_mask,
    finish_rows,
    float16_gain,
    fold,
    grad_factor,
    has,
    inverse_norm,
    label_totals,
    labelled_rows,
    logit_grad,
    merge_lanes,
    no_sums,
    row_sum,
    store_rounded,
    store_terms,
    target_tile,
    weighted_target,
    zero_lanes,
)
from .sweeps import Part, own_part, own_scratch, positions, run_circuit, signed, store_inputs, transposed
from .tree_layout import Layout, Tables
from .tree_product import plan_launches

LOGITS = tl.constexpr(tree_layout.LOGITS)
TRANSPOSE = tl.constexpr(tree_layout.TRANSPOSE)
SIMILARITY = tl.constexpr(tree_layout.SIMILARITY)

# Where parts leave their sums for each other: the `Totals`, the `Sums`, and the gradient's size.
TOTALS, SUMS, GRAD_SIZE, SHARED_VALUES = tl.constexpr(0), tl.constexpr(4), tl.constexpr(12), tl.constexpr(13)


class Work(NamedTuple):
    """A block of rows, and pointers to the start of each row's features and scratch."""

    call: Call
    part: Part
    rows: Rows
    features: tl.tensor
    shared: tl.tensor  # [SHARED_VALUES, parts]
    above: tl.tensor  # by piece: a[parent], so that z = above + coefficient * x
    targets: tl.tensor  # by piece: S[label], or S times w * q, without the leaf's own share
    slots: tl.tensor
    target_slots: tl.tensor  # only for a probability target


@triton.jit
def _share(work: Work, index: tl.constexpr, value: tl.tensor) -> None:
    tl.store(work.shared + index * work.part.parts + tl.program_id(1), value)


@triton.jit
def _shared(work: Work, index: tl.constexpr, empty: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """What the parts shared, one in each lane."""
    lane = tl.arange(0, COLUMNS // 4)
    return tl.load(work.shared + index * work.part.parts + lane, lane < work.part.parts, empty)


@triton.jit
def _first_pass(work: Work, SOFT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Totals:
    part, zero = work.part, zero_lanes(ROWS, COLUMNS)
    squares, mass, size, energy = zero, zero, zero, zero
    start = part.begin
    while start < part.end:
        position, valid = positions(part, start, COLUMNS)
        x = tl.load(work.features + position, valid, 0.0).to(tl.float32)
        squares += fold(x * x)
        store_inputs(part, work.slots, position, signed(part, position, x))
        if SOFT:
            share = weighted_target(work.call, work.rows, tl.load(part.tables.label + position), valid)[1]
            mass += fold(share)
            size += fold(tl.abs(share))
            energy += fold(share * tl.load(part.tables.energy + position))
            store_inputs(part, work.target_slots, position, share)
        start += COLUMNS
    return Totals(squares, mass, size, energy)


@triton.jit
def _keep_by_piece(work: Work, pieces: tl.tensor, SOFT: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """Fill `above` and `targets`, which frees the slots for the gradient's circuit."""
    part, tables = work.part, work.part.tables
    start, stop = tl.load(tables.piece + part.begin) >> 1, (tl.load(tables.piece + part.end - 1) >> 1) + 1
    home = tl.load(tables.piece + tl.load(tables.position + work.rows.label)) >> 1
    while start < stop:
        piece = start + tl.arange(0, COLUMNS)
        live = piece < stop
        slot = tl.load(tables.piece_output + piece, live, 0)
        tl.store(work.above + piece, tl.load(work.slots + slot, live), live)
        if SOFT:
            target = tl.load(work.target_slots + slot, live)
        else:
            # The bit length is a float's exponent. Clearing the second bit keeps it from rounding up.
            apart = piece ^ home
            exponent = (apart & ~(apart >> 1)).to(tl.float32).to(tl.int32, bitcast=True) >> 23
            levels = tables.levels + tl.maximum(exponent - 126, 0).to(tl.int64) * pieces
            target = tl.minimum(tl.load(levels + piece, live), tl.load(levels + home, live))
        tl.store(work.targets + piece, target, live)
        start += COLUMNS
    tl.debug_barrier()


@triton.jit
def _tile(work: Work, totals: Totals, position: tl.tensor, valid: tl.tensor, SOFT: tl.constexpr) -> tuple:
    """The features, logits, cosine targets, tau and pivot's place at these positions."""
    tables = work.part.tables
    coefficient, label = tl.load(tables.coefficient + position), tl.load(tables.label + position)
    piece = tl.load(tables.piece + position) >> 1
    x = tl.load(work.features + position, valid, 0.0).to(tl.float32)
    share, tau, pivot = target_tile(work.call, work.rows, totals, label, valid, SOFT)
    target = tl.load(work.targets + piece)
    if SOFT:
        target = (target + coefficient * coefficient * share) * tl.where(
            totals.mass == 0, 0.0, 1 / totals.mass
        )
    else:
        target = tl.where(label == work.rows.label, 1.0, target)
    return x, tl.load(work.above + piece) + coefficient * x, target, tau, pivot


@triton.jit
def _loss_pass(
    work: Work,
    totals: Totals,
    logits: tl.tensor,
    SOFT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> Sums:
    part, inv_norm, sums = work.part, inverse_norm(totals), no_sums(ROWS, COLUMNS)
    start = part.begin
    while start < part.end:
        position, valid = positions(part, start, COLUMNS)
        _x, z, target, tau, pivot = _tile(work, totals, position, valid, SOFT)
        if has(work.call.flags, NEED_LOGITS):
            store_rounded(logits + tl.load(part.tables.label + position), z, valid & work.rows.exists)
        cos = z * inv_norm
        residual = cos - target
        # Over a distribution of k, |cos - S[k]|^2 has the mean cos . (cos - 2 target) + energy.
        squares = cos * (residual - target) if SOFT else residual * residual
        sums = add_tile(sums, z, tau, pivot, valid, squares, residual * cos)
        start += COLUMNS
    return sums


@triton.jit
def _logit_grad_pass(
    work: Work, totals: Totals, slopes: Slopes, SOFT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    part, inv_norm, size = work.part, inverse_norm(totals), zero_lanes(ROWS, COLUMNS)
    start = part.begin
    while start < part.end:
        position, valid = positions(part, start, COLUMNS)
        _x, z, target, tau, pivot = _tile(work, totals, position, valid, SOFT)
        g = logit_grad(slopes, z, tau, pivot, valid, z * inv_norm - target)
        size += fold(tl.abs(g))
        store_inputs(part, work.slots, position, g)
        start += COLUMNS
    return size


@triton.jit
def _grad_pass(
    work: Work,
    totals: Totals,
    slopes: Slopes,
    grad: tl.tensor,
    gain: tl.tensor,
    SOFT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    part, rows, inv_norm = work.part, work.rows, inverse_norm(totals)
    start = part.begin
    while start < part.end:
        position, valid = positions(part, start, COLUMNS)
        x, z, target, tau, pivot = _tile(work, totals, position, valid, SOFT)
        g = logit_grad(slopes, z, tau, pivot, valid, z * inv_norm - target)
        dx = transposed(part, work.slots, position, g) - slopes.radial * x
        store_rounded(grad + position, tl.where(rows.counted, dx * gain, 0.0), valid & rows.exists)
        start += COLUMNS


@triton.jit
def _totals(
    work: Work, first: tl.tensor, SOFT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> Totals:
    """Step 0's pass, or in a later launch what it found."""
    if first == 0:
        lanes = _first_pass(work, SOFT, ROWS, COLUMNS)
    else:
        lanes = Totals(
            _shared(work, TOTALS, 0.0, COLUMNS),
            _shared(work, TOTALS + 1, 0.0, COLUMNS),
            _shared(work, TOTALS + 2, 0.0, COLUMNS),
            _shared(work, TOTALS + 3, 0.0, COLUMNS),
        )
    if SOFT:
        totals = Totals(
            row_sum(lanes.squares), row_sum(lanes.mass), row_sum(lanes.size), row_sum(lanes.energy)
        )
    else:
        totals = label_totals(work.call, work.rows, row_sum(lanes.squares))
    if (first == 0) & (work.part.parts > 1):
        for index in tl.static_range(len(totals)):
            _share(work, TOTALS + index, totals[index])
    return totals


@triton.jit
def _shared_sums(work: Work, COLUMNS: tl.constexpr) -> Sums:
    return Sums(
        _shared(work, SUMS, LOWEST, COLUMNS),
        _shared(work, SUMS + 1, 0.0, COLUMNS),
        _shared(work, SUMS + 2, 0.0, COLUMNS),
        _shared(work, SUMS + 3, 0.0, COLUMNS),
        _shared(work, SUMS + 4, 0.0, COLUMNS),
        _shared(work, SUMS + 5, 0.0, COLUMNS),
        _shared(work, SUMS + 6, 0.0, COLUMNS),
        _shared(work, SUMS + 7, 0.0, COLUMNS),
    )


@kernel
def tree_loss_kernel(
    features: Pointer, grad: Pointer, grad_scale: Pointer, logits: Pointer, terms: Pointer, losses: Pointer,
    given_factor: Pointer, target: Pointer, weight: Pointer, mix: Pointer, count: tl.int64, classes: tl.int32,
    ignore_index: tl.int64, smoothing: tl.float32, flags: tl.int32,
    scratch: Pointer, scratch_width: tl.int64, tables: Tables,
    part_size: tl.int32, pieces: tl.int32, slot_count: tl.int32, term_count: tl.int32,
    begin: tl.int32, end: tl.int32, first: tl.int32, last: tl.int32,
    SOFT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    call = Call(target, weight, mix, count, classes, ignore_index, smoothing, flags)
    part = own_part(tables, classes, part_size, term_count)
    factor = grad_factor(call, given_factor, SOFT, 4 * COLUMNS)
    block = begin + tl.program_id(0)
    while block < end:
        rows = labelled_rows(call, block, SOFT, ROWS)
        offset, shared = rows.index * classes, own_scratch(scratch, scratch_width, block - begin, ROWS)
        above = shared + SHARED_VALUES * part.parts
        slots = above + 2 * pieces
        work = Work(
            call, part, rows, features + offset, shared, above, above + pieces, slots, slots + slot_count
        )
        totals = _totals(work, first, SOFT, ROWS, COLUMNS)
        if first <= 2:
            run_circuit(part, slots, LOGITS, first, COLUMNS)
            if SOFT:
                run_circuit(part, work.target_slots, SIMILARITY, first, COLUMNS)
        if last >= 2:
            if first <= 2:
                _keep_by_piece(work, pieces, SOFT, COLUMNS)
                lanes = _loss_pass(work, totals, logits + offset, SOFT, ROWS, COLUMNS)
            else:
                lanes = _shared_sums(work, COLUMNS)
            sums = merge_lanes(lanes)
            if last == 2:
                for index in tl.static_range(len(sums)):
                    _share(work, SUMS + index, sums[index])
            else:
                cross_entropy, cosine, slopes = finish_rows(call, rows, totals, sums, factor)
                if (first <= 3) & (tl.program_id(1) == 0):
                    store_terms(call, rows, terms, losses, cross_entropy, cosine)
                if has(flags, NEED_GRAD):
                    _gradient(
                        work, totals, slopes, grad + offset, grad_scale, first, last, SOFT, ROWS, COLUMNS
                    )
        tl.debug_barrier()  # the next rows overwrite the scratch
        block += tl.num_programs(0)


@triton.jit
def _gradient(
    work: Work, totals: Totals, slopes: Slopes, grad: tl.tensor, grad_scale: tl.tensor,
    first: tl.tensor, last: tl.tensor, SOFT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Steps 3 to 5."""
    lanes = zero_lanes(ROWS, COLUMNS)
    if first <= 3:
        lanes = _logit_grad_pass(work, totals, slopes, SOFT, ROWS, COLUMNS)
    gain = tl.full(totals.mass.shape, 1, tl.float32)
    if grad.dtype.element_ty == tl.float16:
        if first > 3:
            lanes = _shared(work, GRAD_SIZE, 0.0, COLUMNS)
        size = row_sum(lanes)
        if last == 3:
            _share(work, GRAD_SIZE, size)
        # No entry of W is above 1, so this bounds the row without another pass over it.
        bound = size + tl.abs(slopes.radial) * tl.sqrt(totals.squares)
        gain = float16_gain(work.rows, bound, grad_scale, as_mask((last == 5) & (tl.program_id(1) == 0)))
    run_circuit(work.part, work.slots, TRANSPOSE, tl.maximum(first - 3, 0), COLUMNS)
    if last == 5:
        _grad_pass(work, totals, slopes, grad, gain, SOFT, COLUMNS)


def tree_loss(
    layout: Layout,
    features: Tensor,
    target: Tensor,
    weight: Tensor | None,
    mix: Tensor,
    options: LossOptions,
    out: Tensor | None = None,
) -> LossResult:
    batch = Batch(features, target, weight, mix, layout.classes, options, out)
    block = layout.block.for_batch(len(features))
    if batch.soft and features.dtype == float16:  # in 128 registers, Triton 3.6 spills it on sm_80
        block = block._replace(registers=168)
    width = SHARED_VALUES.value * layout.parts + 2 * layout.pieces + (1 + batch.soft) * layout.slots
    scratch, launches = plan_launches(layout, block, features, 6 if options.need_grad else 4, width)
    arguments = *batch.arguments, scratch, width, layout.tables, *layout.sizes
    for grid, *steps in launches:
        launch(tree_loss_kernel, grid, block, *arguments, *steps, SOFT=batch.soft)
    return batch.result()
