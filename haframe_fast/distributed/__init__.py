"""Training on several ranks of `torch.distributed`."""

from .frames import check_frame, sync_frame

__all__ = ["check_frame", "sync_frame"]
