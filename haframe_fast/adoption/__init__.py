"""Putting a `FrameLinear` into an existing model. No model library is imported."""

from .fused import fused_loss
from .replace import replace_head

__all__ = ["fused_loss", "replace_head"]
