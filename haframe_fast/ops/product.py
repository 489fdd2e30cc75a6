"""A tree frame's two linear maps, with gradients. Each is the other's backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._core.tensors import packed
from ..backends import choose, load, reference
from ..tables.tree import TreeTables


def choose_while_tracing(name: str, device: torch.device, dtype: torch.dtype, key: str | None) -> str:
    """Choose a back end and lay out its tables now, so that the graph allocates nothing that outlives it."""
    chosen = choose(name, device, dtype, key is None)
    if key is not None and torch._guards.active_fake_mode() is None:
        TreeTables.find(key).layout(load(chosen).prepare_tree, device)
    return chosen


def _is_exporting() -> bool:
    # Asked outside the trace: in torch 2.11, Dynamo answers True under `torch.compile` too.
    return torch.compiler.is_exporting()


# All that `torch.compiler.assume_constant_result` does, but for importing Dynamo and with it Triton.
for _function in (choose_while_tracing, _is_exporting):
    _function._dynamo_marked_constant = True  # type: ignore[union-attr]


def tree_product(tables: TreeTables, values: Tensor, transpose: bool, backend: str) -> Tensor:
    rows = values.reshape(-1, tables.num_classes)
    if _is_exporting() or torch.jit.is_tracing():
        # An exported program must run without this package, so it gets plain operators.
        result = reference.tree_product(reference.prepare_tree(tables, rows.device), rows, transpose)
    elif torch.compiler.is_compiling():
        name = choose_while_tracing(backend, rows.device, rows.dtype, tables.key)
        result = torch.ops.haframe_fast.tree_product(rows, tables.key, transpose, name)
    else:
        function = _Transformable if torch._C._are_functorch_transforms_active() else _TreeProduct
        result = function.apply(rows, tables, transpose, choose(backend, rows.device, rows.dtype, False))
    return result if values.dim() == 2 else result.reshape(values.shape)


def _run(rows: Tensor, tables: TreeTables, transpose: bool, name: str) -> Tensor:
    if not rows.shape[0]:
        return rows.new_empty(rows.shape)
    backend = load(name)
    layout = tables.layout(backend.prepare_tree, rows.device)
    return backend.tree_product(layout, packed(rows), transpose)


class _TreeProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, *product: Any) -> Tensor:
        ctx.product = product
        return _run(rows, *product)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        tables, transpose, name = ctx.product
        return tree_product(tables, upstream, not transpose, name), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *unused: None) -> Tensor:
        tables, transpose, name = ctx.product
        return tree_product(tables, tangent, transpose, name)


class _Transformable(_TreeProduct):
    """The same in the style that `torch.func` needs, which costs more for each call."""

    @staticmethod
    def forward(rows: Tensor, tables: TreeTables, transpose: bool, name: str) -> Tensor:  # type: ignore[override]
        return _run(rows, tables, transpose, name)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.product = inputs[1:]

    @staticmethod
    def vmap(
        info: Any, dims: tuple[Any, ...], rows: Tensor, tables: TreeTables, transpose: bool, name: str
    ) -> tuple[Tensor, int]:
        return tree_product(tables, rows.movedim(dims[0], 0), transpose, name), 0


_OPERATOR = "haframe_fast::tree_product"
torch.library.define(_OPERATOR, "(Tensor rows, str tables, bool transpose, str backend) -> Tensor")


@torch.library.impl(_OPERATOR, "default")
def _operator(rows: Tensor, key: str, transpose: bool, name: str) -> Tensor:
    return _run(rows, TreeTables.find(key), transpose, name)


@torch.library.register_fake(_OPERATOR)
def _fake(rows: Tensor, key: str, transpose: bool, name: str) -> Tensor:
    return rows.new_empty(rows.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, key, transpose, name = inputs
    ctx.adjoint = (key, not transpose, name)


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
    return torch.ops.haframe_fast.tree_product(upstream, *ctx.adjoint), None, None, None


torch.library.register_autograd(_OPERATOR, _backward, setup_context=_remember)
