"""Frames: their construction and storage."""

from .base import Frame
from .build import build_frame, load_frame
from .dense import DenseFrame
from .tree import TreeFrame

__all__ = ["DenseFrame", "Frame", "TreeFrame", "build_frame", "load_frame"]
