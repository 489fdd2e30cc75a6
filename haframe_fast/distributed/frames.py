"""Keeping one frame on every rank.

These serve the frames that no `DistributedDataParallel` holds, and ranks that differ on purpose. Every rank
of `group` must call them. They do nothing where `torch.distributed` is not initialised.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..errors import FrameError
from ..frame.base import Frame, check_is_frame


def check_frame(frame: Frame, group: dist.ProcessGroup | None = None) -> None:
    """Check that all ranks have the same frame, taxonomy and class order.

    Args:
        frame: This rank's frame.
        group: The ranks, by default all. Each must make the call.

    Raises:
        FrameError: On every rank, where two of them differ.

    Example:
        >>> import haframe_fast as hf
        >>> hf.distributed.check_frame(hf.simplex_etf(3))  # one process has nothing to compare
    """
    require_one_frame(frame, [group])


def require_one_frame(frame: Frame, groups: Sequence[dist.ProcessGroup | None]) -> None:
    """`check_frame` over a mesh, given by a group for each dimension."""
    check_is_frame(frame)
    if dist.is_available() and dist.is_initialized():
        _require_equal(frame, _checksum(frame), groups, "build it from the same inputs, or call sync_frame")


def sync_frame(frame: Frame, src: int = 0, group: dist.ProcessGroup | None = None) -> None:
    """Make `frame`, in place, the frame of global rank `src`. It is sent only if the ranks differ.

    The ranks must already agree on the class order, since their labels would otherwise mean
    different classes, and on the frame's kind and shape.

    Args:
        frame: This rank's frame.
        src: The global rank whose frame all get.
        group: The ranks, by default all. Each must make the call.

    Example:
        >>> import haframe_fast as hf
        >>> hf.distributed.sync_frame(hf.simplex_etf(3))  # one process has nothing to send
    """
    check_is_frame(frame)
    if not (dist.is_available() and dist.is_initialized()):
        return
    checksums = dict(gather_objects((dist.get_rank(), _checksum(frame)), [group]))
    if src not in checksums:
        raise ValueError(f"expected src to be one of the ranks {list(checksums)}, got {src}")
    if len(set(checksums.values())) == 1:
        return
    shape = (type(frame).__name__, frame.num_classes, frame.dim)
    _require_equal(frame, shape, [group], "sync_frame cannot change a frame's kind or shape")
    classes = hashlib.sha256(repr(frame.classes).encode()).hexdigest()
    _require_equal(frame, classes, [group], "their classes differ, so read them with the same classes=")
    message: list[Any] = [frame.get_extra_state().numpy() if dist.get_rank() == src else None]
    dist.broadcast_object_list(message, src, group)
    frame.set_extra_state(torch.from_numpy(message[0]))


def _checksum(frame: Frame) -> str:
    return hashlib.sha256(frame.get_extra_state().numpy().data).hexdigest()


def gather_objects(own: Any, groups: Sequence[dist.ProcessGroup | None]) -> list[Any]:
    """The object of every rank of a mesh, given by a group for each dimension."""
    objects = [own]
    for group in groups:
        gathered: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(gathered, objects, group)
        objects = [item for each in gathered for item in each]
    return objects


def _require_equal(frame: Frame, own: Any, groups: Sequence[dist.ProcessGroup | None], advice: str) -> None:
    """Raise an error on every rank unless all give the same value for `own`."""
    report = (dist.get_rank(), own, f"{frame!r} with seed {frame.seed}")
    (first, expected, first_text), *others = gather_objects(report, groups)
    for rank, value, text in others:
        if value != expected:
            raise FrameError(
                f"ranks {first} and {rank} have different frames, {first_text} and {text}: {advice}"
            )
