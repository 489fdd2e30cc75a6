"""The stored form of a frame: one safetensors file. docs/frames.md describes the format."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import torch
from torch import Tensor

from .._files import write_atomically
from ..errors import FrameError
from ..taxonomy import Taxonomy, Tree

FORMAT = "haframe_fast.frame"
FORMAT_VERSION = 1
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
        return np.shape(self.signs) * 2 if self.vectors is None else self.vectors.shape

    @cached_property
    def as_tensor(self) -> Tensor:
        return torch.frombuffer(bytearray(encode(self)), dtype=torch.uint8)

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
        arrays |= {"distances": taxonomy.distance_matrix().numpy(), "names": _json_array(taxonomy.classes)}
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "sha256": _digest(arrays)}
    return _sort_header(safetensors.numpy.save(arrays, metadata))


def decode(data: bytes, source: str) -> tuple[Record, torch.dtype]:
    try:
        metadata = _header(data).get("__metadata__") or {}
        if metadata.get("format") != FORMAT:
            raise FrameError(f"{source} is a safetensors file, but not a haframe_fast frame")
        if (version := int(metadata["format_version"])) > FORMAT_VERSION:
            raise FrameError(
                f"{source} has format version {version}, which is newer than this release reads "
                f"(up to {FORMAT_VERSION}): upgrade haframe_fast"
            )
        arrays = safetensors.numpy.load(data)
        if version < 1 or _digest(arrays) != metadata["sha256"]:
            raise FrameError(f"{source} is damaged: its checksum does not match")
        settings = json.loads(arrays["settings"].tobytes())
        dtype = getattr(torch, settings.pop("dtype"))
        parts = {
            "taxonomy": _taxonomy(arrays),
            "signs": arrays.get("signs"),
            "vectors": arrays.get("vectors"),
        }
        return Record(**settings, **parts), dtype
    except FrameError:
        raise
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise FrameError(f"{source} is damaged, or is not a frame file ({error})") from None


def write(path: str | os.PathLike[str], record: Record, dtype: torch.dtype) -> None:
    write_atomically(path, encode(record, dtype))


def read(path: str | os.PathLike[str]) -> tuple[Record, torch.dtype]:
    return decode(Path(path).read_bytes(), os.fspath(path))


def from_tensor(state: Tensor) -> Record:
    if not isinstance(state, Tensor):
        raise FrameError(f"expected the frame's state to be a tensor, got {type(state).__name__}")
    if state.is_floating_point():  # a cast or averaged checkpoint still holds the same bytes
        state = state.round()
    return decode(state.to("cpu", torch.uint8).numpy().tobytes(), "the state_dict's frame")[0]


def _taxonomy(arrays: dict[str, np.ndarray]) -> Taxonomy | None:
    if "names" not in arrays:
        return None
    names = json.loads(arrays["names"].tobytes())
    if "distances" in arrays:
        return Taxonomy(arrays["distances"], names)
    return Taxonomy(Tree(arrays["parents"], arrays["heights"], tuple(names), arrays["class_nodes"]))


def _json_array(value: Any, width: int = 0) -> np.ndarray:
    return np.frombuffer(json.dumps(value, separators=(",", ":")).ljust(width).encode(), dtype=np.uint8)


def _header(data: bytes) -> dict[str, Any]:
    # The library reads metadata only from a path, and a state_dict has none.
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])


def _sort_header(data: bytes) -> bytes:
    """The library writes metadata in random order. Sorted, equal frames are equal bytes."""
    size = int.from_bytes(data[:8], "little")
    header = json.dumps(_header(data), separators=(",", ":"), sort_keys=True).encode()
    return b"".join((data[:8], header.ljust(size), memoryview(data)[8 + size :]))


def _digest(arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        digest.update(array.data)
    return digest.hexdigest()
