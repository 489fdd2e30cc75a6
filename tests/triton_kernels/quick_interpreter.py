"""Spares Triton's interpreter two chores that take most of its time and change no result."""

import dataclasses
import functools


@functools.cache
def speed_up():
    from triton.runtime import interpreter

    builder, function = interpreter.interpreter_builder, interpreter.InterpretedFunction
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # as on a GPU
    call, run, patched = function.__call__, function.run, set()

    def run_kernel(self, *arguments, **keywords):
        patched.clear()
        return run(self, *arguments, **keywords)

    def call_device_function(self, *arguments, **keywords):
        """It patches the language anew at each call, where once for each module and launch will do."""
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **keywords)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **keywords)

    function.run, function.__call__ = run_kernel, call_device_function
