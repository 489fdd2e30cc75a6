"""The sweeps over a tree as a circuit of short weighted sums, built once on the host.

Triton has no loop over a node's children. But each of the frame's maps is a sweep up and a sweep
down, both linear, so it can be written out as gates ``slot = sum(factor * earlier slot)``. Tree
contraction gives O(nodes) gates in O(log nodes) stages, however deep the tree is. Gates only gather,
so no sum depends on timing, and products of rho are taken here in float64 and never divided by.

All maps share one wiring. Every array of factors has a last axis with one entry for each map.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from haframe_fast.taxonomy.contraction import Removal
from haframe_fast.taxonomy.tree import Floats, Ints

WIDTH = 4  # terms of a gate


class Terms(NamedTuple):
    """Summands: `factor` times the slot `source`, each for the sum named `owner`."""

    owner: Ints
    source: Ints
    factor: Floats

    def pick(self, which: np.ndarray) -> Terms:
        return Terms(*(part[which] for part in self))

    def join(self, other: Terms) -> Terms:
        return Terms(*(np.concatenate(pair) for pair in zip(self, other)))


class Circuit:
    """Slots 0 to `inputs` - 1 are given. Each further slot is a gate."""

    def __init__(self, inputs: int) -> None:
        self.inputs = self.slots = inputs
        self.batches: list[Terms] = []  # sorted by owner, here a slot; each reads earlier batches only
        self._ready = np.zeros(inputs, dtype=np.int64)  # the most gates on a path to each slot

    def add(self, terms: Terms) -> Ints:
        """The slots of the owners' sums, in the owners' order. Long sums take several gates."""
        while True:
            terms = terms.pick(np.lexsort((terms.source, self._ready[terms.source], terms.owner)))
            _, first, which, count = np.unique(terms.owner, True, True, True)
            if not (count > WIDTH).any():
                return self._add_gates(terms._replace(owner=which))
            # The terms that are ready first share gates first, so the last ones pass through few.
            rank, ready = np.arange(len(which)) - first[which], self._ready[terms.source]
            in_time = np.bincount(which, ready <= ready[first + count.clip(0, WIDTH) - 1][which])
            early = (count[which] > WIDTH) & (rank < in_time[which] // WIDTH * WIDTH)
            starts = rank[early] % WIDTH == 0
            partial = self._add_gates(terms.pick(early)._replace(owner=np.cumsum(starts) - 1))
            ones = np.ones((len(partial), terms.factor.shape[1]))
            terms = terms.pick(~early).join(Terms(terms.owner[early][starts], partial, ones))

    def add_pairs(self, first: Ints, first_factor: Floats, second: Ints, second_factor: Floats) -> Ints:
        owner = np.arange(len(first))
        return self.add(Terms(owner, first, first_factor).join(Terms(owner, second, second_factor)))

    def _add_gates(self, terms: Terms) -> Ints:
        start = self.slots
        if len(terms.owner):
            self.batches.append(terms._replace(owner=start + terms.owner))
            self.slots += int(terms.owner[-1]) + 1
            self._ready = np.pad(self._ready, (0, self.slots - start))
            np.maximum.at(self._ready, start + terms.owner, self._ready[terms.source] + 1)
        return np.arange(start, self.slots)


def sweep_up(circuit: Circuit, removals: list[Removal], own: Terms, factor: Floats) -> tuple[Ints, Floats]:
    """A slot and a scale whose product is ``t[v] = own[v] + sum(factor[child] * t[child])``."""
    slot, scale, factor = np.zeros(len(factor), dtype=np.int64), np.ones_like(factor), factor.copy()
    unfinished = []
    for nodes, parents, children in removals:
        leaving = np.isin(own.owner, nodes, kind="table")
        terms = own.pick(leaving)
        alone = np.bincount(terms.owner)[terms.owner] == 1  # a sum of one term needs no gate
        slot[terms.owner[alone]], scale[terms.owner[alone]] = terms.source[alone], terms.factor[alone]
        slot[np.unique(terms.owner[~alone])] = circuit.add(terms.pick(~alone))
        own = own.pick(~leaving).join(Terms(parents, slot[nodes], factor[nodes] * scale[nodes]))
        if children is not None:
            unfinished.append((nodes, children, factor[children]))
            factor[children] *= factor[nodes]
    slot[:1] = circuit.add(own)
    for nodes, children, edge in reversed(unfinished):  # a link still lacks what lies below it
        slot[nodes] = circuit.add_pairs(slot[nodes], scale[nodes], slot[children], edge * scale[children])
        scale[nodes] = 1
    return slot, scale


def sweep_down(circuit: Circuit, removals: list[Removal], slot: Ints, scale: Floats, factor: Floats) -> Ints:
    """The slots of ``a[v] = scale[v] * slot[v] + factor[v] * a[parent]``."""
    slot, scale, factor = slot.copy(), scale.copy(), factor.copy()
    for nodes, _, children in removals:
        if children is not None:
            passed = factor[children] * scale[nodes]
            slot[children] = circuit.add_pairs(slot[children], scale[children], slot[nodes], passed)
            scale[children] = 1
            factor[children] *= factor[nodes]

    # A node repeats its parent's terms while they fit a gate, so one stage serves three levels.
    sources = np.full((len(slot), WIDTH), -1)
    factors = np.zeros((len(slot), WIDTH, scale.shape[1]))
    sources[:, 0], factors[:, 0] = slot, scale

    def emit(nodes: Ints) -> None:
        owner, term = np.nonzero(sources[nodes] >= 0)
        slot[nodes] = circuit.add(Terms(owner, sources[nodes[owner], term], factors[nodes[owner], term]))
        full = nodes[sources[nodes, -1] >= 0]
        sources[full], factors[full] = -1, 0
        sources[full, 0], factors[full, 0] = slot[full], 1

    emit(np.zeros(1, dtype=np.int64))
    for nodes, parents, _ in reversed(removals):
        sources[nodes, 1:] = sources[parents, :-1]
        factors[nodes, 1:] = factors[parents, :-1] * factor[nodes, None]
        emit(nodes)
    return slot


class Schedule(NamedTuple):
    """A circuit as the kernels read it.

    A row is cut into tiles, one program each. Its gates fall into ``2 * tiles + 1`` segments: for
    each tile, the gates that read it alone; those that join tiles; and for each tile, the
    remaining gates that it alone reads. A segment is a run of stages, whose gates are independent.
    """

    segments: Ints  # [segments + 1], the first stage of each
    stages: Ints  # [stages + 1], the first gate of each. Gate g writes slot inputs + g
    sources: Ints  # [gates, WIDTH]
    factors: Floats  # [maps, gates, WIDTH]
    outputs: Ints


def schedule(circuit: Circuit, tiles: Ints, outputs: Ints) -> Schedule:
    """Order the gates that lead to `outputs`. ``tiles[i]`` writes input i and reads ``outputs[i]``."""
    segment, needed = _segments(circuit, tiles, outputs)
    wait = np.zeros(circuit.slots, dtype=np.int64)
    for owner, source, _ in circuit.batches:
        np.maximum.at(wait, owner, np.where(segment[source] == segment[owner], wait[source] + 1, 0))

    terms = Terms(*(np.concatenate(arrays) for arrays in zip(*circuit.batches)))
    terms = terms.pick(needed[terms.owner])
    gates, first, which = np.unique(terms.owner, True, True)
    stage_keys, stage = np.unique(segment[gates] * circuit.slots + wait[gates], return_inverse=True)
    order = np.argsort(stage, kind="stable")
    place = np.arange(circuit.slots)
    place[gates[order]] = circuit.inputs + np.arange(len(gates))

    # Padding repeats a gate's first source with factor 0: any other slot might hold a stale NaN.
    sources = np.repeat(place[terms.source[first[order]], None], WIDTH, 1)
    factors = np.zeros((terms.factor.shape[1], *sources.shape))
    gate, term = place[terms.owner] - circuit.inputs, np.arange(len(which)) - first[which]
    sources[gate, term], factors[:, gate, term] = place[terms.source], terms.factor.T
    segments = np.searchsorted(stage_keys // circuit.slots, np.arange(2 * tiles[-1] + 4))
    return Schedule(segments, np.append(0, np.cumsum(np.bincount(stage))), sources, factors, place[outputs])


def _segments(circuit: Circuit, tiles: Ints, outputs: Ints) -> tuple[Ints, np.ndarray]:
    """The segment of each slot, and whether an output depends on it."""
    count = tiles[-1] + 1

    def spans(slots: Ints, links: list[tuple[Ints, Ints]]) -> tuple[Ints, Ints]:
        low, high = np.full(circuit.slots, count), np.full(circuit.slots, -1)
        for span, extreme in ((low, np.minimum), (high, np.maximum)):
            extreme.at(span, slots, tiles)
            for to, origin in links:
                extreme.at(span, to, span[origin])
        return low, high

    links = [(batch.owner, batch.source) for batch in circuit.batches]
    first_read, last_read = spans(np.arange(circuit.inputs), links)
    first_user, last_user = spans(outputs, [(source, owner) for owner, source in links[::-1]])
    later = np.where(first_user == last_user, count + 1 + first_user, count)
    return np.where(first_read == last_read, first_read, later), last_user >= 0
