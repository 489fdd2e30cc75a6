"""A head together with its frame, and its stored form. docs/classifier.md describes the format."""

from __future__ import annotations

import hashlib
import json
import os
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from ._core.files import write_atomically
from .frame import DenseFrame, Frame, TreeFrame, storage
from .heads import NarrowHead, PaperHead

FORMAT = "haframe_fast.classifier"
FORMAT_VERSION = 1


class Classifier(nn.Module):
    """``frame(head(inputs))``: logits in class order, from a model that fits in one file."""

    def __init__(self, head: NarrowHead | PaperHead, frame: Frame) -> None:
        super().__init__()
        if type(head) not in (NarrowHead, PaperHead):
            raise TypeError(f"expected a NarrowHead or a PaperHead, got {type(head).__name__}")
        if head.out_features != frame.dim:
            raise ValueError(
                f"expected a head with the frame's {frame.dim} features, got {head.out_features}"
            )
        self.head, self.frame = head, frame

    def forward(self, inputs: Tensor) -> Tensor:
        return self.frame(self.head(inputs))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the head, the frame and its taxonomy as safetensors, atomically."""
        settings = _describe(self.head)
        if repr(_make_head(**settings)) != repr(self.head).replace("SyncBatchNorm", "BatchNorm1d"):
            raise ValueError(
                "the head's layers were changed, so it could not be rebuilt: save its state_dict"
            )
        tensors = {f"head.{name}": value.cpu().contiguous() for name, value in self.head.state_dict().items()}
        tensors["frame"] = self.frame.get_extra_state()
        head = json.dumps(settings)
        metadata = {
            "format": FORMAT,
            "format_version": str(FORMAT_VERSION),
            "head": head,
            "sha256": _checksum(head, tensors),
        }
        write_atomically(path, safetensors.torch.save(tensors, metadata))


def load_classifier(path: str | os.PathLike[str], *, device: torch.device | str | None = None) -> Classifier:
    """Open a file that `Classifier.save` or ``haframe-fast fit --save`` wrote, in eval mode."""
    settings, tensors = _read(os.fspath(path))
    try:
        record = storage.from_tensor(tensors.pop("frame"))
        head = _make_head(**json.loads(settings))
        head.load_state_dict(
            {name.removeprefix("head."): value for name, value in tensors.items()}, assign=True
        )
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{os.fspath(path)} holds a classifier that cannot be rebuilt ({error})") from None
    frame = (TreeFrame if record.kind == "tree" else DenseFrame)(record, device, head.norm.weight.dtype)
    return Classifier(head.to(frame.device), frame).eval()


def _read(path: str) -> tuple[str, dict[str, Tensor]]:
    open(path, "rb").close()  # Python's errors name the file and the cause; the library's do not
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            # Copies, so that the model does not change or fault when the mapped file does.
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a classifier file ({error})") from None
    settings = metadata.get("head", "")
    if metadata.get("sha256") != _checksum(settings, tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    return settings, tensors


def _check_format(path: str, metadata: dict[str, str]) -> None:
    if metadata.get("format") == storage.FORMAT:
        raise ValueError(f"{path} holds a frame but no head: open it with load_frame")
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} is a safetensors file, but not a haframe_fast classifier")
    version = metadata.get("format_version", "")
    if not version.isdecimal() or int(version) < 1:
        raise ValueError(f"{path} is damaged: its format version is {version!r}")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than this release reads "
            f"(up to {FORMAT_VERSION}): upgrade haframe_fast"
        )


def _describe(head: NarrowHead | PaperHead) -> dict[str, Any]:
    sizes = {"in_features": int(head.in_features), "out_features": int(head.out_features)}
    if isinstance(head, PaperHead):
        return {"kind": "paper", **sizes}
    return {"kind": "narrow", **sizes, "width": int(head.width), "blocks": len(head.blocks)}


def _make_head(kind: str, **sizes: int) -> NarrowHead | PaperHead:
    with torch.device("meta"):
        return {"paper": PaperHead, "narrow": NarrowHead}[kind](**sizes)


def _checksum(settings: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(settings.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
