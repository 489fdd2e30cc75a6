"""Making and loading frames."""

from __future__ import annotations

import operator
import os

import torch

from ..errors import FrameError, TaxonomyError
from ..taxonomy import Taxonomy
from . import storage
from .base import Frame
from .dense import DenseFrame
from .mapping import Mapping
from .storage import Record
from .tables import draw_signs
from .tree import TreeFrame


def build_frame(
    taxonomy: Taxonomy,
    *,
    gamma: float | None = None,
    s_min: float | None = None,
    method: str = "tree",
    dim: int | None = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    dtype: torch.dtype = torch.float32,
    mapping: str = "exponential",
) -> Frame:
    """Unit vectors whose cosines are ``(1 - s_min) * exp(-gamma * d / H) + s_min``."""
    decay, seed = Mapping.named(mapping, gamma), operator.index(seed)
    if method != "tree":
        raise FrameError(f"expected method to be 'tree' or 'eigen', got {method!r}")
    if dim not in (None, taxonomy.num_classes):
        raise FrameError(f"a tree frame has dim={taxonomy.num_classes}, got dim={dim}")
    try:
        signs = draw_signs(seed, len(taxonomy.tree.class_nodes))
    except TaxonomyError as error:
        raise FrameError(f"{error}: use method='eigen'") from None
    return TreeFrame(Record("tree", taxonomy, decay.gamma, s_min, seed, signs=signs), device, dtype)


def load_frame(path: str | os.PathLike[str], *, device: torch.device | str | None = None) -> Frame:
    """Open a file that `Frame.save` wrote."""
    record, dtype = storage.read(path)
    return (TreeFrame if record.kind == "tree" else DenseFrame)(record, device, dtype)
