"""Tensors that are made once and kept: they must be ordinary ones, and must outlive their readers."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import private

Value = TypeVar("Value")

# What graphs read. Nothing tells when the last such graph is gone, so these stay for good.
_read_by_graphs: dict[int, Any] = {}


def keep_for_graphs(tables: Any) -> None:
    _read_by_graphs[id(tables)] = tables


class TableCache:
    """Keeps ``make(owner, *arguments)`` for one owner."""

    def __init__(self) -> None:
        self._values: dict[tuple[Any, ...], Any] = {}
        self._on_gpu: dict[tuple[Any, ...], _GpuTables] = {}

    def get(self, make: Callable[..., Value], owner: Any, *arguments: Any) -> Value:
        if torch.compiler.is_dynamo_compiling():
            return getattr(self, _as_attribute(self, make, owner, *arguments))
        key = (make, *arguments)
        if (value := self._values.get(key)) is None:
            value = self._values.setdefault(key, _in_new_thread(lambda: _finished(make(owner, *arguments))))
            if tensors := list(_gpu_tensors(value)):
                self._on_gpu[key] = _GpuTables(value, tensors)
        if self._on_gpu and key in self._on_gpu:
            self._on_gpu[key].note_use()
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return TableCache, ()


@private.constant_while_tracing
def _as_attribute(cache: TableCache, make: Callable[..., Any], owner: Any, *arguments: Any) -> str:
    """Make the value outside the trace, and name an attribute through which Dynamo can read and guard it."""
    value = cache.get(make, owner, *arguments)
    setattr(cache, name := f"value_{id(value)}", value)
    return name


class _GpuTables:
    """Keeps their memory from being reused while another stream or a CUDA graph may still read it."""

    def __init__(self, value: Any, tensors: list[Tensor]) -> None:
        self.value, self.tensors, self.index = value, tensors, tensors[0].get_device()
        self.streams: set[int] = set()

    def note_use(self) -> None:
        if torch.cuda.is_current_stream_capturing():
            keep_for_graphs(self.value)
            return
        handle = private.current_stream(self.index)
        if handle not in self.streams and not private.dispatch_modes():
            for tensor in self.tensors:
                tensor.record_stream(torch.cuda.current_stream(self.index))
            self.streams.add(handle)


def _in_new_thread(make: Callable[[], Value]) -> Value:
    """Call `make` where none of the caller's modes holds, since each belongs to a thread.

    Fake tensors, tracing, `torch.func`, inference mode, autocast, a default device and a CUDA graph's
    memory pool would each leave their mark on what is kept.
    """
    future: Future[Value] = Future()  # an executor takes no work once the main thread has returned

    def run() -> None:
        try:
            future.set_result(make())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run).start()
    return future.result()


def _finished(value: Value) -> Value:
    """Wait until `value` is written, so that any stream may read it."""
    for index in {tensor.get_device() for tensor in _gpu_tensors(value)}:
        torch.cuda.current_stream(index).synchronize()
    return value


def _gpu_tensors(value: Any) -> Iterator[Tensor]:
    """Those in `value`, and in the containers and this package's objects within it."""
    pending, seen = [value], set()
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            if item.is_cuda:
                yield item
        elif isinstance(item, tuple | list | dict):
            pending += item.values() if isinstance(item, dict) else item
        elif type(item).__module__.startswith("haframe_fast.") and not isinstance(item, TableCache):
            pending += getattr(item, "__dict__", {}).values()
