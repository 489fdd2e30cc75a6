"""The loss: module, functional form, autograd Function and operators."""

from .functional import LossDetails, fixed_frame_loss
from .linear import FrameLinear
from .module import FixedFrameLoss

__all__ = ["FixedFrameLoss", "FrameLinear", "LossDetails", "fixed_frame_loss"]
