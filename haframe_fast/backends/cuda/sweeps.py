"""Schedules inner nodes for the level-by-level sweeps of csrc/cuda/sweeps.cuh."""

from __future__ import annotations

import heapq
import itertools

import numpy as np

from ...taxonomy.tree import Floats, Ints
from .banks import WARP, spread_children

QUAD = 4
FAN_IN = 4 * QUAD  # kMostQuads of them; a wider node gets helper nodes below it
NODE = np.dtype([("quads", "u4"), ("parent", "i4"), ("theta", "f4"), ("rho", "f4")])
TOP_NODE = np.dtype([("quads", "u4"), ("parent", "i4"), ("theta", "f8"), ("rho", "f8")])


class Schedule:
    """A forest whose nodes each come after their parent (-1 for a root), above items.

    The items are groups, or for the top tree ports. Slot 0 is zero. Then come the nodes, lowest
    level first, and then the items.
    """

    def __init__(self, parent: Ints, item_parent: Ints) -> None:
        self.parent = parent
        self.children, heights = _limit_fan_in(parent.tolist(), item_parent.tolist())
        # Within a level, a warp's lanes get about as many children each.
        self.order = np.lexsort(([-len(below) for below in self.children], heights))
        self.slots = np.argsort(self.order) + 1
        self.nodes = len(self.slots) + 1
        widths = np.bincount(heights).tolist() if heights else []  # they never grow towards the root
        self.bounds = list(itertools.accumulate(widths, initial=1))
        self.levels, self.wide_levels = len(widths), sum(width > WARP for width in widths)

    def records(
        self, theta: Floats, rho: Floats, item_places: Ints, first_quad: int, *, ports: int, spread: bool
    ) -> tuple[np.ndarray, Ints]:
        """`Node<double>` and `Quad` records. `theta` and `rho` are for the nodes after the ports."""
        slot_of = [*self.slots.tolist(), *(self.nodes + item_places[::-1]).tolist()]  # item i is at ~i
        lists = [[slot_of[child] for child in self.children[node]] for node in self.order.tolist()]
        for slots in lists:
            slots.extend([0] * (-len(slots) % QUAD))
        if spread:
            for begin, end in itertools.pairwise(self.bounds):
                spread_children(lists[begin - 1 : end - 1])

        nodes = np.zeros(self.nodes, dtype=TOP_NODE)
        counts = np.array([len(slots) // QUAD for slots in lists], dtype=np.int64)
        nodes["quads"][1:] = (first_quad + np.cumsum(counts) - counts) * 8 + counts
        # Nothing takes a value from a helper on the way down, so it needs no parent.
        real = self.slots[: len(self.parent)]
        nodes["parent"][real] = np.append(real, 0)[self.parent]
        nodes["parent"][real[:ports]] = real[:ports]
        nodes["rho"] = 1
        nodes["theta"][real[ports:]], nodes["rho"][real[ports:]] = theta, rho
        return nodes, np.fromiter(itertools.chain(*lists), np.int64).reshape(-1, QUAD)

    def roots(self) -> Ints:
        """The root above each node."""
        roots = list(range(len(self.parent)))
        for node, above in enumerate(self.parent.tolist()):
            if above >= 0:
                roots[node] = roots[above]
        return np.array(roots)


def _limit_fan_in(parent: list[int], item_parent: list[int]) -> tuple[list[list[int]], list[int]]:
    """Each node's children (~i for item i) and height, with helper nodes appended."""
    below: list[list[tuple[int, int]]] = [[] for _ in parent]
    heights = [0] * len(below)
    for item, node in enumerate(item_parent):
        below[node].append((-1, ~item))
    for node in reversed(range(len(parent))):
        waiting = below[node]
        heapq.heapify(waiting)
        while len(waiting) > FAN_IN:  # the lowest children go under helpers, which so rarely add a level
            below.append([heapq.heappop(waiting) for _ in range(min(FAN_IN, len(waiting) - FAN_IN + 1))])
            heights.append(below[-1][-1][0] + 1)
            heapq.heappush(waiting, (heights[-1], len(below) - 1))
        heights[node] = max(waiting)[0] + 1
        if parent[node] >= 0:
            below[parent[node]].append((heights[node], node))
    return [[child for _, child in pairs] for pairs in below], heights
