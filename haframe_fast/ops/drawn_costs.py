"""Whether draws make a step faster than the exact gradient does."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Costs(NamedTuple):
    """Times, in multiply-adds of the large matrix product."""

    loss: int  # for a logit of the exact path, beside its products
    draw: int  # for a logit of the drawn one
    gram: int  # for a weight and a column: the cosine term's products, half of them for the weight's gradient
    passes: int  # for a weight: the passes over the tree
    link: int  # for a column of a rival
    call: int  # for a step, whatever its size
    level: int  # for each level of the tree


# The CPU's were fitted to timings, with no credit for a product that is faster than the BLAS's. The GPU's
# come from an H100's data sheet.
CPU_FULL = Costs(loss=30, draw=20, gram=4, passes=150, link=60, call=2 * 10**8, level=10**7)
CPU_HALF = Costs(loss=150, draw=60, gram=5, passes=500, link=200, call=6 * 10**8, level=4 * 10**7)
GPU_FULL = Costs(loss=200, draw=50, gram=4, passes=600, link=200, call=10**11, level=10**10)
GPU_HALF = Costs(loss=1600, draw=300, gram=4, passes=8000, link=3000, call=2 * 10**12, level=10**11)


def draws_are_faster(
    rows: int,
    matrix: torch.Tensor,
    dtype: torch.dtype,
    draws: int,
    levels: int,
) -> bool:
    """For `rows` rows through a layer with this weight, whose products run in `dtype`."""
    if matrix.is_cuda:
        costs = GPU_HALF if dtype.itemsize == 2 else GPU_FULL
    else:
        costs = CPU_HALF if dtype.itemsize == 2 else CPU_FULL
    classes, width = matrix.shape
    products, gram = (3, costs.gram) if matrix.requires_grad else (2, costs.gram // 2)
    exact = rows * classes * (products * width + costs.loss)
    of_rows = classes * (width + costs.draw) + width * (draws * costs.link + costs.gram * width)
    of_weights = classes * width * (gram * width + costs.passes)
    return draws <= classes and rows * of_rows + of_weights + costs.call + levels * costs.level < exact
