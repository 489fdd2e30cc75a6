"""How the kernels are declared and launched, on a GPU or in Triton's interpreter."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))

REGISTER_FILE = 65536  # of one multiprocessor, on every supported GPU

Pointer = tl.tensor  # as a kernel's argument: a tensor that is aligned to its element size only

# Device assertions exist only with `debug`, which by itself would also check every sum for overflow.
OPTIONS = {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": True}

_interpreter_lock = threading.Lock()  # the interpreter keeps the running program in globals


class Block(NamedTuple):
    """What a program holds at a time."""

    rows: int
    columns: int
    warps: int
    registers: int = 128  # a thread's limit; left to choose, the assembler spills to reach a lower one

    def for_batch(self, rows: int) -> Block:
        """The interpreter pays for each operation and hardly for each element, so it takes more rows."""
        if not INTERPRETED:
            return self
        return self._replace(rows=min(triton.next_power_of_2(rows), max(1, 2**16 // self.columns)))


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, but with one binary for all values of the integers and all alignments of the pointers.

    So a new batch size or a sliced tensor never compiles anything, and every binary that can run is
    among those that the tests compile.
    """
    kinds = function.__annotations__.items()
    return triton.jit(
        function,
        do_not_specialize=[name for name, kind in kinds if kind in ("tl.int32", "tl.int64")],
        do_not_specialize_on_alignment=[name for name, kind in kinds if kind == "Pointer"],
    )


def launch(function: Any, grid: tuple[int, ...], block: Block, *arguments: Any, **constants: Any) -> None:
    """Run a kernel on the device of its first argument, in that device's current stream."""
    constants.update(ROWS=block.rows, COLUMNS=block.columns)
    if INTERPRETED:
        with _interpreter_lock, np.errstate(all="ignore"):
            function[grid](*arguments, **constants)
        return
    with torch.cuda.device(arguments[0].get_device()):
        function[grid](*arguments, **constants, num_warps=block.warps, maxnreg=block.registers, **OPTIONS)


@functools.cache
def resident_programs(device: torch.device, block: Block) -> int:
    """About as many programs as the device runs at once."""
    if device.type != "cuda":
        return 2
    return torch.cuda.get_device_properties(device).multi_processor_count * (
        REGISTER_FILE // (32 * block.warps * block.registers)
    )
