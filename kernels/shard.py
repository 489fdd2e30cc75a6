"""A shard's two calls, through the passes and steps of tree_loss.py. Each step is a launch."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from haframe_fast.interface import backend
from haframe_fast.interface.backend import Coefficients, LossOptions, Summary

from . import passes
from .launch import Pointer, Scratch, unfused_kernel
from .passes import ALIGNED, ANCESTORS, GRAD, SOFT, SPREAD, Goal, Pivot, Work
from .rows import LOWEST, Rows, add_exps, as_mask, block_rows, merge_exps, row_sum
from .sweeps import TRANSPOSE, is_aligned, own_scratch, own_section, plan_launches, run_circuit
from .tree_layout import Layout, Parts, Tables

IGNORED, CLASS = tl.constexpr(backend.IGNORED), tl.constexpr(backend.CLASS)
SUMMARY_FIELDS, COEFFICIENT_FIELDS = (
    tl.constexpr(len(Summary._fields)),
    tl.constexpr(len(Coefficients._fields)),
)


@triton.jit
def _goal(
    rows: Rows, target: tl.tensor, weight: tl.tensor, weighted: tl.tensor, classes: tl.tensor,
    kept: tl.tensor, spread: tl.tensor, MODE: tl.constexpr,
) -> Goal:  # fmt: skip
    """A probability target has no pivot here, since the top takes plain sums."""
    if SOFT & MODE:
        none = tl.full(rows.index.shape, -1, tl.int32)
        goal = Goal(rows, target + rows.index * classes, weight, kept, spread, none, none, none, 0.0, 0.0)
    else:
        label = target + 3 * rows.index
        kind, begin, end = tl.load(label), tl.load(label + 1).to(tl.int32), tl.load(label + 2).to(tl.int32)
        pivot = tl.where(end - begin == 1, begin, -1)
        is_class = (kind == CLASS) & (pivot >= 0)
        mass = tl.where(is_class, tl.load(weight + pivot, is_class & as_mask(weighted != 0), 1.0), 0.0)
        rows = Rows(rows.index, rows.exists, kind != IGNORED, rows.label)
        goal = Goal(rows, target, weight, kept, spread, begin, end, pivot, mass, 0.0)
    return goal


@triton.jit
def _log_sum(top: tl.tensor, exps: tl.tensor) -> tl.tensor:
    top, exps = merge_exps(top, exps)
    return top.to(tl.float64) + tl.log(exps).to(tl.float64)


@triton.jit
def _summarize(work: Work, parts: Parts, part: tl.tensor, MODE: tl.constexpr) -> Summary:
    """Sums of squares are exact sums, in float64, of each piece's rounded top and offsets."""
    start, stop = tl.load(parts.starts + part), tl.load(parts.starts + part + 1)
    pivot, mass = passes.load_pivot(work, start, stop), tl.cast(work.goal.mass, tl.float64)
    zero = tl.full((pivot.z.shape[0], work.section.lanes.shape[1]), 0, tl.float32)
    top, exps, named_top, named_exps = zero + LOWEST, zero, zero + LOWEST, zero
    wide = zero.to(tl.float64)
    upward, norm, z, zz, s, ss, zs, shares, tau, tau_z = (
        wide,
        wide,
        wide,
        wide,
        wide,
        wide,
        wide,
        wide,
        wide,
        wide,
    )
    while start < stop:
        pieces = passes.load_pieces(work, pivot, start, stop, MODE)
        peak = tl.where(pieces.count > 0, pieces.a + pieces.top, LOWEST)
        named_top, named_exps = add_exps(named_top, named_exps, peak, pieces.exps, pieces.named)
        top, exps = add_exps(top, exps, peak, pieces.exps, ~pieces.named)
        upward += tl.load(parts.upward + pieces.index, pieces.live, 0.0) * pieces.total

        # The pivot is a leaf like the others, but for its own c in s.
        count, offsets = pieces.count.to(tl.float64), pieces.offsets.to(tl.float64)
        pivot_z, pivot_w = (
            tl.where(pieces.has_pivot, pivot.z, 0.0).to(tl.float64),
            tl.where(pieces.has_pivot, pivot.w, 0.0),
        )
        centre, weight = (pieces.a + pieces.top).to(tl.float64), pieces.weight.to(tl.float64)
        norm += (pieces.top * (count * pieces.top + 2 * offsets) + pieces.squares + pivot_w * pivot_w) * (
            1 / weight
        )
        piece_z = count * centre + offsets + pivot_z
        z, zz = (
            z + piece_z,
            zz + (centre * (count * centre + 2 * offsets) + pieces.squares + pivot_z * pivot_z),
        )
        if SOFT & MODE:
            share, above = passes.load_shares(work, pieces)
            share_z = pieces.a * share + passes.load_field(pieces, passes.SHARE_W)
            share_squares, above = passes.load_field(pieces, passes.SHARE_SQUARES), above.to(tl.float64)
        else:
            share = tl.where(pieces.has_pivot, mass, 0.0)
            above = mass * passes.pivot_similarity(work.section, pivot, pieces)
            share_z, share_squares = share * pivot_z, share * share
        shares, s = shares + share, s + (pieces.size * above + weight * share)
        ss += above * (pieces.size * above + 2 * weight * share) + weight * weight * share_squares
        zs += above * piece_z + weight * share_z
        if SPREAD & MODE:
            piece_tau = passes.load_field(pieces, passes.TAU).to(tl.float64)
            tau, tau_z = (
                tau + piece_tau,
                tau_z + (piece_tau * pieces.a + passes.load_field(pieces, passes.TAU_W)),
            )
        start += work.section.lanes.shape[1]
    log_named = tl.where(pivot.here, pivot.z.to(tl.float64), _log_sum(named_top, named_exps))
    return Summary(
        row_sum(upward), row_sum(norm), _log_sum(top, exps), log_named, row_sum(z), row_sum(zz),
        row_sum(s), row_sum(ss), row_sum(zs), row_sum(shares), row_sum(tau), row_sum(tau_z),
    )  # fmt: skip


@triton.jit
def _coefficients(rows: tl.tensor, part: tl.tensor) -> Coefficients:
    c: tl.tuple = ()
    for field in tl.static_range(COEFFICIENT_FIELDS):
        c += (tl.load(rows + part * COEFFICIENT_FIELDS + field),)
    return Coefficients(c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7], c[8], c[9])


@triton.jit
def _hand_down(work: Work, parts: Parts, pivot: Pivot, coefficients: tl.tensor, MODE: tl.constexpr) -> None:
    """From the parts' coefficients to the pieces'."""
    section, given = work.section, _coefficients(coefficients, tl.load(parts.part + pivot.piece))
    at_pivot = passes.pivot_slope(work, pivot, given)
    passes.store_slopes(work, passes.Slopes(at_pivot, given.of_z, given.of_s, given.of_tau, given.of_x, 1.0))
    start = section.first
    while start < section.stop:
        pieces = passes.load_pieces(work, pivot, start, section.stop, MODE)
        own = _coefficients(coefficients, tl.load(parts.part + pieces.index, pieces.live, 0))
        downward = own.downward * tl.load(parts.upward + pieces.index, pieces.live, 0.0)
        similarity = passes.pivot_similarity(section, pivot, pieces)
        passes.store_coefficients(work, pieces, similarity, own, at_pivot, downward, MODE)
        start += section.lanes.shape[1]


@unfused_kernel
def shard_kernel(
    features: Pointer, grad: Pointer, by_part: Pointer, target: Pointer, weight: Pointer, weighted: tl.int32,
    count: tl.int64, classes: tl.int32, kept: tl.float32, spread: tl.float32,
    parts: Parts, part_count: tl.int32, scratch: Scratch, width: tl.int64,
    tables: Tables, section_size: tl.int32, pieces: tl.int32, gates: tl.int32,
    begin: tl.int32, end: tl.int32, step: tl.int32,
    MODE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """With `GRAD` it reads coefficients from `by_part`. Without, step 3 writes the summaries there."""
    section, block = (
        own_section(tables, section_size, pieces, gates, classes, COLUMNS),
        begin + tl.program_id(0),
    )
    if block < end:
        rows = block_rows(block, count, ROWS)
        goal, offset = (
            _goal(rows, target, weight, weighted, classes, kept, spread, MODE),
            rows.index * classes,
        )
        work = passes.own_work(
            section, goal, features + offset, own_scratch(scratch, width, block - begin, ROWS), MODE
        )
        if step == 0:
            passes.read_pass(work, MODE)
        if step <= 2:
            passes.sweep_summaries(work, step, MODE)
        elif GRAD & MODE:
            if step == 3:
                pivot = passes.load_pivot(work, section.first, section.stop)
                _hand_down(work, parts, pivot, by_part + rows.index * part_count * COEFFICIENT_FIELDS, MODE)
            run_circuit(section, work.slots, TRANSPOSE, step - 3)
            if step == 5:
                passes.write_pass(work, grad + offset, MODE)
        else:
            part = tl.program_id(1)
            while part < part_count:
                summary = _summarize(work, parts, part, MODE)
                out = by_part + (rows.index * part_count + part) * SUMMARY_FIELDS
                for field in tl.static_range(SUMMARY_FIELDS):
                    tl.store(out + field, summary[field], rows.exists)
                part += tl.num_programs(1)


def run_shard(
    layout: Layout,
    features: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    coefficients: Tensor | None = None,
) -> Tensor:
    """The summaries, or from `coefficients` the gradient."""
    assert layout.parts is not None
    count, parts, smoothing = features.shape[0], len(layout.parts.starts) - 1, options.label_smoothing
    if coefficients is None:
        grad, by_part = None, features.new_empty((count, parts, SUMMARY_FIELDS.value), dtype=torch.float64)
    else:
        grad, by_part = torch.empty_like(features), coefficients
    mode = passes.target_mode(target, weight, options) | ANCESTORS.value | GRAD.value * (grad is not None)
    mode |= ALIGNED.value * is_aligned(features, grad)
    # One section leaves steps 1, 2 and 4 nothing to do.
    steps = [step for step in range(4 if grad is None else 6) if layout.sections > 1 or step in (0, 3, 5)]
    block, width = passes.block_for(layout, mode, count), passes.scratch_width(layout, mode)
    scratch, launches = plan_launches(layout, block, features, width, steps)
    tensors = (
        features,
        features if grad is None else grad,
        by_part,
        target,
        scratch if weight is None else weight,
    )
    sizes = int(weight is not None), *features.shape, 1.0 - smoothing, smoothing / layout.total_classes
    for grid, *blocks in launches:
        shard_kernel.launch(
            grid,
            block,
            *tensors,
            *sizes,
            layout.parts,
            parts,
            scratch,
            width,
            *layout.arguments,
            *blocks,
            mode,
        )
    return by_part if grad is None else grad
