"""Every use of a name that is private to torch. Each is in all the versions that CI runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

# Whether the running backward pass may be repeated.
graph_is_kept: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
# How many modes, such as `FakeTensorMode`, watch the operators.
dispatch_modes = torch._C._len_torch_dispatch_stack
under_torch_func = torch._C._are_functorch_transforms_active
under_jit_trace = torch._C._is_tracing
# Fails unless a scalar tensor is true, without making a GPU wait for the host.
assert_async = torch._assert_async


def current_stream(index: int) -> int:
    """The handle of that GPU's current stream."""
    return torch._C._cuda_getCurrentRawStream(index)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only serves `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def constant_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing Dynamo and Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
