"""Finds, in Triton's interpreter, the accesses that would go wrong on a GPU.

The interpreter runs one program at a time and each operation as a whole, so it hides races. This
watches every load and store. An element may be touched twice in a launch, once as a write, only by
one program and with a barrier between. Nothing may lie outside the kernel's tensors, and no scratch
may be read before it is written.
"""

import numpy as np
from triton.runtime import interpreter

NOBODY, SEVERAL = -1, -2


class Region:
    def __init__(self, tensor):
        self.tensor = tensor  # kept alive, so that its address stays its own
        self.start, self.size = tensor.data_ptr(), tensor.element_size()
        elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        self.stop = self.start + elements * self.size
        self.written = np.zeros(elements, dtype=bool)

    def begin_launch(self):
        # For reads and for writes: the program, and its number of barriers passed.
        self.program = np.full((2, len(self.written)), NOBODY)
        self.epoch = np.full((2, len(self.written)), -1)


class MemoryWatch:
    def __init__(self, monkeypatch, barriers=True):
        self.faults, self.launches, self.known = set(), [], {}
        self.program = self.epoch = 0
        builder = interpreter.InterpreterBuilder

        def before(owner, name, hook):
            original = getattr(owner, name)

            def hooked(*arguments, **keywords):
                hook(*arguments)
                return original(*arguments, **keywords)

            monkeypatch.setattr(owner, name, hooked)

        before(interpreter.GridExecutor, "__call__", self.begin_launch)
        before(builder, "set_grid_idx", self.begin_program)
        before(builder, "create_masked_load", lambda _, at, mask, *rest: self.access(at, mask, False))
        before(builder, "create_masked_store", lambda _, at, value, mask, *rest: self.access(at, mask, True))
        if barriers:
            before(builder, "create_barrier", self.barrier)

    def begin_launch(self, executor, *arguments):
        self.launches.append(executor.fn.__name__)
        self.regions = {}
        for parameter, argument in zip(executor.arg_names, arguments):
            fields = argument._asdict() if isinstance(argument, tuple) else {parameter: argument}
            for name, tensor in fields.items():
                if hasattr(tensor, "data_ptr"):
                    region = self.known.setdefault((tensor.data_ptr(), tensor.numel()), Region(tensor))
                    region.begin_launch()
                    self.regions.setdefault(region, name)

    def begin_program(self, *_):
        self.program += 1

    def barrier(self, *_):
        self.epoch += 1

    def access(self, pointers, mask, write):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if not len(addresses):
            return
        low, high = int(addresses.min()), int(addresses.max())
        region = next((each for each in self.regions if each.start <= low and high < each.stop), None)
        if region is None:
            self.faults.add("an access out of bounds")
            return
        name, index = self.regions[region], (addresses.astype(np.int64) - region.start) // region.size
        if write and len(np.unique(index)) < len(index):
            self.faults.add(f"two threads write one element of {name}")
        if not write and name == "scratch" and not region.written[index].all():
            self.faults.add("scratch is read before it is written")
        for kind in (0, 1) if write else (1,):
            program, epoch = region.program[kind, index], region.epoch[kind, index]
            if ((program != NOBODY) & (program != self.program)).any():
                self.faults.add(f"programs race on {name}")
            # Elsewhere, an element is only ever replaced by a value computed from it.
            if name == "scratch" and ((program == self.program) & (epoch == self.epoch)).any():
                self.faults.add("a barrier is missing")
        earlier = region.program[int(write), index]
        region.program[int(write), index] = np.where(
            np.isin(earlier, (NOBODY, self.program)), self.program, SEVERAL
        )
        region.epoch[int(write), index] = self.epoch
        region.written[index] |= write
