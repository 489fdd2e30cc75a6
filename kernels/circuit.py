"""The sweeps over a tree as a circuit of short weighted sums, built once on the host.

Triton has no loop over a node's children. But each of the frame's maps is a sweep up and a sweep
down, both linear, so it can be written out as gates ``slot = sum(factor * earlier slot)``. Tree
contraction gives O(nodes) gates in O(log nodes) levels, however deep the tree is. Gates only gather,
so no sum depends on timing, and products of rho are taken here in float64 and never divided by.

All maps share one wiring. Every array of factors has a last axis with one entry for each map.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from haframe_fast.taxonomy.tree import Floats, Ints, path_sums

NARROW, WIDE = 4, 16  # terms of the two kinds of gate
SHALLOW = 10  # up to this depth, a level at a time takes fewer gates than splicing out chains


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

    def add(self, terms: Terms) -> Ints:
        """The slots of the owners' sums, in the owners' order. Long sums take several gates."""
        while True:
            terms = terms.pick(np.lexsort((terms.source, terms.owner)))
            _, first, which, count = np.unique(terms.owner, True, True, True)
            rank = np.arange(len(which)) - first[which]
            # The newest terms are the last to be ready, so they wait for the last gate.
            early = (count[which] > WIDE) & (rank < count[which] - WIDE // 2)
            if not early.any():
                return self._add_gates(terms._replace(owner=which))
            starts = rank[early] % WIDE == 0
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
        return np.arange(start, self.slots)


class Removal(NamedTuple):
    """Nodes that leave the tree together: tips, or links of chains. No two are neighbours."""

    nodes: Ints
    parents: Ints  # at that time
    children: Ints | None  # the one child of each link, which its grandparent adopts


def contract(parent: Ints) -> list[Removal]:
    """Shrink a tree to its root, node 0, in O(log nodes) steps."""
    names, above, removals = np.arange(len(parent)), parent.copy(), []

    def remove(leaving: np.ndarray, children: Ints | None) -> None:
        nonlocal names, above
        removals.append(Removal(names[leaving], names[above[leaving]], children))
        above = np.where(leaving[above], above[above], above)
        names, above = names[~leaving], (np.cumsum(~leaving) - 1)[above[~leaving]]
        above[0] = -1

    while len(names) > 1:
        remove(np.bincount(above[1:], minlength=len(names)) == 0, None)
        depth = path_sums(above, (above >= 0).astype(np.int64))
        links = (np.bincount(above[1:], minlength=len(names)) == 1) & (depth % 2 == 1)
        if depth.max() > SHALLOW and links.any():
            child = np.zeros_like(names)
            child[above[1:]] = names[1:]
            remove(links, child[links])
    return removals


def sweep_up(circuit: Circuit, removals: list[Removal], own: Terms, factor: Floats) -> Ints:
    """The slots of ``t[v] = own[v] + sum(factor[child] * t[child])``."""
    slot, factor, unfinished = np.zeros(len(factor), dtype=np.int64), factor.copy(), []
    for nodes, parents, children in removals:
        leaving = np.isin(own.owner, nodes, kind="table")
        slot[nodes] = circuit.add(own.pick(leaving))
        own = own.pick(~leaving).join(Terms(parents, slot[nodes], factor[nodes]))
        if children is not None:
            unfinished.append((nodes, children, factor[children]))
            factor[children] *= factor[nodes]
    slot[:1] = circuit.add(own)
    for nodes, children, edge in reversed(unfinished):  # a link still lacks what lies below it
        slot[nodes] = circuit.add_pairs(slot[nodes], np.ones_like(edge), slot[children], edge)
    return slot


def sweep_down(circuit: Circuit, removals: list[Removal], slot: Ints, scale: Floats, factor: Floats) -> Ints:
    """The slots of ``a[v] = scale[v] * slot[v] + factor[v] * a[parent]``."""
    slot, scale, factor = slot.copy(), scale.copy(), factor.copy()
    for nodes, _, children in removals:
        if children is not None:
            passed = factor[children] * scale[nodes]
            slot[children] = circuit.add_pairs(slot[children], scale[children], slot[nodes], passed)
            scale[children] = 1
            factor[children] *= factor[nodes]

    # A node repeats its parent's terms while they fit a narrow gate, so one level serves three depths.
    sources = np.full((len(slot), NARROW), -1)
    factors = np.zeros((len(slot), NARROW, scale.shape[1]))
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

    A row is cut into parts, one program each. Its gates fall into ``2 * parts + 1`` segments: for each
    part, the gates that read that part alone; those that join parts; and for each part, the remaining
    gates that it alone reads. A segment is a run of stages, whose gates are independent.
    """

    segments: Ints  # [segments + 1], the first stage of each
    stages: Ints  # [stages, 4]: first slot, first term, narrow gates, wide gates
    sources: Ints  # [terms]
    factors: Floats  # [maps, terms]
    outputs: Ints
    slots: int


def schedule(circuit: Circuit, input_parts: Ints, outputs: Ints, output_parts: Ints) -> Schedule:
    """Order the gates that lead to `outputs`, given the part that writes each input and reads each output."""
    inputs, parts = circuit.inputs, int(input_parts[-1]) + 1
    segment, needed = _segments(circuit, input_parts, outputs, output_parts, parts)
    level = np.zeros(circuit.slots, dtype=np.int64)
    for owner, source, _ in circuit.batches:
        np.maximum.at(level, owner, np.where(segment[source] == segment[owner], level[source] + 1, 0))

    terms = Terms(*(np.concatenate(arrays) for arrays in zip(*circuit.batches)))
    terms = terms.pick(needed[terms.owner])
    gates, first, which, count = np.unique(terms.owner, True, True, True)
    stage_keys, stage = np.unique(segment[gates] * circuit.slots + level[gates], return_inverse=True)
    order = np.lexsort((count > NARROW, stage))
    place = np.arange(circuit.slots)
    place[gates[order]] = inputs + np.arange(len(gates))

    widths = np.where(count[order] > NARROW, WIDE, NARROW)
    first_term = np.cumsum(widths) - widths
    # Padding repeats a gate's first source with factor 0: any other slot might hold a stale NaN.
    sources = np.repeat(place[terms.source[first[order]]], widths)
    factors = np.zeros((terms.factor.shape[1], len(sources)))
    at = first_term[place[terms.owner] - inputs] + np.arange(len(which)) - first[which]
    sources[at], factors[:, at] = place[terms.source], terms.factor.T

    sizes, wide = np.bincount(stage), np.bincount(stage[count > NARROW], minlength=len(stage_keys))
    first_gate = np.cumsum(sizes) - sizes
    return Schedule(
        segments=np.searchsorted(stage_keys // circuit.slots, np.arange(2 * parts + 2)),
        stages=np.stack([inputs + first_gate, first_term[first_gate], sizes - wide, wide], axis=1),
        sources=sources,
        factors=factors,
        outputs=place[outputs],
        slots=inputs + len(gates),
    )


def _segments(
    circuit: Circuit, input_parts: Ints, outputs: Ints, output_parts: Ints, parts: int
) -> tuple[Ints, np.ndarray]:
    """The segment of each slot, and whether an output depends on it."""

    def spans(slots: Ints, slot_parts: Ints, links: list[tuple[Ints, Ints]]) -> tuple[Ints, Ints]:
        low, high = np.full(circuit.slots, parts), np.full(circuit.slots, -1)
        for span, extreme in ((low, np.minimum), (high, np.maximum)):
            extreme.at(span, slots, slot_parts)
            for to, origin in links:
                extreme.at(span, to, span[origin])
        return low, high

    links = [(batch.owner, batch.source) for batch in circuit.batches]
    first_read, last_read = spans(np.arange(circuit.inputs), input_parts, links)
    first_user, last_user = spans(outputs, output_parts, [(source, owner) for owner, source in links[::-1]])
    later = np.where(first_user == last_user, parts + 1 + first_user, parts)
    return np.where(first_read == last_read, first_read, later), last_user >= 0
