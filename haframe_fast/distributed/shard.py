"""One rank's run of positions, and its steps through a back end, with no communication."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .. import backends
from .._core.blocks import row_chunks
from .._core.tensors import sum_type
from ..interface.backend import (
    ANCESTOR,
    CLASS,
    IGNORED,
    Coefficients,
    LossOptions,
    RowFacts,
    Summary,
    TopInput,
)
from ..ops import self_check
from ..tables.shard import ShardTables
from ..tables.tree import TreeTables
from .top import Top

UPWARD, LOG_OTHERS, LOG_NAMED, MASS = map(
    Summary._fields.index, ["upward", "log_others", "log_named", "mass"]
)
DOWNWARD = Coefficients._fields.index("downward")


def split_positions(num_classes: int, ranks: int) -> tuple[int, ...]:
    """The bounds of the runs that a `DTensor` gives the ranks. The last runs can be shorter, or empty."""
    return tuple(min(num_classes, rank * -(-num_classes // ranks)) for rank in range(ranks + 1))


class Shard:
    """The run `index` among those between `bounds`. Class weights are given by label, for all labels."""

    def __init__(self, tables: TreeTables, bounds: Sequence[int], index: int, device: torch.device) -> None:
        self.bounds, self.begin, self.end, self.device = bounds, bounds[index], bounds[index + 1], device
        self.tables, self.top = ShardTables(tables, self.begin, self.end), Top(tables, bounds, device)
        self.key, self.size = (tables.key, *bounds, index), self.end - self.begin
        counts = self.top.part_counts
        self.parts = slice(sum(counts[:index]), sum(counts[: index + 1]))
        spans = np.concatenate([tables.positions[:, None] + [0, 1], tables.ancestor_spans])
        self.all_labels = torch.tensor(tables.labels, device=device)  # the label at each position
        self.labels = self.all_labels[self.begin : self.end]
        self.leaf_parts = torch.tensor(self.tables.leaf_parts, device=device)
        self._spans = torch.tensor(spans.clip(self.begin, self.end) - self.begin, device=device)
        self._norms = torch.tensor(tables.similarity_norms[tables.positions], device=device)

    def local_labels(self, labels: Tensor, ignore_index: int) -> Tensor:
        """As `Backend.shard_summaries` takes them."""
        counted = labels != ignore_index
        kind = torch.where(counted, torch.where(labels < len(self.all_labels), CLASS, ANCESTOR), IGNORED)
        return torch.cat([kind[:, None], self._spans[labels * counted] * counted[:, None]], 1)

    def row_facts(self, target: Tensor, weight: Tensor | None, options: LossOptions) -> Tensor:
        """The `RowFacts` of labels, or of probabilities over all classes."""
        zeros = self._norms.new_zeros(len(target))
        if target.is_floating_point():
            norms = self._norms if weight is None else self._norms * weight
            blocks = row_chunks(*target.shape, 2**24)
            facts = RowFacts(zeros + 1, zeros, torch.cat([target[rows].double() @ norms for rows in blocks]))
        else:
            counted, (kept, _) = target != options.ignore_index, options.target_shares(len(self.all_labels))
            own = counted if weight is None else weight[target * counted] * counted
            facts = RowFacts(counted.double(), kept * own.double(), zeros)
        return torch.stack(facts, 1)


class Steps:
    """A shard's three steps in one call. Features are [rows, shard.size], and not of float16."""

    def __init__(self, shard: Shard, weight: Tensor | None, options: LossOptions, soft: bool) -> None:
        self.shard, self.options, self.soft = shard, options, soft
        self.weight = None if weight is None else weight[shard.labels]
        self.backend = self.top_backend = options.backend
        if options.backend == "cuda":  # which leaves the top to Triton, as it does dense frames
            on_gpu = shard.device.type == "cuda"
            self.top_backend = (
                backends.choose("auto", shard.device, torch.float32, True) if on_gpu else "reference"
            )

    def checked(self, dtype: torch.dtype) -> Steps:
        """These steps, on back ends that have passed their self-checks for features of `dtype`."""
        shard, auto, (_, floor) = self.shard, self.options.may_fall_back, self.options.target_shares(1)
        if shard.size:
            variant = (
                "shard",
                shard.key,
                self.soft,
                self.weight is None,
                floor > 0,
                self.options.need_logits,
            )
            trial = partial(self._trial, dtype, top_backend="reference")
            self.backend = self_check.sound_backend(variant, self.backend, auto, shard.device, dtype, trial)
            auto = auto or self.top_backend != self.options.backend
            variant, trial = ("top", shard.key, self.soft), partial(self._trial, torch.float32, "reference")
            name = self.top_backend
            self.top_backend = self_check.sound_backend(
                variant, name, auto, shard.device, torch.float32, trial
            )
        return self

    def summarize(self, features: Tensor, target: Tensor) -> Tensor:
        """[rows, own parts, 12], for `local_labels` or for the probabilities of `shard.labels`."""
        if not self.shard.size:
            return features.new_empty(len(features), 0, len(Summary._fields), dtype=torch.float64)
        backend = backends.load(self.backend)
        return backend.shard_summaries(self._layout(), features, target, self.weight, self.options)

    def cross_top(self, summaries: Tensor, facts: Tensor, term_weights: Tensor) -> tuple[Tensor, Tensor]:
        """From [all parts, rows, 12] summaries to each row's loss and [all parts, rows, 10] coefficients."""
        top = self.shard.top
        offsets = top.logit_offsets(summaries.select(2, UPWARD))
        similarities = top.similarities(summaries.select(2, MASS))
        given = TopInput(summaries, offsets, similarities, top.sizes, facts, term_weights)
        losses, coefficients = backends.load(self.top_backend).shard_top(given, self.soft)
        sums = coefficients.select(2, DOWNWARD)
        sums.copy_(top.downward(sums))
        return losses, coefficients

    def gradient(self, features: Tensor, target: Tensor, coefficients: Tensor) -> Tensor:
        """From [rows, own parts, 10] coefficients."""
        if not self.shard.size:
            return torch.empty_like(features)
        backend = backends.load(self.backend)
        return backend.shard_gradient(
            self._layout(), features, target, self.weight, self.options, coefficients
        )

    def log_probabilities(self, features: Tensor, join: Callable[[Tensor], Tensor]) -> Tensor:
        """Those of this run's classes. `join` makes values on all parts from each run's own."""
        shard = self.shard
        unnamed = torch.tensor([ANCESTOR, 0, 0], device=shard.device).repeat(len(features), 1)
        own = self.summarize(features, unnamed)[:, :, [UPWARD, LOG_OTHERS]]
        upward, log_sums = join(own.transpose(0, 1)).unbind(2)
        if not shard.size:
            return features
        offsets = shard.top.logit_offsets(upward)
        offsets = (offsets - (offsets + log_sums).logsumexp(0))[shard.parts].T
        logits = backends.load(self.backend).tree_product(self._layout(), features, False)
        return logits.add_(offsets.to(logits.dtype)[:, shard.leaf_parts])

    def _layout(self) -> object:
        return self.shard.tables.layout(backends.load(self.backend).prepare_shard, self.shard.device)

    def _trial(self, dtype: torch.dtype, backend: str, top_backend: str) -> dict[str, Tensor]:
        """The results for made-up rows whose features and targets lie in this run alone."""
        shard, device, results = self.shard, self.shard.device, {}
        classes, options = len(shard.all_labels), self.options._replace(ignore_index=-100)
        weight = None if self.weight is None else torch.linspace(0.5, 1.5, classes, device=device)
        weight = None if weight is None else weight.to(sum_type(dtype))
        term_weights = torch.tensor([0.4, 0.6], dtype=torch.float64, device=device)
        steps = Steps(shard, weight, options, self.soft)
        steps.backend, steps.top_backend = backend, top_backend
        for rows in self_check.trial_rows(classes, device):
            features = self_check.noise((rows, shard.size), device).to(dtype)
            target = self_check.made_up_target(rows, shard.size, None if self.soft else shard.size, device)
            if self.soft:
                local = target.to(sum_type(dtype))
                target = local.new_zeros(rows, classes).index_copy_(1, shard.labels, local)
            else:
                target = target.where(target < 0, shard.labels[target.clamp_min(0)])
                local = shard.local_labels(target, options.ignore_index)
            summaries = term_weights.new_zeros(len(shard.top.sizes), rows, len(Summary._fields))
            summaries[:, :, LOG_OTHERS], summaries[:, :, LOG_NAMED] = (
                shard.top.sizes.log()[:, None],
                -torch.inf,
            )
            summaries[shard.parts] = steps.summarize(features, local).transpose(0, 1)
            losses, coefficients = steps.cross_top(
                summaries, shard.row_facts(target, weight, options), term_weights
            )
            own = coefficients[shard.parts].transpose(0, 1).contiguous()
            results[f"loss of {rows} rows"] = losses
            results[f"gradient of {rows} rows"] = steps.gradient(features, local, own)
            if options.need_logits:
                product = backends.load(backend).tree_product(steps._layout(), features, False)
                results[f"product of {rows} rows"] = product
        return results


def sharded_in_one_process(
    backend: str,
    tables: TreeTables,
    runs: int,
    features: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
) -> tuple[Tensor, Tensor]:
    """Each row's loss at alpha 0.4, and the gradient. It checks the shard kernels with no process group."""
    device, dtype, soft = features.device, sum_type(features.dtype), target.is_floating_point()
    term_weights = torch.tensor([0.4, 0.6], dtype=torch.float64, device=device)
    options, weight = options._replace(backend=backend), None if weight is None else weight.to(dtype)
    inputs = {}
    for index in range(runs):
        shard = Shard(tables, split_positions(tables.num_classes, runs), index, device)
        steps = Steps(shard, weight, options, soft)
        local = (
            target[:, shard.labels].to(dtype) if soft else shard.local_labels(target, options.ignore_index)
        )
        inputs[steps] = features[:, shard.begin : shard.end].contiguous(), local
    summaries = torch.cat([each.summarize(*given) for each, given in inputs.items()], 1)
    facts = shard.row_facts(target.to(dtype) if soft else target, weight, options)
    losses, coefficients = steps.cross_top(summaries.transpose(0, 1).contiguous(), facts, term_weights)
    grads = [
        each.gradient(*given, coefficients[each.shard.parts].transpose(0, 1).contiguous())
        for each, given in inputs.items()
    ]
    return losses, torch.cat(grads, 1)
