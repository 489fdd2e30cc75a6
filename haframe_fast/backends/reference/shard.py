"""A shard's two passes, as `Summary` and `Coefficients` define them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...interface.backend import CLASS, IGNORED, Coefficients, LossOptions, Summary
from ...tables.shard import ShardTables
from .tree import CHUNK, Levels, add_at, prepare_tree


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


def _leaves(
    layout: Shard, features: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions
) -> _Leaves:
    x = features.to(layout.direction.dtype)
    w = torch.ones_like(layout.direction) if weight is None else weight.to(x.dtype)
    kept, floor = options.target_shares(layout.total_classes)
    tau = (floor * w).expand_as(x)
    if target.is_floating_point():
        named, weighted = torch.zeros_like(x, dtype=torch.bool), w * target
        tau = tau + kept * weighted
    else:
        kind, begin, end = target.T[:, :, None]
        named = (begin <= layout.positions) & (layout.positions < end)
        weighted = w * (named & (kind == CLASS))
    return _Leaves(x, layout.logits(x), named, weighted, layout.times_similarity(weighted), tau)


def shard_summaries(
    layout: Shard, features: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions
) -> Tensor:
    def sums(values: Tensor) -> Tensor:
        return add_at(values.new_zeros(layout.num_parts, len(values)), layout.leaf_parts, values.T).T

    def log_sums(z: Tensor, mask: Tensor) -> Tensor:
        z, floor = z.masked_fill(~mask, -torch.inf), z.new_full((len(z), layout.num_parts), -1e300)
        shift = floor.scatter_reduce(1, layout.leaf_parts.expand_as(z), z, "amax")
        return shift + sums((z - shift[:, layout.leaf_parts]).exp()).log()

    results, step = [], max(1, CHUNK // features.shape[1])
    for rows, targets in zip(features.split(step), target.split(step)):
        x, z, named, weighted, s, tau = _leaves(layout, rows, targets, weight, options)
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
        results.append(torch.stack(summary, 2))
    return torch.cat(results)


def shard_gradient(
    layout: Shard,
    features: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    coefficients: Tensor,
) -> Tensor:
    grad, step = torch.empty_like(features), max(1, CHUNK // features.shape[1])
    for rows, targets, given, out in zip(
        *(part.split(step) for part in (features, target, coefficients, grad))
    ):
        x, z, named, _, s, tau = _leaves(layout, rows, targets, weight, options)
        c = Coefficients(*given[:, layout.leaf_parts].unbind(2))
        g = torch.where(named, c.named * (z - c.named_shift).exp(), c.others * (z - c.others_shift).exp())
        g = g + c.of_z * z + c.of_s * s + c.of_tau * tau + c.constant
        dx = layout.transpose(g) + c.downward * layout.direction + c.of_x * x
        out.copy_(dx if targets.is_floating_point() else torch.where(targets[:, :1] == IGNORED, 0, dx))
    return grad
