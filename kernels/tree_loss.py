"""The fused loss of the tree frame, in the steps of steps.py and the names of docs/internals/passes.md.

step 0, READ        the pass that reads;  the sweep that gives each piece's a, within each tile
step 1              that sweep across the tiles
step 2, SUM         the rest of it;  each tile's sums over its pieces
step 3, HAND_DOWN   the loss;  the pieces' coefficients;  the sweep of their sums of g, within each tile
step 4              that sweep across the tiles
step 5, WRITE       the rest of it;  the pass that writes
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from haframe_fast.interface import backend
from haframe_fast.interface.backend import Coefficients, LossResult

from . import passes
from .batch import Batch
from .launch import Pointer, unfused_kernel
from .passes import (
    HAND_DOWN,
    READ,
    ROW_SUMS,
    SUM,
    TILE_SUMS,
    WRITE,
    Exps,
    Pieces,
    Pivot,
    Slopes,
    Target,
    Work,
)
from .root import Sums, root_coefficients, store_loss
from .rows import (
    LOWEST,
    Call,
    Goal,
    Outputs,
    add_exps,
    as_mask,
    check_labels,
    exp,
    float16_gain,
    goal_of,
    grad_factor,
    inverse_norm,
    merge_exps,
    row_sum,
    term_weights,
)
from .steps import Launch, is_aligned, own_scratch, plan_launches, takes
from .sweeps import TRANSPOSE, entry, own_tile, run_circuit
from .tree_layout import Layout, Tables
from .tree_product import tree_product


@triton.jit
def _share_terms(work: Work, pivot: Pivot, pieces: Pieces, inv_norm: tl.tensor) -> tuple:
    """Each piece's part of ``sum(shares * |S[k]|^2)`` and of ``cos . (S @ shares)``."""
    shares, above = passes.load_shares(work, pieces)
    # The shares sum to 0, so the norms may be taken about the pivot's, which keeps their digits.
    norms = work.tile.tables.norms
    rise = tl.load(norms + pieces.index, pieces.live, 0.0) - tl.load(norms + pivot.piece)
    own = pieces.weight * (pieces.a * shares + passes.load_field(pieces, passes.SHARE_W))
    return shares * rise, inv_norm * (above * (pieces.size * pieces.a + pieces.total) + own)


@triton.jit
def _sum_tile(work: Work, pivot: Pivot, inv_norm: tl.tensor, GATHER: tl.constexpr) -> Sums:
    """The tile's sums, from its pieces' summaries and their a."""
    ROWS: tl.constexpr = inv_norm.shape[0]
    tile, mass = work.tile, work.goal.mass
    zero = tl.full((ROWS, tile.lanes.shape[1]), 0, tl.float32)
    exps = Exps(zero + LOWEST, zero, zero + LOWEST, zero)
    cosine, radial, tau, tau_z = zero, zero, zero, zero
    start = tile.first
    while start < tile.stop:
        pieces = passes.load_pieces(work, pivot, start, tile.stop, GATHER)
        exps = passes.add_piece_exps(exps, work, pieces)

        # With r = cos - S[pivot], a leaf's r is the piece's `residual` plus its own offset / |x|.
        cos, offsets = inv_norm * (pieces.a + pieces.shift), inv_norm * pieces.offsets
        similarity = passes.pivot_similarity(tile, pivot, pieces)
        residual = cos - similarity
        r_sum = tl.fma(pieces.count, residual, offsets)
        r_offsets = tl.fma(residual, offsets, pieces.squares * inv_norm * inv_norm)
        cosine = tl.fma(mass, tl.fma(residual, r_sum, r_offsets), cosine)
        radial = tl.fma(mass, tl.fma(cos, r_sum, r_offsets), radial)
        if GATHER and work.target.soft:
            norms, product = _share_terms(work, pivot, pieces, inv_norm)
            cosine, radial = cosine + (norms - 2 * product), radial - product
        if GATHER or work.target.floor != 0:
            piece_tau, tau_w = passes.load_tau(work, pieces, GATHER)
            tau, tau_z = tau + piece_tau, tau_z + tl.fma(piece_tau, pieces.a, tau_w)

        tl.debug_barrier()  # the squares are done with, and the coefficients need S[pivot] again
        tl.store(pieces.fields + passes.SQUARES * ROWS, similarity, pieces.live)
        start += tile.lanes.shape[1]

    here = pivot.own >= 0
    others_shift, others = merge_exps(exps.others_shift, exps.others)
    named_shift, named = tl.where(here, pivot.z, LOWEST), tl.where(here, 1.0, 0.0)
    if work.target.ancestors:
        named_shift, named = add_exps(named_shift, named, *merge_exps(exps.named_shift, exps.named))
    tau_sum, tau_z_sum = tl.zeros_like(inv_norm), tl.zeros_like(inv_norm)
    if GATHER or work.target.floor != 0:
        tau_sum, tau_z_sum = row_sum(tau), row_sum(tau_z)
    residual = tl.where(here, inv_norm * pivot.z - 1, 0.0)
    cosine_sum = row_sum(cosine) + mass * residual * residual
    radial_sum = row_sum(radial) + mass * residual * inv_norm * pivot.z
    return Sums(others_shift, others, named_shift, named, cosine_sum, radial_sum, tau_sum, tau_z_sum)


@triton.jit
def _of_tiles(work: Work, index: tl.tensor, empty: tl.tensor) -> tl.tensor:
    """A note of each of the row's tiles, one for each thread."""
    lanes = work.tile.lanes
    return tl.load(passes.note(work.notes, lanes, index), lanes < work.tile.tables.tiles, empty)


@triton.jit
def _norm_squared(work: Work) -> tl.tensor:
    total = tl.load(passes.note(work.notes, 0, passes.NORM_SQUARED))
    if work.tile.tables.tiles > 1:
        total = row_sum(_of_tiles(work, passes.NORM_SQUARED, 0.0))
    return total


@triton.jit
def _merge_tiles(work: Work) -> None:
    """From all tiles' `Sums` to the row's. One loop: more would spill, and unrolling slows the compiler."""
    merged = passes.note(work.notes, tl.program_id(1), ROW_SUMS)
    field = 0
    while field < ROW_SUMS - TILE_SUMS:
        are_exps = field < 4  # the others' shift and sum, then the named leaves'
        first = _of_tiles(work, field + TILE_SUMS, tl.where(are_exps, LOWEST, 0.0))
        second = _of_tiles(work, field + 1 + TILE_SUMS, 0.0)
        if are_exps:
            first_sum, second_sum = merge_exps(first, second)
        else:
            first_sum, second_sum = row_sum(first), row_sum(second)
        tl.store(entry(merged, field), first_sum)
        tl.store(entry(merged, field + 1), second_sum)
        field += 2
    tl.debug_barrier()


@triton.jit
def _sum_row(work: Work) -> Sums:
    tiles = work.tile.tables.tiles
    if tiles > 1:
        _merge_tiles(work)
    # Only with loaded sums can the compiler give each row's loss to one thread, and not to all.
    first = tl.where(tiles > 1, ROW_SUMS, TILE_SUMS)
    return Sums(*passes.load_notes(work.notes, tl.program_id(1), first, ROW_SUMS - TILE_SUMS))


@triton.jit
def _gradient_bound(
    call: Call, goal: Goal, sums: Sums, root: Coefficients, norm_squared: tl.tensor
) -> tl.tensor:
    """No entry of W is above 1, so ``sum(|g|)`` bounds every entry of ``W.T g``."""
    others = sums.others * exp(sums.others_shift - root.others_shift)
    softmax = tl.abs(root.others) * others + tl.abs(root.named) * sums.named + tl.abs(root.of_tau * sums.tau)
    mass = call.classes.to(tl.float32) * tl.abs(goal.mass)  # type: ignore[attr-defined]
    residuals = tl.sqrt(mass * tl.abs(sums.cosine)) + 1e-6 * mass  # the last term covers rounding
    return softmax + tl.abs(root.of_s) * residuals + tl.abs(root.of_x) * tl.sqrt(norm_squared)


@triton.jit
def _hand_down(work: Work, pivot: Pivot, root: Coefficients, gain: tl.tensor, GATHER: tl.constexpr) -> None:
    """From the root's coefficients to the pieces'."""
    tile, at_pivot = work.tile, passes.pivot_slope(work, pivot, root)
    slopes = Slopes(at_pivot, root.of_z, root.of_s, root.of_tau, root.of_x, gain)
    passes.store_notes(work.notes, passes.SLOPES, slopes)
    start = tile.first
    while start < tile.stop:
        pieces = passes.load_pieces(work, pivot, start, tile.stop, GATHER)
        similarity = pieces.squares  # as `_sum_tile` left it
        passes.store_coefficients(work, pieces, similarity, root, at_pivot, None, GATHER)
        start += tile.lanes.shape[1]


@unfused_kernel
def tree_loss_kernel(
    features: Pointer, stride: tl.int64, outputs: Outputs, call: Call, target: Target, tables: Tables,
    launch: Launch, GATHER: tl.constexpr, ALIGNED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    check_labels(call, COLUMNS // 8)
    tile = own_tile(tables, COLUMNS)
    factor, first_tile = grad_factor(call, COLUMNS // 2), as_mask(tl.program_id(1) == 0)
    pack = launch.begin + tl.program_id(0)
    while pack < launch.end:
        goal = goal_of(call, pack, tables.spans, GATHER, ROWS)
        start, scratch = goal.rows.index * stride, own_scratch(launch, pack, ROWS)
        work = passes.own_work(tile, target, goal, features + start, scratch, GATHER)
        if takes(launch, READ, READ):
            passes.read_pass(work, False, GATHER, ALIGNED)
        if takes(launch, READ, SUM):
            passes.sweep_summaries(work, launch, GATHER)
        if takes(launch, SUM, HAND_DOWN):
            norm_squared, pivot = _norm_squared(work), passes.load_pivot(work, tile.first, tile.stop)
            inv_norm = inverse_norm(norm_squared)
            if takes(launch, SUM, SUM):
                passes.store_notes(work.notes, TILE_SUMS, _sum_tile(work, pivot, inv_norm, GATHER))
                tl.debug_barrier()
            if takes(launch, HAND_DOWN, HAND_DOWN):
                sums = _sum_row(work)
                if first_tile:
                    store_loss(call, outputs, goal, sums)
                if call.need_grad != 0:
                    alpha, beta = term_weights(call, tl.where(goal.rows.counted, factor, 0.0))
                    root, gain = root_coefficients(sums, goal.own, goal.mass, inv_norm, alpha, beta), 1.0
                    if outputs.grad.dtype.element_ty == tl.float16:
                        bound = _gradient_bound(call, goal, sums, root, norm_squared)
                        gain = float16_gain(goal.rows, bound, outputs.grad_scale, first_tile)
                    _hand_down(work, pivot, root, gain, GATHER)
        if takes(launch, HAND_DOWN, WRITE) & (call.need_grad != 0):
            run_circuit(tile, work.slots, TRANSPOSE, launch)
        if takes(launch, WRITE, WRITE):
            passes.write_pass(work, outputs.grad + start, GATHER, ALIGNED)
        tl.debug_barrier()  # the next pack overwrites the scratch
        pack += tl.num_programs(0)


def tree_loss(layout: Layout, features: Tensor, given: backend.Call, out: Tensor | None = None) -> LossResult:
    """The rows of `features` may be padded. Those of `out` then are padded alike."""
    (count, classes), options = features.shape, given.options
    if out is None and not features.is_contiguous():
        features = features.contiguous()
    labels = layout.labels if options.partial_labels else classes
    batch = Batch(features, given, classes, labels, out)
    target, gather = passes.make_target(layout, given, labels > classes)
    aligned = is_aligned(layout, features, batch.outputs.grad)
    block, width = passes.block_for(layout, gather, count), passes.scratch_width(layout, gather)
    arguments = features, features.stride(0), batch.outputs, batch.call, target, layout.tables
    last_step = WRITE if options.need_grad else HAND_DOWN
    for grid, launch in plan_launches(layout, block, features, width, last_step.value):
        tree_loss_kernel.launch(grid, block, *arguments, launch, gather, aligned)
    logits = tree_product(layout, features.contiguous(), False) if options.need_logits else None
    return batch.result(logits)
