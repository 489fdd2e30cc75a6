"""The loss: module, functional form, autograd Function and operators."""

from .functional import LossDetails, fixed_frame_loss
from .module import FixedFrameLoss

__all__ = ["FixedFrameLoss", "LossDetails", "fixed_frame_loss"]
