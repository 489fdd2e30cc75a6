"""The loss of a dense frame: one launch for a small frame, and else a row kernel between two products."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from haframe_fast.interface import backend
from haframe_fast.interface.backend import LossResult
from haframe_fast.interface.dense import Chunk, chunked_loss
from haframe_fast.tables.dense import DenseTables

from .batch import Batch, make_call
from .dense_sums import (
    Totals,
    add_tile,
    finish_rows,
    fold,
    label_totals,
    logit_grad,
    merge_lanes,
    no_sums,
    target_tile,
    weighted_target,
    zero_lanes,
)
from .launch import Block, Kernel, Pointer
from .rows import (
    FACTOR_GIVEN,
    Call,
    Outputs,
    Rows,
    check_labels,
    float16_gain,
    grad_factor,
    inverse_norm,
    labelled_rows,
    row_sum,
    store_rounded,
    store_terms,
)

SHORT_ROWS = Block(rows=1, columns=128, warps=1)
LONG_ROWS = Block(rows=1, columns=1024, warps=8)
LONGEST_SHORT_ROW = 512
SMALL_BLOCK = Block(rows=16, columns=32, warps=8, registers=255)
SMALL_DIM = tl.constexpr(128)
MOST_SMALL_CLASSES = 1024  # a program takes all classes in turn, so beyond this the library's products win
DEPTH = tl.constexpr(16)  # features in one `tl.dot`: without tensor cores, a deeper one spills

# Where the cosine targets come from.
BY_ROW, BY_LABEL, BY_PRODUCT = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Frame(NamedTuple):
    vectors: Pointer
    inv_norms: Pointer
    cosines: Pointer
    source: int
    dim: int


@triton.jit
def _times_vectors(starts: tl.tensor, frame: Frame, labels: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """The products of the rows at `starts` with the vectors of `labels`."""
    total = tl.full((starts.shape[0], labels.shape[1]), 0, tl.float32)
    done = 0
    while done < frame.dim:
        column = done + tl.arange(0, DEPTH)
        left = tl.load(starts + column[None, :], column[None, :] < frame.dim, 0.0).to(tl.float32)
        right = tl.load(
            frame.vectors + labels * frame.dim + column[:, None], valid & (column[:, None] < frame.dim), 0.0
        )
        total = tl.dot(left, right, total, input_precision="ieee")
        done += DEPTH
    return total


@triton.jit
def _given_cosines(call: Call, rows: Rows, frame: Frame) -> tl.tensor:
    return (
        frame.cosines + tl.where(frame.source == BY_LABEL, rows.label.to(tl.int64), rows.index) * call.classes
    )


@triton.jit
def _small_tile(call: Call, rows: Rows, frame: Frame, features: tl.tensor, labels: tl.tensor) -> tuple:
    """The logits, cosine targets and inverse lengths of the classes `labels`."""
    valid = labels < call.classes
    inv_norms = tl.load(frame.inv_norms + labels, valid, 0.0)
    if frame.source == BY_PRODUCT:
        target = _times_vectors(frame.vectors + rows.label * frame.dim, frame, labels, valid)
        target *= tl.load(frame.inv_norms + rows.label) * inv_norms
    else:
        target = tl.load(_given_cosines(call, rows, frame) + labels, valid, 0.0)
    return _times_vectors(features, frame, labels, valid), target, inv_norms


@Kernel
def small_loss_kernel(
    features: Pointer, logits: Pointer, need_logits: tl.int32, outputs: Outputs, call: Call, frame: Frame,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Two passes over the classes: one for the loss, and one that sums the gradient in registers."""
    check_labels(call, COLUMNS)
    classes, dim, grad = call.classes, frame.dim, outputs.grad
    rows = labelled_rows(call, tl.program_id(0), False, ROWS)
    starts, column = features + rows.index * dim, tl.arange(0, SMALL_DIM)[None, :]
    x = tl.load(starts + column, column < dim, 0.0).to(tl.float32)
    totals = label_totals(call, rows, row_sum(x * x))
    inv_norm, lanes = inverse_norm(totals.norm_squared), no_sums(ROWS, COLUMNS)

    start = 0
    while start < classes:
        labels = (start + tl.arange(0, COLUMNS))[None, :]
        valid = labels < classes
        z, similarity, inv_lengths = _small_tile(call, rows, frame, starts, labels)
        if need_logits != 0:
            store_rounded(logits + rows.index * classes + labels, z, valid & rows.exists)
        tau, pivot = target_tile(call, rows, totals, labels, valid, False)
        cos = z * inv_lengths * inv_norm
        residual = cos - similarity
        lanes = add_tile(lanes, z, tau, pivot, valid, residual * residual, residual * cos)
        start += COLUMNS
    factor = grad_factor(call, ROWS * COLUMNS)
    cross_entropy, cosine, slopes = finish_rows(call, rows, totals, merge_lanes(lanes), factor)
    store_terms(call, outputs, rows, cross_entropy, cosine)

    if call.need_grad != 0:
        dx = tl.full((ROWS, SMALL_DIM), 0, tl.float32)
        start = 0
        while start < classes:
            vector = start + tl.arange(0, COLUMNS)
            labels = vector[None, :]
            valid = labels < classes
            z, similarity, inv_lengths = _small_tile(call, rows, frame, starts, labels)
            tau, pivot = target_tile(call, rows, totals, labels, valid, False)
            residual = z * inv_lengths * inv_norm - similarity
            g = logit_grad(slopes, z, tau, pivot, valid, residual * inv_lengths)
            inside = (vector[:, None] < classes) & (column < dim)
            right = tl.load(frame.vectors + vector[:, None] * dim + column, inside, 0.0)
            dx = tl.dot(g, right, dx, input_precision="ieee")
            start += COLUMNS
        # Loading x again is cheaper than holding it through both loops.
        dx -= slopes.radial * tl.load(starts + column, column < dim, 0.0).to(tl.float32)
        if grad.dtype.element_ty == tl.float16:
            dx *= float16_gain(rows, tl.max(tl.abs(dx), 1, keep_dims=True), outputs.grad_scale, rows.exists)
        store_rounded(
            grad + rows.index * dim + column, tl.where(rows.counted, dx, 0.0), (column < dim) & rows.exists
        )


@triton.jit
def _row_totals(
    call: Call, rows: Rows, features: tl.tensor, dim: tl.tensor, SOFT: tl.constexpr, COLUMNS: tl.constexpr
) -> Totals:
    zero = zero_lanes(features.shape[0], COLUMNS)
    squares, mass, size = zero, zero, zero
    start = 0
    while start < dim:
        column = start + tl.arange(0, COLUMNS)
        x = tl.load(features + column, column < dim, 0.0)
        squares += fold(x * x)
        start += COLUMNS
    if SOFT:
        start = 0
        while start < call.classes:
            labels = start + tl.arange(0, COLUMNS)
            _, masses = weighted_target(call, rows, labels, labels < call.classes)
            mass += fold(masses)
            size += fold(tl.abs(masses))
            start += COLUMNS
        totals = Totals(row_sum(squares), row_sum(mass), row_sum(size))
    else:
        totals = label_totals(call, rows, row_sum(squares))
    return totals


@triton.jit
def _row_tile(
    logits: tl.tensor,
    cosines: tl.tensor,
    inv_norms: tl.tensor,
    totals: Totals,
    labels: tl.tensor,
    valid: tl.tensor,
) -> tuple:
    z, inv_lengths = tl.load(logits + labels, valid, 0.0), tl.load(inv_norms + labels, valid, 0.0)
    cos = z * inv_lengths * inverse_norm(totals.norm_squared)
    return z, cos, cos - tl.load(cosines + labels, valid, 0.0), inv_lengths


@Kernel
def row_loss_kernel(
    logits: Pointer, features: Pointer, grad: Pointer, terms: Pointer, call: Call, frame: Frame,
    SOFT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Does a `Chunk`: the terms, the gradient in the logits in their place, and the gradient through |x|."""
    check_labels(call, COLUMNS // 4)
    classes, dim, inv_norms = call.classes, frame.dim, frame.inv_norms
    rows = labelled_rows(call, tl.program_id(0), SOFT, ROWS)
    logit_rows, feature_rows = logits + rows.index * classes, features + rows.index * dim
    cosine_rows = _given_cosines(call, rows, frame)
    totals = _row_totals(call, rows, feature_rows, dim, SOFT, COLUMNS)

    lanes = no_sums(ROWS, COLUMNS)
    start = 0
    while start < classes:
        labels = start + tl.arange(0, COLUMNS)
        valid = labels < classes
        z, cos, residual, inv_lengths = _row_tile(logit_rows, cosine_rows, inv_norms, totals, labels, valid)
        tau, pivot = target_tile(call, rows, totals, labels, valid, SOFT)
        lanes = add_tile(lanes, z, tau, pivot, valid, residual * residual, residual * cos)
        start += COLUMNS
    cross_entropy, cosine, slopes = finish_rows(call, rows, totals, merge_lanes(lanes), tl.load(call.factor))
    tl.store(terms + 2 * rows.index, cross_entropy, rows.exists)
    tl.store(terms + 2 * rows.index + 1, cosine, rows.exists)

    if call.need_grad != 0:
        tl.debug_barrier()  # all threads have read the logits
        start = 0
        while start < classes:
            labels = start + tl.arange(0, COLUMNS)
            valid = labels < classes
            z, cos, residual, inv_lengths = _row_tile(
                logit_rows, cosine_rows, inv_norms, totals, labels, valid
            )
            tau, pivot = target_tile(call, rows, totals, labels, valid, SOFT)
            g = logit_grad(slopes, z, tau, pivot, valid, residual * inv_lengths)
            tl.store(logit_rows + labels, tl.where(rows.counted, g, 0.0), valid & rows.exists)
            start += COLUMNS
        start = 0
        while start < dim:
            column = start + tl.arange(0, COLUMNS)
            dx = -slopes.radial * tl.load(feature_rows + column, column < dim, 0.0)
            tl.store(
                grad + rows.index * dim + column,
                tl.where(rows.counted, dx, 0.0),
                (column < dim) & rows.exists,
            )
            start += COLUMNS


def row_loss(chunk: Chunk) -> None:
    (count, classes), dim = chunk.logits.shape, chunk.features.shape[1]
    block = (SHORT_ROWS if max(classes, dim) <= LONGEST_SHORT_ROW else LONG_ROWS).for_batch(count)
    call = make_call(chunk.call, classes, classes, chunk.factor, FACTOR_GIVEN)
    grad = chunk.features if chunk.grad is None else chunk.grad
    source = BY_LABEL if chunk.by_label else BY_ROW
    frame = Frame(
        chunk.inv_norms, chunk.inv_norms, chunk.cosine_targets, source.value, dim
    )  # reads no vector
    grid, tensors = (triton.cdiv(count, block.rows), 1), (chunk.logits, chunk.features, grad, chunk.terms)
    row_loss_kernel.launch(grid, block, *tensors, call, frame, bool(call.soft))


def dense_loss(
    tables: DenseTables, features: Tensor, given: backend.Call, out: Tensor | None = None
) -> LossResult:
    (classes, dim), options = tables.vectors.shape, given.options
    if (
        dim > SMALL_DIM.value
        or classes > MOST_SMALL_CLASSES
        or given.target.is_floating_point()
        or options.partial_labels
    ):
        return chunked_loss(row_loss, tables, features, given, out)
    if tables.cosine_targets is not None:
        cosines, source = tables.cosine_targets, BY_ROW
    elif tables.similarity is not None:
        cosines, source = tables.similarity, BY_LABEL
    else:
        cosines, source = tables.vectors, BY_PRODUCT
    batch = Batch(features, given, classes, classes, out)
    frame = Frame(tables.vectors, tables.inv_norms, cosines, source.value, dim)
    logits = features.new_empty(len(features), classes) if options.need_logits else None
    tensors = features, features if logits is None else logits
    grid = triton.cdiv(len(features), SMALL_BLOCK.rows), 1
    small_loss_kernel.launch(
        grid, SMALL_BLOCK, *tensors, int(options.need_logits), batch.outputs, batch.call, frame
    )
    return batch.result(logits)
