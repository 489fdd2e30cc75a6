"""The loss as users call it: modules, the functional form, and their argument checks."""

from .functional import LossDetails, fixed_frame_loss
from .linear import FrameLinear
from .module import FixedFrameLoss

__all__ = ["FixedFrameLoss", "FrameLinear", "LossDetails", "fixed_frame_loss"]
