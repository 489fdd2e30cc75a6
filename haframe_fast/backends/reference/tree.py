"""The tree frame's linear maps, one level at a time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..._core.blocks import CHUNK_ELEMENTS
from ..._core.tensors import widest_float
from ...tables.shard import ShardTables
from ...tables.tree import TreeTables
from ...taxonomy.tree import node_depths


@dataclass(frozen=True)
class Sweeps:
    """Nodes sorted by depth. Values on them are [nodes, rows]."""

    sizes: list[int]  # nodes at each depth
    parents: tuple[Tensor, ...]  # for each depth, every node's parent within the depth above

    def up(self, values: Tensor, factor: Tensor | None = None) -> Tensor:
        """``t[v] = values[v] + sum(factor[child] * t[child])``"""
        levels = list(values.split(self.sizes))
        factors = None if factor is None else factor.split(self.sizes)
        for depth in range(len(levels) - 1, 0, -1):
            below = levels[depth] if factors is None else levels[depth] * factors[depth]
            levels[depth - 1] = add_at(levels[depth - 1], self.parents[depth], below)
        return torch.cat(levels)

    def down(self, values: Tensor, factor: Tensor | None = None) -> Tensor:
        """``a[v] = values[v] + factor[v] * a[parent]``"""
        levels = list(values.split(self.sizes))
        factors = None if factor is None else factor.split(self.sizes)
        for depth in range(1, len(levels)):
            above = levels[depth - 1].index_select(0, self.parents[depth])
            levels[depth] = levels[depth] + (above if factors is None else above * factors[depth])
        return torch.cat(levels)


def sort_by_depth(
    parent: np.ndarray, device: torch.device
) -> tuple[np.ndarray, list[int], tuple[Tensor, ...]]:
    """The nodes' order, and the fields of `Sweeps`."""
    depth = node_depths(parent)
    order, sizes = np.argsort(depth, kind="stable"), np.bincount(depth)
    within = np.argsort(order) - (np.cumsum(sizes) - sizes)[depth]
    return order, sizes.tolist(), torch.tensor(within[parent[order]], device=device).split(sizes.tolist())


@dataclass(frozen=True)
class Levels(Sweeps):
    """All nodes, leaves included."""

    theta: Tensor  # [nodes, 1]
    rho: Tensor
    weight: Tensor
    signs: Tensor  # [K, 1]
    feature_nodes: Tensor  # the leaf of each feature
    class_nodes: Tensor  # the leaf of each label
    positions: Tensor  # of each label

    def place(self, values: Tensor, leaves: Tensor) -> Tensor:
        return values.new_zeros(len(self.theta), values.shape[1]).index_copy(0, leaves, values)

    def logits(self, x: Tensor) -> Tensor:
        t = self.up(self.place(self.signs * x.T, self.feature_nodes), self.rho)
        return self.down(self.theta * t).index_select(0, self.class_nodes).T

    def transpose(self, g: Tensor) -> Tensor:
        u = self.up(self.place(g.T, self.class_nodes))
        return (self.signs * self.down(self.theta * u, self.rho).index_select(0, self.feature_nodes)).T

    def times_similarity(self, q: Tensor) -> Tensor:
        return self.down(self.weight * self.up(self.place(q.T, self.class_nodes)))[self.class_nodes].T


def add_at(totals: Tensor, index: Tensor, values: Tensor) -> Tensor:
    # Each of these repeats bit for bit on its device, and the other does not.
    if totals.device.type == "cuda":
        return totals.index_put((index,), values, accumulate=True)
    return totals.scatter_add(0, index[:, None].expand_as(values), values)


def prepare_tree(tables: TreeTables | ShardTables, device: torch.device) -> Levels:
    inner, leaf_weight = len(tables.weight), tables.leaf_weight[tables.leaf_parent]
    parent = np.append(tables.nodes.parent, tables.leaf_parent)
    order, sizes, parents = sort_by_depth(parent, device)
    place = np.argsort(order)

    def on_device(values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=widest_float(device), device=device)

    def on_nodes(of_inner: np.ndarray, of_leaves: np.ndarray) -> Tensor:
        return on_device(np.append(of_inner, of_leaves)[order, None])

    return Levels(
        sizes=sizes,
        parents=parents,
        theta=on_nodes(tables.theta, leaf_weight**0.5),
        rho=on_nodes(tables.rho, leaf_weight**-0.5),
        weight=on_nodes(tables.weight, leaf_weight),
        signs=on_device(tables.signs[:, None]),
        feature_nodes=torch.tensor(place[inner:], device=device),
        class_nodes=torch.tensor(place[inner + tables.positions], device=device),
        positions=torch.tensor(tables.positions, device=device),
    )


def tree_product(layout: Levels, rows: Tensor, transpose: bool) -> Tensor:
    product = layout.transpose if transpose else layout.logits
    chunks = [rows] if torch.compiler.is_compiling() else rows.split(max(1, CHUNK_ELEMENTS // rows.shape[1]))
    return torch.cat([product(chunk.to(layout.theta.dtype)).to(rows.dtype) for chunk in chunks]).contiguous()
