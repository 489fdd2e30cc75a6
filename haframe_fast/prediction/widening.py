"""Nested answers of a few nodes: from each row's best class, step by step, to the root.

Each step adds the node that gains the most probability for the specificity that it costs, and drops the
nodes below it. The step's *score* is the log of that cost over that gain, or the score before if that is
greater. So one bound on the scores gives all rows the same rate of exchange, which is what makes the mean
specificity greatest for a given accuracy.

Calibration needs only that the answers are nested and depend on their own row alone. All else here bears
on how specific they are. Saved classifiers hold scores, so a change to the steps or to their scores needs a
new format for those.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..taxonomy.node_sums import NodeTables

CANDIDATES = 64  # the nodes of a row that its answers are made of
SHARPNESS = 1.5  # many unlikely classes add up to more probability than their group turns out to have
KNEE = 25.0  # logits further below the runner-up are drawn in, so that sums still tell them apart


def widening_answers(logits: Tensor, tables: NodeTables, max_nodes: int) -> Iterator[tuple[Tensor, Tensor]]:
    """For [rows, K] logits with a finite maximum, each step's float32 scores [rows] and nodes [rows, n].

    An empty place has -1. A row that has reached the root stays there.
    """
    nodes, mass, log_unit = _candidates(logits.to(tables.dtype) * SHARPNESS, tables)
    rows = torch.arange(len(nodes), device=nodes.device)
    inside = tables.holds(nodes[:, None, :], nodes[:, :, None])  # [row, node, node above it]
    add_up = inside.to(mass.dtype)
    sizes = tables.sizes[nodes].to(mass.dtype)
    # An ontology's groups overlap. That is heeded for the candidate classes, and ignored for the rest.
    class_mass = mass * (tables.labels[nodes] < tables.num_classes)
    other_mass = (mass - (class_mass[:, None] @ add_up)[:, 0]).clamp_min(0)

    chosen, covered = torch.zeros_like(inside[:, 0]), torch.zeros_like(inside[:, 0])
    added, scores = torch.ones_like(rows), torch.full_like(log_unit, -torch.inf)
    while True:
        covered |= inside[rows, :, added]
        chosen &= ~inside[rows, :, added]
        chosen[rows, added] = True
        yield scores.float(), nodes.where(chosen, -1).topk(min(max_nodes, nodes.shape[1])).values
        if covered.all():
            return
        own = torch.stack(
            [class_mass * ~covered, other_mass * chosen, sizes * chosen, chosen.to(mass.dtype)], 1
        )
        new_mass, old_mass, old_size, replaced = (own @ add_up).unbind(1)
        gain = new_mass + (other_mass - old_mass).clamp_min(0)
        size = (sizes * chosen).sum(1, keepdim=True) + max_nodes - 1  # so that spare places are cheap to fill
        cost = ((sizes - old_size).clamp_min(1) / size).log1p()
        fits = ~covered & (chosen.sum(1, keepdim=True) - replaced < max_nodes)
        least, added = (cost.log() - gain.log()).where(fits, torch.inf).min(1)
        added = added.where(least < torch.inf, 0)
        scores = torch.maximum(scores, least - log_unit)


def _candidates(logits: Tensor, tables: NodeTables) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's candidates, their mass, and the log of the probability that a mass of 1 stands for.

    They are the root, the best class, and the nodes that hold the most beyond their best child. Masses
    leave out the best class, which every answer holds, and beside which they might be lost in rounding.
    """
    best = logits.argmax(1, keepdim=True)
    others = logits.scatter(1, best, -torch.inf)
    log_unit = others.logsumexp(1) - logits.logsumexp(1)
    gaps = others.amax(1, keepdim=True) - others
    gaps = gaps.where(gaps < KNEE, KNEE + (gaps - KNEE).log1p())
    sums = tables.node_sums((-gaps).softmax(1).nan_to_num(0).scatter(1, best, 1))

    leaf = tables.class_nodes[best]
    merit = (sums - tables.best_of_children(sums)).T.contiguous().scatter_(1, leaf, 2)
    merit[:, 0] = 3
    nodes = merit.topk(min(CANDIDATES, tables.num_nodes)).indices
    return nodes, sums.T.gather(1, nodes) - tables.holds(nodes, leaf).to(sums.dtype), log_unit
