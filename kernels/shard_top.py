"""The step between the two passes of a sharded tree, in float64: a row's loss, and its parts' coefficients.

A program takes `ROWS` rows, and goes over their parts three times, `COLUMNS` at a time: for the shifts of the
exponentials, for the sums, and to write. backends/reference/shard.py has the same formulas.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from haframe_fast.interface.backend import Coefficients, RowFacts, Summary, TopInput
from haframe_fast.tables import dense

from .launch import Block, Kernel, Pointer

BLOCK = Block(rows=1, columns=128, warps=4, registers=168)
SUMMARY_FIELDS = tl.constexpr(len(Summary._fields))
COEFFICIENT_FIELDS = tl.constexpr(len(Coefficients._fields))
FACT_FIELDS = tl.constexpr(len(RowFacts._fields))
TINY_NORM = tl.constexpr(dense.TINY_NORM)
ROUNDING = tl.constexpr(1e-5)
NONE = tl.constexpr(float("-inf"))  # the log of an empty sum


class Arrays(NamedTuple):
    """Those of a `TopInput` that have a value for each part."""

    summaries: tl.tensor
    offsets: tl.tensor
    similarities: tl.tensor
    sizes: tl.tensor


class Parts(NamedTuple):
    """A block of parts, each field [ROWS, COLUMNS]. One beyond the last has no leaves."""

    at: tl.tensor  # the index in a [parts, rows] array
    valid: tl.tensor
    n: tl.tensor
    a: tl.tensor  # what the top adds to z
    sigma: tl.tensor  # and to s
    sums: Summary


@triton.jit
def _load_parts(arrays: Arrays, row: tl.tensor, rows: tl.tensor, part: tl.tensor, parts: tl.tensor) -> Parts:
    summaries, offsets, similarities, sizes = arrays
    at = part[None, :].to(tl.int64) * rows + row[:, None]
    valid = (part < parts)[None, :] & (row < rows)[:, None]
    fields = summaries + at * SUMMARY_FIELDS
    sums = Summary(
        tl.load(fields, valid, 0.0),
        tl.load(fields + 1, valid, 0.0),
        tl.load(fields + 2, valid, NONE),
        tl.load(fields + 3, valid, NONE),
        tl.load(fields + 4, valid, 0.0),
        tl.load(fields + 5, valid, 0.0),
        tl.load(fields + 6, valid, 0.0),
        tl.load(fields + 7, valid, 0.0),
        tl.load(fields + 8, valid, 0.0),
        tl.load(fields + 9, valid, 0.0),
        tl.load(fields + 10, valid, 0.0),
        tl.load(fields + 11, valid, 0.0),
    )
    n = tl.load(sizes + part, part < parts, 0.0)[None, :]
    return Parts(
        at, valid, n, tl.load(offsets + at, valid, 0.0), tl.load(similarities + at, valid, 0.0), sums
    )


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + exp(x)), with all the digits of a small result."""
    small = tl.exp(-tl.abs(x))
    rounded = (1 + small) - 1
    return tl.maximum(x, 0.0) + tl.where(rounded == 0, small, tl.log(1 + small) * small / rounded)


@triton.jit
def _difference(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Only negative weights take it truly below 0, so a rounding error counts as 0. A NaN stays."""
    return tl.where((a < b) & (b - a < tl.abs(b) * ROUNDING), 0.0, a - b)


@Kernel
def shard_top_kernel(
    summaries: Pointer,
    offsets: Pointer,
    similarities: Pointer,
    sizes: Pointer,
    facts: Pointer,
    term_weights: Pointer,
    losses: Pointer,
    coefficients: Pointer,
    soft: tl.int32,
    parts: tl.int32,
    rows: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    arrays, lanes = Arrays(summaries, offsets, similarities, sizes), tl.arange(0, COLUMNS)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    counted = tl.load(facts + row * FACT_FIELDS, row < rows, 0.0) != 0
    own = tl.load(facts + row * FACT_FIELDS + 1, row < rows, 0.0)
    given_norms = tl.load(facts + row * FACT_FIELDS + 2, row < rows, 0.0)
    alpha, beta = tl.load(term_weights), tl.load(term_weights + 1)

    # The named leaves stay apart from the others, so that a confident row keeps its digits.
    others_shift = tl.full([ROWS], NONE, tl.float64)
    named_shift = others_shift
    first = 0
    while first < parts:
        part = _load_parts(arrays, row, rows, first + lanes, parts)
        others_shift = tl.maximum(others_shift, tl.max(part.a + part.sums.log_others, 1))
        named_shift = tl.maximum(named_shift, tl.max(part.a + part.sums.log_named, 1))
        first += COLUMNS
    others_shift = tl.where(others_shift == NONE, 0.0, others_shift)
    named_shift = tl.where(named_shift == NONE, 0.0, named_shift)

    zero = tl.zeros([ROWS], tl.float64)
    others, named, squares, zz, ss, zs, mass, tau, tau_z = (
        zero,
        zero,
        zero,
        zero,
        zero,
        zero,
        zero,
        zero,
        zero,
    )
    first = 0
    while first < parts:
        part = _load_parts(arrays, row, rows, first + lanes, parts)
        a, sigma, n, sums = part.a, part.sigma, part.n, part.sums
        others += tl.sum(tl.exp(a + sums.log_others - others_shift[:, None]), 1)
        named += tl.sum(tl.exp(a + sums.log_named - named_shift[:, None]), 1)
        squares += tl.sum(sums.norm_squared, 1)
        zz += tl.sum(sums.zz + a * (2 * sums.z + n * a), 1)
        ss += tl.sum(sums.ss + sigma * (2 * sums.s + n * sigma), 1)
        zs += tl.sum(sums.zs + a * sums.s + sigma * (sums.z + n * a), 1)
        mass += tl.sum(sums.mass, 1)
        tau += tl.sum(sums.tau, 1)
        tau_z += tl.sum(sums.tau_z + sums.tau * a, 1)
        first += COLUMNS

    log_others, log_named = others_shift + tl.log(others), named_shift + tl.log(named)
    log_total = tl.maximum(log_others, log_named) + _softplus(-tl.abs(log_others - log_named))
    log_named = tl.where(named == 0, log_total, log_named)
    own_loss = _softplus(log_others - log_named)
    cross_entropy = own * own_loss + _difference(tau * log_total, tau_z)

    norm = tl.sqrt(squares)
    i = tl.where(norm < TINY_NORM, 0.0, 1 / norm)
    zz, zs = mass * i * i * zz, i * zs
    target_norms = tl.where(soft != 0, given_norms, ss / tl.where(mass == 0, 1.0, mass))
    loss = beta * cross_entropy + alpha * _difference(zz + target_norms, 2 * zs)
    tl.store(losses + row, tl.where(counted, loss, 0.0), row < rows)

    of_others = (beta * (own + tau))[:, None]
    of_named = (beta * (tau * tl.exp(-own_loss) - own * tl.exp(log_others - log_total)))[:, None]
    of_z, of_s = (2 * alpha * mass * i * i)[:, None], (-2 * alpha * i)[:, None]
    of_x = (-2 * alpha * i * i * (zz - zs))[:, None]
    first = 0
    while first < parts:
        part = _load_parts(arrays, row, rows, first + lanes, parts)
        sums = part.sums
        part_others = of_others * tl.exp(part.a + sums.log_others - log_total[:, None])
        part_named = of_named * tl.exp(part.a + sums.log_named - log_named[:, None])
        constant = of_z * part.a + of_s * part.sigma
        values = Coefficients(
            part_others,
            tl.where(sums.log_others == NONE, sums.log_named, sums.log_others),
            part_named,
            tl.where(sums.log_named == NONE, sums.log_others, sums.log_named),
            of_z,
            of_s,
            -beta,
            constant,
            part_others + part_named + of_z * sums.z + of_s * sums.s - beta * sums.tau + part.n * constant,
            of_x,
        )
        for field in tl.static_range(COEFFICIENT_FIELDS):
            value = tl.where(counted[:, None], values[field], 0.0)
            tl.store(coefficients + part.at * COEFFICIENT_FIELDS + field, value, part.valid)
        first += COLUMNS


def shard_top(top: TopInput, soft: bool) -> tuple[Tensor, Tensor]:
    parts, rows = top.offsets.shape
    losses = top.offsets.new_empty(rows, dtype=torch.float64)
    coefficients = losses.new_empty(parts, rows, COEFFICIENT_FIELDS.value)
    block = BLOCK.for_batch(rows)
    grid = (triton.cdiv(rows, block.rows), 1)
    shard_top_kernel.launch(grid, block, *top, losses, coefficients, int(soft), parts, rows)
    return losses, coefficients
