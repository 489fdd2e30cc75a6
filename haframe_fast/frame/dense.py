"""A frame held as a K x D matrix."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._core.blocks import row_chunks
from .._core.table_cache import TableCache
from .._core.tensors import FLOAT_TYPES, no_autocast, sum_type, widest_float
from ..errors import FrameError
from ..tables.dense import TINY_NORM, DenseTables
from ..tables.mapping import Mapping
from ..tables.spectrum import eigenvalue_bounds
from ..tables.tree import Branches, ancestor_runs, ancestor_spans
from ..taxonomy import Name, Taxonomy
from .arguments import as_class_names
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

    Examples:
        >>> import torch, haframe_fast as hf
        >>> frame = hf.DenseFrame.from_vectors(torch.eye(2, 5), classes=["cat", "dog"])
        >>> frame.classes, frame(torch.arange(5.0))
        (['cat', 'dog'], tensor([0., 1.]))
    """

    tables: DenseTables

    @classmethod
    def from_vectors(
        cls, vectors: Tensor, *, taxonomy: Taxonomy | None = None, classes: Iterable[Name] | None = None
    ) -> DenseFrame:
        """A frame with a copy of these vectors, whose own cosines are the loss's targets.

        Args:
            vectors: K x D, one class a row. They need not have unit length.
            taxonomy: Of the K classes in the rows' order. It gives the frame names and ancestor labels.
            classes: The rows' names, where there is no taxonomy.
        """
        check_vectors(vectors)
        if vectors.is_meta:
            raise ValueError("expected class vectors with values, got a tensor on the meta device")
        names = as_class_names(taxonomy, classes, len(vectors))
        host = vectors.to("cpu", sum_type(vectors.dtype), copy=True).contiguous()
        lengths = torch.linalg.vector_norm(host, dim=1)
        unusable = ~lengths.isfinite() | (lengths < TINY_NORM)
        if unusable.any():
            label = int(unusable.nonzero()[0])
            raise FrameError(f"class vector {label} is zero or not finite: its length is {lengths[label]:g}")
        return cls(
            Record("vectors", taxonomy, vectors=host.numpy(), classes=names), vectors.device, vectors.dtype
        )

    def _restore(self, record: Record) -> None:
        if record.vectors is None:
            raise FrameError("a dense frame needs vectors")
        self._record, self.method = record, record.method
        self.num_classes, self.dim = record.shape
        self._make_anew()

    def _place(self) -> None:
        if (self.tables.vectors.device, self.tables.vectors.dtype) != (self.device, sum_type(self.dtype)):
            self._make_anew()

    def _make_anew(self) -> None:
        self._derived = TableCache()
        self.tables = self._derived.get(DenseFrame._make_tables, self, sum_type(self.dtype))

    def tables_for(self, dtype: torch.dtype) -> DenseTables:
        """The tables for features of `dtype`. Those of the other precision are made once, not each call."""
        if torch.compiler.is_compiling():
            return self.tables
        return self._derived.get(DenseFrame._make_tables, self, sum_type(dtype))

    def _make_tables(self, sum_dtype: torch.dtype) -> DenseTables:
        tables = DenseTables.of(torch.as_tensor(self._record.vectors, dtype=sum_dtype, device=self.device))
        if self.taxonomy is not None and self.taxonomy.is_tree:
            tables = tables._replace(
                positions=torch.tensor(self.taxonomy.tree.positions, device=self.device),
                ancestor_spans=torch.tensor(ancestor_spans(self.taxonomy.tree), device=self.device),
            )
            if (runs := ancestor_runs(self.taxonomy.tree)) is not None:
                tables = tables._replace(ancestor_runs=torch.tensor(runs, device=self.device))
        if self.num_classes <= self.dim or self.num_classes**2 <= KEPT_SIMILARITY:
            tables = tables._replace(similarity=self._cosines(tables, self._labels(None)))
        return tables

    def _cosines(self, tables: DenseTables, labels: Tensor) -> Tensor:
        """Rows of S: exact where a formula gives them, and else the vectors' own cosines."""
        if tables.similarity is not None:
            return tables.similarity[labels]
        if self.method == "eigen" and self.device.type != "meta":
            return self._taxonomy_similarity(labels, tables.vectors.dtype)
        result = tables.vectors.new_empty(len(labels), self.num_classes)
        if self.method == "etf":
            return result.fill_(-1 / (self.num_classes - 1)).scatter_(1, labels[:, None], 1.0)
        # In float64, because a float32 product may be set to run in TF32 or bfloat16.
        wide = DenseTables.of(tables.vectors.to(widest_float(self.device)))
        with no_autocast(self.device):
            for rows in row_chunks(len(labels), self.num_classes):
                result[rows] = wide.similarity_rows(labels[rows])
        return result

    def _product(self, rows: Tensor, transpose: bool, backend: str) -> Tensor:
        vectors = self.tables_for(rows.dtype).vectors
        return _multiply(rows, vectors if transpose else vectors.T)

    def _solve(self, rows: Tensor) -> Tensor:
        return _multiply(rows, self._derived.get(DenseFrame._make_inverse, self, sum_type(rows.dtype)).T)

    def _make_inverse(self, sum_dtype: torch.dtype) -> Tensor:
        stored = torch.as_tensor(self._record.vectors, device="cpu")
        cutoff = torch.finfo(stored.dtype).eps * max(stored.shape) ** 0.5  # what rounding leaves
        inverse = torch.linalg.pinv(stored.to(solver_device(self.device), torch.float64), rtol=cutoff)
        return inverse.to(self.device, sum_dtype)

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


def _multiply(rows: Tensor, matrix: Tensor) -> Tensor:
    """``rows @ matrix`` in float32 or wider, as in the loss, and returned in the type of `rows`."""
    dtype = sum_type(rows.dtype)
    with no_autocast(rows.device):
        return (rows.to(dtype) @ matrix.to(dtype)).to(rows.dtype)
