"""Training on several ranks of `torch.distributed`: one frame on all of them, and sharded classes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..loss import FrameLinear
from .frames import check_frame, sync_frame
from .parameters import clip_grad_norm_, parameter_groups

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

__all__ = ["check_frame", "clip_grad_norm_", "parameter_groups", "shard_classes", "sync_frame"]


def shard_classes(layer: FrameLinear, mesh: DeviceMesh, mesh_dim: int | str = -1) -> FrameLinear:
    """Split a layer's classes among the ranks of `mesh`, in place. Every rank must call it.

    Afterwards each rank passes its own rows, in any number. ``layer(hidden, target)`` gives all of
    them the loss of the whole batch, while ``layer(hidden)`` and `top_k` answer for the rank's own
    rows. Keep the layer out of `DistributedDataParallel`. Make the optimiser after this call, from
    `parameter_groups`.

    Args:
        layer: A layer with a tree frame. Its parameters become `DTensor`s with the values that the
            mesh's first rank had. From the meta device, each rank draws its own shard.
        mesh: The ranks. All dimensions but `mesh_dim` are data parallel.
        mesh_dim: The dimension, or its name, along which the classes are split.

    Returns:
        The same layer.

    Raises:
        FrameError: On every rank, where their frames differ or are dense.

    Example:
        >>> import torch, torch.distributed as dist, haframe_fast as hf
        >>> from torch.distributed.device_mesh import init_device_mesh
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> frame = hf.build_frame(hf.Taxonomy.from_paths(["a > b", "a > c", "d > e"]), gamma=2.0)
        >>> layer = hf.FrameLinear(8, frame, device="meta")
        >>> layer = hf.distributed.shard_classes(layer, init_device_mesh("cpu", (1,)))
        >>> layer(torch.randn(2, 8), torch.tensor([0, 2])).backward()
        >>> layer.feature_weight.grad.placements
        (Shard(dim=0),)
        >>> dist.destroy_process_group()
    """
    from .layer import shard_layer  # importing DTensor takes seconds

    return shard_layer(layer, mesh, mesh_dim)
