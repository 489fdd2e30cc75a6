"""HAFrame, the hierarchy-aware fixed-frame classification loss, with fused kernels."""

import pkgutil

# From a checkout's root this folder shadows the installed package, which holds the built extensions.
__path__ = pkgutil.extend_path(__path__, __name__)

from ._version import __version__
from .errors import BackendError, FrameError, SlowPathWarning, TaxonomyError
from .frame import DenseFrame, Frame, TreeFrame, build_frame, load_frame
from .loss import FixedFrameLoss, LossDetails, fixed_frame_loss
from .taxonomy import Taxonomy

__all__ = [
    "BackendError",
    "DenseFrame",
    "FixedFrameLoss",
    "Frame",
    "FrameError",
    "LossDetails",
    "SlowPathWarning",
    "Taxonomy",
    "TaxonomyError",
    "TreeFrame",
    "__version__",
    "build_frame",
    "fixed_frame_loss",
    "load_frame",
]
