"""A tree frame's linear maps, with gradients. The product and its transpose are each other's backward."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core import private
from .._core.tensors import packed
from ..backends import reference
from ..backends.reference import inverse
from ..tables.tree import TreeTables
from . import dispatch, self_check

# In place of a back end, it gives the same two maps of the inverse of W. No user would type it as one.
INVERSE = "<inverse>"


def tree_product(tables: TreeTables, values: Tensor, transpose: bool, backend: str) -> Tensor:
    """``values @ W.T``, or with `transpose`, ``values @ W``, over the last dimension."""
    rows = values if values.dim() == 2 else values.reshape(-1, tables.num_classes)
    if dispatch.is_exporting():
        result = _plain_product(inverse if backend == INVERSE else reference, tables, rows, transpose)
    elif torch.compiler.is_compiling():
        if backend != INVERSE:
            dispatch.backend_for(backend, tables, rows)  # an error comes now, and not when the graph runs
        result = _through_operator(rows, tables, transpose, backend)
    else:
        apply = _TreeProduct.apply if private.under_torch_func() else _apply
        result = apply(rows, tables, transpose, backend)
    return result if values.dim() == 2 else result.reshape(values.shape)


def _plain_product(module: Any, tables: TreeTables, rows: Tensor, transpose: bool) -> Tensor:
    if not torch.compiler.is_dynamo_compiling() and private.dispatch_modes():
        layout = module.prepare_tree(tables, rows.device)  # a fake mode takes only tensors of its own making
    else:
        layout = tables.layout(module.prepare_tree, rows.device)
    return module.tree_product(layout, rows, transpose)


def _run(rows: Tensor, tables: TreeTables, transpose: bool, backend: str) -> Tensor:
    """The product of [rows, K] values without autograd."""
    if dispatch.is_direct(rows):
        return _launch(rows, tables, transpose, backend)
    dispatch.refuse_dtensors(rows)
    return _through_operator(rows, tables, transpose, backend)


def _launch(rows: Tensor, tables: TreeTables, transpose: bool, backend: str) -> Tensor:
    if backend == INVERSE:
        return _plain_product(inverse, tables, rows, transpose)
    name, device, dtype = dispatch.backend_for(backend, tables, rows), rows.device, rows.dtype
    if not rows.shape[0]:
        return rows.new_empty(rows.shape)
    variant, trial = ("product", tables.key, transpose), partial(_trial, tables, transpose, device, dtype)
    name = self_check.sound_backend(variant, name, backend == "auto", device, dtype, trial)
    return dispatch.backend_product(name, tables, packed(rows), transpose)


def _trial(
    tables: TreeTables, transpose: bool, device: torch.device, dtype: torch.dtype, name: str
) -> dict[str, Tensor]:
    results = {}
    for rows in self_check.trial_rows(tables.num_classes, device):
        values = self_check.noise((rows, tables.num_classes), device).to(dtype)
        results[f"product of {rows} rows"] = dispatch.backend_product(name, tables, values, transpose)
    return results


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
    tables, transpose, backend = ctx.product
    return tree_product(tables, upstream, not transpose, backend), None, None, None


class _TreeProduct(torch.autograd.Function):
    forward = staticmethod(_run)
    backward = staticmethod(_backward)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, *ctx.product = inputs

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *unused: None) -> Tensor:
        tables, transpose, backend = ctx.product
        return tree_product(tables, tangent, transpose, backend)

    @staticmethod
    def vmap(
        info: Any, dims: tuple[Any, ...], rows: Tensor, tables: TreeTables, transpose: bool, backend: str
    ) -> tuple[Tensor, int]:
        batch_dim, *_ = dims
        return tree_product(tables, rows.movedim(batch_dim, 0), transpose, backend), 0


_apply = private.bare_apply(_TreeProduct)


def _through_operator(rows: Tensor, tables: TreeTables, transpose: bool, backend: str) -> Tensor:
    return torch.ops.haframe_fast.tree_product(rows, dispatch.tree_key(tables), transpose, backend)


def _operator(rows: Tensor, key: str, transpose: bool, backend: str) -> Tensor:
    return _launch(rows, TreeTables.find(key), transpose, backend)


def _fake(rows: Tensor, key: str, transpose: bool, backend: str) -> Tensor:
    return rows.new_empty(rows.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, key, transpose, backend = inputs
    ctx.product = (TreeTables.find(key), transpose, backend)


dispatch.define_operator(
    "tree_product",
    "(Tensor rows, str tree, bool transpose, str backend) -> Tensor",
    _operator,
    _fake,
    _remember,
    _backward,
)
