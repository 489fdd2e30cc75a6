"""One rank's run of positions, and its steps through a back end, with no communication."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import backends
from .._core.blocks import row_chunks
from .._core.table_cache import TableCache
from ..interface.backend import ANCESTOR, CLASS, IGNORED, Call, Coefficients, RowFacts, Summary, TopInput
from ..tables.shard import ShardTables
from ..tables.tree import TreeTables
from .top import Top

UPWARD, LOG_OTHERS, LOG_NAMED = map(Summary._fields.index, ["upward", "log_others", "log_named"])
DOWNWARD = Coefficients._fields.index("downward")


def split_positions(num_classes: int, ranks: int) -> tuple[int, ...]:
    """The bounds of the runs that a `DTensor` gives the ranks. The last runs can be shorter, or empty."""
    return tuple(min(num_classes, rank * -(-num_classes // ranks)) for rank in range(ranks + 1))


class Shard:
    """The run `index` among those between `bounds`."""

    def __init__(self, tables: TreeTables, bounds: Sequence[int], index: int, device: torch.device) -> None:
        self.bounds, self.begin, self.end, self.device = bounds, bounds[index], bounds[index + 1], device
        self.tables, self.top = ShardTables(tables, self.begin, self.end), Top(tables, bounds, device)
        self.key, self.size = (tables.key, *bounds, index), self.end - self.begin
        counts = self.top.part_counts
        self.parts = slice(sum(counts[:index]), sum(counts[: index + 1]))
        self.all_labels = torch.tensor(tables.labels, device=device)  # the label at each position
        self.labels = self.all_labels[self.begin : self.end]
        missing = (len(bounds) - 1) * bounds[1] - bounds[-1]  # for runs of one length
        self.padded_labels = F.pad(self.all_labels, (0, missing))
        self.leaf_parts = torch.tensor(self.tables.leaf_parts, device=device)
        self._spans = torch.tensor(tables.label_spans.clip(self.begin, self.end) - self.begin, device=device)
        self.layouts = TableCache()  # of each back end
        self.norms = torch.tensor(tables.similarity_norms[tables.positions], device=device)

    def local_labels(self, labels: Tensor, ignore_index: int) -> Tensor:
        """As `Backend.shard_pass` takes them."""
        counted = labels != ignore_index
        kind = torch.where(counted, torch.where(labels < len(self.all_labels), CLASS, ANCESTOR), IGNORED)
        return torch.cat([kind[:, None], self._spans[labels * counted] * counted[:, None]], 1)


class Steps:
    """A shard's steps in one call, whose weights cover all labels. Features are not of float16."""

    def __init__(
        self, shard: Shard, call: Call, backend: str | None = None, top_backend: str | None = None
    ) -> None:
        self.shard, self.call, self.soft = shard, call, call.target.is_floating_point()
        self.backend = backend or call.options.backend
        self.top_backend = top_backend or self.backend
        if self.top_backend == "cuda":  # which leaves the top to Triton, as it does dense frames
            on_gpu = shard.device.type == "cuda"
            self.top_backend = (
                backends.choose("auto", shard.device, torch.float32, True) if on_gpu else "reference"
            )
        self._local = call if call.weight is None else call._replace(weight=call.weight[shard.labels])

    def row_facts(self, target: Tensor) -> Tensor:
        """The `RowFacts` of labels, or of probabilities over all classes."""
        norms, weight, options = self.shard.norms, self.call.weight, self.call.options
        zeros = norms.new_zeros(len(target))
        if self.soft:
            norms = norms if weight is None else norms * weight
            blocks = row_chunks(len(target), len(norms), 2**24)
            facts = RowFacts(zeros + 1, zeros, torch.cat([target[rows].double() @ norms for rows in blocks]))
        else:
            counted, (kept, _) = target != options.ignore_index, options.target_shares(len(norms))
            own = counted if weight is None else weight[target * counted] * counted
            facts = RowFacts(counted.double(), kept * own.double(), zeros)
        return torch.stack(facts, 1)

    def run_pass(self, features: Tensor, target: Tensor, coefficients: Tensor | None = None) -> Tensor:
        """`Backend.shard_pass`, for `local_labels` or for the probabilities of `shard.labels`."""
        if self.shard.size:
            call = self._local._replace(target=target)
            return backends.load(self.backend).shard_pass(self._layout(), features, call, coefficients)
        if coefficients is None:
            return features.new_empty(len(features), 0, len(Summary._fields), dtype=torch.float64)
        return torch.empty_like(features)

    def cross_top(self, summaries: Tensor, facts: Tensor) -> tuple[Tensor, Tensor]:
        """From [all parts, rows, 12] summaries to each row's loss and [all parts, rows, 10] coefficients."""
        top, parts = self.shard.top, Summary(*summaries.unbind(2))
        offsets, similarities = top.logit_offsets(parts.upward), top.similarities(parts.mass)
        given = TopInput(summaries, offsets, similarities, top.sizes, facts, self.call.term_weights)
        losses, coefficients = backends.load(self.top_backend).shard_top(given, self.soft)
        sums = coefficients.select(2, DOWNWARD)
        sums.copy_(top.downward(sums))
        return losses, coefficients

    def own_logits(self, features: Tensor) -> Tensor:
        """With nothing above the parts."""
        return backends.load(self.backend).tree_product(self._layout(), features, False)

    def log_probabilities(self, features: Tensor, join: Callable[[Tensor], Tensor]) -> Tensor:
        """Those of this run's classes. `join` makes values on all parts from each run's own."""
        shard = self.shard
        unnamed = torch.tensor([ANCESTOR, 0, 0], device=shard.device).repeat(len(features), 1)
        own = self.run_pass(features, unnamed)[:, :, [UPWARD, LOG_OTHERS]]
        upward, log_sums = join(own.transpose(0, 1)).unbind(2)
        if not shard.size:
            return features
        offsets = shard.top.logit_offsets(upward)
        offsets = (offsets - (offsets + log_sums).logsumexp(0))[shard.parts].T
        return self.own_logits(features).add_(offsets.to(features.dtype)[:, shard.leaf_parts])

    def _layout(self) -> object:
        shard = self.shard
        return shard.layouts.get(backends.load(self.backend).prepare_shard, shard.tables, shard.device)
