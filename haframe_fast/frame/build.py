"""Making and loading frames."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.checks import as_integer, as_real
from ..errors import FrameError, TaxonomyError
from ..tables.mapping import Mapping
from ..tables.tree import draw_signs
from ..taxonomy import Taxonomy
from . import arguments, eigen, storage
from .arguments import for_each_frame
from .base import Frame
from .dense import DenseFrame
from .limits import HOST
from .storage import Record
from .tree import TreeFrame

METHODS = ("tree", "eigen")
DEFAULT_GAMMA = 3.0  # of the callers that build a frame for the user

Distances = Taxonomy | Tensor | np.ndarray | Sequence[Sequence[float]]


def build_frame(
    taxonomy: Distances,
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
    """Unit vectors whose cosines are ``S = (1 - s_min) * exp(-gamma * d / H) + s_min``.

    Args:
        taxonomy: A `Taxonomy`, or a K x K matrix of distances d. H is the greatest of them.
        gamma: How fast similarity falls with distance. The paper uses 1 to 5.
        s_min: The floor of S. By default the lowest of the paper's 100 candidates that gives a frame.
        method: "tree" is exact with O(K) memory and work. "eigen" is the paper's dense construction,
            which also takes ``dim > K`` and distances that no tree gives.
        dim: The length of the vectors, at least K, which is the default.
        seed: Chooses the rotation, alike on every device. No global random state is used.
        device: Where the frame lives. On CUDA, "eigen" is also solved there.
        dtype: The type of `vectors()` and `similarity()`. Construction is always in float64.
        mapping: "linear" takes no gamma, and gives ``S = 1 - (1 - s_min) * d / H``.

    Returns:
        A `TreeFrame`, or for "eigen" a `DenseFrame`.

    Raises:
        FrameError: No frame exists for these settings, or a dense one cannot fit.

    Examples:
        >>> import haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "oak"])
        >>> hf.build_frame(taxonomy, gamma=2.0, s_min=0.0).similarity(0)
        tensor([1.0000, 0.3679, 0.1353])
    """
    request = {"taxonomy": taxonomy, "gamma": gamma, "s_min": s_min, "seed": seed}
    for name in ("gamma", "s_min", "seed"):
        if isinstance(request[name], list | tuple | range):
            raise TypeError(f"expected one {name}, got {request[name]!r:.60}: use build_frames for several")
    return _build([request], method, dim, device, dtype, mapping)[0]


def build_frames(
    taxonomy: Distances | Sequence[Distances],
    *,
    gamma: float | Sequence[float] | None = None,
    s_min: float | Sequence[float | None] | None = None,
    method: str = "tree",
    dim: int | None = None,
    seed: int | Sequence[int] = 0,
    device: torch.device | str | None = None,
    dtype: torch.dtype = torch.float32,
    mapping: str = "exponential",
) -> list[Frame]:
    """`build_frame` for several settings, in their order.

    Each of `taxonomy`, `gamma`, `s_min` and `seed` is one value for all frames, or a list with one for
    each. With ``method="eigen"``, problems of one size are solved in batches that fit memory, and
    frames of one shape and seed share their QR decomposition, which is most of the work.

    Examples:
        >>> import haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "oak"])
        >>> [frame.gamma for frame in hf.build_frames(taxonomy, gamma=[1.0, 2.0], method="eigen")]
        [1.0, 2.0]
    """
    shared: dict[str, Any] = {"gamma": gamma, "s_min": s_min, "seed": seed}
    lists = {name: list(value) for name, value in shared.items() if arguments.depth(value) > 0}
    if arguments.is_many_taxonomies(taxonomy):
        lists["taxonomy"] = list(taxonomy)  # type: ignore[arg-type]
    else:
        shared["taxonomy"] = arguments.as_taxonomy(taxonomy)
    if len({len(values) for values in lists.values()}) > 1:
        lengths = ", ".join(f"{len(values)} for {name}" for name, values in lists.items())
        raise FrameError(f"expected lists of one length, to be taken in step, got {lengths}")
    requests = [shared | dict(zip(lists, values)) for values in zip(*lists.values())] if lists else [shared]
    return _build(requests, method, dim, device, dtype, mapping)


def simplex_etf(
    num_classes: int,
    *,
    dim: int | None = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    dtype: torch.dtype = torch.float32,
) -> DenseFrame:
    """The baseline that knows no hierarchy: K unit vectors with all cosines ``-1 / (K - 1)``.

    `dim` is K by default and at least K - 1. The other arguments are those of `build_frame`.

    Examples:
        >>> import haframe_fast as hf
        >>> hf.simplex_etf(3).similarity(0)
        tensor([ 1.0000, -0.5000, -0.5000])
    """
    count, seed = as_integer("num_classes", num_classes), arguments.as_seed(seed)
    if count < 2:
        raise FrameError(f"a simplex needs at least two classes, got num_classes={count}")
    width, place = _checked_dim(dim, count, count - 1), arguments.as_placement(device, dtype)
    vectors = eigen.simplex_vectors(count, width, seed, place, dtype)
    return DenseFrame(Record("etf", s_min=-1 / (count - 1), seed=seed, vectors=vectors), place, dtype)


def load_frame(path: str | os.PathLike[str] | Tensor, *, device: torch.device | str | None = None) -> Frame:
    """Open a file that `Frame.save` wrote, onto `device`, which is torch's default unless given.

    In place of a path it takes a frame's entry in a `state_dict`, whose key ends in ``_extra_state``.

    Raises:
        FrameError: The file is damaged, holds something else, or is from a newer release.

    Examples:
        >>> import haframe_fast as hf
        >>> hf.simplex_etf(3).save("frame.safetensors")
        >>> hf.load_frame("frame.safetensors")
        DenseFrame(num_classes=3, dim=3, s_min=-0.5)
    """
    if isinstance(path, Tensor):
        record, dtype = storage.from_tensor(path), torch.float32
    else:
        record, dtype = storage.decode(Path(path).expanduser().read_bytes(), os.fspath(path))
    return (TreeFrame if record.kind == "tree" else DenseFrame)(record, device, dtype)


def _build(
    requests: list[dict[str, Any]], method: str, dim: Any, device: Any, dtype: torch.dtype, mapping: str
) -> list[Frame]:
    if method not in METHODS:
        raise FrameError(f"expected method to be one of {METHODS}, got {method!r}")
    place = arguments.as_placement(device, dtype)
    checked = for_each_frame(lambda request: _checked(dim=dim, mapping=mapping, **request), requests)
    if method == "tree" or not checked:
        return for_each_frame(lambda settings: TreeFrame(_tree_record(*settings), place, dtype), checked)
    problems = for_each_frame(lambda settings: eigen.Problem.of(*settings), checked)
    with HOST:  # whatever the default device is
        records = eigen.solve(problems, place, dtype)
    return [DenseFrame(record, place, dtype) for record in records]


def _checked(
    taxonomy: Any, gamma: Any, s_min: Any, seed: Any, dim: Any, mapping: str
) -> tuple[Taxonomy, Mapping, float | None, int, int]:
    taxonomy = arguments.as_taxonomy(taxonomy)
    return (
        taxonomy,
        Mapping.named(mapping, None if gamma is None else as_real("gamma", gamma)),
        None if s_min is None else as_real("s_min", s_min),
        _checked_dim(dim, taxonomy.num_classes, taxonomy.num_classes),
        arguments.as_seed(seed),
    )


def _checked_dim(dim: Any, num_classes: int, rank: int) -> int:
    width = num_classes if dim is None else as_integer("dim", dim)
    if width < 1:
        raise FrameError(f"dim must be positive, got {width}")
    if width < rank:
        raise FrameError(
            f"dim={width} is too small: the cosines of these {num_classes} classes have rank {rank}, so "
            f"their vectors need {rank} dimensions. Project the features to {num_classes} with a linear "
            f"layer, such as nn.Linear({width}, {num_classes})"
        )
    return width


def _tree_record(taxonomy: Taxonomy, mapping: Mapping, s_min: float | None, dim: int, seed: int) -> Record:
    if dim != taxonomy.num_classes:
        raise FrameError(
            f"a tree frame has dim={taxonomy.num_classes}, one for each class, got dim={dim}: "
            "use method='eigen' for more"
        )
    try:
        signs = draw_signs(seed, len(taxonomy.tree.class_nodes))
    except TaxonomyError as error:
        raise FrameError(f"{error}: use method='eigen'") from None
    return Record("tree", taxonomy, mapping.gamma, s_min, seed, signs=signs)
