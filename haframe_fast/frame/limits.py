"""What building dense frames takes, and the refusal of those that cannot be built."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._core.blocks import CHUNK_ELEMENTS
from .._core.tensors import sum_type
from ..errors import FrameError
from .memory import free_memory

HOST = torch.device("cpu")
# LAPACK counts its workspace of 2 n^2 + 6 n + 1 in 32 bits. cuSOLVER is reported to fail sooner.
SOLVER_ROWS = {"cpu": 32_766, "cuda": 23_000}
SOLVER_WORKSPACE = {"cpu": 2, "cuda": 4}  # of `eigh`, in matrices of the problem's size
SOLVER_ENTRIES = 2**31 - 1  # of the matrix that QR factors
# Bytes for chunks of rows and the solvers' panels, and for the freed chunks that malloc keeps in some runs.
SMALL_SCRATCH = 16 * 8 * CHUNK_ELEMENTS
BATCH_BYTES = 2**30  # a larger batch of eigenproblems is no faster


class Size(NamedTuple):
    num_classes: int
    dim: int
    solver_rows: int  # of the eigenproblem
    is_tree: bool = True


def solver_device(device: torch.device) -> torch.device:
    """Other devices lack float64 or the solvers, so their frames are solved on the host."""
    return device if device.type == "cuda" else HOST


def bytes_needed(sizes: Sequence[Size], device: torch.device, dtype: torch.dtype) -> dict[torch.device, int]:
    """The peak on the host and on a CUDA device, where the frames are solved one at a time."""
    width = sum_type(dtype).itemsize
    vectors = sum(width * size.num_classes * size.dim for size in sizes)
    similarity = sum(width * size.num_classes**2 for size in sizes)
    rotation = max(8 * size.num_classes * size.dim for size in sizes)
    # Beside a rotation lie, in turn: the eigenproblem, the root and QR's input, the root and two products.
    solving = rotation + max(
        max(_eigenproblem_bytes(rows, device), 8 * rows**2 + 8 * dim * max(count, 2 * rows))
        for count, dim, rows, _ in sizes
    )
    if device.type != "cuda":
        copy = 0 if device.type in ("cpu", "meta") else vectors  # such a device may share the host's memory
        return {HOST: vectors + max(solving, similarity + copy) + SMALL_SCRATCH}
    distances = sum(8 * size.num_classes**2 for size in sizes if not size.is_tree)
    return {
        HOST: vectors + rotation + SMALL_SCRATCH,
        device: distances + max(solving, vectors + similarity) + SMALL_SCRATCH,
    }


def check_limits(sizes: Sequence[Size], device: torch.device, dtype: torch.dtype, remedy: str) -> float:
    """Refuse frames that cannot be built. Returns the bytes that are left for solving in batches."""
    solver = solver_device(device)
    count, dim, *_ = max(sizes, key=lambda size: size.num_classes * size.dim)
    what = f"a dense frame of {count:,} x {dim:,}"
    spare = {}
    for place, needed in bytes_needed(sizes, device, dtype).items():
        free = free_memory(place)
        if needed > free:
            others = f" and the {len(sizes) - 1} beside it" if len(sizes) > 1 else ""
            raise FrameError(
                f"building {what}{others} takes {_gigabytes(needed)} of memory on {place}, "
                f"and {_gigabytes(free)} is free: {remedy}"
            )
        spare[place] = free - needed
    if count * dim > SOLVER_ENTRIES:
        raise FrameError(f"{what} has more entries than the QR solver takes ({SOLVER_ENTRIES:,}): {remedy}")
    count, dim, rows, _ = max(sizes, key=lambda size: size.solver_rows)
    if rows > (most := SOLVER_ROWS[solver.type]):
        raise FrameError(
            f"a dense frame of {count:,} x {dim:,} needs an eigenproblem of {rows:,} rows, "
            f"and the solver on {solver} takes {most:,}: {remedy}"
        )
    return spare[solver]


def batch_length(solver_rows: int, spare: float, device: torch.device) -> int:
    """How many eigenproblems of this size to solve in one call."""
    return 1 + int(min(spare, BATCH_BYTES) // _eigenproblem_bytes(solver_rows, device))


def _eigenproblem_bytes(rows: int, device: torch.device) -> int:
    """The matrix, its eigenvectors, the workspace, and a margin for a batched solver."""
    return (2 + SOLVER_WORKSPACE[solver_device(device).type]) * 8 * rows**2 + 2**21


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:,.2f} GB"
