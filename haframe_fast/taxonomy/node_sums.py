"""Sums over the nodes of a tree or an ontology, as tensors on a device.

Both sums only ever add, so a small probability beside a large one keeps its digits, and both take
O(nodes) work in O(log nodes) vector steps however deep the tree is.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from .._core.blocks import row_chunks
from .._core.tensors import widest_float
from .contraction import contract
from .distances import TreeDistances
from .tree import Tree, subtree_totals

_cache: WeakKeyDictionary[Tree, dict[torch.device, NodeTables]] = WeakKeyDictionary()


def node_tables(tree: Tree, device: torch.device) -> NodeTables:
    tables = _cache.setdefault(tree, {})
    if device not in tables:
        tables[device] = NodeTables(replace(tree), device)  # a copy, or it would keep its own key alive
    return tables[device]


def mask_of_runs(runs: Tensor, owners: Tensor, positions: Tensor) -> Tensor:
    """bool [rows, classes]: whether a class's position lies in a run of any of a row's [rows, n] `owners`.

    `runs` has sorted rows of (owner, begin, end).
    """
    keys, wanted = runs[:, 0].contiguous(), owners.reshape(-1).contiguous()
    first = torch.searchsorted(keys, wanted)
    counts = torch.searchsorted(keys, wanted, right=True) - first
    places = torch.repeat_interleave(counts)  # in `wanted`, one for each of its runs
    found = runs[(first - counts.cumsum(0) + counts)[places] + torch.arange(len(places), device=runs.device)]
    rows = places // max(1, owners.shape[1])
    changes = torch.zeros(len(owners), len(positions) + 1, dtype=torch.int32, device=runs.device)
    changes.index_put_((rows, found[:, 1]), changes.new_ones(()), accumulate=True)
    changes.index_put_((rows, found[:, 2]), -changes.new_ones(()), accumulate=True)
    return (changes.cumsum(1, dtype=torch.int32) > 0).gather(1, positions.expand(len(owners), -1))


class NodeTables:
    """Values for the sums lie as [nodes, rows], so that each step moves whole lines of memory."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self.tree, self.device, self.dtype = tree, device, widest_float(device)
        self.class_nodes, self.depths = self._tensor(tree.class_nodes), self._tensor(tree.depths)
        self.depth = int(tree.depths.max())
        self.num_nodes = len(tree.all_names)
        self.label_nodes = self._tensor(tree.label_nodes)  # of each label that `Taxonomy.encode` gives
        self.labels = self._tensor(np.argsort(tree.label_nodes))  # of each node: K and upwards for a group
        self.rises = self._tensor(np.append(0, tree.heights[tree.parents[1:]] - tree.heights[1:]))

    def _tensor(self, values: np.ndarray) -> Tensor:
        with torch.inference_mode(False):
            return torch.tensor(
                values, dtype=self.dtype if values.dtype.kind == "f" else None, device=self.device
            )

    @cached_property
    def _steps(self) -> list[tuple[Tensor, Tensor]]:
        """Steps ``values[to] += values[source]`` that turn each node's value into its subtree's sum.

        A node that leaves the tree hands up what it has so far. One that was cut out of a chain gets
        its child's finished sum at the end.
        """
        removals = contract(self.tree.parents)
        steps = [(each.parents, each.nodes) for each in removals]
        steps += [(each.nodes, each.children) for each in reversed(removals) if each.children is not None]
        return [(self._tensor(to), self._tensor(source)) for to, source in steps]

    def subtree_sums(self, values: Tensor) -> Tensor:
        """From one value a class, [rows, classes], to the sum over each subtree, [tree nodes, rows]."""
        sums = values.new_zeros(self.tree.num_nodes, len(values)).index_copy_(0, self.class_nodes, values.T)
        for to, source in self._steps:
            sums.scatter_add_(0, to[:, None].expand(-1, sums.shape[1]), sums[source])
        return sums

    def node_sums(self, values: Tensor) -> Tensor:
        """From [rows, classes] to the sum over all classes that are below each node, [nodes, rows]."""
        sums = self.subtree_sums(values)
        if self.tree.extra is None:
            return sums
        owners, parts = self._parts
        sums = torch.nn.functional.pad(sums, (0, 0, 0, self.num_nodes - len(sums)))
        return sums.scatter_add_(0, owners[:, None].expand(-1, sums.shape[1]), sums[parts])

    @cached_property
    def _parts(self) -> tuple[Tensor, Tensor]:
        assert self.tree.extra is not None
        return self._tensor(self.tree.extra.parts[:, 0]), self._tensor(self.tree.extra.parts[:, 1])

    @property
    def width(self) -> int:
        """About how many values a row takes, by which to cut rows into chunks."""
        return len(self.class_nodes) + (0 if self.tree.extra is None else len(self.tree.extra.parts))

    @cached_property
    def sizes(self) -> Tensor:
        """The number of classes below each node."""
        nodes, begins, ends = self.tree.runs.T
        return self._tensor(np.bincount(nodes, ends - begins).astype(np.int64))

    def holds(self, above: Tensor, below: Tensor) -> Tensor:
        """Whether node `above` is node `below` or one of its ancestors. The two broadcast."""
        last = self._last_descendants
        inside = (above <= below) & (below <= last[above])
        if self.tree.extra is None:
            return inside
        keys, ends = self._part_keys
        key = above * self.num_nodes + below
        return inside | (key <= ends[torch.searchsorted(keys, key.contiguous(), right=True) - 1])

    @cached_property
    def _last_descendants(self) -> Tensor:
        """The nodes of v's subtree run from v to this one. A group outside the tree has only itself."""
        last = subtree_totals(self.tree.parents, np.arange(self.tree.num_nodes), np.maximum)
        return self._tensor(np.append(last, np.arange(len(last), self.num_nodes)))

    @cached_property
    def _part_keys(self) -> tuple[Tensor, Tensor]:
        """Where each part begins and ends in the rising order of (node, descendant), after a -1."""
        owners, parts = self._parts
        keys = owners * self.num_nodes + torch.stack([parts, self._last_descendants[parts]])
        first, last = torch.nn.functional.pad(keys, (1, 0), value=-1)
        return first, last

    def class_mask(self, nodes: Tensor) -> Tensor:
        """From [rows, n] nodes, where -1 is none, to the classes below any of them, [rows, classes]."""
        _, begins, _ = self.spans
        return mask_of_runs(self._runs, nodes, begins[self.class_nodes])

    def covers(self, nodes: Tensor, labels: Tensor) -> Tensor:
        """Whether [rows, n] nodes, where -1 is none, hold all classes at or below each row's label."""
        true = self.label_nodes[labels][:, None]
        held = (self.holds(nodes, true) & (nodes >= 0)).any(1)
        unsure = (~held & (labels >= len(self.class_nodes))).nonzero()[:, 0]
        for chunk in row_chunks(len(unsure), self.width):  # smaller nodes may hold a group between them
            rows = unsure[chunk]
            held[rows] = (self.class_mask(nodes[rows]) | ~self.class_mask(true[rows])).all(1)
        return held

    @cached_property
    def _runs(self) -> Tensor:
        return self._tensor(self.tree.runs)

    def probabilities(self, logits: Tensor) -> Tensor:
        """From [rows, classes] to the probability of each node, [nodes, rows]."""
        sums = self.node_sums(logits.softmax(1, dtype=self.dtype))
        shares = sums / sums[0]
        # A node that holds everything has exactly 1, though an ontology's sums are added in another order.
        slack = 0 if self.tree.extra is None else 16 * torch.finfo(self.dtype).eps
        return torch.where(shares >= 1 - slack, 1, shares)

    def best_of_children(self, values: Tensor) -> Tensor:
        """From [nodes, rows] to the greatest value among each node's children, and 0 for a class."""
        above, below = self._edges
        index = above[:, None].expand(-1, values.shape[1])
        return torch.zeros_like(values).scatter_reduce_(0, index, values.index_select(0, below), "amax")

    def descent(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The way from the root to a class through the children of greatest value, none negative or NaN.

        From [nodes, rows] to the nodes on it and the least value so far, [steps, rows]. The class repeats.
        """
        # The bits of a float32 that is not negative rise with it. With the node's number in the bits below
        # those, one maximum finds the best child, and the first of equal ones.
        countdown = torch.arange(self.num_nodes, 0, -1, device=self.device)[:, None]
        keys = values.float().view(torch.int32).long().bitwise_left_shift_(32).add_(countdown)
        best = self.best_of_children(keys)
        way = [torch.zeros_like(best[:1])]
        for _ in range(self.deepest_level):
            key = best.gather(0, way[-1])
            way.append(torch.where(key > 0, self.num_nodes - key % 2**32, way[-1]))
        nodes = torch.cat(way)
        return nodes, values.gather(0, nodes).cummin(0).values

    @cached_property
    def _edges(self) -> tuple[Tensor, Tensor]:
        above, below = self.tree.all_edges()
        return self._tensor(above), self._tensor(below)

    def path_sums(self, values: Tensor) -> Tensor:
        """From [nodes, rows], which it overwrites, to the sum along each class's path, [rows, classes]."""
        for to, source in reversed(self._steps):
            values.scatter_add_(0, source[:, None].expand(-1, values.shape[1]), values[to])
        return values[self.class_nodes].T

    @cached_property
    def spans(self) -> tuple[Tensor, Tensor, Tensor]:
        """The label at each position, and the positions at which each node begins and ends."""
        return self._tensor(self.tree.labels), self._tensor(self.tree.begins), self._tensor(self.tree.ends)

    def outside_sums(self, values: Tensor) -> Tensor:
        """From [rows, classes] to the sum over the classes that are not below each node, [nodes, rows]."""
        order, begins, ends = self.spans
        padded = torch.nn.functional.pad(values.T[order], (0, 0, 1, 1))
        before, after = padded.cumsum(0), padded.flip(0).cumsum(0)
        return before[begins] + after[len(order) - ends]

    def level_nodes(self, level: int) -> Tensor:
        """The nodes at depth `level`, and the classes that lie higher up. In a tree they do not overlap."""
        is_class = self.labels < len(self.class_nodes)
        return ((self._levels == level) | ((self._levels < level) & is_class)).nonzero()[:, 0]

    @cached_property
    def _levels(self) -> Tensor:
        """The edges on the longest way from the root to each node."""
        return self.depths if self.tree.extra is None else self._tensor(self.tree.extra.levels)

    @cached_property
    def deepest_level(self) -> int:
        return int(self._levels.max())

    @cached_property
    def _depth_gaps(self) -> TreeDistances:
        heights = (self.depth - self.tree.depths).astype(np.float64)
        return TreeDistances(replace(self.tree, heights=heights), self.device, self.dtype)

    def shared_levels(self, a: Tensor, b: Tensor) -> Tensor:
        """The number of levels at which the classes `a` and `b`, [rows] each, fall in a common node."""
        if self.tree.extra is None:
            return self._shared_tree_levels(a, b)
        pairs = self.class_nodes[torch.stack([a, b], 1)].cpu().numpy()
        levels = self._tensor(self.tree.extra.shared_levels(pairs))
        return levels.where(a != b, self.deepest_level)

    def _shared_tree_levels(self, a: Tensor, b: Tensor) -> Tensor:
        return self.depth - self._depth_gaps.pairs(a, b).long()

    def path_overlap(self, nodes: Tensor, others: Tensor) -> Tensor:
        """How many nodes are on both paths, on the first and on the second, summed over the rows.

        A row's first path is its [rows, n] `nodes` and their ancestors, and its second that of its one of
        `others`. The root does not count.
        """
        if self.tree.extra is not None:
            return self._tensor(self.tree.extra.path_overlap(nodes.cpu().numpy(), others.cpu().numpy()))
        # In depth-first order, a node shares the most with its neighbour.
        nodes = nodes.sort(1).values
        first = self.depths[nodes].sum() - self._shared_depths(nodes[:, 1:], nodes[:, :-1]).sum()
        shared = self._shared_depths(nodes, others[:, None]).amax(1).sum()
        return torch.stack([shared, first, self.depths[others].sum()])

    def _shared_depths(self, a: Tensor, b: Tensor) -> Tensor:
        """The depth of the lowest node that is at or above both node `a` and node `b`."""
        order, begins, _ = self.spans
        below = self._shared_tree_levels(order[begins[a]], order[begins[b]])  # of a class under each
        return below.minimum(self.depths[a]).minimum(self.depths[b])
