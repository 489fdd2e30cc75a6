"""The step between the two passes of a sharded tree, in float64: a row's loss, and its parts' coefficients.

A program takes `ROWS` rows, and goes over their parts twice, `COLUMNS` at a time: to sum, and to write.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from haframe_fast.interface.backend import Coefficients, RowFacts, Summary, TopInput

from .launch import Block, Kernel, Pointer
from .root import Sums, cross_entropy, not_below_zero, root_coefficients
from .rows import LOWEST, TINY_NORM, Rows, add_exps, exp, load_fields, merge_exps, pack_rows, row_sum

BLOCK = Block(rows=1, columns=128, warps=4, registers=168)
SUMMARY_FIELDS = tl.constexpr(len(Summary._fields))
COEFFICIENT_FIELDS = tl.constexpr(len(Coefficients._fields))
FACT_FIELDS = tl.constexpr(len(RowFacts._fields))
NONE = tl.constexpr(float("-inf"))  # the log of an empty sum


class Top(NamedTuple):
    """A `TopInput`, and its sizes."""

    summaries: Pointer
    offsets: Pointer
    similarities: Pointer
    sizes: Pointer
    facts: Pointer
    term_weights: Pointer
    parts: int
    rows: int


@triton.jit
def _load_parts(top: Top, rows: Rows, part: tl.tensor) -> tuple:
    """What the top adds to each part's z and to its s, its leaves, and its summary. Past the last, zeros."""
    at, valid = part.to(tl.int64) * top.rows + rows.index, part < top.parts
    a, sigma = tl.load(top.offsets + at, valid, 0.0), tl.load(top.similarities + at, valid, 0.0)
    summary = Summary(*load_fields(top.summaries, at, valid, SUMMARY_FIELDS))
    return a, sigma, tl.load(top.sizes + part, valid, 0.0), summary


@Kernel
def shard_top_kernel(
    losses: Pointer,
    coefficients: Pointer,
    top: Top,
    soft: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, lanes = pack_rows(tl.program_id(0), top.rows, ROWS), tl.arange(0, COLUMNS)
    facts = RowFacts(*load_fields(top.facts, rows.index, True, FACT_FIELDS))
    alpha, beta = tl.load(top.term_weights), tl.load(top.term_weights + 1)

    # Both sums start with a leaf of no probability. So neither is empty, whatever the label names.
    zero = tl.full((rows.index + lanes).shape, 0, tl.float64)
    others_shift, others, named_shift, named = zero + LOWEST, zero + 1, zero + LOWEST, zero + 1
    squares, zz, ss, zs, mass, tau, tau_z = zero, zero, zero, zero, zero, zero, zero
    first = 0
    while first < top.parts:
        a, sigma, n, part = _load_parts(top, rows, first + lanes)
        offset = tl.where(first + lanes < top.parts, a, NONE)
        others_shift, others = add_exps(others_shift, others, offset + part.log_others, 1.0)
        named_shift, named = add_exps(named_shift, named, offset + part.log_named, 1.0)
        zz += part.zz + a * (2 * part.z + n * a)
        ss += part.ss + sigma * (2 * part.s + n * sigma)
        zs += part.zs + a * part.s + sigma * (part.z + n * a)
        squares, mass = squares + part.norm_squared, mass + part.mass
        tau, tau_z = tau + part.tau, tau_z + part.tau_z + part.tau * a
        first += COLUMNS

    norm, mass = tl.sqrt(row_sum(squares)), row_sum(mass)
    inv_norm = tl.where(norm < TINY_NORM, 0.0, 1 / norm)
    zz, zs = mass * inv_norm * inv_norm * row_sum(zz), inv_norm * row_sum(zs)
    target_norms = tl.where(soft != 0, facts.target_norms, row_sum(ss) / tl.where(mass == 0, 1.0, mass))
    cosine = not_below_zero(zz + target_norms - 2 * zs, 2 * zs)
    others_shift, others = merge_exps(others_shift, others)
    named_shift, named = merge_exps(named_shift, named)
    sums = Sums(others_shift, others, named_shift, named, cosine, zz - zs, row_sum(tau), row_sum(tau_z))
    loss = beta * cross_entropy(sums, facts.own) + alpha * cosine
    tl.store(losses + rows.index, tl.where(facts.counted != 0, loss, 0.0), rows.exists)

    root = root_coefficients(sums, facts.own, mass, inv_norm, alpha, beta)
    first = 0
    while first < top.parts:
        a, sigma, n, part = _load_parts(top, rows, first + lanes)
        of_others = root.others * exp(a + part.log_others - root.others_shift)
        of_named = root.named * exp(a + part.log_named - root.named_shift)
        constant = root.of_z * a + root.of_s * sigma
        linear = root.of_z * part.z + root.of_s * part.s + root.of_tau * part.tau + n * constant
        values = Coefficients(
            others=of_others,
            others_shift=tl.where(part.log_others == NONE, part.log_named, part.log_others),
            named=of_named,
            named_shift=tl.where(part.log_named == NONE, part.log_others, part.log_named),
            of_z=root.of_z,
            of_s=root.of_s,
            of_tau=root.of_tau,
            constant=constant,
            downward=of_others + of_named + linear,
            of_x=root.of_x,
        )
        out = coefficients + ((first + lanes).to(tl.int64) * top.rows + rows.index) * COEFFICIENT_FIELDS
        exists = rows.exists & (first + lanes < top.parts)
        for field in tl.static_range(COEFFICIENT_FIELDS):
            tl.store(out + field, tl.where(facts.counted != 0, values[field], 0.0), exists)
        first += COLUMNS


def shard_top(top: TopInput, soft: bool) -> tuple[Tensor, Tensor]:
    parts, rows = top.offsets.shape
    losses = top.offsets.new_empty(rows, dtype=torch.float64)
    coefficients = losses.new_empty(parts, rows, COEFFICIENT_FIELDS.value)
    block = BLOCK.for_batch(rows)
    grid = triton.cdiv(rows, block.rows), 1
    shard_top_kernel.launch(grid, block, losses, coefficients, Top(*top, parts, rows), int(soft))
    return losses, coefficients
