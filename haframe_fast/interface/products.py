"""The two matrix products of the dense loss, at the precision that its contract needs."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from . import common

# Splitting the frame takes a few passes over it, and a dozen launches. Smaller products do not repay that.
FEWEST_SPLIT_ROWS = 256
FEWEST_SPLIT_TERMS = 2**31

_precision_lock = threading.RLock()  # the setting is one for all threads


def full_float32(device: torch.device) -> AbstractContextManager[None]:
    """Within this, float32 products on `device` do not run in TF32, which keeps three digits."""
    return _without_tf32() if device.type == "cuda" else nullcontext()


@contextmanager
def _without_tf32() -> Iterator[None]:
    settings = torch.backends.cuda.matmul
    with _precision_lock:
        if allowed := settings.fp32_precision == "tf32":
            settings.fp32_precision = "ieee"
        try:
            yield
        finally:
            if allowed:
                settings.fp32_precision = "none"  # it may have come from `torch.backends.fp32_precision`
                if settings.fp32_precision != "tf32":
                    settings.fp32_precision = "tf32"


class Products(NamedTuple):
    vectors: Tensor

    def logits(self, features: Tensor, widened: Tensor) -> Tensor:
        return torch.nn.functional.linear(widened, self.vectors)

    def add_transposed(self, logit_grad: Tensor, total: Tensor) -> None:
        """``total += logit_grad @ vectors``"""
        total.addmm_(logit_grad, self.vectors)


class SplitProducts:
    """`Products` on the tensor cores, for features of a half type.

    A float32 operand is a high plus a low matrix of that type, which doubles its digits. Only the
    product of two low ones is left out. Sums and results are float32.
    """

    def __init__(self, vectors: Tensor, dtype: torch.dtype) -> None:
        high, low, self.scale = _split(vectors.reshape(1, -1), dtype)
        self.high, self.low = high.view(vectors.shape), low.view(vectors.shape)

    def logits(self, features: Tensor, widened: Tensor) -> Tensor:
        z = _product(features, self.low.T).add_(_product(features, self.high.T))
        return z if self.scale is None else z.mul_(self.scale)

    def add_transposed(self, logit_grad: Tensor, total: Tensor) -> None:
        high, low, scale = _split(logit_grad, self.high.dtype)
        product = _product(low, self.high).add_(_product(high, self.low)).add_(_product(high, self.high))
        if scale is None or self.scale is None:
            total.add_(product)
        else:
            total.addcmul_(product, scale * self.scale)


def products(vectors: Tensor, features: Tensor) -> Products | SplitProducts:
    return SplitProducts(vectors, features.dtype) if _repays_split(vectors, features) else Products(vectors)


def _repays_split(vectors: Tensor, features: Tensor) -> bool:
    return (
        features.is_cuda
        and features.element_size() == 2
        and len(features) >= max(FEWEST_SPLIT_ROWS, FEWEST_SPLIT_TERMS / vectors.numel())
    )


def _split(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor | None]:
    """``matrix = (high + low) * scale``. Only float16, whose range is short, has a scale for each row."""
    high, low = torch.empty_like(matrix, dtype=dtype), torch.empty_like(matrix, dtype=dtype)
    scale = matrix.new_empty(len(matrix), 1) if dtype == torch.float16 else None
    common.store_grad(matrix, high, None if scale is None else scale[:, 0])
    return high, torch.sub(matrix if scale is None else matrix / scale, high, out=low), scale


def _product(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right, out_dtype=torch.float32)
