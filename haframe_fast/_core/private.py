"""Every use of a name that is private to torch. Each is in all the versions that CI runs."""

from __future__ import annotations

import re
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
# `torch.compiler.disable`, which imports Dynamo only when the function is first called.
outside_dynamo: Any = torch._disable_dynamo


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


def _dynamo_tracer() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx()


@constant_while_tracing
def graph_may_break() -> bool:
    """Whether Dynamo, which is tracing, does so without ``fullgraph=True``."""
    return not _dynamo_tracer().one_graph


@constant_while_tracing
def refuse_writes_to_last_result(message: str) -> None:
    """Make Dynamo's trace end in an error, if it goes on to write to the tensor that it has just made."""
    output = _dynamo_tracer().output
    nodes = output.graph.nodes
    result = next(iter(reversed(nodes))).meta["example_value"]

    def check(unused: Any) -> None:
        values = [node.meta.get("example_value") for node in nodes]
        written = [each for each in values if isinstance(each, torch.Tensor) and each._version]
        for node in nodes:  # on stand-ins, these raise no version
            if re.fullmatch(r"_foreach_\w+_", getattr(node.target, "__name__", "")):
                written += [each.meta["example_value"] for each in node.args[0]]
        if any(torch._C._is_alias_of(result, each) for each in written):  # type: ignore[attr-defined]
            raise RuntimeError(message)

    output.add_graph_finalizer(check)
