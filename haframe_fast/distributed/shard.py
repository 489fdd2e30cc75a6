"""One rank's run of positions: its passes through a back end, with no communication."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import backends
from .._core.tensors import sum_type
from ..interface.backend import ANCESTOR, CLASS, IGNORED, Coefficients, LossOptions, Summary
from ..tables.shard import ShardTables
from ..tables.tree import TreeTables
from .top import Top


def split_positions(num_classes: int, ranks: int) -> tuple[int, ...]:
    """The bounds of the runs that a `DTensor` gives the ranks. The last runs can be shorter, or empty."""
    return tuple(min(num_classes, rank * -(-num_classes // ranks)) for rank in range(ranks + 1))


class Targets(NamedTuple):
    """A batch's targets as one shard needs them."""

    local: Tensor  # as `Backend.shard_summaries` takes them
    weight: Tensor  # float64, w[label]; 1 for probabilities, and 0 for an ignored row
    counted: Tensor  # bool


class Shard:
    """The run `index` among those between `bounds`. Class weights are given by label, for all labels."""

    def __init__(self, tables: TreeTables, bounds: Sequence[int], index: int, device: torch.device) -> None:
        self.bounds, self.begin, self.end, self.device = bounds, bounds[index], bounds[index + 1], device
        self.tables, self.top = ShardTables(tables, self.begin, self.end), Top(tables, bounds, device)
        self.size, counts = self.end - self.begin, self.top.part_counts
        self.parts = slice(sum(counts[:index]), sum(counts[: index + 1]))
        spans = np.concatenate([tables.positions[:, None] + [0, 1], tables.ancestor_spans])
        self.all_labels = torch.tensor(tables.labels, device=device)  # the label at each position
        self._spans = torch.tensor(spans.clip(self.begin, self.end) - self.begin, device=device)
        self._norms = torch.tensor(tables.similarity_norms[self.begin : self.end], device=device)
        self._leaf_parts = torch.tensor(self.tables.leaf_parts, device=device)
        self.labels = self.all_labels[self.begin : self.end]

    def label_targets(self, labels: Tensor, weight: Tensor | None, ignore_index: int) -> Targets:
        counted = labels != ignore_index
        labels = labels * counted
        kind = torch.where(counted, torch.where(labels < len(self.all_labels), CLASS, ANCESTOR), IGNORED)
        local = torch.cat([kind[:, None], self._spans[labels] * counted[:, None]], 1)
        return Targets(local, (counted if weight is None else weight[labels] * counted).double(), counted)

    def probability_targets(self, columns: Tensor) -> Targets:
        """From the probabilities of `labels`."""
        ones = columns.new_ones(len(columns), dtype=torch.float64)
        return Targets(columns, ones, ones.bool())

    def summarize(
        self, backend: str, features: Tensor, targets: Targets, weight: Tensor | None, options: LossOptions
    ) -> Tensor:
        """What this run sends the others: its summaries, and each row's share of `target_norms`."""
        rows, fields = len(features), len(Summary._fields)
        message = features.new_zeros(rows, 1 + max(self.top.part_counts) * fields, dtype=torch.float64)
        if self.size:
            arguments = self._arguments(backend, features, targets, weight)
            summaries = backends.load(backend).shard_summaries(*arguments, options).flatten(1)
            message[:, 1 : 1 + summaries.shape[1]] = summaries
            if targets.local.is_floating_point():
                norms = self._norms if weight is None else self._norms * weight[self.labels]
                message[:, 0] = targets.local.double() @ norms
        return message

    def step(
        self, messages: Tensor, targets: Targets, term_weights: Tensor, factor: Tensor, options: LossOptions
    ) -> Tensor:
        """From all runs' messages about some rows to the replies: each row's loss, then its coefficients."""
        if targets.local.is_floating_point():
            own, norms = torch.zeros_like(targets.weight), messages[:, :, 0].sum(0)
        else:
            kept, _ = options.target_shares(self.bounds[-1])
            own, norms = kept * targets.weight, None
        summaries = self._all_parts(messages[:, :, 1:].unflatten(2, (-1, len(Summary._fields))))
        loss, coefficients = self.top.step(summaries, own, norms, term_weights, factor)
        counts = self.top.part_counts
        replies = loss.new_zeros(len(counts), len(loss), 1 + max(counts) * len(Coefficients._fields))
        replies[:, :, 0] = loss
        for reply, run in zip(replies, coefficients.split(counts, 1)):
            reply[:, 1 : 1 + run.shape[1] * run.shape[2]] = run.flatten(1)
        return torch.where(targets.counted[:, None], replies, 0)

    def gradient(
        self,
        backend: str,
        features: Tensor,
        targets: Targets,
        weight: Tensor | None,
        options: LossOptions,
        reply: Tensor,
    ) -> Tensor:
        if not self.size:
            return torch.empty_like(features)
        coefficients = reply[:, 1:].unflatten(1, (-1, len(Coefficients._fields)))[:, : len(self.tables.parts)]
        arguments = self._arguments(backend, features, targets, weight)
        return backends.load(backend).shard_gradient(*arguments, options, coefficients.contiguous())

    def log_probabilities(self, backend: str, features: Tensor, stack: Callable[[Tensor], Tensor]) -> Tensor:
        """Those of this run's classes. `stack` gathers a tensor from all runs."""
        unnamed = torch.tensor([ANCESTOR, 0, 0], device=self.device).expand(len(features), 3)
        targets = Targets(unnamed, unnamed[:, 1].double(), unnamed[:, 0].bool())
        options = LossOptions(-100, "none", 0.0, False, False)
        message = self.summarize(backend, features, targets, None, options)
        own = Summary(*message[:, 1:].unflatten(1, (-1, len(Summary._fields))).unbind(2))
        upward, log_sums = self._all_parts(stack(torch.stack([own.upward, own.log_others], 2))).unbind(2)
        if not self.size:
            return features
        offsets = self.top.logit_offsets(upward.T).T
        offsets = (offsets - (offsets + log_sums).logsumexp(1, keepdim=True))[:, self.parts]
        logits = backends.load(backend).tree_product(self._layout(backend), features, False)
        return logits.add_(offsets.to(logits.dtype)[:, self._leaf_parts])

    def _all_parts(self, padded: Tensor) -> Tensor:
        """From [runs, rows, most parts, fields] to [rows, parts, fields]."""
        return torch.cat([run[:, :count] for run, count in zip(padded, self.top.part_counts)], 1)

    def _layout(self, backend: str) -> object:
        return self.tables.layout(backends.load(backend).prepare_shard, self.device)

    def _arguments(
        self, backend: str, features: Tensor, targets: Targets, weight: Tensor | None
    ) -> tuple[object, Tensor, Tensor, Tensor | None]:
        layout = self._layout(backend)
        dtype, target = sum_type(features.dtype), targets.local
        target = target.to(dtype) if target.is_floating_point() else target
        return (
            layout,
            features,
            target.contiguous(),
            None if weight is None else weight[self.labels].to(dtype),
        )


def sharded_in_one_process(
    backend: str,
    tables: TreeTables,
    runs: int,
    features: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    upstream: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row's loss at alpha 0.4, and the gradient. It checks the shard kernels with no process group."""
    device, bounds = features.device, split_positions(tables.num_classes, runs)
    term_weights = torch.tensor([0.4, 0.6], dtype=torch.float64, device=device)
    factor = term_weights.new_ones(len(features)) if upstream is None else upstream.to(term_weights)
    calls = []
    for shard in (Shard(tables, bounds, index, device) for index in range(runs)):
        if target.is_floating_point():
            targets = shard.probability_targets(target[:, shard.labels])
        else:
            targets = shard.label_targets(target, weight, options.ignore_index)
        x = features[:, shard.begin : shard.end].contiguous()
        calls.append((shard, (backend, x, targets, weight, options)))
    messages = torch.stack([shard.summarize(*arguments) for shard, arguments in calls])
    replies = shard.step(messages, targets, term_weights, factor, options)
    grads = [shard.gradient(*arguments, reply) for (shard, arguments), reply in zip(calls, replies)]
    return replies[0, :, 0], torch.cat(grads, 1)
