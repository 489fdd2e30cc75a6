"""The stored form of a frame: one safetensors file. docs/frames.md describes the format."""

from __future__ import annotations

import json
import math
import os
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from .._core.envelope import Envelope
from .._core.files import write_atomically
from .._core.tensors import FLOAT_TYPES
from ..errors import FrameError
from ..taxonomy import Taxonomy
from .stored_checks import check_signs, check_vectors, checked_tree, require

ENVELOPE = Envelope("frame", 1, safetensors.numpy, FrameError)
METHODS = ("tree", "eigen", "etf", "vectors")
SETTINGS_BYTES = 256  # padded, so that a state_dict's shape does not depend on the seed or on gamma


@dataclass(frozen=True, eq=False)
class Record:
    """All that defines a frame. A tree frame has `signs`, and a dense one `vectors`."""

    method: str
    taxonomy: Taxonomy | None = None
    gamma: float | None = None  # None beside a taxonomy means the linear mapping
    s_min: float | None = None
    seed: int | None = None
    signs: np.ndarray | None = None  # int8 [K]
    vectors: np.ndarray | None = None  # float32 or float64 [K, D]

    @property
    def kind(self) -> str:
        return "tree" if self.vectors is None else "dense"

    @property
    def shape(self) -> tuple[int, ...]:
        return np.asarray(self.signs).shape * 2 if self.vectors is None else self.vectors.shape

    def as_tensor(self) -> Tensor:
        # Weight averaging asks for a state_dict at every step. Dense vectors are too large to keep twice.
        data = self._encoded if self.kind == "tree" else encode(self)
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)

    @cached_property
    def _encoded(self) -> bytes:
        return encode(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))


def encode(record: Record, dtype: torch.dtype = torch.float32) -> bytes:
    settings = {name: getattr(record, name) for name in ("method", "gamma", "s_min", "seed")}
    settings["dtype"] = str(dtype).removeprefix("torch.")
    arrays = {"settings": _json_array(settings, SETTINGS_BYTES)}
    if record.signs is not None:
        arrays["signs"] = record.signs
    if record.vectors is not None:
        arrays["vectors"] = record.vectors
    if (taxonomy := record.taxonomy) is not None and taxonomy.is_tree:
        tree = taxonomy.tree
        arrays |= {"parents": tree.parents, "heights": tree.heights, "class_nodes": tree.class_nodes}
        arrays["names"] = _json_array(tree.names)
    elif taxonomy is not None:
        labels = torch.arange(taxonomy.num_classes, device="cpu")
        arrays |= {
            "distances": taxonomy.distance_matrix(labels).numpy(),
            "names": _json_array(taxonomy.classes),
        }
    return ENVELOPE.pack(1, {name: np.ascontiguousarray(array) for name, array in arrays.items()})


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


def read(path: str | os.PathLike[str]) -> tuple[Record, torch.dtype]:
    return decode(Path(path).read_bytes(), os.fspath(path))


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


def _record(arrays: dict[str, np.ndarray]) -> tuple[Record, torch.dtype]:
    settings = json.loads(arrays["settings"].tobytes())
    method, gamma, s_min, dtype = (
        settings["method"],
        settings["gamma"],
        settings["s_min"],
        getattr(torch, settings["dtype"]),
    )
    taxonomy = _taxonomy(arrays)
    require(method in METHODS and dtype in FLOAT_TYPES, f"a method among {METHODS} and a float type")
    require(
        (taxonomy is not None) == (method in ("tree", "eigen")),
        "a taxonomy with the tree and eigen methods alone",
    )
    count = None if taxonomy is None else taxonomy.num_classes
    if count is not None:
        require(-math.inf < s_min < 1 and (gamma is None or 0 < gamma < math.inf), "s_min < 1 and gamma > 0")
    if method == "tree":
        require("parents" in arrays, "a tree")
        check_signs(arrays["signs"], count or 0)
        return Record(method, taxonomy, gamma, s_min, settings["seed"], signs=arrays["signs"]), dtype
    check_vectors(arrays["vectors"], count)
    return Record(method, taxonomy, gamma, s_min, settings["seed"], vectors=arrays["vectors"]), dtype


def _taxonomy(arrays: dict[str, np.ndarray]) -> Taxonomy | None:
    if "names" not in arrays:
        return None
    names = json.loads(arrays["names"].tobytes())
    require(isinstance(names, list) and set(map(type, names)) <= {str, int}, "a list of names")
    if "distances" in arrays:
        return Taxonomy.from_distances(arrays["distances"], classes=names)
    return Taxonomy(checked_tree(arrays, names))


def _json_array(value: Any, width: int = 0) -> np.ndarray:
    return np.frombuffer(json.dumps(value, separators=(",", ":")).ljust(width).encode(), dtype=np.uint8)
