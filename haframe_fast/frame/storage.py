"""The stored form of a frame: one safetensors file. docs/frames.md describes the format."""

from __future__ import annotations

import json
import math
import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from .._core.envelope import Envelope
from .._core.files import write_atomically
from .._core.tensors import FLOAT_TYPES
from ..errors import FrameError
from ..taxonomy import Name, Taxonomy
from ..taxonomy.arrays import Arrays, json_array, names_from, needs_ontology_format, require
from ..taxonomy.taxonomy import taxonomy_arrays, taxonomy_from

ENVELOPE = Envelope("frame", 3, safetensors.numpy, FrameError)
METHODS = ("tree", "eigen", "etf", "vectors")
SETTINGS_BYTES = 256  # padded, so that a state_dict's shape does not depend on the seed or on gamma


@dataclass(frozen=True, eq=False)
class Record:
    """All that defines a frame. A tree frame has `signs`, and a dense one `vectors`. It never changes."""

    method: str
    taxonomy: Taxonomy | None = None
    gamma: float | None = None  # None beside an s_min and a taxonomy means the linear mapping
    s_min: float | None = None
    seed: int | None = None
    signs: np.ndarray | None = None  # int8 [K]
    vectors: np.ndarray | None = None  # float32 or float64 [K, D]
    classes: tuple[Name, ...] | None = None  # of vectors that have names but no taxonomy

    @property
    def kind(self) -> str:
        return "tree" if self.vectors is None else "dense"

    @property
    def shape(self) -> tuple[int, ...]:
        if self.vectors is not None:
            return self.vectors.shape
        count = len(np.asarray(self.signs))
        return count, count

    @property
    def names(self) -> list[Name] | None:
        """The class names, where there are any."""
        if self.taxonomy is not None:
            return self.taxonomy.classes
        return None if self.classes is None else list(self.classes)

    def as_tensor(self, ranks: bool) -> Tensor:
        # Weight averaging asks for a state_dict at every step. Dense vectors are too large to keep twice.
        data = self._state if self.kind == "tree" and not ranks else encode(self, ranks=ranks)
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)

    @cached_property
    def _state(self) -> bytes:
        return encode(self, ranks=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle_record, (encode(self),)

    def __deepcopy__(self, memo: Any) -> Record:
        return self


def unpickle_record(data: bytes) -> Record:
    """Pickles name this function, so it cannot move."""
    return decode(data, "the pickled frame")[0]


def encode(record: Record, dtype: torch.dtype = torch.float32, *, ranks: bool = True) -> bytes:
    settings = {name: getattr(record, name) for name in ("method", "gamma", "s_min", "seed")}
    settings["dtype"] = str(dtype).removeprefix("torch.")
    arrays = {"settings": json_array(settings, SETTINGS_BYTES)}
    if record.signs is not None:
        arrays["signs"] = record.signs
    if record.vectors is not None:
        arrays["vectors"] = np.ascontiguousarray(record.vectors)
    if record.taxonomy is not None:
        arrays |= taxonomy_arrays(record.taxonomy, ranks)
    if record.classes is not None:
        arrays["classes"] = json_array(record.classes)
    if needs_ontology_format(arrays):  # the oldest format that holds it all, so that older releases open it
        return ENVELOPE.pack(3, arrays)
    named_vectors = record.method == "vectors" and record.names is not None
    return ENVELOPE.pack(2 if named_vectors or "ranks" in arrays else 1, arrays)


def decode(data: bytes, source: str) -> tuple[Record, torch.dtype]:
    if data.startswith(b"PK\x03\x04"):
        raise FrameError(
            f"{source} is not a frame file. If torch.save wrote it, open it with torch.load, and "
            "pass the class vectors to DenseFrame.from_vectors or the state to load_state_dict"
        )
    arrays = ENVELOPE.unpack(data, source).arrays
    try:
        return _record(arrays)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ENVELOPE.damaged(source, error) from None


def write(path: str | os.PathLike[str], record: Record, dtype: torch.dtype) -> None:
    write_atomically(path, encode(record, dtype))


def from_tensor(state: Tensor) -> Record:
    if not isinstance(state, Tensor):
        raise FrameError(f"expected the frame's state to be a tensor, got {type(state).__name__}")
    if state.is_floating_point():  # a cast or averaged checkpoint still holds the same bytes
        state = state.round()
    try:
        return decode(state.to("cpu", torch.uint8).numpy().tobytes(), "the state_dict's frame")[0]
    except FrameError as error:
        raise FrameError(
            f"{error}. When averaging checkpoints, copy `_extra_state` from one of them"
        ) from None


def _record(arrays: Arrays) -> tuple[Record, torch.dtype]:
    settings = json.loads(arrays["settings"].tobytes())
    method, gamma, s_min, seed = (settings[name] for name in ("method", "gamma", "s_min", "seed"))
    dtype = getattr(torch, settings["dtype"])
    require(method in METHODS and dtype in FLOAT_TYPES, f"a method among {METHODS} and a float type")
    taxonomy = taxonomy_from(arrays) if "names" in arrays else None
    if method in ("tree", "eigen"):
        require(taxonomy is not None, "a taxonomy")
        require(-math.inf < s_min < 1 and (gamma is None or 0 < gamma < math.inf), "s_min < 1 and gamma > 0")
    else:
        require(taxonomy is None or s_min is None, "no s_min beside the taxonomy of given vectors")
    if method == "tree":
        signs, count = arrays["signs"], len(arrays["class_nodes"])
        holds = signs.dtype == np.int8 and signs.shape == (count,) and (np.abs(signs) == 1).all()
        require(holds and "distances" not in arrays, f"a tree and {count} signs of +1 or -1")
        return Record(method, taxonomy, gamma, s_min, seed, signs=signs), dtype
    vectors = arrays["vectors"]
    require(vectors.dtype in (np.float32, np.float64) and vectors.ndim == 2, "a matrix of vectors")
    require(vectors.size > 0 and np.isfinite(vectors).all(), "finite vectors")
    classes = tuple(names_from(arrays["classes"])) if "classes" in arrays else None
    record = Record(method, taxonomy, gamma, s_min, seed, vectors=vectors, classes=classes)
    require((names := record.names) is None or len(names) == len(vectors), "one vector a class")
    return record, dtype
