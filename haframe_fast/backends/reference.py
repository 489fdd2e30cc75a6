"""The reference and fallback: the formulas in plain PyTorch, on any device, in float64 where it has that."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._core.tensors import check_label_range, no_autocast, sum_type, widest_float
from ..interface import common
from ..interface.backend import LossOptions, LossResult
from ..interface.common import scale_grad
from ..tables.dense import TINY_NORM, DenseTables
from ..tables.tree import TreeTables
from ..taxonomy.tree import path_sums

__all__ = ["dense_loss", "prepare_tree", "scale_grad", "tree_inverse", "tree_loss", "tree_product", "why_not"]

CHUNK = 2**21  # elements of a batch in flight at once


def why_not(device: torch.device, dtype: torch.dtype, dense: bool) -> str | None:
    return None


@dataclass(frozen=True)
class Levels:
    """All nodes, leaves included, sorted by depth. Values on them are [nodes, rows]."""

    sizes: list[int]  # nodes at each depth
    parents: tuple[Tensor, ...]  # for each depth, every node's parent within the depth above
    theta: Tensor  # [nodes, 1]
    rho: Tensor
    weight: Tensor
    energy: Tensor  # [K], |S[k]|^2
    signs: Tensor  # [K, 1]
    feature_nodes: Tensor  # the leaf of each feature
    class_nodes: Tensor  # the leaf of each label

    def place(self, values: Tensor, leaves: Tensor) -> Tensor:
        return values.new_zeros(len(self.theta), values.shape[1]).index_copy(0, leaves, values)

    def up(self, values: Tensor, factor: Tensor | None = None) -> Tensor:
        """``t[v] = values[v] + sum(factor[child] * t[child])``"""
        levels = list(values.split(self.sizes))
        factors = None if factor is None else factor.split(self.sizes)
        for depth in range(len(levels) - 1, 0, -1):
            below = levels[depth] if factors is None else levels[depth] * factors[depth]
            levels[depth - 1] = _add_at(levels[depth - 1], self.parents[depth], below)
        return torch.cat(levels)

    def down(self, values: Tensor, factor: Tensor | None = None) -> Tensor:
        """``a[v] = values[v] + factor[v] * a[parent]``"""
        levels = list(values.split(self.sizes))
        factors = None if factor is None else factor.split(self.sizes)
        for depth in range(1, len(levels)):
            above = levels[depth - 1].index_select(0, self.parents[depth])
            levels[depth] = levels[depth] + (above if factors is None else above * factors[depth])
        return torch.cat(levels)

    def logits(self, x: Tensor) -> Tensor:
        t = self.up(self.place(self.signs * x.T, self.feature_nodes), self.rho)
        return self.down(self.theta * t).index_select(0, self.class_nodes).T

    def transpose(self, g: Tensor) -> Tensor:
        u = self.up(self.place(g.T, self.class_nodes))
        return (self.signs * self.down(self.theta * u, self.rho).index_select(0, self.feature_nodes)).T

    def times_similarity(self, q: Tensor) -> Tensor:
        return self.down(self.weight * self.up(self.place(q.T, self.class_nodes)))[self.class_nodes].T


def _add_at(totals: Tensor, index: Tensor, values: Tensor) -> Tensor:
    # Each of these repeats bit for bit on its device, and the other does not.
    if totals.device.type == "cuda":
        return totals.index_put((index,), values, accumulate=True)
    return totals.scatter_add(0, index[:, None].expand_as(values), values)


def prepare_tree(tables: TreeTables, device: torch.device) -> Levels:
    inner, leaf_weight = len(tables.weight), tables.leaf_weight[tables.leaf_parent]
    parent = np.append(tables.nodes.parent, tables.leaf_parent)
    depth = path_sums(parent, (parent >= 0).astype(np.int64))
    order = np.argsort(depth, kind="stable")
    place = np.argsort(order)
    sizes = np.bincount(depth)
    within = place - (np.cumsum(sizes) - sizes)[depth]

    # S[k, j]^2 is the sum, over the common ancestors of k and j, of each one's rise in level^2.
    squares = np.append(tables.similarity, np.ones(tables.num_classes)) ** 2
    classes_below = np.append(tables.nodes.end - tables.nodes.begin, np.ones(tables.num_classes))
    energy = path_sums(parent, classes_below * (squares - np.append(0, squares[parent[1:]])))

    def real(values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=widest_float(device), device=device)

    def on_nodes(of_inner: np.ndarray, of_leaves: np.ndarray) -> Tensor:
        return real(np.append(of_inner, of_leaves)[order, None])

    with torch.inference_mode(False):
        return Levels(
            sizes=sizes.tolist(),
            parents=torch.tensor(within[parent[order]], device=device).split(sizes.tolist()),
            theta=on_nodes(tables.theta, leaf_weight**0.5),
            rho=on_nodes(tables.rho, leaf_weight**-0.5),
            weight=on_nodes(tables.weight, leaf_weight),
            energy=real(energy[inner + tables.positions]),
            signs=real(tables.signs[:, None]),
            feature_nodes=torch.tensor(place[inner:], device=device),
            class_nodes=torch.tensor(place[inner + tables.positions], device=device),
        )


def tree_product(layout: Levels, rows: Tensor, transpose: bool) -> Tensor:
    product = layout.transpose if transpose else layout.logits
    chunks = [rows] if torch.compiler.is_compiling() else rows.split(max(1, CHUNK // rows.shape[1]))
    return torch.cat([product(chunk.to(layout.theta.dtype)).to(rows.dtype) for chunk in chunks]).contiguous()


def tree_inverse(layout: Levels, logits: Tensor) -> Tensor:
    """The x with ``W x = logits``.

    With ``p[v] = sum(rho[child] * t[child])`` as it would be if nothing were added above the
    children, ``t[v] = p[v] - q[v] * a[v]``. Solving that for a[v] gives one sweep each way.
    """
    z = layout.place(logits.T.to(layout.theta.dtype), layout.class_nodes)
    is_leaf = layout.place(torch.ones_like(layout.signs), layout.class_nodes)
    # For an inner node rho = 1 / (1 + theta q). A leaf starts from p = z, and passes on z / c.
    p = layout.up(z, layout.rho**2)
    kept = (1 - is_leaf) * layout.rho
    # What reaches a leaf from above is a[parent]; the leaf's own equation then gives its feature.
    above = layout.down(layout.theta * kept * p, kept + is_leaf)
    x = layout.signs * ((z - above) * layout.rho)[layout.feature_nodes]
    return x.T.to(logits.dtype).contiguous()


def tree_loss(
    layout: Levels,
    features: Tensor,
    target: Tensor,
    weight: Tensor | None,
    mix: Tensor,
    options: LossOptions,
    out: Tensor | None = None,
) -> LossResult:
    def targets(share: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        return layout.times_similarity(share), share @ layout.energy

    frame = _Frame(layout.logits, layout.transpose, targets, torch.ones_like(layout.energy))
    return _loss(frame, features, target, weight, mix, options, out)


def dense_loss(
    tables: DenseTables,
    features: Tensor,
    target: Tensor,
    weight: Tensor | None,
    mix: Tensor,
    options: LossOptions,
    out: Tensor | None = None,
) -> LossResult:
    vectors = tables.vectors.to(widest_float(features.device))
    inv_norms = DenseTables.of(vectors).inv_norms
    units = vectors * inv_norms[:, None]

    def targets(share: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        if tables.cosine_targets is not None:
            mean = tables.cosine_targets[rows].to(units.dtype)
        else:
            mean = share @ units @ units.T
        return mean, mean.square().sum(1) if energy is None else share @ energy

    with no_autocast(features.device):
        energy = (units @ (units.T @ units) * units).sum(1) if target.is_floating_point() else None
        frame = _Frame(lambda x: x @ vectors.T, lambda g: g @ vectors, targets, inv_norms)
        return _loss(frame, features, target, weight, mix, options, out)


@dataclass(frozen=True)
class _Frame:
    logits: Callable[[Tensor], Tensor]
    transpose: Callable[[Tensor], Tensor]
    # The means of S[k] and of |S[k]|^2 over a distribution of k, for these rows of the batch.
    targets: Callable[[Tensor, slice], tuple[Tensor, Tensor]]
    inv_norms: Tensor


def _loss(
    frame: _Frame,
    features: Tensor,
    target: Tensor,
    weight: Tensor | None,
    mix: Tensor,
    options: LossOptions,
    out: Tensor | None = None,
) -> LossResult:
    num_classes, wide = len(frame.inv_norms), frame.inv_norms.dtype
    w = torch.ones_like(frame.inv_norms) if weight is None else weight.to(wide)
    alpha, beta = mix.to(wide)
    mean = options.reduction == "mean"
    divisor = common.mean_divisor(target, weight, options.ignore_index, wide) if mean else None
    factor = 1.0 if divisor is None else common.grad_factor(divisor)
    row_terms = features.new_empty(2, len(features), dtype=wide)
    grad, grad_scale = common.empty_grad(features, options, out)
    logits = features.new_empty(len(features), num_classes) if options.need_logits else None

    step = max(1, CHUNK // max(num_classes, features.shape[1]))
    for rows in (slice(start, start + step) for start in range(0, len(features), step)):
        x = features[rows].to(wide)
        q, counted = _distribution(target[rows], num_classes, options.ignore_index, wide)
        z = frame.logits(x)

        tau = w * ((1 - options.label_smoothing) * q + options.label_smoothing / num_classes)
        cross_entropy, g = _cross_entropy(z, tau)

        norm = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        inv_norm = torch.where(norm < TINY_NORM, 0, 1 / norm)
        cos = z * frame.inv_norms * inv_norm
        mass = (w * q).sum(1, keepdim=True)
        mean_row, mean_energy = frame.targets(w * q / torch.where(mass == 0, 1, mass), rows)
        r = cos - mean_row
        spread = mean_energy - mean_row.square().sum(1) if target.is_floating_point() else 0
        cosine = mass[:, 0] * (r.square().sum(1) + spread)

        row_terms[:, rows] = torch.where(counted, torch.stack([cross_entropy, cosine]), 0)
        if logits is not None:
            logits[rows] = z
        if grad is not None:
            pull = 2 * alpha * mass * inv_norm
            dx = frame.transpose(beta * g + pull * r * frame.inv_norms)
            dx = dx - pull * (r * cos).sum(1, keepdim=True) * inv_norm * x
            dx = torch.where(counted[:, None], dx * factor, 0)
            common.store_grad(dx, grad[rows], None if grad_scale is None else grad_scale[rows])

    loss, terms = common.reduce_terms(row_terms, mix, divisor, options)
    return LossResult(
        loss.to(sum_type(features.dtype)), terms.to(sum_type(features.dtype)), grad, grad_scale, logits
    )


def _distribution(
    target: Tensor, num_classes: int, ignore_index: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The target as [rows, K] probabilities, and the rows that count."""
    if target.is_floating_point():
        return target.to(dtype), target.new_ones(len(target), dtype=torch.bool)
    counted = target != ignore_index
    labels = target * counted
    if target.device.type != "meta":
        check_label_range(labels, num_classes)
    return (labels[:, None] == torch.arange(num_classes, device=target.device)).to(dtype), counted


def _cross_entropy(z: Tensor, tau: Tensor) -> tuple[Tensor, Tensor]:
    """``-sum(tau * log_softmax(z))`` and its gradient, both exact also where one class has nearly all."""
    top, index = z.max(1, keepdim=True)
    others = (z - top).exp().scatter(1, index, 0)
    rest, total = others.sum(1, keepdim=True), tau.sum(1, keepdim=True)
    loss = (tau * (top - z + rest.log1p())).sum(1)
    g = (total * others / (1 + rest) - tau).scatter(1, index, 0)
    return loss, g.scatter(1, index, -g.sum(1, keepdim=True))  # the gradient sums to 0
