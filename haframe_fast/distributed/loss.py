"""The exchange in the middle of a sharded layer's chunk loop. Each chunk of rows takes two collectives."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.tensors import sum_type
from ..interface import common
from ..interface.backend import LossResult
from ..ops.loss import Call
from .ranks import Ranks
from .shard import Shard, Targets


class Exchange:
    """The `Team` of one call, whose target is this rank's own."""

    def __init__(self, ranks: Ranks, shard: Shard, call: Call) -> None:
        self.ranks, self.shard, self.call = (
            ranks,
            shard,
            call._replace(term_weights=call.term_weights.clone()),
        )
        self.labels = None if call.target.is_floating_point() else ranks.team_rows(call.target)
        self.row_weights = call.term_weights.new_empty(sum(ranks.counts))

    def chunk_loss(self, features: Tensor, rows: slice, out: Tensor | None) -> LossResult:
        ranks, shard, call, options = self.ranks, self.shard, self.call, self.call.options
        if self.labels is None:
            counts, own = ranks.counts_within(rows)
            columns = ranks.split_columns(call.target[own][:, shard.all_labels], counts, shard.bounds)
            targets = shard.probability_targets(columns)
        else:
            targets = shard.label_targets(self.labels[rows], call.weight, options.ignore_index)
        self.row_weights[rows] = targets.weight
        features = features.float() if features.dtype == torch.float16 else features
        arguments = (options.backend, features, targets, call.weight, options)
        # Each rank steps over the top for a share of the rows, so traffic grows no faster than the batch.
        shares = [len(share) for share in targets.weight.tensor_split(ranks.team.size())]
        own_targets = Targets(*(each.split(shares)[ranks.index] for each in targets))
        messages = ranks.to_owners(shard.summarize(*arguments), shares)
        factor = torch.ones_like(own_targets.weight)
        replies = shard.step(messages, own_targets, call.term_weights, factor, options)
        reply = ranks.from_owners(replies, shares)
        grad_scale = None
        if out is not None and shard.size:
            _, grad_scale = common.empty_grad(out, options._replace(need_grad=True), out)
            common.store_grad(shard.gradient(*arguments, reply), out, grad_scale)
        return LossResult(reply[:, 0], reply, out, grad_scale, None)

    def reduce(self, losses: Tensor) -> tuple[Tensor, Tensor]:
        rows, self.team_rows = self.ranks.all_rows(torch.stack([losses.double(), self.row_weights], 1))
        reduction, dtype = self.call.options.reduction, sum_type(losses.dtype)
        if reduction == "none":
            return rows[:, 0].to(dtype, copy=True), losses.new_ones(())
        total, divisor = rows.sum(0)
        divisor = divisor if reduction == "mean" else torch.ones_like(divisor)
        return (total / divisor).to(dtype), common.grad_factor(divisor)

    def join_upstream(self, upstream: Tensor) -> Tensor:
        total = self.ranks.add_up(upstream.clone(memory_format=torch.contiguous_format))
        return total[self.team_rows] if self.call.options.reduction == "none" else total
