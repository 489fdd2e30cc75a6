"""The tree frame: exact, with O(K) memory and O(K) work a row."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_rows
from .._core.tensors import sum_type
from ..backends import reference
from ..errors import FrameError
from ..ops.product import tree_product
from ..tables.mapping import Mapping
from ..tables.spectrum import eigenvalue_bounds
from ..tables.tree import TreeTables
from .base import Frame
from .storage import Record


class TreeFrame(Frame):
    """A frame whose rotation follows the tree. Make one with `build_frame`.

    Its coefficients stay in float64 whatever `dtype` is; that sets only the type of `vectors`
    and `similarity`. Logits have the type of the features.
    """

    method = "tree"

    def _restore(self, record: Record) -> None:
        if record.taxonomy is None or record.signs is None:
            raise FrameError("a tree frame needs a taxonomy and signs")
        self.tables = TreeTables.shared(
            record.taxonomy.tree, Mapping(record.gamma), record.s_min, record.signs
        )
        self.num_classes = self.dim = self.tables.num_classes
        super()._restore(replace(record, s_min=self.tables.s_min))

    def device_for(self, rows: Any) -> torch.device:
        """Where `rows` must be. For a frame on a GPU any GPU will do, as `nn.DataParallel` needs."""
        if isinstance(rows, Tensor) and rows.is_cuda and self.device.type == "cuda":
            return rows.device
        return self.device

    def forward(self, features: Tensor, *, backend: str = "auto") -> Tensor:
        check_rows("features", features, self.dim, self.device_for(features))
        return tree_product(self.tables, features, False, backend)

    def transpose(self, values: Tensor, *, backend: str = "auto") -> Tensor:
        check_rows("values", values, self.num_classes, self.device_for(values))
        return tree_product(self.tables, values, True, backend)

    def inverse(self, logits: Tensor) -> Tensor:
        check_rows("logits", logits, self.num_classes, self.device_for(logits))
        layout = self.tables.layout(reference.prepare_tree, logits.device)
        return reference.tree_inverse(layout, logits.reshape(-1, self.num_classes)).reshape(logits.shape)

    def vectors(self, labels: Any = None) -> Tensor:
        rows = self._labels(labels)
        picks = torch.zeros(*rows.shape, self.num_classes, dtype=sum_type(self.dtype), device=self.device)
        return self.transpose(picks.scatter_(-1, rows[..., None], 1.0)).to(self.dtype)

    def bounds(self) -> tuple[float, float]:
        return self.tables.layout(_bounds)


def _bounds(tables: TreeTables) -> tuple[float, float]:
    return eigenvalue_bounds(tables.nodes, tables.weight, tables.leaf_weight)
