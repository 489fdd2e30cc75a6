"""The tree frame: exact, with O(K) memory and O(K) work a row."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._core.tensors import sum_type
from ..errors import FrameError
from ..ops.product import INVERSE, tree_product
from ..tables.mapping import Mapping
from ..tables.spectrum import eigenvalue_bounds
from ..tables.tree import TreeTables
from .base import Frame
from .storage import Record


class TreeFrame(Frame):
    """A frame whose rotation follows the tree, with D = K. Make one with `build_frame`.

    Its coefficients stay in float64 whatever `dtype` is; that sets only the type of `vectors`
    and `similarity`. It works on its input's device, wherever `device` says that it is.

    Examples:
        >>> import torch, haframe_fast as hf
        >>> frame = hf.build_frame(hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "oak"]), gamma=2.0)
        >>> features = torch.randn(8, frame.dim)
        >>> torch.allclose(frame.inverse(frame(features)), features, atol=1e-5)
        True
    """

    method = "tree"
    tables: TreeTables

    def _restore(self, record: Record) -> None:
        if record.taxonomy is None or record.signs is None:
            raise FrameError("a tree frame needs a taxonomy and signs")
        self.tables = TreeTables.shared(
            record.taxonomy.tree, Mapping(record.gamma), record.s_min, record.signs
        )
        self.num_classes = self.dim = self.tables.num_classes
        self._record = replace(record, s_min=self.tables.s_min)

    def device_for(self, rows: Any) -> torch.device:
        """A tree frame follows its input: its tables are made on each device at their first use there."""
        own = super().device_for(rows)
        return rows.device if isinstance(rows, Tensor) else own

    def _product(self, rows: Tensor, transpose: bool, backend: str) -> Tensor:
        return tree_product(self.tables, rows, transpose, backend)

    def _solve(self, rows: Tensor) -> Tensor:
        return tree_product(self.tables, rows, False, INVERSE)

    def vectors(self, labels: Any = None) -> Tensor:
        rows = self._labels(labels)
        picks = torch.zeros(*rows.shape, self.num_classes, dtype=sum_type(self.dtype), device=self.device)
        return self.transpose(picks.scatter_(-1, rows[..., None], 1.0), class_dim=-1).to(self.dtype)

    def bounds(self) -> tuple[float, float]:
        return self.tables.layout(_bounds)


def _bounds(tables: TreeTables) -> tuple[float, float]:
    return eigenvalue_bounds(tables.nodes, tables.weight, tables.leaf_weight)
