"""The exchange in the middle of a sharded layer's chunk loop. Each chunk of rows takes two collectives."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..interface.common import divisor_of
from ..ops.chunks import even_chunks
from .ranks import Ranks
from .shard import Steps


def pass_type(dtype: torch.dtype) -> torch.dtype:
    """The type of a shard's passes. They leave float16, which could not hold the gradient."""
    return torch.float32 if dtype == torch.float16 else dtype


class Exchange:
    """The `Team` of one call, whose target is this rank's own.

    Each rank crosses the top for an equal share of a chunk's rows, so traffic grows no faster than the batch.
    """

    def __init__(self, ranks: Ranks, steps: Steps, dtype: torch.dtype) -> None:
        self.ranks, self.steps, self.call, self.dtype = ranks, steps, steps.call, dtype
        if steps.soft:
            facts = ranks.team_rows(steps.row_facts(self.call.target))
        else:
            labels = ranks.team_rows(self.call.target)
            facts = steps.row_facts(labels)
            self.labels = steps.shard.local_labels(labels, self.call.options.ignore_index)

        # Where a share reaches past its chunk, it takes an added row that counts for nothing.
        self.rows, own, shares = len(facts), [], {}
        for chunk in even_chunks(self.rows, ranks.chunk_size):
            shares[chunk.start] = share = -(-(chunk.stop - chunk.start) // ranks.team.size())
            start = chunk.start + ranks.index * share
            own += [row if row < chunk.stop else self.rows for row in range(start, start + share)]
        self.own = torch.tensor(own, dtype=torch.int64, device=facts.device)
        self.facts = dict(zip(shares, F.pad(facts, (0, 0, 0, 1))[self.own].split(list(shares.values()))))
        self.losses: dict[int, Tensor] = {}  # as `facts`, by the chunk's first row

    def run_chunk(self, features: Tensor, rows: slice, need_grad: bool) -> Tensor | None:
        ranks, steps, shard = self.ranks, self.steps, self.steps.shard
        if steps.soft:
            counts, own = ranks.counts_within(rows)
            columns = self.call.target[own].index_select(1, shard.padded_labels)
            target = ranks.split_columns(columns, counts, shard.bounds)
        else:
            target = self.labels[rows]
        features = features.to(pass_type(self.dtype)).contiguous()

        summaries = ranks.to_shares(steps.run_pass(features, target), shard.top.part_counts)
        self.losses[rows.start], coefficients = steps.cross_top(summaries, self.facts[rows.start])
        if not need_grad:
            return None
        coefficients = ranks.from_shares(coefficients, shard.top.part_counts, len(features))
        return steps.run_pass(features, target, coefficients)

    def totals(self) -> tuple[Tensor, Tensor]:
        call, reduction = self.call, self.call.options.reduction
        own = torch.cat([call.term_weights.new_empty(0), *self.losses.values()])
        if reduction == "none":
            losses = own.new_zeros(self.rows + 1).index_put_((self.own,), own)[: self.rows]
            losses, self.team_rows = self.ranks.all_rows(self.ranks.team_sum(losses))
            return losses, own.new_ones(())
        total, divisor = self.ranks.mesh_sum(torch.stack([own.sum(), divisor_of(call, torch.float64)]))
        return total, divisor if reduction == "mean" else own.new_ones(())

    def join_upstream(self, upstream: Tensor) -> Tensor:
        total = self.ranks.mesh_sum(upstream.clone(memory_format=torch.contiguous_format))
        return total[self.team_rows] if self.call.options.reduction == "none" else total
