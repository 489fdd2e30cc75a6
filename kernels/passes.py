"""The two passes over the features, and the pieces between them, for a whole tree and for a shard.

A leaf's logit is ``z = a + w``: a comes from its parent, and ``w = theta * x`` is its own. The pass that
reads leaves a summary of w for each piece, and the pass that writes needs three coefficients of each.

The *pivot* is the leaf that a label names, or a probability target's likeliest. It stays out of its
piece's maximum, exponentials and squares. So a confident row keeps its gradient, which 1 - p would round
away, and no squares cancel near collapse. ``S @ (weight * target)`` is then ``mass * S[pivot] + S @ shares``,
where the shares are the weighted target, but for the pivot's, which makes them sum to 0.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from haframe_fast.interface.backend import Coefficients, LossOptions

from .launch import Block
from .rows import LOWEST, Rows, exp, row_sum
from .sweeps import (
    LOGITS,
    SIMILARITY,
    VECTOR,
    Section,
    entry,
    load_table,
    load_vectors,
    run_circuit,
    store_sums,
    store_vectors,
)
from .tree_layout import Layout

# The bits of a kernel's constant `MODE`. They stand left of `&`, as the interpreter needs.
SOFT = tl.constexpr(1)  # the target is probabilities
SPREAD = tl.constexpr(2)  # tau is not 0: probabilities, or smoothing
WEIGHTS = tl.constexpr(4)  # class weights enter tau
ANCESTORS = tl.constexpr(8)
ALIGNED = tl.constexpr(16)
GRAD = tl.constexpr(32)
KEEP_LOGITS = tl.constexpr(64)

# A piece's fields in scratch. Its sums of w and of the shares are not here: they are the circuit's inputs.
TOP, EXPS, SQUARES = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # max(w), and sums about it
TAU, TAU_W, SHARE_W, SHARE_SQUARES = tl.constexpr(3), tl.constexpr(4), tl.constexpr(5), tl.constexpr(6)
SOFTMAX, CONSTANT = EXPS, SQUARES  # the coefficients replace the summary

SHARED_VALUES = tl.constexpr(15)  # entries for each section, through which a step hands on a row's values
NORM, SLOPES, SUMS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(7)


class Goal(NamedTuple):
    """A block's targets. `tau` is ``spread * weight``, and off the pivot also ``kept * weight * target``."""

    rows: Rows
    probabilities: tl.tensor
    weight: tl.tensor
    kept: tl.tensor
    spread: tl.tensor
    begin: tl.tensor  # the positions that the label names
    end: tl.tensor
    pivot: tl.tensor  # a position, or -1
    mass: tl.tensor  # the factor of S[pivot]
    rest: tl.tensor  # the sum of the shares off the pivot


class Work(NamedTuple):
    """A block of rows, with pointers to the start of each row's features and scratch."""

    section: Section
    goal: Goal
    features: tl.tensor
    shared: tl.tensor
    slots: tl.tensor
    share_slots: tl.tensor  # only with `SOFT`
    fields: tl.tensor


class Pivot(NamedTuple):
    piece: tl.tensor  # 0 where there is none
    here: tl.tensor  # whether it lies among the pieces at hand
    weight: tl.tensor  # its c
    w: tl.tensor
    z: tl.tensor


class Pieces(NamedTuple):
    """One piece for each thread, or zeros. `count`, `offsets`, `exps` and `squares` leave out the pivot."""

    index: tl.tensor
    live: tl.tensor
    fields: tl.tensor
    weight: tl.tensor
    size: tl.tensor
    count: tl.tensor
    has_pivot: tl.tensor
    named: tl.tensor  # by an ancestor label
    a: tl.tensor
    total: tl.tensor  # sum(w)
    top: tl.tensor  # max(w), or 0 where the pivot is alone
    offsets: tl.tensor  # sum(w - top)
    exps: tl.tensor  # sum(exp(w - top))
    squares: tl.tensor  # sum((w - top)^2)


class Slopes(NamedTuple):
    """What the pass that writes needs for each row, beside the pieces' coefficients."""

    pivot: tl.tensor  # replaces the softmax's term of g there
    of_z: tl.tensor
    of_s: tl.tensor
    of_tau: tl.tensor
    of_x: tl.tensor
    gain: tl.tensor  # only in float16


def target_mode(target: Tensor, weight: Tensor | None, options: LossOptions) -> int:
    soft = target.is_floating_point()
    spread = soft or options.label_smoothing != 0
    return SOFT.value * soft | SPREAD.value * spread | WEIGHTS.value * (spread and weight is not None)


@triton.constexpr_function
def field_count(mode: int) -> int:
    return 7 if mode & SOFT.value else 5 if mode & SPREAD.value else 3


def block_for(layout: Layout, mode: int, rows: int) -> Block:
    """These modes gather or scatter by label, and with four rows would run out of registers."""
    crowded = mode & (SOFT.value | WEIGHTS.value | KEEP_LOGITS.value)
    return (layout.block._replace(rows=2) if crowded else layout.block).for_batch(rows)


def scratch_width(layout: Layout, mode: int) -> int:
    circuits = (2 if mode & SOFT.value else 1) * (layout.pieces + layout.gates)
    return SHARED_VALUES.value * layout.sections + circuits + field_count.fn(mode) * layout.pieces


@triton.jit
def own_work(
    section: Section, goal: Goal, features: tl.tensor, shared: tl.tensor, MODE: tl.constexpr
) -> Work:
    ROWS: tl.constexpr = shared.shape[0]
    slots, circuit = shared + section.sections * SHARED_VALUES * ROWS, (section.pieces + section.gates) * ROWS
    share_slots = slots + circuit if SOFT & MODE else slots
    return Work(section, goal, features, shared, slots, share_slots, share_slots + circuit)


@triton.jit
def shared_entry(work: Work, index: tl.constexpr, section: tl.tensor) -> tl.tensor:
    return work.shared + (section * SHARED_VALUES + index) * work.shared.shape[0]


@triton.jit
def _pivot_place(work: Work, start: tl.tensor) -> tl.tensor:
    """The pivot's place in each vector, or a number outside 0 to 7."""
    # Given a difference, the compiler would keep a register for each row and each of the eight places.
    return work.goal.pivot ^ (start + work.section.lanes * VECTOR)


@triton.jit
def _leaf_targets(work: Work, start: tl.tensor, place: tl.tensor, MODE: tl.constexpr) -> tuple:
    """Tau and the shares of each vector, whose pivot is at `place`."""
    goal, label = work.goal, load_table(work.section.tables.label, work.section, start)
    taus: tl.tuple = ()
    shares: tl.tuple = ()
    for j in tl.static_range(VECTOR):
        weight = tl.load(goal.weight + label[j]) if WEIGHTS & MODE else 1.0
        tau = tl.full(place.shape, 1, tl.float32) * (goal.spread * weight)
        if SOFT & MODE:
            share = tl.load(goal.probabilities + label[j]) * weight
            tau = tl.where(place == j, tau, tl.fma(share, goal.kept, tau))
            shares += (tl.where(place == j, -goal.rest, share),)
        taus += (tau,)
    return taus, shares


@triton.jit
def _products(left: tl.tuple, right: tl.tuple) -> tuple:
    products: tl.tuple = ()
    for j in tl.static_range(VECTOR):
        products += (left[j] * right[j],)
    return products


@triton.jit
def read_pass(work: Work, MODE: tl.constexpr) -> None:
    """Store each piece's summary, and the section's sum of x^2."""
    FIELDS: tl.constexpr = field_count(MODE)
    ROWS: tl.constexpr = work.fields.shape[0]
    section, fields = work.section, work.fields
    norm, start = tl.full((ROWS, section.lanes.shape[1]), 0, tl.float32), section.begin
    while start < section.end:
        x = load_vectors(work.features, section, start, ALIGNED & MODE)
        for j in tl.static_range(VECTOR):
            norm = tl.fma(x[j], x[j], norm)
        w = _products(load_table(section.tables.theta, section, start), x)
        closes = load_table(section.tables.closes, section, start)
        place = _pivot_place(work, start)
        store_sums(work.slots, closes, w, 1)
        if SPREAD & MODE:
            tau, share = _leaf_targets(work, start, place, MODE)
            store_sums(fields + TAU * ROWS, closes, tau, FIELDS)
            store_sums(fields + TAU_W * ROWS, closes, _products(tau, w), FIELDS)
            if SOFT & MODE:
                store_sums(work.share_slots, closes, share, 1)
                store_sums(fields + SHARE_W * ROWS, closes, _products(share, w), FIELDS)
                store_sums(fields + SHARE_SQUARES * ROWS, closes, _products(share, share), FIELDS)

        others: tl.tuple = ()
        running: tl.tuple = ()
        for j in tl.static_range(VECTOR):
            greatest = tl.where(place == j, LOWEST, w[j])
            others += (greatest,)
            if j > 0:
                greatest = tl.maximum(greatest, tl.where(closes[j - 1] < 0, running[j - 1], LOWEST))
            running += (greatest,)
        # Going back, each leaf learns its piece's maximum, and the sums about it end at the first leaf.
        piece, top, exps, squares = closes[VECTOR - 1], running[VECTOR - 1], 0.0, 0.0
        for j in tl.static_range(VECTOR - 1, -1, -1):
            top, goes_on = tl.where(closes[j] < 0, top, running[j]), tl.where(closes[j] < 0, 1.0, 0.0)
            offset = others[j] - top
            exps = tl.fma(exps, goes_on, tl.exp2(offset * 1.4426950408889634))
            squares = tl.fma(squares, goes_on, tl.where(others[j] == LOWEST, 0.0, offset * offset))
            piece = tl.where(closes[j] < 0, piece, closes[j])
            opens = (piece >= 0) & (closes[j - 1] >= 0) if j > 0 else piece >= 0
            summary = entry(fields, piece, FIELDS)
            tl.store(summary + TOP * ROWS, top, opens)
            tl.store(summary + EXPS * ROWS, exps, opens)
            tl.store(summary + SQUARES * ROWS, squares, opens)
        start += VECTOR * section.lanes.shape[1]
    tl.store(shared_entry(work, NORM, tl.program_id(1)), row_sum(norm))


@triton.jit
def sweep_summaries(work: Work, step: tl.tensor, MODE: tl.constexpr) -> None:
    """From the pieces' sums to each piece's a, and to what the shares give at its parent."""
    run_circuit(work.section, work.slots, LOGITS, step)
    if SOFT & MODE:
        run_circuit(work.section, work.share_slots, SIMILARITY, step)


@triton.jit
def load_pivot(work: Work, first: tl.tensor, stop: tl.tensor) -> Pivot:
    """The pivot as the pieces `first` to `stop` see it."""
    tables, position = work.section.tables, tl.maximum(work.goal.pivot, 0)
    piece, theta = tl.load(tables.piece + position), tl.load(tables.theta + position)
    here = (work.goal.pivot >= 0) & (piece >= first) & (piece < stop)
    w = theta * tl.load(work.features + position, here, 0).to(tl.float32)
    a = tl.load(entry(work.slots, tl.load(tables.output + piece)), here, 0.0)
    return Pivot(piece, here, tl.load(tables.weight + piece), w, a + w)


@triton.jit
def load_pieces(work: Work, pivot: Pivot, start: tl.tensor, stop: tl.tensor, MODE: tl.constexpr) -> Pieces:
    ROWS: tl.constexpr = work.slots.shape[0]
    tables, goal, index = work.section.tables, work.goal, start + work.section.lanes
    live, fields = index < stop, entry(work.fields, index, field_count(MODE))
    begin = tl.load(tables.starts + index, live, 0)
    size = (tl.load(tables.starts + index + 1, live, 0) - begin).to(tl.float32)
    has_pivot = live & (index == tl.where(pivot.here, pivot.piece, -1))
    count = tl.where(has_pivot, size - 1, size)
    named = (begin >= goal.begin) & (begin < goal.end) & (goal.pivot < 0) if ANCESTORS & MODE else False
    a = tl.load(entry(work.slots, tl.load(tables.output + index, live, 0)), live, 0.0)
    total = tl.load(entry(work.slots, index), live, 0.0)
    top = tl.where(count > 0, tl.load(fields + TOP * ROWS, live), 0.0)
    offsets = tl.fma(-count, top, tl.where(has_pivot, total - pivot.w, total))
    exps = tl.where(count > 0, tl.load(fields + EXPS * ROWS, live), 0.0)
    squares = tl.load(fields + SQUARES * ROWS, live, 0.0)
    weight = tl.load(tables.weight + index, live, 1.0)
    return Pieces(
        index, live, fields, weight, size, count, has_pivot, named, a, total, top, offsets, exps, squares
    )


@triton.jit
def pivot_similarity(section: Section, pivot: Pivot, pieces: Pieces) -> tl.tensor:
    """S[pivot] at the leaves of each piece, without the pivot's own c."""
    index = tl.where(pieces.live, pieces.index, 0)
    # The bit length is a float's exponent. Clearing the second bit keeps it from rounding up.
    apart = (2 * index + 1) ^ (2 * pivot.piece)
    length = ((apart & ~(apart >> 1)).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    table, row = section.tables.similarity, length * section.pieces
    return tl.minimum(tl.load(table + (row + index)), tl.load(table + (row + pivot.piece)))


@triton.jit
def load_field(pieces: Pieces, field: tl.constexpr) -> tl.tensor:
    return tl.load(pieces.fields + field * pieces.fields.shape[0], pieces.live, 0.0)


@triton.jit
def load_shares(work: Work, pieces: Pieces) -> tuple:
    """The sum of each piece's shares, and what ``S @ shares`` has at its parent."""
    parent = tl.load(work.section.tables.output + pieces.index, pieces.live, 0)
    total = tl.load(entry(work.share_slots, pieces.index), pieces.live, 0.0)
    return total, tl.load(entry(work.share_slots, parent), pieces.live, 0.0)


@triton.jit
def pivot_slope(work: Work, pivot: Pivot, given: Coefficients) -> tl.tensor:
    """What g has at the pivot alone."""
    softmax = given.named * exp((pivot.z - given.named_shift).to(tl.float32))
    return (softmax + given.of_s * work.goal.mass * pivot.weight).to(tl.float32)


@triton.jit
def store_coefficients(
    work: Work,
    pieces: Pieces,
    similarity: tl.tensor,
    given: Coefficients,
    at_pivot: tl.tensor,
    downward: tl.tensor,
    MODE: tl.constexpr,
) -> None:
    """Replace the summaries by the coefficients, and each sum of w by the sum of g."""
    ROWS: tl.constexpr = work.slots.shape[0]
    shift = tl.where(pieces.named, given.named_shift, given.others_shift)
    softmax = exp((pieces.a + pieces.top - shift).to(tl.float32))
    softmax = tl.where(pieces.count > 0, softmax * tl.where(pieces.named, given.named, given.others), 0.0)
    total = softmax * pieces.exps + given.of_z * pieces.total + tl.where(pieces.has_pivot, at_pivot, 0.0)
    constant = given.of_z * pieces.a + given.of_s * work.goal.mass * similarity + given.constant
    if SPREAD & MODE:
        total += given.of_tau * load_field(pieces, TAU)
    if SOFT & MODE:
        shares, above = load_shares(work, pieces)
        constant += given.of_s * above
        total += given.of_s * pieces.weight * shares
    tl.debug_barrier()
    tl.store(entry(work.slots, pieces.index), total + pieces.size * constant, pieces.live)
    tl.store(pieces.fields + SOFTMAX * ROWS, softmax, pieces.live)
    tl.store(pieces.fields + CONSTANT * ROWS, constant + downward, pieces.live)


@triton.jit
def store_slopes(work: Work, slopes: Slopes) -> None:
    for index in tl.static_range(len(slopes)):
        tl.store(shared_entry(work, SLOPES + index, tl.program_id(1)), slopes[index])


@triton.jit
def write_pass(work: Work, grad: tl.tensor, MODE: tl.constexpr) -> None:
    """Write the gradient, once the slots hold the map `TRANSPOSE`."""
    ROWS: tl.constexpr = work.slots.shape[0]
    FIELDS: tl.constexpr = field_count(MODE)
    section, tables, rows = work.section, work.section.tables, work.goal.rows
    start = section.first
    while start < section.stop:  # what comes down from a piece's parent joins its constant
        index = start + section.lanes
        live, constants = index < section.stop, entry(work.fields, index, FIELDS) + CONSTANT * ROWS
        above = tl.load(entry(work.slots, tl.load(tables.output + index, live, 0)), live)
        constant = tl.fma(above, 1 / tl.load(tables.weight + index, live, 1.0), tl.load(constants, live))
        tl.debug_barrier()
        tl.store(constants, constant, live)
        start += section.lanes.shape[1]
    tl.debug_barrier()

    values: tl.tuple = ()
    for value in tl.static_range(SLOPES, SUMS):
        values += (tl.load(shared_entry(work, value, tl.program_id(1))),)
    slopes = Slopes(values[0], values[1], values[2], values[3], values[4], values[5])
    start = section.begin
    while start < section.end:
        x = load_vectors(work.features, section, start, ALIGNED & MODE)
        theta, piece = load_table(tables.theta, section, start), load_table(tables.piece, section, start)
        place = _pivot_place(work, start)
        result: tl.tuple = ()
        if SPREAD & MODE:
            tau, share = _leaf_targets(work, start, place, MODE)
        for j in tl.static_range(VECTOR):
            w, fields = theta[j] * x[j], entry(work.fields, piece[j], FIELDS)
            g = tl.exp2((w - tl.load(fields + TOP * ROWS)) * 1.4426950408889634) * tl.load(
                fields + SOFTMAX * ROWS
            )
            g = tl.where(place == j, slopes.pivot, g) + tl.fma(
                w, slopes.of_z, tl.load(fields + CONSTANT * ROWS)
            )
            if SPREAD & MODE:
                g = tl.fma(tau[j], slopes.of_tau, g)
            if SOFT & MODE:
                g = tl.fma(share[j] * (theta[j] * theta[j]), slopes.of_s, g)
            dx = tl.fma(g, theta[j], slopes.of_x * x[j])
            if grad.dtype.element_ty == tl.float16:
                dx *= slopes.gain
            result += (tl.where(rows.counted, dx, 0.0),)
        store_vectors(grad, section, start, result, rows.exists, ALIGNED & MODE)
        start += VECTOR * section.lanes.shape[1]
