"""The fused loss of the tree frame. A row of one section takes all steps in one launch.

step 0   the pass that reads;  the circuit within each section
step 1   the circuit across the sections
step 2   the rest of the circuit;  the loss's sums over the pieces
step 3   the loss;  the pieces' coefficients;  the transposed circuit within each section
step 4   that circuit across the sections
step 5   the rest of it;  the pass that writes
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from haframe_fast.interface.backend import Coefficients, LossOptions, LossResult

from . import passes
from .batch import Batch
from .launch import Block, Kernel, Pointer, Scratch, unfused_kernel
from .passes import ALIGNED, ANCESTORS, GRAD, KEEP_LOGITS, SOFT, SPREAD, Goal, Pivot, Work
from .rows import (
    LOWEST,
    WEIGHTED,
    Call,
    Rows,
    add_exps,
    as_mask,
    check_labels,
    exp,
    float16_gain,
    grad_factor,
    has,
    inverse_norm,
    labelled_rows,
    log1p,
    merge_exps,
    row_sum,
    store_terms,
)
from .sweeps import TRANSPOSE, is_aligned, own_scratch, own_section, plan_launches, run_circuit, write_logits
from .tree_layout import Layout, Tables

PIVOT_BLOCK = Block(rows=1, columns=1024, warps=8, registers=64)


class Sums(NamedTuple):
    """Sums over leaves. Those that the label names, the pivot too, have their own exponentials."""

    top: tl.tensor  # max(z)
    exps: tl.tensor  # sum(exp(z - top))
    named_top: tl.tensor
    named_exps: tl.tensor
    cosine: tl.tensor
    radial: tl.tensor  # cos . (mass * cos - S @ (weight * target))
    tau: tl.tensor
    tau_z: tl.tensor


@Kernel
def find_pivots(
    target: Pointer, weight: Pointer, pivots: Pointer, rests: Pointer, classes: tl.int32, weighted: tl.int32,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's class with the most weighted probability, and the sum of the others, with no subtraction."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    most, rest = tl.full((COLUMNS,), 0, tl.float32), tl.full((COLUMNS,), 0, tl.float32)
    pivot, start = lane * 0, 0
    while start < classes:
        label = start + lane
        share = tl.load(target + row * classes + label, label < classes, 0.0)
        share *= tl.load(weight + label, (label < classes) & as_mask(weighted != 0), 1.0)
        rest += tl.where(share > most, most, share)
        most, pivot = tl.where(share > most, share, most), tl.where(share > most, label, pivot)
        start += COLUMNS
    winner = lane == tl.min(tl.where(most == tl.max(most), lane, COLUMNS))
    tl.store(pivots + row, tl.sum(tl.where(winner, pivot, 0)))
    tl.store(rests + row, tl.sum(rest + tl.where(winner, 0.0, most)))


@triton.jit
def _goal(
    call: Call, rows: Rows, tables: Tables, pivots: tl.tensor, rests: tl.tensor, MODE: tl.constexpr
) -> tuple:
    """The `Goal`, and the weight of the label's own log-probability."""
    label = tl.load(pivots + rows.index) if SOFT & MODE else rows.label
    begin, end = tl.load(tables.spans + 2 * label), tl.load(tables.spans + 2 * label + 1)
    own, probabilities = tl.load(call.weight + label, has(call.flags, WEIGHTED), 1.0), call.target
    if SOFT & MODE:
        probabilities += rows.index * call.classes
        own, rest = own * tl.load(probabilities + label), tl.load(rests + rows.index)
        mass = own + rest
    else:
        mass, rest = tl.where(label < call.classes, own, 0.0), 0.0
    kept, spread = 1 - call.smoothing, call.smoothing / call.classes.to(tl.float32)
    pivot = tl.where(end - begin == 1, begin, -1)
    return Goal(rows, probabilities, call.weight, kept, spread, begin, end, pivot, mass, rest), own * kept


@triton.jit
def _of_sections(work: Work, index: tl.constexpr, empty: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    """What each section shared, one for each thread."""
    if WHOLE:
        values = tl.load(passes.shared_entry(work, index, 0))
    else:
        lanes = work.section.lanes
        values = tl.load(passes.shared_entry(work, index, lanes), lanes < work.section.sections, empty)
    return values


@triton.jit
def _share_sums(work: Work, pivot: Pivot, i: tl.tensor, MODE: tl.constexpr) -> None:
    """The section's `Sums`, given ``i = 1 / |x|``."""
    section, mass = work.section, work.goal.mass
    zero = tl.full((i.shape[0], section.lanes.shape[1]), 0, tl.float32)
    top, exps, named_top, named_exps = zero + LOWEST, zero, zero + LOWEST, zero
    cosine, radial, tau, tau_z = zero, zero, zero, zero
    start = section.first
    while start < section.stop:
        pieces = passes.load_pieces(work, pivot, start, section.stop, MODE)
        z = pieces.a + pieces.top
        others_z = tl.where(pieces.count > 0, z, LOWEST)
        if ANCESTORS & MODE:
            named_top, named_exps = add_exps(named_top, named_exps, others_z, pieces.exps, pieces.named)
            top, exps = add_exps(top, exps, others_z, pieces.exps, ~pieces.named)
        else:
            top, exps = add_exps(top, exps, others_z, pieces.exps, True)

        # A leaf's r = cos - S[pivot] is `residual` plus i times its offset.
        cos, offsets = i * z, i * pieces.offsets
        similarity = passes.pivot_similarity(section, pivot, pieces)
        residual = cos - similarity
        r_sum, r_offsets = (
            tl.fma(pieces.count, residual, offsets),
            tl.fma(residual, offsets, pieces.squares * i * i),
        )
        cosine = tl.fma(mass, tl.fma(residual, r_sum, r_offsets), cosine)
        radial = tl.fma(mass, tl.fma(cos, r_sum, r_offsets), radial)
        if SPREAD & MODE:
            piece_tau = passes.load_field(pieces, passes.TAU)
            tau, tau_z = (
                tau + piece_tau,
                tau_z + (piece_tau * pieces.a + passes.load_field(pieces, passes.TAU_W)),
            )
        if SOFT & MODE:
            # The shares add sum(shares * |S[k]|^2) - 2 cos . (S @ shares), which is 0 for a one-hot target.
            shares, above = passes.load_shares(work, pieces)
            own = pieces.weight * (pieces.a * shares + passes.load_field(pieces, passes.SHARE_W))
            product = i * (above * (pieces.size * pieces.a + pieces.total) + own)
            norms = section.tables.norms
            rise = tl.load(norms + pieces.index, pieces.live, 0.0) - tl.load(norms + pivot.piece)
            cosine, radial = cosine + (shares * rise - 2 * product), radial - product
        if GRAD & MODE:  # the squares are done with, and the coefficients need S[pivot] again
            tl.debug_barrier()
            tl.store(pieces.fields + passes.SQUARES * i.shape[0], similarity, pieces.live)
        start += section.lanes.shape[1]

    top, exps = merge_exps(top, exps)
    pivot_top, pivot_exps = tl.where(pivot.here, pivot.z, LOWEST), tl.where(pivot.here, 1.0, 0.0)
    if ANCESTORS & MODE:
        named_top, named_exps = merge_exps(named_top, named_exps)
        pivot_top, pivot_exps = tl.maximum(pivot_top, named_top), pivot_exps + named_exps
    residual = tl.where(pivot.here, i * pivot.z - 1, 0.0)
    cosine, radial = (
        row_sum(cosine) + mass * residual * residual,
        row_sum(radial) + mass * residual * i * pivot.z,
    )
    if SPREAD & MODE:
        tau, tau_z = row_sum(tau), row_sum(tau_z)
    else:
        tau, tau_z = tl.zeros_like(i), tl.zeros_like(i)
    sums = Sums(top, exps, pivot_top, pivot_exps, cosine, radial, tau, tau_z)
    for index in tl.static_range(len(sums)):
        tl.store(passes.shared_entry(work, passes.SUMS + index, tl.program_id(1)), sums[index])


@triton.jit
def _row_sums(work: Work, WHOLE: tl.constexpr) -> Sums:
    sums: tl.tuple = ()
    for entry in tl.static_range(passes.SUMS, passes.SUMS + 4, 2):
        sums += merge_exps(
            _of_sections(work, entry, LOWEST, WHOLE), _of_sections(work, entry + 1, 0.0, WHOLE)
        )
    for entry in tl.static_range(passes.SUMS + 4, passes.SHARED_VALUES):
        sums += (row_sum(_of_sections(work, entry, 0.0, WHOLE)),)
    return Sums(sums[0], sums[1], sums[2], sums[3], sums[4], sums[5], sums[6], sums[7])


@triton.jit
def _not_negative(value: tl.tensor) -> tl.tensor:
    return tl.where(value < 0, 0.0, value)  # unlike a maximum, it keeps a NaN


@triton.jit
def _finish_rows(
    call: Call, goal: Goal, sums: Sums, own: tl.tensor, norm: tl.tensor, factor: tl.tensor
) -> tuple:
    """The two terms of each row's loss, its `Coefficients`, and a bound on the entries of its gradient."""
    top = tl.maximum(sums.top, sums.named_top)
    others, named = sums.exps * exp(sums.top - top), sums.named_exps * exp(sums.named_top - top)
    total, log_odds = others + named, (sums.top - sums.named_top) + tl.log(sums.exps / sums.named_exps)
    cross_entropy = own * (_not_negative(log_odds) + log1p(exp(-tl.abs(log_odds))))
    cross_entropy += _not_negative(sums.tau * top - sums.tau_z + sums.tau * tl.log(total))
    cosine, i = _not_negative(sums.cosine), inverse_norm(norm)

    alpha = tl.load(call.term_weights).to(tl.float32) * factor
    beta = tl.load(call.term_weights + 1).to(tl.float32) * factor
    of_named, of_s = beta * (sums.tau * named - own * others) / (total * sums.named_exps), -2 * alpha * i
    of_z, of_x = -of_s * goal.mass * i, of_s * i * sums.radial
    zero = tl.zeros_like(i)
    coefficients = Coefficients(
        beta * (own + sums.tau) / total, top, of_named, sums.named_top, of_z, of_s, -beta, zero, zero, of_x
    )
    # No entry of W is above 1, so sum(|g|) bounds W.T g. The last term of `residuals` covers rounding.
    classes, mass = call.classes.to(tl.float32), tl.abs(goal.mass)
    residuals = tl.sqrt(classes * mass * cosine) + 1e-6 * classes * mass
    bound = 2 * tl.abs(beta) * (tl.abs(own) * others / total + tl.abs(sums.tau)) + tl.abs(of_s) * residuals
    bound += tl.abs(of_x) * tl.sqrt(norm)
    counted = goal.rows.counted
    return tl.where(counted, cross_entropy, 0.0), tl.where(counted, cosine, 0.0), coefficients, bound


@unfused_kernel
def tree_loss_kernel(
    features: Pointer, grad: Pointer, grad_scale: Pointer, logits: Pointer, terms: Pointer, losses: Pointer,
    given_factor: Pointer, target: Pointer, weight: Pointer, term_weights: Pointer, count: tl.int64,
    classes: tl.int32, labels: tl.int32, ignore_index: tl.int64, smoothing: tl.float32, flags: tl.int32,
    pivots: Pointer, rests: Pointer, scratch: Scratch, width: tl.int64,
    tables: Tables, section_size: tl.int32, pieces: tl.int32, gates: tl.int32,
    begin: tl.int32, end: tl.int32, step: tl.int32,
    MODE: tl.constexpr, WHOLE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    call = Call(target, weight, term_weights, count, classes, labels, ignore_index, smoothing, flags)
    if not SOFT & MODE:
        check_labels(call, COLUMNS // 8)
    section = own_section(tables, section_size, pieces, gates, classes, COLUMNS)
    factor = grad_factor(call, given_factor, SOFT & MODE, COLUMNS // 2)
    block, step = begin + tl.program_id(0), 0 if WHOLE else step
    while block < end:
        rows = labelled_rows(call, block, SOFT & MODE, ROWS)
        goal, own = _goal(call, rows, tables, pivots, rests, MODE)
        offset = rows.index * classes
        work = passes.own_work(
            section, goal, features + offset, own_scratch(scratch, width, block - begin, ROWS), MODE
        )
        if WHOLE or step == 0:
            passes.read_pass(work, MODE)
        if WHOLE or step <= 2:
            passes.sweep_summaries(work, step, MODE)
        if WHOLE or step // 2 == 1:
            norm = row_sum(_of_sections(work, passes.NORM, 0.0, WHOLE))
            pivot = passes.load_pivot(work, section.first, section.stop)
            if WHOLE or step == 2:
                if KEEP_LOGITS & MODE:
                    write_logits(
                        section, work.slots, work.features, logits + offset, rows.exists, ALIGNED & MODE
                    )
                _share_sums(work, pivot, inverse_norm(norm), MODE)
                tl.debug_barrier()
            if WHOLE or step == 3:
                sums = _row_sums(work, WHOLE)
                cross_entropy, cosine, given, bound = _finish_rows(call, goal, sums, own, norm, factor)
                if tl.program_id(1) == 0:
                    store_terms(call, rows, terms, losses, cross_entropy, cosine)
                if GRAD & MODE:
                    gain, at_pivot = 1.0, passes.pivot_slope(work, pivot, given)
                    if grad.dtype.element_ty == tl.float16:
                        gain = float16_gain(rows, bound, grad_scale, as_mask(tl.program_id(1) == 0))
                    slopes = passes.Slopes(at_pivot, given.of_z, given.of_s, given.of_tau, given.of_x, gain)
                    passes.store_slopes(work, slopes)
                    start = section.first
                    while start < section.stop:
                        loaded = passes.load_pieces(work, pivot, start, section.stop, MODE)
                        passes.store_coefficients(work, loaded, loaded.squares, given, at_pivot, 0.0, MODE)
                        start += section.lanes.shape[1]
        if GRAD & MODE:
            if WHOLE or step >= 3:
                run_circuit(section, work.slots, TRANSPOSE, step % 3)
            if WHOLE or step == 5:
                passes.write_pass(work, grad + offset, MODE)
        tl.debug_barrier()  # the next rows overwrite the scratch
        block += tl.num_programs(0)


def tree_loss(
    layout: Layout,
    features: Tensor,
    target: Tensor,
    weight: Tensor | None,
    term_weights: Tensor,
    options: LossOptions,
    out: Tensor | None = None,
) -> LossResult:
    count, classes = features.shape
    labels = layout.labels if options.partial_labels else classes
    batch = Batch(features, target, weight, term_weights, classes, labels, options, out)
    mode = passes.target_mode(target, weight, options) | ALIGNED.value * is_aligned(features, batch.grad)
    mode |= GRAD.value * options.need_grad | KEEP_LOGITS.value * options.need_logits
    pivots = rests = batch.terms  # unused with labels
    if batch.soft:
        pivots, rests = rests.new_empty(count, dtype=torch.int32), rests.new_empty(count)
        given = target, target if weight is None else weight
        find_pivots.launch((count, 1), PIVOT_BLOCK, *given, pivots, rests, classes, int(weight is not None))
    elif options.partial_labels:
        mode |= ANCESTORS.value
    block, whole, width = (
        passes.block_for(layout, mode, count),
        layout.sections == 1,
        passes.scratch_width(layout, mode),
    )
    steps = None if whole else range(6 if options.need_grad else 4)
    scratch, launches = plan_launches(layout, block, features, width, steps)
    arguments = *batch.arguments, pivots, rests, scratch, width, *layout.arguments
    for grid, *blocks in launches:
        tree_loss_kernel.launch(grid, block, *arguments, *blocks, mode, whole)
    return batch.result()
