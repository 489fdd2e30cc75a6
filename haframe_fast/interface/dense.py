"""The dense loss as two library matrix products around a back end's fused row kernel."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.blocks import row_chunks
from .._core.tensors import check_label_range, no_autocast, widest_float
from ..tables.dense import DenseTables
from . import common
from .backend import Call, LossResult
from .products import full_float32, products

CHUNK_ELEMENTS = {"cpu": 2**22, "cuda": 2**26}  # of each scratch matrix


class Chunk(NamedTuple):
    """One call of a row kernel. All tensors are contiguous, and all but labels of `sum_dtype`.

    The kernel writes `terms`. Given `grad`, it also replaces `logits` by the loss's gradient in
    them, and fills `grad` with the part that comes through |x|, both over `divisor`. It writes
    zeros for an ignored row and where the divisor is 0, and reports a label out of range.
    """

    logits: Tensor  # [rows, K]
    features: Tensor  # [rows, D]
    call: Call  # with these rows' target
    cosine_targets: Tensor  # [rows, K], or with `by_label` [K, K]
    by_label: bool
    inv_norms: Tensor  # [K]
    divisor: Tensor  # a scalar
    terms: Tensor  # [rows, 2]; the cosine term is sum(w * q) * |cos - cosine_targets|^2
    grad: Tensor | None  # [rows, D]


def chunked_loss(
    row_kernel: Callable[[Chunk], None], tables: DenseTables, features: Tensor, call: Call, out: Tensor | None
) -> LossResult:
    _, target, weight, term_weights, options = call
    vectors, device = tables.vectors, features.device
    (classes, dim), dtype = vectors.shape, vectors.dtype
    results = common.Results(features, call, dtype, out)
    divisor, grad = results.divisor, results.grad

    with (
        no_autocast(device) if torch.is_autocast_enabled(device.type) else nullcontext(),
        full_float32(device),
    ):
        frame = products(vectors, features)
        norms = _similarity_norms(tables) if target.is_floating_point() else None
        for rows in row_chunks(features.shape[0], max(classes, dim), CHUNK_ELEMENTS[device.type]):
            given, labels, terms = _part(features, rows), _part(target, rows), _part(results.terms, rows)
            x, spread, ancestors = given if given.dtype == dtype else given.to(dtype), None, None
            z = frame.logits(given, x)
            if results.logits is not None:
                results.logits[rows] = z
            if options.partial_labels and norms is None:
                ancestors = _ancestor_rows(z, labels, call)  # the row kernel ignores them, and leaves zeros
                labels = labels.masked_fill(labels >= classes, options.ignore_index)
            if norms is not None:
                cosines, spread = _mean_targets(tables, labels, weight, norms)
            elif tables.cosine_targets is not None:
                cosines = tables.cosine_targets[rows]
            elif tables.similarity is not None:
                cosines = tables.similarity
            else:
                cosines = tables.similarity_rows(labels.clamp(0, classes - 1))
            dx = None
            if grad is not None:
                dx = _part(grad, rows) if grad.dtype == dtype else torch.empty_like(x)
            by_label, of_rows = cosines is tables.similarity, call._replace(target=labels)
            row_kernel(Chunk(z, x, of_rows, cosines, by_label, tables.inv_norms, divisor, terms, dx))
            if spread is not None:
                terms[:, 1] += spread
            if ancestors is not None:
                places, cross_entropy, logit_grad = ancestors
                terms[places, 0] += cross_entropy
                if dx is not None:
                    z[places] += logit_grad.mul_(term_weights[1] * common.grad_factor(divisor))
            if grad is not None and dx is not None:
                frame.add_transposed(z, dx)
                if grad.dtype != dtype:
                    results.store_grad(rows, dx)
    return results.reduced()


def _part(values: Tensor, rows: slice) -> Tensor:
    """``values[rows]``, without the cost of a view where that is all of them."""
    return values if rows.stop - rows.start == values.shape[0] else values[rows]


def _ancestor_rows(z: Tensor, labels: Tensor, call: Call) -> tuple[Tensor | slice, Tensor, Tensor]:
    """The rows with an ancestor label, their cross-entropy, and its gradient in their logits."""
    tables, _, weight, _, options = call
    assert tables.ancestor_spans is not None
    labels = labels.masked_fill(labels == options.ignore_index, 0)
    check_label_range(labels, tables.num_classes + len(tables.ancestor_spans))
    # Picking rows would make a GPU wait for the host, so there the other rows get zeros.
    rows = (labels >= tables.num_classes).nonzero()[:, 0] if z.is_cpu else slice(None)
    labels = labels[rows]
    named, is_class = common.classes_below(tables, labels), labels < tables.num_classes
    cross_entropy, grad = common.ancestor_cross_entropy(z[rows], named, labels, weight, options)
    return rows, cross_entropy.masked_fill_(is_class, 0), grad.masked_fill_(is_class[:, None], 0)


def _similarity_norms(tables: DenseTables) -> Tensor:
    """|S[k]|^2 for each class."""
    wide = widest_float(tables.vectors.device)
    if tables.similarity is not None:
        blocks = (tables.similarity[rows] for rows in row_chunks(len(tables.vectors), len(tables.vectors)))
        return torch.cat([torch.linalg.vector_norm(block, dim=1, dtype=wide) for block in blocks]).square()
    units = tables.vectors * tables.inv_norms[:, None]
    return (units @ (units.T @ units) * units).sum(1, dtype=wide)


def _mean_targets(
    tables: DenseTables, target: Tensor, weight: Tensor | None, norms: Tensor
) -> tuple[Tensor, Tensor]:
    """The mean of S[k] over a probability target, and the part of the cosine term that no feature changes.

    That part is the variance of S[k]. It is taken about the likeliest class's row, so its error
    shrinks with the share of the other classes, and is 0 for a one-hot target.
    """
    weighted = target if weight is None else target * weight[: target.shape[1]]
    mass, first = weighted.sum(1), weighted.argmax(1)
    others = weighted.scatter(1, first[:, None], 0)
    # In units of the second class's share, the product below is exact for a blend of two classes.
    unit = others.abs().amax(1).clamp_min(torch.finfo(target.dtype).tiny)
    others /= unit[:, None]
    if tables.similarity is not None:
        shift = others @ tables.similarity
    else:
        shift = ((others * tables.inv_norms) @ tables.vectors @ tables.vectors.T).mul_(tables.inv_norms)
    row, rest = tables.similarity_rows(first), others.sum(1, dtype=norms.dtype)
    shift.addcmul_(row, rest.to(row.dtype)[:, None], value=-1)
    distances = (
        others.to(norms.dtype) @ norms - rest * norms[first] - 2 * (row * shift).sum(1, dtype=norms.dtype)
    )
    shift *= torch.where(mass == 0, 0, unit / mass)[:, None]
    spread = unit * distances - mass * torch.linalg.vector_norm(shift, dim=1, dtype=norms.dtype).square()
    spread = torch.where(weighted.amin(1) < 0, spread, spread.clamp_min(0))
    return shift.add_(row), spread.to(mass.dtype)
