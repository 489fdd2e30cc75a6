"""Whether draws make a step faster than the exact gradient does."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._core import private

ROW_OVERHEAD = 32  # a pass over a row of the weight costs as if it had so many more columns


class Costs(NamedTuple):
    """Times, in multiply-adds of the large matrix product."""

    loss: int  # for a logit of the exact path, beside its products
    draw: int  # for a logit of the drawn one
    gram: int  # for a weight and a column: the cosine term's products, half of them for the weight's gradient
    passes: int  # for a weight: the passes over the tree
    link: int  # for a column of a class that was drawn
    call: int  # for a step, whatever its size
    level: int  # for each level of the tree


# Fitted to timings with AVX-512, with no credit for a product that is faster than the BLAS's.
CPU_FULL = Costs(loss=100, draw=30, gram=4, passes=300, link=60, call=2 * 10**8, level=10**7)
CPU_HALF = Costs(loss=250, draw=100, gram=5, passes=600, link=150, call=4 * 10**8, level=2 * 10**7)
# Not timed. Matrix units are taken to multiply four times as fast, and a GPU follows an H100's data sheet.
CPU_MATRIX_UNITS = Costs(*(4 * cost for cost in CPU_HALF))
GPU_FULL = Costs(loss=200, draw=50, gram=4, passes=600, link=200, call=10**11, level=10**10)
GPU_HALF = Costs(loss=1600, draw=300, gram=4, passes=8000, link=3000, call=2 * 10**12, level=10**11)


def draws_are_faster(
    rows: int, matrix: Tensor, dtype: torch.dtype, draws: int, levels: int, has_ancestors: bool
) -> bool:
    """For `rows` rows through a layer with this weight, whose products run in `dtype`."""
    costs, (classes, width) = Costs(*_costs(matrix.device.type, dtype)), matrix.shape
    products, gram = (3, costs.gram) if matrix.requires_grad else (2, costs.gram // 2)
    exact = rows * classes * (products * width + costs.loss)
    sets = 2 if has_ancestors else 1  # at worst, each row draws below its label as well
    of_row = sets * (classes * (width + costs.draw) + draws * width * costs.link) + costs.gram * width**2
    of_weight = classes * (gram * width**2 + costs.passes * (width + ROW_OVERHEAD))
    return draws <= classes and rows * of_row + of_weight + costs.call + levels * costs.level < exact


@private.constant_while_tracing
def _costs(device_type: str, dtype: torch.dtype) -> tuple[int, ...]:
    is_half = dtype.itemsize == 2
    if device_type == "cuda":
        uses_tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return tuple(GPU_HALF if is_half or uses_tf32 else GPU_FULL)
    capabilities = torch.cpu.get_capabilities()
    if capabilities.get("sme") or (is_half and capabilities.get("amx_bf16")):
        return tuple(CPU_MATRIX_UNITS)
    return tuple(CPU_HALF if is_half else CPU_FULL)
