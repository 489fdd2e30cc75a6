"""The two passes over the features, and the pieces between them, for a whole tree and for a shard.

docs/internals/passes.md derives the formulas and gives the names. A leaf's logit is ``z = a + w``: a comes
from its parent, and ``w = theta * x`` is its own. The pass that reads leaves a summary of w for each piece,
and the pass that writes needs three coefficients of each.

The pivot stays out of its piece's shift, exponentials and squares. So a confident row keeps its gradient,
which 1 - p would round away, and no squares cancel near collapse. Likewise, with `mass` the row's total,
``s = mass * S[pivot] + S @ shares``. The *shares* are the leaves' masses, but for the pivot's, which makes
them sum to 0. A label has none.

An ignored row is read as zeros and gets coefficients of 0, so its gradient is 0 whatever it holds.

The constant `GATHER` says that tau differs from leaf to leaf, so that it is gathered by label: with
probabilities, or with smoothing and class weights together.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from haframe_fast.interface import backend
from haframe_fast.interface.backend import Coefficients

from .launch import Block, Scratch
from .rows import LOWEST, Goal, add_exps, as_mask, exp, row_sum
from .steps import Launch
from .sweeps import (
    LOGITS,
    SIMILARITY,
    VECTOR,
    Tile,
    at_parent,
    entry,
    load_table,
    load_vectors,
    products,
    run_circuit,
    store_sums,
    store_vectors,
)
from .tree_layout import Layout

# The steps that do more than sweep; see steps.py.
READ, SUM, HAND_DOWN, WRITE = tl.constexpr(0), tl.constexpr(2), tl.constexpr(3), tl.constexpr(5)

# A piece's fields in scratch. Its sums of w and of the shares are not here: they are the circuit's inputs.
SHIFT, EXPS, SQUARES = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
TAU, TAU_W, SHARE_W, SHARE_SQUARES = tl.constexpr(3), tl.constexpr(4), tl.constexpr(5), tl.constexpr(6)
SOFTMAX, CONSTANT = EXPS, SQUARES  # the coefficients replace the summary

# A tile's notes in scratch, through which a step hands on values to a later one.
NORM_SQUARED, SLOPES = tl.constexpr(0), tl.constexpr(1)
TILE_SUMS, ROW_SUMS, NOTES = tl.constexpr(7), tl.constexpr(15), tl.constexpr(23)


class Target(NamedTuple):
    """What the rows' targets share. Tau is ``floor * weight``, off the pivot plus ``kept * mass``."""

    weight: Scratch  # with `GATHER`, the class weights by position
    soft: int  # whether the target is probabilities
    ancestors: int  # whether a label may name several leaves
    kept: float  # 1 - smoothing
    floor: float  # smoothing / K


class Work(NamedTuple):
    """A pack of rows, with pointers to the start of each row's features and of the parts of its scratch."""

    tile: Tile
    target: Target
    goal: Goal
    features: tl.tensor
    notes: tl.tensor
    slots: tl.tensor
    share_slots: tl.tensor  # only with `GATHER`
    fields: tl.tensor


class Pivot(NamedTuple):
    piece: tl.tensor  # 0 where there is none
    own: tl.tensor  # the same if it is among the pieces at hand, and else -1
    weight: tl.tensor  # its c
    w: tl.tensor
    z: tl.tensor


class Pieces(NamedTuple):
    """One piece for each thread, or zeros. `count` and the last four leave out the pivot."""

    index: tl.tensor
    live: tl.tensor
    fields: tl.tensor
    begin: tl.tensor  # the first position
    weight: tl.tensor  # its leaves' c
    size: tl.tensor
    count: tl.tensor
    has_pivot: tl.tensor
    a: tl.tensor
    total: tl.tensor  # sum(w)
    shift: tl.tensor  # max(w), or 0 where the pivot is alone
    offsets: tl.tensor  # sum(w - shift)
    exps: tl.tensor  # sum(exp(w - shift))
    squares: tl.tensor  # sum((w - shift)^2)


class Exps(NamedTuple):
    """``sum(exp(z - shift))``, apart for the leaves that an ancestor label names and for the others."""

    others_shift: tl.tensor
    others: tl.tensor
    named_shift: tl.tensor
    named: tl.tensor


class Slopes(NamedTuple):
    """What the pass that writes needs for each row, beside the pieces' coefficients."""

    pivot: tl.tensor  # replaces the softmax's term of g there
    of_z: tl.tensor
    of_s: tl.tensor
    of_tau: tl.tensor
    of_x: tl.tensor
    gain: tl.tensor  # only in float16


def make_target(layout: Layout, given: backend.Call, ancestors: bool) -> tuple[Target, bool]:
    """The record, and the constant `GATHER`."""
    soft, (kept, floor) = given.target.is_floating_point(), given.options.target_shares(layout.total_classes)
    gather, weight = soft, layout.ones
    if given.weight is not None and (soft or floor != 0):
        gather, weight = True, given.weight.index_select(0, layout.tables.label)
    return Target(weight, int(soft), int(ancestors and not soft), float(kept), float(floor)), gather


@triton.constexpr_function
def field_count(gather: bool) -> int:
    return 7 if gather else 3


def block_for(layout: Layout, crowded: bool, rows: int) -> Block:
    """A `crowded` kernel would run out of registers with four rows."""
    return (layout.block._replace(rows=2) if crowded else layout.block).for_batch(rows)


def scratch_width(layout: Layout, gather: bool) -> int:
    tables, circuits = layout.tables, 2 if gather else 1
    slots = circuits * (tables.pieces + tables.gates)
    return NOTES.value * tables.tiles + slots + field_count.fn(gather) * tables.pieces


@triton.jit
def own_work(
    tile: Tile, target: Target, goal: Goal, features: tl.tensor, scratch: tl.tensor, GATHER: tl.constexpr
) -> Work:
    ROWS: tl.constexpr = scratch.shape[0]
    tables = tile.tables
    slots, circuit = scratch + tables.tiles * NOTES * ROWS, (tables.pieces + tables.gates) * ROWS
    share_slots = slots + circuit if GATHER else slots
    return Work(tile, target, goal, features, scratch, slots, share_slots, share_slots + circuit)


@triton.jit
def note(notes: tl.tensor, tile: tl.tensor, index: tl.tensor) -> tl.tensor:
    return notes + (tile * NOTES + index) * notes.shape[0]


@triton.jit
def store_notes(notes: tl.tensor, FIRST: tl.constexpr, values: tl.tuple) -> None:
    for index in tl.static_range(len(values)):
        tl.store(note(notes, tl.program_id(1), FIRST + index), values[index])


@triton.jit
def load_notes(notes: tl.tensor, tile: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tuple:
    values: tl.tuple = ()
    for index in tl.static_range(COUNT):
        values += (tl.load(note(notes, tile, first + index)),)
    return values


@triton.jit
def _pivot_place(work: Work, start: tl.tensor) -> tl.tensor:
    """The pivot's place in each vector, or a number outside 0 to 7."""
    # Given a difference, the compiler would keep a register for each row and each of the eight places.
    return work.goal.pivot ^ (start + work.tile.lanes * VECTOR)


@triton.jit
def _gather_targets(work: Work, start: tl.tensor, place: tl.tensor) -> tuple:
    """Tau and the shares of each vector, whose pivot is at `place`."""
    target, goal = work.target, work.goal
    label = load_table(work.tile.tables.label, work.tile, start)
    weight = load_table(target.weight, work.tile, start)
    taus, shares = (), ()
    for j in tl.static_range(VECTOR):
        mass = tl.load(goal.probabilities + label[j], as_mask(target.soft != 0), 0.0) * weight[j]
        taus += (tl.fma(tl.where(place == j, 0.0, mass), target.kept, target.floor * weight[j]),)  # type: ignore[assignment]
        shares += (tl.where(place == j, -goal.rest, mass),)  # type: ignore[assignment]
    return taus, shares


@triton.jit
def _store_summaries(
    fields: tl.tensor, closes: tl.tuple, w: tl.tuple, place: tl.tensor, FIELDS: tl.constexpr
) -> None:
    """The shift, the exponentials and the squares of each piece of a vector."""
    ROWS: tl.constexpr = fields.shape[0]
    others, running = (), ()
    for j in tl.static_range(VECTOR):
        greatest = tl.where(place == j, LOWEST, w[j])
        others += (greatest,)  # type: ignore[assignment]
        if j > 0:
            greatest = tl.maximum(greatest, tl.where(closes[j - 1] < 0, running[j - 1], LOWEST))
        running += (greatest,)  # type: ignore[assignment]
    # Going back, each leaf learns its piece's maximum, and the sums about it end at the first leaf.
    piece, shift, exps, squares = closes[VECTOR - 1], running[VECTOR - 1], 0.0, 0.0  # type: ignore[var-annotated]
    for j in tl.static_range(VECTOR - 1, -1, -1):
        shift, goes_on = tl.where(closes[j] < 0, shift, running[j]), tl.where(closes[j] < 0, 1.0, 0.0)
        offset = others[j] - shift
        exps = tl.fma(exps, goes_on, exp(offset))
        squares = tl.fma(squares, goes_on, tl.where(others[j] == LOWEST, 0.0, offset * offset))
        piece = tl.where(closes[j] < 0, piece, closes[j])
        opens = (piece >= 0) & (closes[j - 1] >= 0) if j > 0 else piece >= 0
        summary = entry(fields, piece, FIELDS)
        tl.store(summary + SHIFT * ROWS, shift, opens)
        tl.store(summary + EXPS * ROWS, exps, opens)
        tl.store(summary + SQUARES * ROWS, squares, opens)


@triton.jit
def read_pass(work: Work, ALL_FIELDS: tl.constexpr, GATHER: tl.constexpr, ALIGNED: tl.constexpr) -> None:
    """Store each piece's summary, and the tile's sum of x^2. Only a shard's summaries need `ALL_FIELDS`."""
    FIELDS: tl.constexpr = field_count(GATHER)
    ROWS: tl.constexpr = work.fields.shape[0]
    tile, fields = work.tile, work.fields
    norm_squared, start = tl.full((ROWS, tile.lanes.shape[1]), 0, tl.float32), tile.begin
    while start < tile.end:
        x = load_vectors(work.features, tile, start, work.goal.rows.counted, ALIGNED)
        for j in tl.static_range(VECTOR):
            norm_squared = tl.fma(x[j], x[j], norm_squared)
        w = products(load_table(tile.tables.theta, tile, start), x)
        closes, place = load_table(tile.tables.closes, tile, start), _pivot_place(work, start)
        store_sums(work.slots, closes, w, 1)
        if GATHER:
            tau, share = _gather_targets(work, start, place)
            store_sums(fields + TAU * ROWS, closes, tau, FIELDS)
            store_sums(fields + TAU_W * ROWS, closes, products(tau, w), FIELDS)
            if work.target.soft:
                store_sums(work.share_slots, closes, share, 1)
                store_sums(fields + SHARE_W * ROWS, closes, products(share, w), FIELDS)
                if ALL_FIELDS:
                    store_sums(fields + SHARE_SQUARES * ROWS, closes, products(share, share), FIELDS)
        _store_summaries(fields, closes, w, place, FIELDS)
        start += VECTOR * tile.lanes.shape[1]
    store_notes(work.notes, NORM_SQUARED, (row_sum(norm_squared),))


@triton.jit
def sweep_summaries(work: Work, launch: Launch, GATHER: tl.constexpr) -> None:
    """From the pieces' sums to each piece's a, and to what the shares give at its parent."""
    run_circuit(work.tile, work.slots, LOGITS, launch)
    if GATHER and work.target.soft:
        run_circuit(work.tile, work.share_slots, SIMILARITY, launch)


@triton.jit
def load_pivot(work: Work, first: tl.tensor, stop: tl.tensor) -> Pivot:
    """The pivot as the pieces `first` to `stop` see it."""
    tables, position = work.tile.tables, tl.maximum(work.goal.pivot, 0)
    piece, theta = tl.load(tables.piece + position), tl.load(tables.theta + position)
    here = (work.goal.pivot >= 0) & (piece >= first) & (piece < stop)
    w = theta * tl.load(work.features + position, here & work.goal.rows.counted, 0).to(tl.float32)
    a = at_parent(work.tile, work.slots, piece, here)
    return Pivot(piece, tl.where(here, piece, -1), tl.load(tables.weight + piece), w, a + w)


@triton.jit
def load_pieces(work: Work, pivot: Pivot, start: tl.tensor, stop: tl.tensor, GATHER: tl.constexpr) -> Pieces:
    ROWS: tl.constexpr = work.slots.shape[0]
    tables, index = work.tile.tables, start + work.tile.lanes
    live, fields = index < stop, entry(work.fields, index, field_count(GATHER))
    begin = tl.load(tables.starts + index, live, 0)
    size = (tl.load(tables.starts + index + 1, live, 0) - begin).to(tl.float32)
    has_pivot = index == pivot.own
    count = tl.where(has_pivot, size - 1, size)
    a = at_parent(work.tile, work.slots, index, live)
    total = tl.load(entry(work.slots, index), live, 0.0)
    shift = tl.where(count > 0, tl.load(fields + SHIFT * ROWS, live), 0.0)
    offsets = tl.fma(-count, shift, tl.where(has_pivot, total - pivot.w, total))
    exps = tl.where(count > 0, tl.load(fields + EXPS * ROWS, live), 0.0)
    squares = tl.load(fields + SQUARES * ROWS, live, 0.0)
    weight = tl.load(tables.weight + index, live, 1.0)
    return Pieces(
        index, live, fields, begin, weight, size, count, has_pivot, a, total, shift, offsets, exps, squares
    )


@triton.jit
def load_field(pieces: Pieces, field: tl.constexpr) -> tl.tensor:
    return tl.load(pieces.fields + field * pieces.fields.shape[0], pieces.live, 0.0)


@triton.jit
def load_tau(work: Work, pieces: Pieces, GATHER: tl.constexpr) -> tuple:
    """Each piece's sums of tau and of ``tau * w``."""
    if GATHER:
        sums = load_field(pieces, TAU), load_field(pieces, TAU_W)
    else:
        sums = work.target.floor * pieces.size, work.target.floor * pieces.total
    return sums


@triton.jit
def load_shares(work: Work, pieces: Pieces) -> tuple:
    """The sum of each piece's shares, and what ``S @ shares`` has at its parent."""
    total = tl.load(entry(work.share_slots, pieces.index), pieces.live, 0.0)
    return total, at_parent(work.tile, work.share_slots, pieces.index, pieces.live)


@triton.jit
def _is_named(goal: Goal, pieces: Pieces) -> tl.tensor:
    """An ancestor label names whole pieces."""
    return (pieces.begin >= goal.begin) & (pieces.begin < goal.end) & (goal.pivot < 0)


@triton.jit
def add_piece_exps(sums: Exps, work: Work, pieces: Pieces) -> Exps:
    shift, exps = tl.where(pieces.count > 0, pieces.a + pieces.shift, LOWEST), pieces.exps
    named_shift, named = sums.named_shift, sums.named
    if work.target.ancestors:
        is_named = _is_named(work.goal, pieces)
        named_shift, named = add_exps(
            named_shift, named, tl.where(is_named, shift, LOWEST), tl.where(is_named, exps, 0.0)
        )
        shift, exps = tl.where(is_named, LOWEST, shift), tl.where(is_named, 0.0, exps)
    others_shift, others = add_exps(sums.others_shift, sums.others, shift, exps)
    return Exps(others_shift, others, named_shift, named)


@triton.jit
def pivot_similarity(tile: Tile, pivot: Pivot, pieces: Pieces) -> tl.tensor:
    """S[pivot] at the leaves of each piece, without the pivot's own c."""
    index = tl.where(pieces.live, pieces.index, 0)
    # The bit length is a float's exponent. Clearing the second bit keeps it from rounding up.
    apart = (2 * index + 1) ^ (2 * pivot.piece)
    length = ((apart & ~(apart >> 1)).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    table, row = tile.tables.similarity, length * tile.tables.pieces
    return tl.minimum(tl.load(table + (row + index)), tl.load(table + (row + pivot.piece)))


@triton.jit
def pivot_slope(work: Work, pivot: Pivot, given: Coefficients) -> tl.tensor:
    """What g has at the pivot alone."""
    softmax = given.named * exp((pivot.z - given.named_shift).to(tl.float32))
    return (softmax + given.of_s * work.goal.mass * pivot.weight).to(tl.float32)


@triton.jit
def store_coefficients(
    work: Work, pieces: Pieces, similarity: tl.tensor, given: Coefficients, at_pivot: tl.tensor,
    downward: tl.tensor, GATHER: tl.constexpr,
) -> None:  # fmt: skip
    """Replace the summaries by the coefficients, and each sum of w by the sum of g.

    Off the pivot, ``g = softmax * exp(w - shift) + of_z * w + constant``, plus what `GATHER` adds.
    """
    ROWS: tl.constexpr = work.slots.shape[0]
    greatest = pieces.a + pieces.shift
    softmax = given.others * exp((greatest - given.others_shift).to(tl.float32))
    if work.target.ancestors:
        named = given.named * exp((greatest - given.named_shift).to(tl.float32))
        softmax = tl.where(_is_named(work.goal, pieces), named, softmax)
    softmax = tl.where(pieces.count > 0, softmax, 0.0)

    total = softmax * pieces.exps + given.of_z * pieces.total + tl.where(pieces.has_pivot, at_pivot, 0.0)
    constant = given.of_z * pieces.a + given.of_s * work.goal.mass * similarity
    if GATHER:
        constant += given.constant
        total += given.of_tau * load_field(pieces, TAU)
        if work.target.soft:
            shares, above = load_shares(work, pieces)
            constant += given.of_s * above
            total += given.of_s * pieces.weight * shares
    else:
        constant += given.constant + given.of_tau * work.target.floor
    tl.debug_barrier()
    tl.store(entry(work.slots, pieces.index), total + pieces.size * constant, pieces.live)
    tl.store(pieces.fields + SOFTMAX * ROWS, softmax, pieces.live)
    tl.store(
        pieces.fields + CONSTANT * ROWS, constant if downward is None else constant + downward, pieces.live
    )


@triton.jit
def write_pass(work: Work, grad: tl.tensor, GATHER: tl.constexpr, ALIGNED: tl.constexpr) -> None:
    """Write the gradient to the rows that start at `grad`, once the slots hold the map `TRANSPOSE`."""
    ROWS: tl.constexpr = work.slots.shape[0]
    FIELDS: tl.constexpr = field_count(GATHER)
    tile, tables, rows = work.tile, work.tile.tables, work.goal.rows
    slopes = Slopes(*load_notes(work.notes, tl.program_id(1), SLOPES, TILE_SUMS - SLOPES))
    start = tile.begin
    while start < tile.end:
        x = load_vectors(work.features, tile, start, work.goal.rows.counted, ALIGNED)
        theta, piece = load_table(tables.theta, tile, start), load_table(tables.piece, tile, start)
        rho, parent = load_table(tables.rho, tile, start), load_table(tables.parent, tile, start)
        place, result = _pivot_place(work, start), ()
        if GATHER:
            tau, share = _gather_targets(work, start, place)
        for j in tl.static_range(VECTOR):
            w, fields = theta[j] * x[j], entry(work.fields, piece[j], FIELDS)
            exps, softmax = exp(w - tl.load(fields + SHIFT * ROWS)), tl.load(fields + SOFTMAX * ROWS)
            linear = tl.fma(w, slopes.of_z, tl.load(fields + CONSTANT * ROWS))
            g = tl.where(place == j, linear + slopes.pivot, tl.fma(exps, softmax, linear))
            if GATHER:
                g = tl.fma(tau[j], slopes.of_tau, g)
                g = tl.fma(share[j] * (theta[j] * theta[j]), slopes.of_s, g)
            downward = tl.load(entry(work.slots, parent[j]))
            dx = tl.fma(g, theta[j], tl.fma(downward, rho[j], slopes.of_x * x[j]))
            if grad.dtype.element_ty == tl.float16:
                dx *= slopes.gain
            result += (dx,)  # type: ignore[assignment]
        store_vectors(grad, tile, start, result, rows.exists, ALIGNED)
        start += VECTOR * tile.lanes.shape[1]
