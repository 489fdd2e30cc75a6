"""The reference and fallback: the formulas in plain PyTorch, on any device, in float64 where it has that."""

import torch

from ...interface.common import scale_grad
from .loss import dense_loss, tree_loss
from .shard import prepare_shard, shard_pass, shard_top
from .tree import prepare_tree, tree_product

__all__ = [
    "dense_loss",
    "prepare_shard",
    "prepare_tree",
    "scale_grad",
    "shard_pass",
    "shard_top",
    "tree_loss",
    "tree_product",
    "why_not",
]


def why_not(device: torch.device, dtype: torch.dtype, dense: bool) -> str | None:
    return None
