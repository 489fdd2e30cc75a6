"""Frames: their construction and storage."""

from .base import Frame
from .build import build_frame, build_frames, load_frame, simplex_etf
from .dense import DenseFrame
from .tree import TreeFrame

__all__ = ["DenseFrame", "Frame", "TreeFrame", "build_frame", "build_frames", "load_frame", "simplex_etf"]
