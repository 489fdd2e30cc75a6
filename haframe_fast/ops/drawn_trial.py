"""The self-check of the drawn gradient's GPU kernels: calls whose results chance has no say in."""

from __future__ import annotations

import torch
from torch import Tensor

from ..backends import drawn
from ..interface.backend import LossOptions
from ..interface.drawn import Affine, Links
from . import self_check

# More than one block of rows, and more than one tile in each stratum.
ROWS, CLASSES, STRATA = 133, 500, 3
FIRST_FAVOURITE = 400


def sound_backend(options: LossOptions, device: torch.device, dtype: torch.dtype, width: int) -> str:
    """The name of the back end in `options`, unless its kernels for this type and width fail."""

    def trial(name: str) -> dict[str, Tensor]:
        return try_draws(name, device, dtype, width) | try_links(name, device, dtype, width)

    variant = "drawn", width
    return self_check.sound_backend(variant, options.backend, options.may_fall_back, device, dtype, trial)


def try_draws(name: str, device: torch.device, dtype: torch.dtype, width: int) -> dict[str, Tensor]:
    """What back end `name` draws from seeded input, with the rows first."""
    backend, (rows, classes, spans) = drawn.load(name), _inputs(device, dtype, width)
    keys = torch.arange(STRATA * ROWS, dtype=torch.int32, device=device).view(STRATA, ROWS) * 2**22
    outside, inside = (backend.draw(rows.matrix, classes, spans, side, keys) for side in (False, True))
    classes.bias[FIRST_FAVOURITE : FIRST_FAVOURITE + STRATA] += 100
    picks = backend.draw(rows.matrix, classes, spans, False, keys).classes - FIRST_FAVOURITE
    return {"sum of rivals": outside.log_sums.T, "sum below": inside.log_sums.T, "draw": picks.T.float()}


def try_links(name: str, device: torch.device, dtype: torch.dtype, width: int) -> dict[str, Tensor]:
    backend, (rows, classes, index) = drawn.load(name), _inputs(device, dtype, width)
    links = Links(index, self_check.noise((ROWS, 2), device, 2))
    gathered, scattered = rows.new_empty(ROWS), rows.new_zeros(CLASSES)
    backend.gather(gathered, links, classes, rows, rows.bias)
    backend.scatter(scattered, links, rows)
    return {"gather": gathered.joined(), "scatter": scattered.joined()}


def _inputs(device: torch.device, dtype: torch.dtype, width: int) -> tuple[Affine, Affine, Tensor]:
    """Rows, classes, and for each row a span of classes that meets every stratum."""

    def affine(rows: int, seed: int) -> Affine:
        values = self_check.noise((rows, width + 1), device, seed) * width**-0.25
        matrix, bias = Affine.split(values.bfloat16().float())  # so that TF32 rounds nothing
        return Affine(matrix.to(dtype), bias)

    begin = torch.arange(ROWS, device=device)
    return affine(ROWS, 0), affine(CLASSES, 1), torch.stack([begin, 2 * begin + STRATA], 1)
