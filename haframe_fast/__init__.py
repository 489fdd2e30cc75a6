"""HAFrame, the hierarchy-aware fixed-frame classification loss, with fused kernels."""

import pkgutil

# From a checkout's root this folder shadows the installed package, which holds the built extensions.
__path__ = pkgutil.extend_path(__path__, __name__)

from . import compat, distributed, metrics, prediction, schedules
from ._core.version import __version__
from .adoption import fused_loss, replace_head
from .classifier import Classifier, load_classifier
from .collapse import CollapseStats
from .errors import BackendError, FrameError, SlowPathWarning, TaxonomyError, TaxonomyWarning
from .frame import DenseFrame, Frame, TreeFrame, build_frame, build_frames, load_frame, simplex_etf
from .heads import NarrowHead, PaperHead, fold_frame
from .loss import FixedFrameLoss, FrameLinear, LossDetails, fixed_frame_loss
from .taxonomy import Taxonomy

__all__ = [
    "BackendError",
    "Classifier",
    "CollapseStats",
    "DenseFrame",
    "FixedFrameLoss",
    "Frame",
    "FrameError",
    "FrameLinear",
    "LossDetails",
    "NarrowHead",
    "PaperHead",
    "SlowPathWarning",
    "Taxonomy",
    "TaxonomyError",
    "TaxonomyWarning",
    "TreeFrame",
    "__version__",
    "build_frame",
    "build_frames",
    "compat",
    "distributed",
    "fixed_frame_loss",
    "fold_frame",
    "fused_loss",
    "load_classifier",
    "load_frame",
    "metrics",
    "prediction",
    "replace_head",
    "schedules",
    "simplex_etf",
]
