"""How a call reaches a back end: directly, or through an operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, get_type_hints

import torch
from torch import Tensor, nn

from .._core import private
from .._core.table_cache import keep_for_graphs
from ..backends import choose, load
from ..interface.backend import Call, LossOptions
from ..tables.dense import DenseTables
from ..tables.tree import TreeTables

Tables = TreeTables | DenseTables

_SCHEMA_TYPES: dict[Any, str] = {bool: "bool", int: "int", int | None: "int?", float: "float", str: "str"}
# An operator takes no Python object, so its frame is the key of a tree's tables, or the dense tensors.
CALL_SCHEMA = ", ".join(
    [
        "Tensor target, Tensor? weight, Tensor term_weights, str? tree",
        *(f"Tensor? {name}" for name in DenseTables._fields),
        *(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in get_type_hints(LossOptions).items()),
    ]
)
_PLAIN_TYPES = frozenset({Tensor, nn.Parameter, type(None)})


def define_operator(
    name: str,
    schema: str,
    launch: Callable[..., Any],
    fake: Callable[..., Any],
    remember: Callable[..., None],
    backward: Callable[..., Any],
) -> None:
    """Register ``torch.ops.haframe_fast.<name>``."""
    name = f"haframe_fast::{name}"
    torch.library.define(name, schema)
    torch.library.impl(name, "default", launch)
    torch.library.register_fake(name, fake)
    torch.library.register_autograd(name, backward, setup_context=remember)


def is_direct(*tensors: Tensor | None) -> bool:
    """Whether an eager call may hand these tensors' addresses to a kernel.

    A subclass may have no memory, or none that is filled yet, and a mode such as `FakeTensorMode` must
    see the call. Both know what to do with an operator.
    """
    return _PLAIN_TYPES.issuperset(map(type, tensors)) and not private.dispatch_modes()


def refuse_dtensors(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if hasattr(tensor, "to_local"):
            raise TypeError(
                "expected ordinary tensors, got a DTensor: pass tensor.to_local() for this rank's rows, "
                "or tensor.full_tensor()"
            )


def backend_for(name: str, tables: Tables, rows: Tensor) -> str:
    """The back end that serves a request for `name`, in eager and in compiled code."""
    return _choose(name, rows.device, rows.dtype, not isinstance(tables, TreeTables))


def backend_product(name: str, tables: Tables, rows: Tensor, transpose: bool) -> Tensor:
    """``rows @ W.T``, or with `transpose`, ``rows @ W``, of packed rows and without autograd."""
    if isinstance(tables, TreeTables):
        backend = load(name)
        return backend.tree_product(tables.layout(backend.prepare_tree, rows.device), rows, transpose)
    vectors = tables.vectors.to(rows.dtype)
    return rows @ (vectors if transpose else vectors.T)


def tree_key(tables: TreeTables) -> str:
    """The name of `tables` in an operator's call. A graph that records it keeps them alive."""
    if torch.compiler.is_compiling() or private.dispatch_modes():
        _keep(tables.key)
    return tables.key


def flatten_call(call: Call) -> tuple[Any, ...]:
    """An operator's arguments for `CALL_SCHEMA`."""
    tables, target, weight, term_weights, options = call
    if isinstance(tables, TreeTables):
        return target, weight, term_weights, tree_key(tables), *(None for _ in DenseTables._fields), *options
    return target, weight, term_weights, None, *tables, *options


def unflatten_call(
    target: Tensor, weight: Tensor | None, term_weights: Tensor, tree: str | None, *rest: Any
) -> Call:
    dense, options = rest[: len(DenseTables._fields)], rest[len(DenseTables._fields) :]
    tables = DenseTables(*dense) if tree is None else TreeTables.find(tree)
    return Call(tables, target, weight, term_weights, LossOptions(*options))


@private.constant_while_tracing
def is_exporting() -> bool:
    """Whether a program is being recorded that is to run without this package."""
    # Asked outside the trace: in torch 2.11, Dynamo answers True under `torch.compile` too.
    return torch.compiler.is_exporting() or private.under_jit_trace()


@private.constant_while_tracing
def _choose(name: str, device: torch.device, dtype: torch.dtype, dense: bool) -> str:
    return choose(name, device, dtype, dense)


@private.constant_while_tracing
def _keep(key: str) -> None:
    keep_for_graphs(TreeTables.find(key))
