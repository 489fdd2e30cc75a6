"""What a back end provides for the drawn gradient: a module with the functions of `DrawnBackend`.

Classes lie by position here, and class k belongs to stratum ``k % strata``. Every tensor is contiguous
and has at least one row, and every index is in range. "Real" is the `sum_type` of the matrices.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._core.blocks import row_chunks
from .._core.tensors import sum_type

ALIGNED_COLUMNS = 8  # BLAS libraries keep their fastest kernels for rows of whole 16 bytes
CHUNK_ELEMENTS = {"cpu": 2**20, "cuda": 2**26}  # what fits the cache, and what hides the launches


class Affine(NamedTuple):
    """Rows of ``width + 1`` values, whose last column lies apart, as a Linear keeps its bias."""

    matrix: Tensor  # [rows, width], of any float type
    bias: Tensor  # real [rows]

    @classmethod
    def split(cls, joined: Tensor) -> Affine:
        return cls(joined[:, :-1].contiguous(), joined[:, -1].contiguous())

    def joined(self) -> Tensor:
        return torch.cat([self.matrix.to(self.bias.dtype), self.bias[:, None]], 1)

    def part(self, rows: slice) -> Affine:
        return Affine(self.matrix[rows], self.bias[rows])

    def new_empty(self, rows: int, dtype: torch.dtype | None = None) -> Affine:
        """Room for as wide rows, by default real ones."""
        matrix = self.bias.new_empty(rows, self.matrix.shape[1], dtype=dtype)
        return Affine(matrix, self.bias.new_empty(rows))

    def new_zeros(self, rows: int) -> Affine:
        return Affine(self.bias.new_zeros(rows, self.matrix.shape[1]), self.bias.new_zeros(rows))


class Links(NamedTuple):
    """A sparse matrix: row i holds ``factors[i, j]`` in column ``indices[i, j]``."""

    indices: Tensor  # int64 [rows, each]
    factors: Tensor  # real [rows, each]


class Draws(NamedTuple):
    """Both are [strata, rows]."""

    log_sums: Tensor  # real: the log-sum-exp of the stratum's logits that count, or -inf for none
    classes: Tensor  # int64: one class of the stratum, drawn from the softmax of those logits


class DrawnBackend(Protocol):
    def draw(self, hidden: Tensor, classes: Affine, spans: Tensor, inside: bool, keys: Tensor) -> Draws:
        """Draw from the logits ``hidden @ classes.matrix.T + classes.bias``, both matrices of one type.

        `spans` is int64 [rows, 2]. A row counts only the classes ``begin:end`` if `inside`, and else only the
        others. `keys` is int32 [strata, rows], uniform from 0 to 2^31 - 1, and the only source of chance.
        There are at most as many strata as classes. The classes are in range even where a row has a NaN, or
        no class that counts.
        """

    def gather(
        self,
        out: Affine,
        links: Links,
        table: Affine,
        own: Affine | None = None,
        scales: Tensor | None = None,
    ) -> None:
        """``out = links @ table + scales[:, None] * own``. `own` may be `out`."""

    def scatter(self, total: Affine, links: Links, rows: Affine) -> None:
        """``total += links.T @ rows``, for a real total."""

    def gram(self, values: Affine, dtype: torch.dtype) -> Tensor:
        """``values.T @ values``, real [width + 1, width + 1]. Its factors may be rounded to `dtype`."""

    def add_product(self, total: Affine, values: Affine, square: Tensor, dtype: torch.dtype) -> None:
        """``total += values @ square``, for a real total. The factors may be rounded to `dtype`."""


def scatter(total: Affine, links: Links, rows: Affine) -> None:
    """`DrawnBackend.scatter`, in plain PyTorch."""
    for chunk in row_chunks(len(links.indices), links.indices.shape[1] * rows.matrix.shape[1]):
        index, factors = links.indices[chunk].flatten(), links.factors[chunk]
        total.matrix.index_add_(0, index, (factors[:, :, None] * rows.matrix[chunk, None]).flatten(0, 1))
        total.bias.index_add_(0, index, (factors * rows.bias[chunk, None]).flatten())


def gram(values: Affine, dtype: torch.dtype) -> Tensor:
    """`DrawnBackend.gram`, by torch's matrix product."""
    size = values.matrix.shape[1] + 1
    total = values.bias.new_zeros(size, size)
    for rows in _chunks(values):
        chunk = _aligned(values.part(rows), dtype)
        total += _real_product(chunk.T, chunk)[:size, :size]
    return total


def add_product(total: Affine, values: Affine, square: Tensor, dtype: torch.dtype) -> None:
    """`DrawnBackend.add_product`, by torch's matrix product."""
    width = values.matrix.shape[1]
    unit = square.abs().amax().clamp_min(torch.finfo(square.dtype).tiny)  # float16's range is short
    right = torch.nn.functional.pad(square / unit, (0, -len(square) % ALIGNED_COLUMNS) * 2).to(dtype)
    for rows in _chunks(values):
        left = _aligned(values.part(rows), dtype)
        product = left @ right if dtype == torch.bfloat16 else _real_product(left, right)
        total.matrix[rows].addcmul_(product[:, :width], unit)
        total.bias[rows].addcmul_(product[:, width], unit)


def _chunks(values: Affine) -> list[slice]:
    rows, width = values.matrix.shape
    return row_chunks(rows, width, CHUNK_ELEMENTS.get(values.matrix.device.type))


def _aligned(values: Affine, dtype: torch.dtype) -> Tensor:
    """One matrix of `dtype`, filled up with columns of zeros."""
    rows, width = values.matrix.shape
    joined = values.matrix.new_empty(rows, width + 1 + -(width + 1) % ALIGNED_COLUMNS, dtype=dtype)
    joined[:, :width], joined[:, width], joined[:, width + 1 :] = values.matrix, values.bias, 0
    return joined


def _real_product(left: Tensor, right: Tensor) -> Tensor:
    real = sum_type(left.dtype)
    if left.is_cuda and left.dtype != real and torch.cuda.get_device_capability(left.device) >= (8, 0):
        return torch.mm(left, right, out_dtype=real)
    return left.to(real) @ right.to(real)
