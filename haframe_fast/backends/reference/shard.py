"""A shard's two passes and the step between them, as `Summary` and `Coefficients` define them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.blocks import row_chunks
from ...interface.backend import CLASS, IGNORED, Call, Coefficients, RowFacts, Summary, TopInput
from ...tables.dense import TINY_NORM
from ...tables.shard import ShardTables
from .tree import Levels, add_at, prepare_tree


@dataclass(frozen=True)
class Shard(Levels):
    leaf_parts: Tensor  # [n], the part of each leaf
    num_parts: int
    direction: Tensor  # [n], the derivative of its part's upward sum in each feature
    total_classes: int


def prepare_shard(shard: ShardTables, device: torch.device) -> Shard:
    levels = prepare_tree(shard, device)
    root = torch.zeros_like(levels.rho)
    root[0] = 1
    return Shard(
        **vars(levels),
        leaf_parts=torch.tensor(shard.leaf_parts, device=device),
        num_parts=len(shard.parts),
        direction=(levels.signs * levels.down(root, levels.rho)[levels.feature_nodes])[:, 0],
        total_classes=shard.total_classes,
    )


class _Leaves(NamedTuple):
    """[rows, n] each."""

    x: Tensor
    z: Tensor
    named: Tensor
    weighted: Tensor  # w * q
    s: Tensor
    tau: Tensor


def _leaves(layout: Shard, features: Tensor, target: Tensor, call: Call) -> _Leaves:
    x = features.to(layout.direction.dtype)
    w = torch.ones_like(layout.direction) if call.weight is None else call.weight.to(x.dtype)
    kept, floor = call.options.target_shares(layout.total_classes)
    tau = (floor * w).expand_as(x)
    if target.is_floating_point():
        named, weighted = torch.zeros_like(x, dtype=torch.bool), w * target
        tau = tau + kept * weighted
    else:
        kind, begin, end = target.T[:, :, None]
        named = (begin <= layout.positions) & (layout.positions < end)
        weighted = w * (named & (kind == CLASS))
    return _Leaves(x, layout.logits(x), named, weighted, layout.times_similarity(weighted), tau)


def shard_pass(layout: Shard, features: Tensor, call: Call, coefficients: Tensor | None = None) -> Tensor:
    results = []
    for rows in row_chunks(*features.shape):
        target = call.target[rows]
        leaves = _leaves(layout, features[rows], target, call)
        if coefficients is None:
            results.append(_summaries(layout, leaves))
        else:
            dx = _gradient(layout, leaves, coefficients[rows]).to(features.dtype)
            results.append(dx if target.is_floating_point() else dx.masked_fill(target[:, :1] == IGNORED, 0))
    return torch.cat(results).contiguous()


def _gradient(layout: Shard, leaves: _Leaves, coefficients: Tensor) -> Tensor:
    x, z, named, _, s, tau = leaves
    c = Coefficients(*coefficients[:, layout.leaf_parts].unbind(2))
    g = torch.where(named, c.named * (z - c.named_shift).exp(), c.others * (z - c.others_shift).exp())
    g = g + c.of_z * z + c.of_s * s + c.of_tau * tau + c.constant
    return layout.transpose(g) + c.downward * layout.direction + c.of_x * x


def _summaries(layout: Shard, leaves: _Leaves) -> Tensor:
    def sums(values: Tensor) -> Tensor:
        return add_at(values.new_zeros(layout.num_parts, len(values)), layout.leaf_parts, values.T).T

    def log_sums(z: Tensor, mask: Tensor) -> Tensor:
        z, floor = z.masked_fill(~mask, -torch.inf), z.new_full((len(z), layout.num_parts), -1e300)
        shift = floor.scatter_reduce(1, layout.leaf_parts.expand_as(z), z, "amax")
        return shift + sums((z - shift[:, layout.leaf_parts]).exp()).log()

    x, z, named, weighted, s, tau = leaves
    summary = Summary(
        upward=sums(layout.direction * x),
        norm_squared=sums(x * x),
        log_others=log_sums(z, ~named),
        log_named=log_sums(z, named),
        z=sums(z),
        zz=sums(z * z),
        s=sums(s),
        ss=sums(s * s),
        zs=sums(z * s),
        mass=sums(weighted),
        tau=sums(tau),
        tau_z=sums(tau * z),
    )
    return torch.stack(summary, 2)


def _difference(a: Tensor, b: Tensor) -> Tensor:
    """Only negative weights take it truly below 0, so a rounding error counts as 0."""
    return torch.where((a < b) & (b - a < 1e-5 * b.abs()), 0, a - b)


def shard_top(top: TopInput, soft: bool) -> tuple[Tensor, Tensor]:
    part, row = Summary(*top.summaries.unbind(2)), RowFacts(*top.facts.unbind(1))
    a, sigma, n = top.offsets, top.similarities, top.sizes[:, None]
    alpha, beta = top.term_weights

    # The named leaves stay apart from the others, so that a confident row keeps its digits.
    log_others, log_named = a + part.log_others, a + part.log_named
    all_others, all_named = log_others.logsumexp(0), log_named.logsumexp(0)
    log_total, tau = torch.logaddexp(all_others, all_named), part.tau.sum(0)
    all_named = torch.where(all_named == -torch.inf, log_total, all_named)
    own_loss = torch.logaddexp(torch.zeros_like(tau), all_others - all_named)
    cross_entropy = row.own * own_loss + _difference(tau * log_total, (part.tau_z + part.tau * a).sum(0))

    norm, mass = part.norm_squared.sum(0).sqrt(), part.mass.sum(0)
    i = torch.where(norm < TINY_NORM, 0, 1 / norm)
    zz = mass * i * i * (part.zz + a * (2 * part.z + n * a)).sum(0)
    zs = i * (part.zs + a * part.s + sigma * (part.z + n * a)).sum(0)
    ss = (part.ss + sigma * (2 * part.s + n * sigma)).sum(0) / torch.where(mass == 0, 1, mass)
    cosine = _difference(zz + (row.target_norms if soft else ss), 2 * zs)

    others = beta * (row.own + tau) * (log_others - log_total).exp()
    named = (
        beta * (tau * (-own_loss).exp() + row.own * torch.expm1(-own_loss)) * (log_named - all_named).exp()
    )
    of_z, of_s = 2 * alpha * mass * i * i, -2 * alpha * i
    constant = of_z * a + of_s * sigma
    either = torch.maximum(part.log_others, part.log_named)  # a finite shift for an empty set of leaves
    coefficients = Coefficients(
        others=others,
        others_shift=torch.where(part.log_others == -torch.inf, either, part.log_others),
        named=named,
        named_shift=torch.where(part.log_named == -torch.inf, either, part.log_named),
        of_z=of_z,
        of_s=of_s,
        of_tau=-beta,
        constant=constant,
        downward=others + named + of_z * part.z + of_s * part.s - beta * part.tau + n * constant,
        of_x=-2 * alpha * i * i * (zz - zs),
    )
    counted, stacked = row.counted != 0, torch.stack(torch.broadcast_tensors(*coefficients), 2)
    return (alpha * cosine + beta * cross_entropy).where(counted, 0), stacked.where(counted[:, None], 0)
