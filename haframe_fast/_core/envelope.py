"""What all stored files share: safetensors, with a format's name, its version and a checksum."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

PREFIX = "haframe_fast."


class Contents(NamedTuple):
    version: int
    arrays: dict[str, Any]
    texts: dict[str, str]


@dataclass(frozen=True)
class Envelope:
    """One kind of file, which ``load_<kind>`` opens."""

    kind: str
    newest_version: int
    library: ModuleType  # safetensors.numpy or safetensors.torch, for contiguous arrays on the host
    error: type[ValueError] = ValueError
    text_names: tuple[str, ...] = ()  # entries of the metadata that the checksum covers, in this order

    def pack(self, version: int, arrays: dict[str, Any], **texts: str) -> bytes:
        """The file's bytes. Equal contents give equal bytes."""
        metadata = texts | {"format": PREFIX + self.kind, "format_version": str(version)}
        data = self.library.save(arrays, metadata | {"sha256": self.checksum(arrays, texts)})
        header, end = _header(data)  # the library writes metadata in random order
        ordered = json.dumps(header, separators=(",", ":"), sort_keys=True, ensure_ascii=False).encode()
        return b"".join((data[:8], ordered.ljust(end - 8), memoryview(data)[end:]))

    def unpack(self, data: bytes, source: str) -> Contents:
        """The checked contents of `data`. An error calls it `source`."""
        try:
            metadata = dict(_header(data)[0].get("__metadata__") or {})
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise self.damaged(source, error) from None
        version = self._version(metadata, source)
        try:
            arrays = self.library.load(data)
        except (safetensors.SafetensorError, ValueError, LookupError, TypeError) as error:
            raise self.damaged(source, error) from None
        texts = {name: metadata[name] for name in self.text_names if name in metadata}
        if metadata.get("sha256") != self.checksum(arrays, texts):
            raise self.error(f"{source} is damaged: its checksum does not match")
        return Contents(version, arrays, texts)

    def damaged(self, source: str, cause: Exception) -> ValueError:
        return self.error(f"{source} is damaged, or is not a {self.kind} file ({cause})")

    def _version(self, metadata: dict[str, Any], source: str) -> int:
        found, version = metadata.get("format"), str(metadata.get("format_version"))
        if found != PREFIX + self.kind:
            other = str(found).removeprefix(PREFIX)
            remedy = f": it holds a {other}, so open it with load_{other}" if other != str(found) else ""
            raise self.error(f"{source} is a safetensors file, but not a haframe_fast {self.kind}{remedy}")
        if not version.isdecimal() or int(version) < 1:
            raise self.error(f"{source} is damaged: its format version is {version!r}")
        if int(version) > self.newest_version:
            raise self.error(
                f"{source} has format version {version}, which is newer than this release reads "
                f"(up to {self.newest_version}): upgrade haframe_fast"
            )
        return int(version)

    def checksum(self, arrays: dict[str, Any], texts: dict[str, str]) -> str:
        digest = hashlib.sha256("".join(texts.get(name, "") for name in self.text_names).encode())
        for name, array in sorted(arrays.items()):
            digest.update(f"{name} {str(array.dtype).removeprefix('torch.')} {list(array.shape)}".encode())
            values = array.reshape(-1).view(torch.uint8).numpy() if isinstance(array, Tensor) else array
            digest.update(values.data)
        return digest.hexdigest()


def _header(data: bytes) -> tuple[dict[str, Any], int]:
    """The header and its end. The library reads metadata only from a path, and a state_dict has none."""
    end = 8 + int.from_bytes(data[:8], "little")
    if end > len(data):
        raise ValueError("its header is cut short")
    return json.loads(data[8:end]), end
