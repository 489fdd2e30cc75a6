"""Every use of a name that is private to torch, each with a public fallback for a torch that lacks it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def constant_while_tracing(function: Function) -> Function:
    """Have `torch.compile` call `function` once, as it traces, and keep the result.

    It is `torch.compiler.assume_constant_result`, but for importing Dynamo and with it Triton.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
