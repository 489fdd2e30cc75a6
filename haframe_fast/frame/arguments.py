"""Checks that turn the arguments of `build_frame` into plain Python values."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

import torch

from .._core.checks import as_integer
from .._core.tensors import FLOAT_TYPES
from ..errors import FrameError, TaxonomyError
from ..taxonomy import Name, Taxonomy

Item = TypeVar("Item")
Result = TypeVar("Result")


def as_seed(value: Any) -> int:
    seed = as_integer("seed", value)
    if not -(2**63) <= seed < 2**64:
        raise FrameError(f"expected a seed that fits 64 bits, got one of {seed.bit_length()}")
    return seed


def as_placement(device: Any, dtype: Any) -> torch.device:
    """The device with its index. A bad device or dtype fails here, before any work is done."""
    if dtype not in FLOAT_TYPES:
        raise TypeError(f"expected dtype to be one of {FLOAT_TYPES}, got {dtype!r}")
    return torch.empty(0, device=device, dtype=dtype).device


def as_taxonomy(value: Any) -> Taxonomy:
    if isinstance(value, Taxonomy):
        return value
    expected = "expected a Taxonomy or a K x K distance matrix"
    if isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{expected}, got the path {value!r}: open it with Taxonomy.read(path)")
    if is_many_taxonomies(value):
        if not len(value):
            raise TypeError(f"{expected}, got an empty {type(value).__name__}")
        found = f"a {type(value).__name__} of {type(value[0]).__name__}"
        raise TypeError(f"{expected}, got {found}; build_frames takes several")
    if depth(value) == 0:
        raise TypeError(f"{expected}, got {type(value).__name__}")
    if depth(value) == 2 and isinstance(value, Sequence) and any(isinstance(x, str) for x in value[0]):
        raise TypeError(f"{expected}, got rows of names: use Taxonomy.from_edges or Taxonomy.from_paths")
    return Taxonomy.from_distances(value)


def as_class_names(taxonomy: Any, classes: Any, count: int) -> tuple[Name, ...] | None:
    """Check what names `count` given vectors. The result is None unless `classes` alone does."""
    if taxonomy is not None:
        if not isinstance(taxonomy, Taxonomy):
            raise TypeError(f"expected taxonomy to be a Taxonomy, got {type(taxonomy).__name__}")
        if classes is not None:
            raise TypeError("expected taxonomy or classes, got both: pass classes= when making the taxonomy")
        if taxonomy.num_classes != count:
            raise FrameError(
                f"expected a taxonomy of {count} classes, one a vector, got {taxonomy.num_classes}"
            )
    if classes is None:
        return None
    if isinstance(classes, str | bytes | set | frozenset | dict) or not isinstance(classes, Iterable):
        raise TypeError(f"expected classes to list the names in the vectors' order, got {classes!r:.60}")
    names = classes.tolist() if hasattr(classes, "tolist") else list(classes)
    if others := [name for name in names if not isinstance(name, str | Integral)]:
        raise TypeError(f"expected class names to be text or integers, got {others[0]!r:.60}")
    if len(names) != count:
        raise FrameError(f"expected {count} classes, one a vector, got {len(names)}")
    if len(set(names)) < count:
        raise FrameError(f"class {Counter(names).most_common(1)[0][0]!r} is repeated")
    return tuple(str(name) if isinstance(name, str) else int(name) for name in names)


def is_many_taxonomies(value: Any) -> bool:
    """A nested list of numbers is one matrix, and any other list holds several taxonomies."""
    if isinstance(value, Sequence) and depth(value) == 1:
        return not value or not isinstance(value[0], Real)
    return depth(value) > 2


def depth(value: Any) -> int:
    """The dimensions of an array, or of nested lists."""
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return 1 + (depth(value[0]) if value else 0)
    return getattr(value, "ndim", 0)


def for_each_frame(step: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Among several frames, an error says which one it is about."""
    results: list[Result] = []
    try:
        for item in items:
            results.append(step(item))
    except (FrameError, TaxonomyError, TypeError) as error:
        if len(items) > 1:
            error.args = (f"frame {len(results) + 1} of {len(items)}: {error}",)
        raise
    return results
