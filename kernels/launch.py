"""How the kernels are declared, compiled and launched, on a GPU or in Triton's interpreter."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, get_type_hints

import numpy as np
import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))

REGISTER_FILE = 65536  # of one multiprocessor, on every supported GPU

_interpreter_lock = threading.Lock()  # the interpreter keeps the running program in globals


# The annotations of a kernel's parameters, and of the fields of a record that it takes. They are empty
# named tuples, since Triton lets a kernel name no other class of ours.
if TYPE_CHECKING:  # each holds a tensor or an int on the host, and a Triton value in a kernel
    Pointer = Any
    AlignedPointer = Any
    Untyped = Any
    Scratch = Any
    Int64 = Any
else:

    class Pointer(NamedTuple):
        """A tensor that is aligned to its element size only. Each type has its own binary."""

    class AlignedPointer(NamedTuple):
        """A `Pointer` that the launcher has aligned to 16 bytes."""

    class Untyped(NamedTuple):
        """A tensor of any type, which the kernel casts. One binary serves all."""

    class Scratch(NamedTuple):
        """A tensor that we allocated: it is aligned to 16 bytes, and always has the same type."""

    class Int64(NamedTuple):
        """In a record, where `int` means 32 bits."""


TYPED = (Pointer, AlignedPointer)


class Block(NamedTuple):
    """What a program holds at a time."""

    rows: int
    columns: int
    warps: int
    registers: int = 128  # a thread's limit; left to choose, the assembler spills to reach a lower one
    stages: int = 3  # of the pipeline that feeds `tl.dot`

    def for_batch(self, rows: int) -> Block:
        """The interpreter pays for each operation and hardly for each element, so it takes more rows."""
        if not INTERPRETED:
            return self
        return self._replace(rows=max(self.rows, min(triton.next_power_of_2(rows), 2**16 // self.columns)))


class Kernel:
    """`triton.jit`, but the constants and the types of the `Pointer`s alone name a binary.

    So a new batch size or option compiles nothing, and a launch is a look-up, where Triton's own would
    inspect every argument. The last two parameters are the block's `ROWS` and `COLUMNS`.
    """

    def __init__(self, function: Callable[..., None], fuse: bool = True) -> None:
        self.name, self.function = function.__name__, triton.jit(function)
        annotations = inspect.get_annotations(function, eval_str=True)
        self.kinds = [kind for name, kind in annotations.items() if name != "return"]
        self.first_constant = [kind is tl.constexpr for kind in self.kinds].index(True)
        self.pointers = [at for at, kind in enumerate(self.kinds) if kind in TYPED]
        self.record_pointers = [
            (at, field)
            for at, kind in enumerate(self.kinds)
            for field, field_kind in enumerate(_field_kinds(kind))
            if field_kind in TYPED
        ]
        # Device assertions exist only with `debug`, which by itself would also check every sum for overflow.
        self.options = {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": fuse}
        self.binaries: dict[tuple[Any, ...], Any] = {}
        self.compiling: dict[tuple[Any, ...], threading.Lock] = {}

    def variant(self, block: Block, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """What names the binary for these arguments."""
        return (
            block,
            *arguments[self.first_constant :],
            *[arguments[at].dtype for at in self.pointers],
            *[arguments[at][field].dtype for at, field in self.record_pointers],
        )

    def compile(self, block: Block, arguments: tuple[Any, ...]) -> Any:
        """The binary for the current device."""
        stand_ins = *map(_stand_in, arguments, self.kinds), block.rows, block.columns
        limits = {"num_warps": block.warps, "maxnreg": block.registers, "num_stages": block.stages}
        return self.function.warmup(*stand_ins, grid=(1,), **limits, **self.options)

    def launch(self, grid: tuple[int, int], block: Block, *arguments: Any) -> None:
        """Run on the device of the first argument, in that device's current stream."""
        if INTERPRETED:
            with _interpreter_lock, np.errstate(all="ignore"):
                self.function[grid](*arguments, block.rows, block.columns)
            return
        device = arguments[0].get_device()
        key = device, self.variant(block, arguments)
        with torch.cuda.device(device):
            if key not in self.binaries:
                # Threads compile different variants side by side, and none twice.
                with self.compiling.setdefault(key, threading.Lock()):
                    if key not in self.binaries:
                        self.binaries[key] = self.compile(block, arguments)
            self.binaries[key][(*grid, 1)](*arguments, block.rows, block.columns)


def _field_kinds(kind: Any) -> list[Any]:
    return list(get_type_hints(kind).values()) if hasattr(kind, "_fields") else []


def _stand_in(value: Any, kind: Any) -> Any:
    """A value from which Triton learns only the type. It would specialise on a 1, or on a multiple of 16."""
    if kind is Pointer or kind is Untyped:
        return torch.empty(2, dtype=value.dtype if kind is Pointer else torch.uint8, device="cpu")[1:]
    if kind is AlignedPointer:
        return torch.empty(1, dtype=value.dtype, device="cpu")
    if kind is int or kind is tl.int32:
        return 3
    if kind is Int64 or kind is tl.int64:
        return 2**32 + 3
    if kind is float or kind is tl.float32:
        return 0.5
    if fields := _field_kinds(kind):
        return kind(*map(_stand_in, value, fields))
    return value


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
