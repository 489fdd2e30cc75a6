"""The loss of a dense frame, in two passes over the classes: one for the sums, and one for the gradient.

For a `SMALL` frame the kernel takes both matrix products itself, and sums the gradient in registers. Else it
is the row kernel between two library products, and does a `Chunk`.
"""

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
from .launch import Block, Kernel, Pointer
from .root import Sums, root_coefficients, store_loss
from .rows import (
    DIVISOR_GIVEN,
    LOWEST,
    Call,
    Goal,
    Outputs,
    add_exps,
    as_mask,
    check_labels,
    class_weight,
    exp,
    float16_gain,
    goal_of,
    grad_factor,
    inverse_norm,
    merge_exps,
    row_sum,
    store_rounded,
    term_weights,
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
    vectors: Pointer  # read only with `SMALL`
    inv_norms: Pointer
    cosines: Pointer
    source: int
    dim: int


class Work(NamedTuple):
    """A pack of rows, with pointers to the start of each row's features and logits."""

    call: Call
    frame: Frame
    goal: Goal
    features: tl.tensor
    logits: tl.tensor
    inv_norm: tl.tensor  # 1 / |x|


class Classes(NamedTuple):
    """One class for each column, or zeros past the last."""

    valid: tl.tensor
    is_pivot: tl.tensor
    inv_lengths: tl.tensor  # of their vectors
    z: tl.tensor
    cos: tl.tensor
    residual: tl.tensor  # cos minus its target
    tau: tl.tensor  # without the label's own


@triton.jit
def _times_vectors(starts: tl.tensor, frame: Frame, labels: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """The products of the rows at `starts` with the vectors of `labels`."""
    total = tl.full((starts.shape[0], labels.shape[0]), 0, tl.float32)
    done = 0
    while done < frame.dim:
        column = done + tl.arange(0, DEPTH)
        inside = column < frame.dim
        left = tl.load(starts + column, inside, 0.0).to(tl.float32)
        right = tl.load(frame.vectors + labels * frame.dim + column[:, None], valid & inside[:, None], 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
        done += DEPTH
    return total


@triton.jit
def _load_classes(work: Work, labels: tl.tensor, SMALL: tl.constexpr) -> Classes:
    call, frame, goal = work.call, work.frame, work.goal
    valid, is_pivot = labels < call.classes, labels == goal.pivot
    inv_lengths = tl.load(frame.inv_norms + labels, valid, 0.0)
    if SMALL and frame.source == BY_PRODUCT:
        similarity = _times_vectors(frame.vectors + goal.pivot * frame.dim, frame, labels, valid)
        similarity *= tl.load(frame.inv_norms + goal.pivot) * inv_lengths
    else:
        row = tl.where(frame.source == BY_LABEL, goal.pivot.to(tl.int64), goal.rows.index)
        similarity = tl.load(frame.cosines + row * call.classes + labels, valid, 0.0)
    if SMALL:
        z, probability = _times_vectors(work.features, frame, labels, valid), 0.0
    else:
        z = tl.load(work.logits + labels, valid, 0.0)
        probability = tl.load(goal.probabilities + labels, valid & ~is_pivot & as_mask(call.soft != 0), 0.0)
    tau = tl.where(valid, class_weight(call, labels, valid) * (call.kept * probability + call.floor), 0.0)
    cos = z * inv_lengths * work.inv_norm
    return Classes(valid, is_pivot, inv_lengths, z, cos, cos - similarity, tau)


@triton.jit
def _sum_classes(work: Work, need_logits: tl.tensor, SMALL: tl.constexpr, COLUMNS: tl.constexpr) -> Sums:
    lanes = tl.arange(0, COLUMNS)
    zero = tl.full((work.logits + lanes).shape, 0, tl.float32)
    shift, others, pivot_z, squares, radial, tau, tau_z = zero + LOWEST, zero, zero, zero, zero, zero, zero
    start = 0
    while start < work.call.classes:
        classes = _load_classes(work, start + lanes, SMALL)
        z, is_other = classes.z, classes.valid & ~classes.is_pivot
        if SMALL and need_logits != 0:
            store_rounded(work.logits + start + lanes, z, classes.valid & work.goal.rows.exists)
        shift, others = add_exps(shift, others, tl.where(is_other, z, LOWEST), is_other.to(tl.float32))
        pivot_z = tl.where(classes.is_pivot, z, pivot_z)
        squares += classes.residual * classes.residual
        radial += classes.residual * classes.cos
        tau, tau_z = tau + classes.tau, tau_z + classes.tau * z
        start += COLUMNS
    shift, others = merge_exps(shift, others)
    cosine, radial = work.goal.mass * row_sum(squares), work.goal.mass * row_sum(radial)
    return Sums(shift, others, row_sum(pivot_z), 1.0, cosine, radial, row_sum(tau), row_sum(tau_z))


@Kernel
def dense_loss_kernel(
    features: Pointer, logits: Pointer, need_logits: tl.int32, outputs: Outputs, call: Call, frame: Frame,
    SMALL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = SMALL_DIM if SMALL else COLUMNS  # features at a time: all of a small frame's
    check_labels(call, COLUMNS // 4)
    goal = goal_of(call, tl.program_id(0), None, not SMALL, ROWS)
    rows, dim, columns = goal.rows, frame.dim, tl.arange(0, WIDTH)
    features += rows.index * dim
    zero = tl.full((features + columns).shape, 0, tl.float32)

    squares, start = zero, 0
    while start < dim:
        x = tl.load(features + start + columns, start + columns < dim, 0.0).to(tl.float32)
        squares += x * x
        start += WIDTH
    work = Work(
        call, frame, goal, features, logits + rows.index * call.classes, inverse_norm(row_sum(squares))
    )
    sums = _sum_classes(work, need_logits, SMALL, COLUMNS)
    store_loss(call, outputs, goal, sums)

    if call.need_grad != 0:
        alpha, beta = term_weights(call, grad_factor(call, ROWS * COLUMNS))
        root = root_coefficients(sums, goal.own, goal.mass, work.inv_norm, alpha, beta)
        tl.debug_barrier()  # all threads have read the logits
        through_logits, start = zero, 0
        while start < call.classes:
            labels = start + tl.arange(0, COLUMNS)
            classes = _load_classes(work, labels, SMALL)
            g = tl.where(classes.is_pivot, root.named, root.others * exp(classes.z - root.others_shift))
            g += root.of_tau * classes.tau - root.of_s * goal.mass * classes.residual * classes.inv_lengths
            g = tl.where(classes.valid & rows.counted, g, 0.0)
            if SMALL:
                inside = classes.valid[:, None] & (columns < dim)
                vectors = tl.load(frame.vectors + labels[:, None] * dim + columns, inside, 0.0)
                through_logits = tl.dot(g, vectors, through_logits, input_precision="ieee")
            else:
                tl.store(work.logits + labels, g, classes.valid & rows.exists)
            start += COLUMNS

        start = 0
        while start < dim:
            column = start + columns
            dx = through_logits + root.of_x * tl.load(features + column, column < dim, 0.0).to(tl.float32)
            dx = tl.where(rows.counted, dx, 0.0)
            if outputs.grad.dtype.element_ty == tl.float16:  # a chunk is never of that type
                dx *= float16_gain(rows, tl.max(tl.abs(dx), 1, keep_dims=True), outputs.grad_scale, True)
            store_rounded(outputs.grad + rows.index * dim + column, dx, (column < dim) & rows.exists)
            start += WIDTH


def row_loss(chunk: Chunk) -> None:
    (count, classes), dim, unused = chunk.logits.shape, chunk.features.shape[1], chunk.divisor
    block = (SHORT_ROWS if max(classes, dim) <= LONGEST_SHORT_ROW else LONG_ROWS).for_batch(count)
    call = make_call(chunk.call, classes, classes, chunk.divisor, DIVISOR_GIVEN)
    outputs = Outputs(unused if chunk.grad is None else chunk.grad, unused, chunk.terms, unused, by_row=0)
    source = BY_LABEL if chunk.by_label else BY_ROW
    frame = Frame(unused, chunk.inv_norms, chunk.cosine_targets, source.value, dim)
    grid = triton.cdiv(count, block.rows), 1
    dense_loss_kernel.launch(grid, block, chunk.features, chunk.logits, 0, outputs, call, frame, False)


def dense_loss(
    tables: DenseTables, features: Tensor, given: backend.Call, out: Tensor | None = None
) -> LossResult:
    (classes, dim), options = tables.vectors.shape, given.options
    is_small = dim <= SMALL_DIM.value and classes <= MOST_SMALL_CLASSES
    if not is_small or given.target.is_floating_point() or options.partial_labels:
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
    arguments = features, features if logits is None else logits, int(options.need_logits), batch.outputs
    grid = triton.cdiv(len(features), SMALL_BLOCK.rows), 1
    dense_loss_kernel.launch(grid, SMALL_BLOCK, *arguments, batch.call, frame, True)
    return batch.result(logits)
