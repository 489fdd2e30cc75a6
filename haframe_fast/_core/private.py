"""Every use of a name that is private to torch, each with a public fallback for a torch that lacks it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

FALLBACKS: dict[str, Callable[..., Any]] = {}
FIRST_UNKNOWN_TORCH = "2.15"


def _unless_torch_has(path: str) -> Callable[[Function], Function]:
    """Put ``torch.<path>`` in place of the decorated function, where it exists."""

    def choose(fallback: Function) -> Function:
        FALLBACKS[fallback.__name__] = fallback
        found: Any = torch
        for name in path.split("."):
            found = getattr(found, name, None)
        return found or fallback

    return choose


@_unless_torch_has("_C._autograd._get_current_graph_task_keep_graph")
def graph_is_kept() -> bool:
    """Whether the running backward pass may be repeated."""
    return True


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any) -> None:
        """`torch.func` refuses a Function whose `forward` takes the context."""


@_unless_torch_has("_C._are_functorch_transforms_active")
def under_torch_func() -> bool:
    try:
        _Probe.apply()
    except RuntimeError:
        return True
    return False


@_unless_torch_has("_C._len_torch_dispatch_stack")
def dispatch_modes() -> int:
    """How many modes watch the operators. The fallback sees only those that replace tensors."""
    return int(type(torch.empty(0)) is not Tensor)


@_unless_torch_has("_C._is_tracing")
def under_jit_trace() -> bool:
    return torch.jit.is_tracing()


@_unless_torch_has("_assert_async")
def assert_async(holds: Tensor, message: str) -> None:
    """Fail unless the scalar `holds` is true, without making a GPU wait for the host."""
    holds.new_zeros(1).index_select(0, (~holds).long().reshape(1))


@_unless_torch_has("_C._cuda_getCurrentRawStream")
def current_stream(index: int) -> int:
    """The handle of that GPU's current stream."""
    return torch.cuda.current_stream(index).cuda_stream


@_unless_torch_has("Tensor._version.__get__")
def change_mark(tensor: Tensor) -> int:
    """A number that differs after `tensor` was changed in place."""
    return hash(tensor.cpu().double().numpy().tobytes())


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only serves `torch.func`."""
    if torch.__version__ >= FIRST_UNKNOWN_TORCH:
        return function.apply
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def constant_while_tracing(function: Function) -> Function:
    """Have `torch.compile` call `function` once, as it traces, and keep the result."""
    if torch.__version__ >= FIRST_UNKNOWN_TORCH:
        return torch.compiler.assume_constant_result(function)
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]  # spares importing Dynamo and Triton
    return function
