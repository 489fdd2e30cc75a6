"""The step over the top of a sharded tree: from every part's summary to the loss and its coefficients.

Each rank takes it for a share of the rows, in float64. The top has a few nodes for each rank and level.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ..interface.backend import Coefficients, Summary
from ..tables.dense import TINY_NORM
from ..tables.shard import ShardTables, cut_nodes
from ..tables.tree import TreeTables


class Top:
    """The cut nodes, and below them the parts of all the runs between `bounds`, in order."""

    def __init__(self, tables: TreeTables, bounds: Sequence[int], device: torch.device) -> None:
        cut = cut_nodes(tables.nodes, bounds)
        above, sizes = [], []
        for begin, end in pairwise(bounds):
            shard = ShardTables(tables, begin, end)
            above.append(shard.part_above)
            sizes.append((shard.nodes.end - shard.nodes.begin)[shard.parts])
        self.part_counts = [len(each) for each in above]  # for each run
        self.num_cut, parts = len(cut), sum(self.part_counts)

        def tensor(values: np.ndarray) -> Tensor:
            return torch.tensor(values, device=device)

        self.sizes = tensor(np.concatenate(sizes).astype(np.float64)[:, None])
        self.theta, self.weight = (
            tensor(np.append(values[cut], np.zeros(parts))[:, None])
            for values in (tables.theta, tables.weight)
        )

        # Pointer jumping: each step reaches twice as far up, so a deep tree takes few of them.
        jump = np.searchsorted(cut, np.concatenate([tables.nodes.parent[cut], *above]))
        factors = np.stack([np.ones(len(jump)), np.append(tables.rho[cut], np.ones(parts))])
        factors[:, 0] = 0  # nothing lies above the root
        self._steps: list[tuple[Tensor, Tensor]] = []
        while factors[0].any():
            self._steps.append((tensor(jump), tensor(factors[:, :, None])))
            jump, factors = jump[jump], factors * factors[:, jump]

    def _up(self, of_parts: Tensor, with_rho: bool) -> Tensor:
        values = torch.nn.functional.pad(of_parts, (0, 0, self.num_cut, 0))
        for jump, factors in self._steps:
            values = values.index_put((jump,), factors[int(with_rho)] * values, accumulate=True)
        return values

    def _down(self, values: Tensor, with_rho: bool) -> Tensor:
        for jump, factors in self._steps:
            values = values + factors[int(with_rho)] * values[jump]
        return values[self.num_cut :]

    def logit_offsets(self, upward: Tensor) -> Tensor:
        """What the top adds to the logits of each part. Values on parts are [parts, rows]."""
        return self._down(self.theta * self._up(upward, True), False)

    def downward(self, gradient_sums: Tensor) -> Tensor:
        """The transpose of `logit_offsets`."""
        return self._down(self.theta * self._up(gradient_sums, False), True)

    def step(
        self,
        summaries: Tensor,
        own: Tensor,
        target_norms: Tensor | None,
        term_weights: Tensor,
        factor: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Each row's loss, and the [rows, parts, 10] coefficients of its gradient.

        Args:
            summaries: [rows, parts, 12].
            own: [rows], ``(1 - e) * w[label]``, or 0 for probabilities.
            target_norms: [rows], ``sum(w * q * |S[k]|^2)`` for probabilities.
            term_weights: alpha and beta.
            factor: [rows], by which each row's gradient is multiplied.
        """
        part, n = Summary(*summaries.permute(2, 1, 0)), self.sizes
        alpha, beta = term_weights[:, None] * factor
        a = self.logit_offsets(part.upward)
        sigma = self._down(self.weight * self._up(part.mass, False), False)

        # The named leaves stay apart from the others, so that a confident row keeps its digits.
        log_others, log_named = a + part.log_others, a + part.log_named
        all_others, all_named = log_others.logsumexp(0), log_named.logsumexp(0)
        log_total, tau = torch.logaddexp(all_others, all_named), part.tau.sum(0)
        all_named = torch.where(all_named == -torch.inf, log_total, all_named)
        own_loss = torch.logaddexp(torch.zeros_like(own), all_others - all_named)
        cross_entropy = own * own_loss + (part.tau * (log_total - a) - part.tau_z).sum(0).clamp_min(0)

        norm, mass = part.norm_squared.sum(0).sqrt(), part.mass.sum(0)
        i = torch.where(norm < TINY_NORM, 0, 1 / norm)
        zz = mass * i * i * (part.zz + a * (2 * part.z + n * a)).sum(0)
        zs = i * (part.zs + a * part.s + sigma * (part.z + n * a)).sum(0)
        if target_norms is None:
            ss = (part.ss + sigma * (2 * part.s + n * sigma)).sum(0)
            target_norms = ss / torch.where(mass == 0, 1, mass)
        cosine = (zz - 2 * zs + target_norms).clamp_min(0)

        others = beta * (own + tau) * (log_others - log_total).exp()
        named = (
            beta * (tau * (-own_loss).exp() + own * torch.expm1(-own_loss)) * (log_named - all_named).exp()
        )
        of_z, of_s = 2 * alpha * mass * i * i, -2 * alpha * i
        constant = of_z * a + of_s * sigma
        sums = others + named + of_z * part.z + of_s * part.s - beta * part.tau + n * constant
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
            downward=self.downward(sums),
            of_x=-2 * alpha * i * i * (zz - zs),
        )
        stacked = torch.stack(torch.broadcast_tensors(*coefficients), 2).transpose(0, 1)
        return term_weights[0] * cosine + term_weights[1] * cross_entropy, stacked
