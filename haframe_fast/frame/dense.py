"""A frame held as a K x D matrix."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_rows
from .._core.tensors import FLOAT_TYPES, no_autocast, sum_type
from ..errors import FrameError
from ..tables.dense import TINY_NORM, DenseTables
from ..tables.mapping import Mapping
from ..tables.spectrum import eigenvalue_bounds
from ..tables.tree import Branches
from .base import Frame
from .limits import solver_device
from .storage import Record

# S is kept while it has at most this many entries, or is no larger than the vectors. Otherwise
# the loss takes a third matrix product for its cosine targets.
KEPT_SIMILARITY = 2**26


class DenseFrame(Frame):
    """Class vectors as a matrix, from ``build_frame(method="eigen")``, `simplex_etf` or `from_vectors`.

    The vectors keep the precision they were made with, float32 or float64, through every cast:
    ``.half()`` does not degrade them, and ``.double()`` adds no digits.
    """

    @classmethod
    def from_vectors(cls, vectors: Tensor) -> DenseFrame:
        """A frame with a copy of these K x D vectors, which need not have unit length."""
        check_vectors(vectors)
        if vectors.is_meta:
            raise ValueError("expected class vectors with values, got a tensor on the meta device")
        host = vectors.to("cpu", sum_type(vectors.dtype), copy=True).contiguous()
        lengths = torch.linalg.vector_norm(host, dim=1)
        unusable = ~lengths.isfinite() | (lengths < TINY_NORM)
        if unusable.any():
            label = int(unusable.nonzero()[0])
            raise FrameError(f"class vector {label} is zero or not finite: its length is {lengths[label]:g}")
        return cls(Record("vectors", vectors=host.numpy()), vectors.device, vectors.dtype)

    def _restore(self, record: Record) -> None:
        super()._restore(record)
        self.method = record.method
        self.num_classes, self.dim = record.shape
        self._place()

    def _place(self) -> None:
        self._derived: dict[Any, Any] = {}  # made on first use
        self.tables = self._make_tables(sum_type(self.dtype))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_derived": {}}

    def tables_for(self, dtype: torch.dtype) -> DenseTables:
        """The tables for features of `dtype`. Those of the other precision are made once, not each call."""
        sum_dtype = sum_type(dtype)
        if sum_dtype == self.tables.vectors.dtype or torch.compiler.is_compiling():
            return self.tables
        if sum_dtype not in self._derived:
            self._derived[sum_dtype] = self._make_tables(sum_dtype)
        return self._derived[sum_dtype]

    def _make_tables(self, sum_dtype: torch.dtype) -> DenseTables:
        with torch.inference_mode(False):
            tables = DenseTables.of(
                torch.as_tensor(self._record.vectors, dtype=sum_dtype, device=self.device)
            )
            if self.num_classes <= self.dim or self.num_classes**2 <= KEPT_SIMILARITY:
                tables = tables._replace(similarity=self._cosines(tables, self._labels(None)))
            return tables

    def _cosines(self, tables: DenseTables, labels: Tensor) -> Tensor:
        """Rows of S: exact where a formula gives them, and else the vectors' own cosines."""
        if tables.similarity is None and self.device.type != "meta":
            if self.method == "eigen":
                return self._taxonomy_similarity(labels, tables.vectors.dtype)
            if self.method == "etf":
                rows = tables.vectors.new_full((len(labels), self.num_classes), -1 / (self.num_classes - 1))
                return rows.scatter_(1, labels[:, None], 1.0)
        with no_autocast(self.device):
            return tables.similarity_rows(labels)

    def forward(self, features: Tensor) -> Tensor:
        check_rows("features", features, self.dim, self.device)
        return _product(features, self.tables_for(features.dtype).vectors.T)

    def transpose(self, values: Tensor) -> Tensor:
        check_rows("values", values, self.num_classes, self.device)
        return _product(values, self.tables_for(values.dtype).vectors)

    def inverse(self, logits: Tensor) -> Tensor:
        """The shortest features whose logits are nearest to these, by least squares.

        The first call computes the pseudo-inverse, and the frame keeps it.
        """
        check_rows("logits", logits, self.num_classes, self.device)
        key = ("inverse", sum_type(logits.dtype))
        if key not in self._derived:
            with torch.inference_mode(False):
                stored = torch.as_tensor(self._record.vectors, device="cpu")
                cutoff = torch.finfo(stored.dtype).eps * max(stored.shape) ** 0.5  # what rounding leaves
                inverse = torch.linalg.pinv(stored.to(solver_device(self.device), torch.float64), rtol=cutoff)
                self._derived[key] = inverse.to(self.device, key[1])
        return _product(logits, self._derived[key].T)

    def vectors(self, labels: Any = None) -> Tensor:
        return self.tables.vectors[self._labels(labels)].to(self.dtype)

    def similarity(self, labels: Any = None) -> Tensor:
        rows = self._labels(labels)
        cosines = self._cosines(self.tables, rows.reshape(-1))
        return cosines.to(self.dtype).reshape(*rows.shape, self.num_classes)

    def bounds(self) -> tuple[float, float]:
        """A and B of the frame condition. Where D > K, it holds within the span of the vectors."""
        taxonomy, s_min, count = self.taxonomy, self.s_min, self.num_classes
        if self.method == "etf":  # its vectors sum to 0
            return 0.0 if self.dim >= count else count / (count - 1), count / (count - 1)
        solver = solver_device(self.device)
        if taxonomy is None or s_min is None:
            stored = torch.as_tensor(self._record.vectors, dtype=torch.float64, device=solver)
            values = torch.linalg.svdvals(stored).square()
        elif taxonomy.is_tree:
            nodes = Branches.of(taxonomy.tree)
            return eigenvalue_bounds(nodes, *nodes.weights(Mapping(self.gamma), s_min))
        else:
            labels = torch.arange(count, device=solver)
            values = torch.linalg.eigvalsh(self._taxonomy_similarity(labels, torch.float64))
        return float(values.min()), float(values.max())


def check_vectors(vectors: Any) -> None:
    if not isinstance(vectors, Tensor):
        raise TypeError(f"expected a frame or a K x D tensor, got {type(vectors).__name__}")
    if vectors.dtype not in FLOAT_TYPES:
        raise TypeError(f"expected class vectors of a floating-point type, got {vectors.dtype}")
    if vectors.layout != torch.strided:
        raise TypeError(f"expected class vectors as a dense tensor, got layout {vectors.layout}")
    if vectors.dim() != 2 or 0 in vectors.shape:
        raise ValueError(f"expected class vectors of shape (classes, dim), got {tuple(vectors.shape)}")
    if vectors.requires_grad:
        raise ValueError("the frame is fixed and gets no gradient, but its tensor requires grad: detach it")


def _product(rows: Tensor, matrix: Tensor) -> Tensor:
    """``rows @ matrix`` in float32 or wider, as in the loss, and returned in the type of `rows`."""
    dtype = sum_type(rows.dtype)
    with no_autocast(rows.device):
        return (rows.to(dtype) @ matrix.to(dtype)).to(rows.dtype)
