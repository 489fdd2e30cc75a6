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
Scratch = tl.tensor  # float32 and freshly allocated, so aligned to 16 bytes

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
        return self._replace(rows=max(self.rows, min(triton.next_power_of_2(rows), 2**16 // self.columns)))


class Kernel:
    """`triton.jit`, but with one binary for all values of the integers and all alignments of a `Pointer`.

    So a new batch size compiles nothing, and the constants and the pointers' types name the binary.
    That makes a launch a look-up, where Triton's own would inspect every argument. The last two
    parameters are the block's `ROWS` and `COLUMNS`.
    """

    def __init__(self, function: Callable[..., None], fuse: bool = True) -> None:
        kinds = {name: kind for name, kind in function.__annotations__.items() if name != "return"}
        self.function = triton.jit(
            function,
            do_not_specialize=[name for name, kind in kinds.items() if kind in ("tl.int32", "tl.int64")],
            do_not_specialize_on_alignment=[name for name, kind in kinds.items() if kind == "Pointer"],
        )
        self.pointers = [index for index, kind in enumerate(kinds.values()) if kind == "Pointer"]
        self.first_constant = list(kinds.values()).index("tl.constexpr")
        # Device assertions exist only with `debug`, which by itself would also check every sum for overflow.
        self.options = {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": fuse}
        self.binaries: dict[tuple[Any, ...], Any] = {}

    def launch(self, grid: tuple[int, int], block: Block, *arguments: Any) -> None:
        """Run on the device of the first argument, in that device's current stream."""
        arguments = *arguments, block.rows, block.columns
        if INTERPRETED:
            with _interpreter_lock, np.errstate(all="ignore"):
                self.function[grid](*arguments)
            return
        device = arguments[0].get_device()
        key = device, block, arguments[self.first_constant :], *[arguments[at].dtype for at in self.pointers]
        with torch.cuda.device(device):
            if (binary := self.binaries.get(key)) is not None:
                binary[(*grid, 1)](*arguments)
            else:
                limits = {"num_warps": block.warps, "maxnreg": block.registers}
                self.binaries[key] = self.function[grid](*arguments, **limits, **self.options)


def unfused_kernel(function: Callable[..., None]) -> Kernel:
    """A `Kernel` in which only `tl.fma` fuses, so that a product has one value wherever it is computed."""
    return Kernel(function, fuse=False)


@functools.cache
def resident_programs(device: torch.device, block: Block) -> int:
    """About as many programs as the device runs at once."""
    if device.type != "cuda":
        return 2
    return torch.cuda.get_device_properties(device).multi_processor_count * (
        REGISTER_FILE // (32 * block.warps * block.registers)
    )
