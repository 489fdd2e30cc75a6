"""Sums over the nodes of a tree or an ontology, as tensors on a device.

Both sums only ever add, so a small probability beside a large one keeps its digits, and both take
O(nodes) work in O(log nodes) vector steps however deep the tree is.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.blocks import row_chunks
from .contraction import contract
from .distances import TreeDistances
from .tree import Ints, Tree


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


class NodeLabels:
    """The few tables that a ranking of classes needs. The others take a second for a million classes."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self.num_classes, self.num_nodes = len(tree.class_nodes), len(tree.all_names)
        self.class_nodes = torch.tensor(tree.class_nodes, device=device)
        self.label_nodes = torch.tensor(tree.label_nodes, device=device)  # of each of `Taxonomy.encode`'s
        self.labels = torch.empty_like(self.label_nodes)  # of each node: K and upwards for a group
        self.labels[self.label_nodes] = torch.arange(self.num_nodes, device=device)
        # About how many values a row takes, by which to cut rows into chunks.
        self.width = self.num_classes + (0 if tree.extra is None else len(tree.extra.parts))


class NodeTables(NodeLabels):
    """Values for the sums lie as [nodes, rows], so that each step moves whole lines of memory."""

    def __init__(self, tree: Tree, device: torch.device, dtype: torch.dtype) -> None:
        def tensor(values: np.ndarray) -> Tensor:
            return torch.tensor(values, dtype=dtype if values.dtype.kind == "f" else None, device=device)

        super().__init__(tree, device)
        self.extra, self.dtype = tree.extra, dtype

        # Of the tree alone.
        self.depths, self.depth = tensor(tree.depths), int(tree.depths.max())
        self.rises = tensor(np.append(0, tree.heights[tree.parents[1:]] - tree.heights[1:]))
        self.order = tensor(tree.labels)  # the label at each position
        self.begins, self.ends = tensor(tree.begins), tensor(tree.ends)  # the positions below each node
        self._steps = [(tensor(to), tensor(source)) for to, source in _summing_steps(tree.parents)]
        by_depth = replace(tree, heights=(self.depth - tree.depths).astype(np.float64))
        self._depth_gaps = TreeDistances(by_depth, device, dtype)

        # Of all parents.
        levels = tree.depths if tree.extra is None else tree.extra.levels
        self.levels, self.deepest_level = tensor(levels), int(levels.max())  # on the longest way down
        self._runs, self._edges = tensor(tree.runs), tensor(np.stack(tree.all_edges()))
        nodes, begins, ends = tree.runs.T
        self.sizes = tensor(np.bincount(nodes, ends - begins).astype(np.int64))  # in classes
        # The nodes of v's subtree run from v to its last leaf. A group outside the tree has only itself.
        last_leaves = np.sort(tree.class_nodes)[tree.ends - 1]
        self._last = tensor(np.append(last_leaves, np.arange(tree.num_nodes, self.num_nodes)))

        if tree.extra is not None:
            self._owners, self._parts = tensor(tree.extra.parts.T.copy())
            # Where each part begins and ends in the rising order of (node, descendant), after a -1.
            keys = self._owners * self.num_nodes + torch.stack([self._parts, self._last[self._parts]])
            self._first_keys, self._last_keys = F.pad(keys, (1, 0), value=-1)

    def subtree_sums(self, values: Tensor) -> Tensor:
        """From one value a class, [rows, classes], to the sum over each subtree, [tree nodes, rows]."""
        sums = values.new_zeros(len(self.depths), len(values)).index_copy_(0, self.class_nodes, values.T)
        for to, source in self._steps:
            _add_lines(sums, to, source)
        return sums

    def node_sums(self, values: Tensor) -> Tensor:
        """From [rows, classes] to the sum over all classes that are below each node, [nodes, rows]."""
        sums = self.subtree_sums(values)
        if self.extra is not None:
            sums = F.pad(sums, (0, 0, 0, self.num_nodes - len(sums)))
            _add_lines(sums, self._owners, self._parts)
        return sums

    def holds(self, above: Tensor, below: Tensor) -> Tensor:
        """Whether node `above` is node `below` or one of its ancestors. The two broadcast."""
        inside = (above <= below) & (below <= self._last[above])
        if self.extra is None:
            return inside
        key = above * self.num_nodes + below
        part = torch.searchsorted(self._first_keys, key.contiguous(), right=True) - 1
        return inside | (key <= self._last_keys[part])

    def class_mask(self, nodes: Tensor) -> Tensor:
        """From [rows, n] nodes, where -1 is none, to the classes below any of them, [rows, classes]."""
        return mask_of_runs(self._runs, nodes, self.begins[self.class_nodes])

    def covers(self, nodes: Tensor, labels: Tensor) -> Tensor:
        """Whether [rows, n] nodes, where -1 is none, hold all classes at or below each row's label."""
        true = self.label_nodes[labels][:, None]
        held = (self.holds(nodes, true) & (nodes >= 0)).any(1)
        unsure = (~held & (labels >= self.num_classes)).nonzero()[:, 0]
        for chunk in row_chunks(len(unsure), self.width):  # smaller nodes may hold a group between them
            rows = unsure[chunk]
            held[rows] = (self.class_mask(nodes[rows]) | ~self.class_mask(true[rows])).all(1)
        return held

    def probabilities(self, logits: Tensor) -> Tensor:
        """From [rows, classes] to the probability of each node, [nodes, rows]."""
        sums = self.node_sums(logits.softmax(1, dtype=self.dtype))
        shares = sums / sums[0]
        # A node that holds everything has exactly 1, though an ontology's sums are added in another order.
        slack = 0 if self.extra is None else 16 * torch.finfo(self.dtype).eps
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
        countdown = torch.arange(self.num_nodes, 0, -1, device=values.device)[:, None]
        keys = values.float().view(torch.int32).long().bitwise_left_shift_(32).add_(countdown)
        best = self.best_of_children(keys)
        way = [torch.zeros_like(best[:1])]
        for _ in range(self.deepest_level):
            key = best.gather(0, way[-1])
            way.append(torch.where(key > 0, self.num_nodes - key % 2**32, way[-1]))
        nodes = torch.cat(way)
        return nodes, values.gather(0, nodes).cummin(0).values

    def path_sums(self, values: Tensor) -> Tensor:
        """From [nodes, rows], which it overwrites, to the sum along each class's path, [rows, classes]."""
        for to, source in reversed(self._steps):
            _add_lines(values, source, to)
        return values[self.class_nodes].T

    def outside_sums(self, values: Tensor) -> Tensor:
        """From [rows, classes] to the sum over the classes that are not below each node, [nodes, rows]."""
        padded = F.pad(values.T[self.order], (0, 0, 1, 1))
        before, after = padded.cumsum(0), padded.flip(0).cumsum(0)
        return before[self.begins] + after[self.num_classes - self.ends]

    def level_nodes(self, level: int) -> Tensor:
        """The nodes at depth `level`, and the classes that lie higher up. In a tree they do not overlap."""
        is_class = self.labels < self.num_classes
        return ((self.levels == level) | ((self.levels < level) & is_class)).nonzero()[:, 0]

    def shared_levels(self, a: Tensor, b: Tensor) -> Tensor:
        """The number of levels at which the classes `a` and `b`, [rows] each, fall in a common node."""
        if self.extra is None:
            return self._shared_tree_levels(a, b)
        pairs = self.class_nodes[torch.stack([a, b], 1)].cpu().numpy()
        levels = a.new_tensor(self.extra.shared_levels(pairs))
        return levels.where(a != b, self.deepest_level)

    def _shared_tree_levels(self, a: Tensor, b: Tensor) -> Tensor:
        return self.depth - self._depth_gaps.pairs(a, b).long()

    def path_overlap(self, nodes: Tensor, others: Tensor) -> Tensor:
        """How many nodes are on both paths, on the first and on the second, summed over the rows.

        A row's first path is its [rows, n] `nodes` and their ancestors, and its second that of its one of
        `others`. The root does not count.
        """
        if self.extra is not None:
            return nodes.new_tensor(self.extra.path_overlap(nodes.cpu().numpy(), others.cpu().numpy()))
        # In depth-first order, a node shares the most with its neighbour.
        nodes = nodes.sort(1).values
        first = self.depths[nodes].sum() - self._shared_depths(nodes[:, 1:], nodes[:, :-1]).sum()
        shared = self._shared_depths(nodes, others[:, None]).amax(1).sum()
        return torch.stack([shared, first, self.depths[others].sum()])

    def _shared_depths(self, a: Tensor, b: Tensor) -> Tensor:
        """The depth of the lowest node that is at or above both node `a` and node `b`."""
        below = self._shared_tree_levels(self.order[self.begins[a]], self.order[self.begins[b]])
        return below.minimum(self.depths[a]).minimum(self.depths[b])


def _summing_steps(parents: Ints) -> list[tuple[Ints, Ints]]:
    """Steps ``values[to] += values[source]`` that turn each node's value into its subtree's sum.

    A node that leaves the tree hands up what it has so far. One that was cut out of a chain gets
    its child's finished sum at the end.
    """
    removals = contract(parents)
    steps = [(each.parents, each.nodes) for each in removals]
    return steps + [(each.nodes, each.children) for each in reversed(removals) if each.children is not None]


def _add_lines(values: Tensor, to: Tensor, source: Tensor) -> None:
    """``values[to] += values[source]``, where `to` may repeat a node."""
    values.scatter_add_(0, to[:, None].expand(-1, values.shape[1]), values[source])
