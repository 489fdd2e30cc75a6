"""Frames: their construction and storage."""

import torch

from .base import Frame
from .build import build_frame, build_frames, load_frame, simplex_etf
from .dense import DenseFrame
from .storage import unpickle_record
from .tree import TreeFrame

__all__ = ["DenseFrame", "Frame", "TreeFrame", "build_frame", "build_frames", "load_frame", "simplex_etf"]

# A pickled frame runs no code of its own, and is checked as a file is.
torch.serialization.add_safe_globals([DenseFrame, TreeFrame, unpickle_record])
