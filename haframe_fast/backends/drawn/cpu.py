"""The drawn gradient's CPU kernels: affine.h, panels.h and draws.h in csrc/cpu."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...interface import drawn
from ...interface.drawn import Affine, Draws, Links
from ..cpu import _kernels

# One call of the BLAS makes this many logits, which are still in the cache when they are drawn from.
LOGITS_AT_ONCE = 2**21
NO_LOGIT = -(2.0**120)  # kNoLogit in simd.h
MOST_GRAM_SLICES = 64


def _has_own_product(dtype: torch.dtype) -> bool:
    """Whether panels.h multiplies, and not the BLAS.

    With AVX2 or AVX-512 it runs near the processor's peak in float32. For other types and processors the
    BLAS may have matrix instructions.
    """
    return dtype == torch.float32 and _kernels().panel_bytes >= 64


def _panel_width(real: torch.dtype) -> int:
    return _kernels().panel_bytes // real.itemsize


def _panels(columns: Tensor) -> Tensor:
    """A right factor, given by its columns, as [panels, depth, panel width]."""
    width = _panel_width(columns.dtype)
    return F.pad(columns, (0, 0, 0, -len(columns) % width)).unflatten(0, (-1, width)).mT.contiguous()


def draw(hidden: Tensor, classes: Affine, spans: Tensor, inside: bool, keys: Tensor) -> Draws:
    strata, rows = keys.shape
    padding = (0, -rows % _panel_width(classes.bias.dtype))
    stratum = torch.arange(strata, device=keys.device)[:, None]
    begins, ends = (F.pad((bound + strata - 1 - stratum).int() // strata, padding) for bound in spans.T)
    keys = F.pad(keys, padding)
    shifts, sums = classes.bias.new_full(keys.shape, NO_LOGIT), classes.bias.new_zeros(keys.shape)
    picks = torch.zeros_like(keys)
    state = *keys.shape, keys, begins, ends, inside, shifts, sums, picks
    if _has_own_product(hidden.dtype):
        packs = _panels(F.pad(hidden, (0, 1), value=1.0))
        _kernels().draw(classes, 0, 0, len(packs), packs, None, *state, torch.get_num_threads())
    else:
        _draw_from_blas(F.pad(hidden, (0, 0, *padding)), classes, strata, state)
    return Draws((shifts + sums.log())[:, :rows], picks[:, :rows] * strata + stratum)


def _draw_from_blas(hidden: Tensor, classes: Affine, strata: int, state: tuple[Any, ...]) -> None:
    """A product gives one tile of each stratum, for as many packs of rows as fit."""
    pack, threads = _panel_width(classes.bias.dtype), torch.get_num_threads()
    num_classes = len(classes.bias)
    step = _kernels().tile_rows * strata
    height = min(step, num_classes)
    row_step = min(len(hidden), max(1, LOGITS_AT_ONCE // (height * pack)) * pack)
    buffer = hidden.new_empty(height * row_step)
    for first in range(0, num_classes, step):
        block = classes.part(slice(first, first + step))
        for row in range(0, len(hidden), row_step):
            right = hidden[row : row + row_step]
            logits = buffer[: len(block.bias) * len(right)].view(-1, len(right))
            torch.mm(block.matrix, right.T, out=logits)
            _kernels().draw(block, first // strata, row, len(right) // pack, None, logits, *state, threads)


def gather(
    out: Affine, links: Links, table: Affine, own: Affine | None = None, scales: Tensor | None = None
) -> None:
    _kernels().gather(out, table, links, out if own is None else own, scales, torch.get_num_threads())


def scatter(total: Affine, links: Links, rows: Affine) -> None:
    _kernels().scatter(total, rows, links, torch.get_num_threads())


def gram(values: Affine, dtype: torch.dtype) -> Tensor:
    """Also for the half types, since it takes half the work, and the BLAS would round its sums to them."""
    if not _has_own_product(values.bias.dtype):
        return drawn.gram(values, dtype)
    rows, width = values.matrix.shape
    slices = min(1 + rows // (16 * max(width, 64)), MOST_GRAM_SLICES)
    columns = width + -width % _panel_width(torch.float32)
    sums = values.bias.new_zeros(slices, width + _kernels().strip_rows, columns)
    _kernels().gram(values, sums, slices, torch.get_num_threads())
    lower = F.pad(sums.sum(0)[: width + 1, :width], (0, 1)).tril_()
    lower[width, width] = values.bias.square().sum()
    return lower + lower.tril(-1).T


def add_product(total: Affine, values: Affine, square: Tensor, dtype: torch.dtype) -> None:
    if not _has_own_product(dtype):
        drawn.add_product(total, values, square, dtype)
        return
    panels, last_column = _panels(square.T[:-1]), square[:, -1].contiguous()
    _kernels().add_product(total, values, panels, last_column, torch.get_num_threads())
