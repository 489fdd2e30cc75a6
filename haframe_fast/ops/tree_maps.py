"""A tree frame's linear maps on the columns of a weight: one scatter up the tree, and one gather down."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..interface.drawn import Affine, DrawnBackend, Links
from ..tables.tree import TreeTables
from ..taxonomy.tree import Floats, node_depths


class _Level(NamedTuple):
    nodes: slice
    up: Links  # to their parents
    down: Links
    own: Tensor


@dataclass(frozen=True)
class TreeMap:
    """``y = map(x)``, where x and y hold a row for each leaf, by position, and t and a one for each node.

    t[v] = sum(up[child] * t[child]),          where t[leaf] = x[leaf]
    a[v] = own[v] * t[v] + down[v] * a[parent],    and y[leaf] = a[leaf]
    """

    levels: list[_Level]  # the root's first
    leaves: _Level

    def node_values(self, backend: DrawnBackend, links: Links, rows: Affine) -> Affine:
        """`a` of the nodes, where the leaves send them ``links.T @ rows``."""
        values = rows.new_zeros(self.levels[-1].nodes.stop)
        backend.scatter(values, links, rows)
        parts = [values.part(level.nodes) for level in self.levels]
        for level, part in zip(self.levels[:0:-1], parts[:0:-1]):
            backend.scatter(values, level.up, part)
        for level, part in zip(self.levels, parts):
            backend.gather(part, level.down, values, part, level.own)
        return values

    def apply(self, backend: DrawnBackend, x: Affine, out: Affine) -> Affine:
        """`out` may be `x`."""
        values = self.node_values(backend, self.leaves.up, x)
        backend.gather(out, self.leaves.down, values, x, self.leaves.own)
        return out


@dataclass(frozen=True)
class TreeMaps:
    fold: TreeMap  # W
    unfold: TreeMap  # W.T
    similarity: TreeMap  # S
    spans: Tensor  # the positions begin:end that each label names, ancestor labels included
    labels: Tensor  # at each position
    similarity_norms: Tensor  # |S[k]|^2, by position


def prepare_maps(tables: TreeTables, device: torch.device, dtype: torch.dtype) -> TreeMaps:
    depths = node_depths(tables.nodes.parent)
    order = np.argsort(depths, kind="stable")
    place = np.argsort(order)
    bounds = [0, *np.cumsum(np.bincount(depths)).tolist()]
    # The root is its own parent, with factors of 0.
    parents = place[np.append(tables.nodes.parent[order].clip(0), tables.leaf_parent)]
    index = torch.tensor(parents[:, None], device=device)

    def on_device(of_nodes: Floats, of_leaves: Floats) -> Tensor:
        return torch.tensor(np.append(of_nodes[order], of_leaves), dtype=dtype, device=device)

    def tree_map(up: Tensor, own: Tensor, down: Tensor) -> TreeMap:
        def level(nodes: slice) -> _Level:
            to_parents = index[nodes]
            return _Level(
                nodes, Links(to_parents, up[nodes, None]), Links(to_parents, down[nodes, None]), own[nodes]
            )

        levels = [level(slice(begin, end)) for begin, end in pairwise(bounds)]
        return TreeMap(levels, level(slice(len(order), None)))

    leaf_weight, below_root = tables.leaf_weight[tables.leaf_parent], tables.nodes.parent >= 0
    ones = on_device(below_root.astype(np.float64), np.ones_like(leaf_weight))
    rho = on_device(below_root * tables.rho, tables.signs * leaf_weight**-0.5)
    theta = on_device(tables.theta, tables.signs * leaf_weight**0.5)
    return TreeMaps(
        fold=tree_map(rho, theta, ones),
        unfold=tree_map(ones, theta, rho),
        similarity=tree_map(ones, on_device(tables.weight, leaf_weight), ones),
        spans=torch.tensor(tables.label_spans, dtype=torch.int64, device=device),
        labels=torch.tensor(tables.labels, dtype=torch.int64, device=device),
        similarity_norms=torch.tensor(tables.similarity_norms, dtype=dtype, device=device),
    )
