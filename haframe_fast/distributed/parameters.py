"""Optimising a model that holds both sharded parameters and ordinary ones.

torch's fused and foreach kernels, which are the default on a GPU, take the tensors of one mesh at a time.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def parameter_groups(parameters: Iterable[Any]) -> list[dict[str, Any]]:
    """Split an optimiser's parameters into groups that each lie on one mesh, or on none.

    Args:
        parameters: Whatever an optimiser takes: parameters, named parameters, or groups with options.

    Returns:
        The groups, to pass to the optimiser. Each keeps the options of the one that it came from.

    Example:
        >>> import torch, haframe_fast as hf
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = torch.optim.AdamW(hf.distributed.parameter_groups(model.parameters()), fused=True)
    """
    given = _listed(parameters)
    groups = given if given and isinstance(given[0], dict) else [{"params": given}]
    return [group | {"params": each} for group in groups for each in _by_mesh(_listed(group["params"]))]


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` for sharded and ordinary parameters together. Every rank must call it.

    Args:
        parameters: Ordinary ones must have the same gradient on all ranks, as under DDP.
        max_norm: The greatest norm of all gradients together.
        norm_type: The norm's order, which may be infinite.

    Returns:
        The norm before clipping, as an ordinary tensor that is equal on all ranks.

    Example:
        >>> import torch, haframe_fast as hf
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> hf.distributed.clip_grad_norm_([weight], 1.0), weight.grad
        (tensor(5.), tensor([0.6000, 0.8000]))
    """
    groups = _by_mesh([each for each in _listed(parameters) if each.grad is not None])
    norms: list[Any] = [
        torch.nn.utils.get_total_norm([each.grad for each in group], norm_type) for group in groups
    ]
    total = torch.nn.utils.get_total_norm(
        [norm.full_tensor() if hasattr(norm, "full_tensor") else norm for norm in norms], norm_type
    )
    for group in groups:
        torch.nn.utils.clip_grads_with_norm_(group, max_norm, total)
    return total


def _listed(parameters: Any) -> list[Any]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def _by_mesh(parameters: list[Any]) -> list[list[Any]]:
    """Each entry is a tensor, or a name and a tensor."""
    groups: dict[Any, list[Any]] = {}
    for entry in parameters:
        tensor = entry[1] if isinstance(entry, tuple) else entry
        groups.setdefault(getattr(tensor, "device_mesh", None), []).append(entry)
    return list(groups.values())
