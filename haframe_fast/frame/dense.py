"""A frame held as a K x D matrix."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._tensors import FLOAT_TYPES, no_autocast, sum_type, widest_float
from ..backends.interface import DenseTables
from ..errors import FrameError
from .base import Frame, check_rows
from .mapping import Mapping
from .spectrum import eigenvalue_bounds
from .storage import Record
from .tables import Branches

# S is kept while it has at most this many entries, or is no larger than the vectors. Otherwise
# the loss takes a third matrix product for its cosine targets.
KEPT_SIMILARITY = 2**26


class DenseFrame(Frame):
    """Class vectors as a matrix, from ``build_frame(method="eigen")`` or `from_vectors`.

    The vectors are never held in less than float32, so ``.half()`` does not degrade them.
    """

    @classmethod
    def from_vectors(cls, vectors: Tensor) -> DenseFrame:
        """A frame with a copy of these K x D vectors, which need not have unit length."""
        check_vectors(vectors)
        host = vectors.to("cpu", sum_type(vectors.dtype), copy=True).contiguous()
        unusable = ~host.isfinite().all(1) | (host == 0).all(1)
        if unusable.any():
            raise FrameError(f"class vector {int(unusable.nonzero()[0])} is zero or not finite")
        return cls(Record("vectors", vectors=host.numpy()), vectors.device, vectors.dtype)

    def _restore(self, record: Record) -> None:
        super()._restore(record)
        self.method = record.method
        self.num_classes, self.dim = record.shape
        self._place()

    def _place(self) -> None:
        with torch.inference_mode(False):
            stored = torch.as_tensor(self._record.vectors, device="cpu")
            wide = torch.float64 in (stored.dtype, self.dtype)
            self.tables = DenseTables.of(stored.to(self.device, widest_float(self.device) if wide else None))
            if self.num_classes <= self.dim or self.num_classes**2 <= KEPT_SIMILARITY:
                self.tables = self.tables._replace(similarity=self._cosines(self._labels(None)))

    def _cosines(self, labels: Tensor) -> Tensor:
        if self.taxonomy is not None and self.device.type != "meta":
            return self._taxonomy_similarity(labels, self.tables.vectors.dtype)
        with no_autocast(self.device):
            return self.tables.similarity_rows(labels)

    def forward(self, features: Tensor) -> Tensor:
        check_rows("features", features, self.dim, self.device)
        return _product(features, self.tables.vectors.T)

    def transpose(self, values: Tensor) -> Tensor:
        check_rows("values", values, self.num_classes, self.device)
        return _product(values, self.tables.vectors)

    def inverse(self, logits: Tensor) -> Tensor:
        """The shortest features whose logits are nearest to these, by least squares."""
        check_rows("logits", logits, self.num_classes, self.device)
        vectors = self.tables.vectors
        cutoff = torch.finfo(vectors.dtype).eps * max(vectors.shape) ** 0.5
        return _product(logits, torch.linalg.pinv(vectors.to(widest_float(self.device)), rtol=cutoff).T)

    def vectors(self, labels: Any = None) -> Tensor:
        return self.tables.vectors[self._labels(labels)].to(self.dtype)

    def similarity(self, labels: Any = None) -> Tensor:
        rows = self._labels(labels)
        return self._cosines(rows.reshape(-1)).to(self.dtype).reshape(*rows.shape, self.num_classes)

    def bounds(self) -> tuple[float, float]:
        """A and B of the frame condition. Where D > K, it holds within the span of the vectors."""
        taxonomy, s_min = self.taxonomy, self.s_min
        if taxonomy is not None and taxonomy.is_tree and s_min is not None:
            nodes = Branches.of(taxonomy.tree)
            return eigenvalue_bounds(nodes, *nodes.weights(Mapping(self.gamma), s_min))
        values = torch.linalg.svdvals(self.tables.vectors.to(widest_float(self.device))).square()
        return float(values[-1]), float(values[0])


def check_vectors(vectors: Any) -> None:
    if not isinstance(vectors, Tensor):
        raise TypeError(f"expected a frame or a K x D tensor, got {type(vectors).__name__}")
    if vectors.dtype not in FLOAT_TYPES:
        raise TypeError(f"expected class vectors of a floating-point type, got {vectors.dtype}")
    if vectors.dim() != 2 or 0 in vectors.shape:
        raise ValueError(f"expected class vectors of shape (classes, dim), got {tuple(vectors.shape)}")
    if vectors.requires_grad:
        raise ValueError("the frame is fixed and gets no gradient, but its tensor requires grad: detach it")


def _product(rows: Tensor, matrix: Tensor) -> Tensor:
    """``rows @ matrix`` in float32 or wider, as in the loss, and returned in the type of `rows`."""
    dtype = sum_type(rows.dtype)
    with no_autocast(rows.device):
        return (rows.to(dtype) @ matrix.to(dtype)).to(rows.dtype)
