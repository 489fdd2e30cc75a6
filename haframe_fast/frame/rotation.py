"""The seeded random rotation of a dense frame."""

from __future__ import annotations

import hashlib

import numpy as np
import torch
from torch import Tensor


def draw_normals(seed: int, count: int, dim: int) -> Tensor:
    """Standard normal float64 [count, dim], on the host.

    Each row is a SHAKE-128 stream, read as little-endian 32-bit quantiles. The generators of torch
    and NumPy would not do: their streams change with the device, the processor or the release.
    """
    values = np.empty((count, dim))
    for index, row in enumerate(values):
        stream = hashlib.shake_128(f"haframe_fast rotation {seed} {index}".encode()).digest(4 * dim)
        row[:] = np.frombuffer(stream, dtype="<u4")
    quantiles = torch.from_numpy(values).add_(0.5).mul_(2.0**-32)
    return torch.special.ndtri(quantiles, out=quantiles)


def random_rotation(seed: int, count: int, dim: int, device: torch.device) -> Tensor:
    """Uniformly random orthonormal rows, float64 [count, dim]. It takes twice their memory meanwhile."""
    # The two halves of `torch.linalg.qr`, which would also hold the input and R beside Q.
    reflectors, scales = torch.geqrf(draw_normals(seed, count, dim).to(device).T)
    # Only the factorisation whose R has a positive diagonal is the same for every solver.
    signs = torch.where(reflectors.diagonal() < 0, -1, 1)
    return torch.linalg.householder_product(reflectors, scales).mul_(signs).T
