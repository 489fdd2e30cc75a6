"""The drawn gradient's reference and fallback, in plain PyTorch."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.blocks import row_chunks
from ...interface.drawn import Affine, Draws, Links, add_product, gram, scatter

__all__ = ["add_product", "draw", "gather", "gram", "scatter"]

LOGITS_AT_ONCE = 2**24


def draw(hidden: Tensor, classes: Affine, spans: Tensor, inside: bool, keys: Tensor) -> Draws:
    (strata, count), num_classes = keys.shape, len(classes.bias)
    log_sums, places = classes.bias.new_empty(count, strata), spans.new_empty(count, strata)
    uniform = ((keys.T >> 8).to(log_sums.dtype) + 0.5) * 2.0**-23
    positions = torch.arange(num_classes, device=keys.device)
    for rows in row_chunks(count, num_classes, LOGITS_AT_ONCE):
        in_span = (spans[rows, :1] <= positions) & (positions < spans[rows, 1:])
        z = torch.where(in_span == inside, hidden[rows] @ classes.matrix.T + classes.bias, -torch.inf)
        z = F.pad(z, (0, -num_classes % strata), value=-torch.inf).unflatten(1, (-1, strata))
        log_sums[rows] = z.logsumexp(1)
        cumulative = z.softmax(1).cumsum(1)
        places[rows] = (cumulative <= uniform[rows, None] * cumulative[:, -1:]).sum(1)
    rivals = places * strata + positions[:strata]
    return Draws(log_sums.T, rivals.T)


def gather(
    out: Affine, links: Links, table: Affine, own: Affine | None = None, scales: Tensor | None = None
) -> None:
    for rows in row_chunks(len(links.indices), links.indices.shape[1] * out.matrix.shape[1]):
        index, factors = links.indices[rows], links.factors[rows]
        matrix = (factors[:, :, None] * table.matrix[index]).sum(1)
        bias = (factors * table.bias[index]).sum(1)
        if own is not None and scales is not None:
            matrix += scales[rows, None] * own.matrix[rows]
            bias += scales[rows] * own.bias[rows]
        out.matrix[rows], out.bias[rows] = matrix, bias
