"""The tables of a dense frame."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

TINY_NORM = 1e-8


class DenseTables(NamedTuple):
    """A dense frame for the back ends, in the features' `sum_type`. Here ``cos = z * inv_norms / |x|``."""

    vectors: Tensor  # [K, D]
    inv_norms: Tensor  # [K], 1 / |vectors[k]|
    similarity: Tensor | None = None  # [K, K] cosines of the vectors, where they are kept
    cosine_targets: Tensor | None = None  # [rows, K], to stand for S[label]; only beside labels
    positions: Tensor | None = None  # int64 [K]; with the next, what ancestor labels need of a tree
    ancestor_spans: Tensor | None = None  # int64 [inner nodes, 2], as in `TreeTables`
    ancestor_runs: Tensor | None = None  # int64 [n, 3], as in `TreeTables`

    @classmethod
    def of(cls, vectors: Tensor) -> DenseTables:
        return cls(vectors, 1 / torch.linalg.vector_norm(vectors, dim=1).clamp_min(TINY_NORM))

    @property
    def num_classes(self) -> int:
        return self.vectors.shape[0]

    def similarity_rows(self, labels: Tensor) -> Tensor:
        if self.similarity is not None:
            return self.similarity[labels]
        return ((self.vectors[labels] * self.inv_norms[labels, None]) @ self.vectors.T).mul_(self.inv_norms)
