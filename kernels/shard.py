"""A shard's two calls, through the passes and steps of tree_loss.py. The top of the tree is elsewhere."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from haframe_fast.interface import backend
from haframe_fast.interface.backend import Coefficients, Summary

from . import passes
from .launch import Int64, Pointer, Untyped, unfused_kernel
from .passes import HAND_DOWN, READ, SUM, WRITE, Exps, Pieces, Pivot, Slopes, Target, Work
from .rows import LOWEST, Goal, Rows, as_mask, load_fields, merge_exps, pack_rows, row_sum, typed
from .shard_top import COEFFICIENT_FIELDS, SUMMARY_FIELDS
from .steps import Launch, is_aligned, own_scratch, plan_launches, takes
from .sweeps import TRANSPOSE, own_tile, run_circuit
from .tree_layout import Layout, Parts, Tables

IGNORED, CLASS = tl.constexpr(backend.IGNORED), tl.constexpr(backend.CLASS)


class ShardCall(NamedTuple):
    target: Untyped  # int64 [rows, 3], or float32 probabilities
    weight: Pointer
    by_part: Pointer  # float64: with `GRADIENT` the coefficients, and else room for the summaries
    rows: Int64


@triton.jit
def _goal(call: ShardCall, target: Target, rows: Rows, classes: tl.tensor) -> Goal:
    """A probability target has no pivot here, since the top takes plain sums. It also knows the own tau."""
    label, labelled = typed(call.target, tl.int64) + 3 * rows.index, as_mask(target.soft == 0)
    kind = tl.load(label, labelled, CLASS)
    begin, end = tl.load(label + 1, labelled, 0).to(tl.int32), tl.load(label + 2, labelled, 0).to(tl.int32)
    pivot = tl.where(end - begin == 1, begin, -1)
    is_class = (kind == CLASS) & (pivot >= 0)
    mass = tl.load(call.weight + pivot, is_class, 0.0)
    probabilities = typed(call.target, tl.float32) + rows.index * classes
    rows = Rows(rows.index, rows.exists, kind != IGNORED)
    return Goal(rows, probabilities, begin, end, pivot, 0.0, mass, 0.0)


@triton.jit
def _log_sum(shift: tl.tensor, exps: tl.tensor) -> tl.tensor:
    shift, exps = merge_exps(shift, exps)
    return shift.to(tl.float64) + tl.log(exps).to(tl.float64)


@triton.jit
def _sum_of_squares(centre: tl.tensor, pieces: Pieces, at_pivot: tl.tensor) -> tl.tensor:
    """Over a piece's leaves, which lie at `centre` plus their offsets, and the pivot."""
    centre, at_pivot = centre.to(tl.float64), tl.where(pieces.has_pivot, at_pivot, 0.0).to(tl.float64)
    return centre * (pieces.count * centre + 2 * pieces.offsets) + pieces.squares + at_pivot * at_pivot


@triton.jit
def _masses(work: Work, pivot: Pivot, pieces: Pieces, GATHER: tl.constexpr) -> tuple:
    """Each piece's sums of the mass, of ``mass * z`` and of its square, and what s has at its parent."""
    own = work.goal.mass.to(tl.float64)
    mass = tl.where(pieces.has_pivot, own, 0.0)
    above = own * passes.pivot_similarity(work.tile, pivot, pieces)
    mass_z, squares = tl.where(pieces.has_pivot, own * pivot.z, 0.0), mass * mass
    if GATHER and work.target.soft:
        shares, shares_above = passes.load_shares(work, pieces)
        mass, above = shares.to(tl.float64), shares_above.to(tl.float64)
        mass_z = pieces.a * mass + passes.load_field(pieces, passes.SHARE_W)
        squares = passes.load_field(pieces, passes.SHARE_SQUARES).to(tl.float64)
    return mass, mass_z, squares, above


@triton.jit
def _summarize(work: Work, parts: Parts, part: tl.tensor, GATHER: tl.constexpr) -> Summary:
    """Sums of squares are exact sums, in float64, of each piece's rounded shift and offsets."""
    start, stop = tl.load(parts.starts + part), tl.load(parts.starts + part + 1)
    pivot = passes.load_pivot(work, start, stop)
    zero = tl.full((pivot.z.shape[0], work.tile.lanes.shape[1]), 0, tl.float32)
    exps, wide = Exps(zero + LOWEST, zero, zero + LOWEST, zero), zero.to(tl.float64)
    upward, norm_squared, z, zz, tau, tau_z = wide, wide, wide, wide, wide, wide
    s, ss, zs, total_mass = wide, wide, wide, wide
    while start < stop:
        pieces = passes.load_pieces(work, pivot, start, stop, GATHER)
        exps = passes.add_piece_exps(exps, work, pieces)
        upward += tl.load(parts.upward + pieces.index, pieces.live, 0.0) * pieces.total

        centre, weight = (pieces.a + pieces.shift).to(tl.float64), pieces.weight.to(tl.float64)
        piece_z = pieces.count * centre + pieces.offsets + tl.where(pieces.has_pivot, pivot.z, 0.0)
        norm_squared += _sum_of_squares(pieces.shift, pieces, pivot.w) * (1 / weight)
        z, zz = z + piece_z, zz + _sum_of_squares(centre, pieces, pivot.z)

        # A leaf's s is what its parent has, plus its c times its mass.
        mass, mass_z, mass_squares, above = _masses(work, pivot, pieces, GATHER)
        total_mass, s = total_mass + mass, s + (pieces.size * above + weight * mass)
        ss += above * (pieces.size * above + 2 * weight * mass) + weight * weight * mass_squares
        zs += above * piece_z + weight * mass_z

        piece_tau, tau_w = passes.load_tau(work, pieces, GATHER)
        tau, tau_z = tau + piece_tau, tau_z + (piece_tau.to(tl.float64) * pieces.a + tau_w)
        start += work.tile.lanes.shape[1]
    return Summary(
        upward=row_sum(upward),
        norm_squared=row_sum(norm_squared),
        log_others=_log_sum(exps.others_shift, exps.others),
        log_named=tl.where(pivot.own >= 0, pivot.z.to(tl.float64), _log_sum(exps.named_shift, exps.named)),
        z=row_sum(z),
        zz=row_sum(zz),
        s=row_sum(s),
        ss=row_sum(ss),
        zs=row_sum(zs),
        mass=row_sum(total_mass),
        tau=row_sum(tau),
        tau_z=row_sum(tau_z),
    )


@triton.jit
def _store_summaries(work: Work, parts: Parts, summaries: tl.tensor, GATHER: tl.constexpr) -> None:
    """A part may span several tiles, so the row's programs share out the parts."""
    rows, part = work.goal.rows, tl.program_id(1)
    while part < parts.total:
        summary = _summarize(work, parts, part, GATHER)
        out = summaries + (rows.index * parts.total + part) * SUMMARY_FIELDS
        for field in tl.static_range(SUMMARY_FIELDS):
            tl.store(out + field, summary[field], rows.exists)
        part += tl.num_programs(1)


@triton.jit
def _hand_down(work: Work, parts: Parts, coefficients: tl.tensor, GATHER: tl.constexpr) -> None:
    """From the parts' coefficients to the pieces'."""
    tile, starts = work.tile, coefficients + work.goal.rows.index * parts.total * COEFFICIENT_FIELDS
    pivot = passes.load_pivot(work, tile.first, tile.stop)
    given = Coefficients(*load_fields(starts, tl.load(parts.part + pivot.piece), True, COEFFICIENT_FIELDS))
    at_pivot = passes.pivot_slope(work, pivot, given)
    slopes = Slopes(at_pivot, given.of_z, given.of_s, given.of_tau, given.of_x, 1.0)
    passes.store_notes(work.notes, passes.SLOPES, slopes)
    start = tile.first
    while start < tile.stop:
        pieces = passes.load_pieces(work, pivot, start, tile.stop, GATHER)
        part = tl.load(parts.part + pieces.index, pieces.live, 0)
        own = Coefficients(*load_fields(starts, part, True, COEFFICIENT_FIELDS))
        downward = own.downward * tl.load(parts.upward + pieces.index, pieces.live, 0.0)
        similarity = passes.pivot_similarity(tile, pivot, pieces)
        passes.store_coefficients(work, pieces, similarity, own, at_pivot, downward, GATHER)
        start += tile.lanes.shape[1]


@unfused_kernel
def shard_kernel(
    features: Pointer, grad: Pointer, call: ShardCall, target: Target, parts: Parts, tables: Tables,
    launch: Launch, GRADIENT: tl.constexpr, GATHER: tl.constexpr, ALIGNED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Without `GRADIENT`, step 3 writes the summaries."""
    tile = own_tile(tables, COLUMNS)
    pack = launch.begin + tl.program_id(0)
    while pack < launch.end:
        goal = _goal(call, target, pack_rows(pack, call.rows, ROWS), tables.classes)
        start, scratch = goal.rows.index * tables.classes, own_scratch(launch, pack, ROWS)
        work = passes.own_work(tile, target, goal, features + start, scratch, GATHER)
        if takes(launch, READ, READ):
            passes.read_pass(work, not GRADIENT, GATHER, ALIGNED)
        if takes(launch, READ, SUM):
            passes.sweep_summaries(work, launch, GATHER)
        if takes(launch, HAND_DOWN, HAND_DOWN):
            if GRADIENT:
                _hand_down(work, parts, call.by_part, GATHER)
            else:
                _store_summaries(work, parts, call.by_part, GATHER)
        if GRADIENT and takes(launch, HAND_DOWN, WRITE):
            run_circuit(tile, work.slots, TRANSPOSE, launch)
        if GRADIENT and takes(launch, WRITE, WRITE):
            passes.write_pass(work, grad + start, GATHER, ALIGNED)
        tl.debug_barrier()  # the next pack overwrites the scratch
        pack += tl.num_programs(0)


def shard_pass(
    layout: Layout, features: Tensor, given: backend.Call, coefficients: Tensor | None = None
) -> Tensor:
    assert layout.parts is not None
    count = features.shape[0]
    if coefficients is None:
        shape = count, layout.parts.total, SUMMARY_FIELDS.value
        grad, by_part, last_step = features, features.new_empty(shape, dtype=torch.float64), HAND_DOWN
    else:
        grad, by_part, last_step = torch.empty_like(features), coefficients, WRITE
    target, gather = passes.make_target(layout, given, ancestors=True)
    call = ShardCall(given.target, layout.ones if given.weight is None else given.weight, by_part, count)
    block = passes.block_for(layout, gather or coefficients is None, count)  # summaries are float64
    width, aligned = passes.scratch_width(layout, gather), is_aligned(layout, features, grad)
    arguments = features, grad, call, target, layout.parts, layout.tables
    for grid, launch in plan_launches(layout, block, features, width, last_step.value):
        shard_kernel.launch(grid, block, *arguments, launch, coefficients is not None, gather, aligned)
    return by_part if coefficients is None else grad
