"""The inverse of a tree frame and its transpose, with the interface of the product.

A leaf's logit is ``z = a[parent] + sqrt(c) * sign * x``, so only `a` must be found, on the inner nodes:

    up:    p[v] = sum(z / c over the leaf children) + sum(rho[child]^2 * p[child] over the others)
    down:  a[v] = rho[v] * (theta[v] * p[v] + a[parent])

The transpose is the same two sweeps with rho and rho^2 exchanged. The leaves, which are most of the work,
stay in the rows' `sum_type`.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..._core import private
from ..._core.blocks import row_chunks
from ..._core.tensors import sum_type, widest_float
from ...tables.tree import TreeTables
from .tree import Sweeps, add_at, sort_by_depth

CHUNK = 2**18  # elements at once on the CPU, whose cache then holds the temporaries
GPU_CHUNK = 2**24


@dataclass(frozen=True)
class InnerLevels(Sweeps):
    """The inner nodes alone, sorted by depth."""

    rho: Tensor  # [nodes, 1]
    theta: Tensor
    leaf_weight: Tensor  # c of each node's leaf children
    leaf_parent: Tensor  # [K], by position
    leaf_scale: Tensor  # sign / sqrt(c)
    labels: Tensor  # at each position
    positions: Tensor  # of each label

    def inverse(self, logits: Tensor) -> Tensor:
        z = _columns(logits, self.labels)
        p = self.up(self._leaf_sums(z) / self.leaf_weight, self.rho**2)
        a = self.down(self.rho * self.theta * p, self.rho)
        return z.sub_(self._at_leaves(a, z.dtype)).mul_(self.leaf_scale.to(z.dtype))

    def transpose(self, values: Tensor) -> Tensor:
        y = values * self.leaf_scale.to(values.dtype)
        r = self.up(self._leaf_sums(y), self.rho)
        b = self.down(self.rho * self.theta * r, self.rho**2) / self.leaf_weight
        return _columns(y.sub_(self._at_leaves(b, y.dtype)), self.positions)

    def _leaf_sums(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.rho.dtype)
        if rows.is_cuda:
            return add_at(rows.new_zeros(len(self.rho), rows.shape[0]), self.leaf_parent, rows.T)
        totals = rows.new_zeros(rows.shape[0], len(self.rho))  # along the rows, which is faster
        return totals.scatter_add_(1, self.leaf_parent.expand_as(rows), rows).T.contiguous()

    def _at_leaves(self, nodes: Tensor, dtype: torch.dtype) -> Tensor:
        return _columns(nodes.to(dtype).T.contiguous(), self.leaf_parent)


def _columns(rows: Tensor, index: Tensor) -> Tensor:
    return rows.gather(1, index.expand(rows.shape[0], -1))


def prepare_tree(tables: TreeTables, device: torch.device) -> InnerLevels:
    order, sizes, parents = sort_by_depth(tables.nodes.parent, device)

    def on_device(values: np.ndarray) -> Tensor:
        dtype = widest_float(device) if values.dtype.kind == "f" else torch.int64
        return torch.tensor(values, dtype=dtype, device=device)

    return InnerLevels(
        sizes,
        parents,
        rho=on_device(tables.rho[order, None]),
        theta=on_device(tables.theta[order, None]),
        leaf_weight=on_device(tables.leaf_weight[order, None]),
        leaf_parent=on_device(np.argsort(order)[tables.leaf_parent]),
        leaf_scale=on_device(tables.signs / np.sqrt(tables.leaf_weight[tables.leaf_parent])),
        labels=on_device(tables.labels),
        positions=on_device(tables.positions),
    )


def tree_product(layout: InnerLevels, rows: Tensor, transpose: bool) -> Tensor:
    product = layout.transpose if transpose else layout.inverse
    dtype = sum_type(rows.dtype)
    if torch.compiler.is_compiling() or private.under_jit_trace():
        return product(rows.to(dtype)).to(rows.dtype)
    result = rows.new_empty(rows.shape)
    # A sweep takes a few calls for each level, so a deep tree needs more rows at once.
    size = CHUNK * max(1, len(layout.sizes) // 8) if rows.is_cpu else GPU_CHUNK
    for chunk in row_chunks(rows.shape[0], rows.shape[1], min(size, GPU_CHUNK)):
        result[chunk] = product(rows[chunk].to(dtype))
    return result
