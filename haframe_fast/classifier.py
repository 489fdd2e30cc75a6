"""A head together with its frame, and its stored form. docs/classifier.md describes the format."""

from __future__ import annotations

import copy
import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ._core.envelope import Envelope
from ._core.files import write_atomically
from .frame import DenseFrame, Frame, TreeFrame, storage
from .heads import NarrowHead, PaperHead
from .loss import FrameLinear
from .loss.folding import plain_linear
from .loss.relatives import ClassChanges

ENVELOPE = Envelope("classifier", 2, safetensors.torch, text_names=("head", "input_names"))


class Classifier(nn.Module):
    """``frame(head(inputs))``: logits in class order, from a model that fits in one file.

    Args:
        head: Gives ``frame.dim`` features from inputs (..., head.in_features).
        frame: Turns them into logits (..., K).

    Attributes:
        input_names: The columns of the table that it was trained on, in order, or None. `save` keeps them.
        class_changes: For a result of `with_frame`, the names that were `kept`, `added` and `dropped`.

    Examples:
        >>> import torch, haframe_fast as hf
        >>> frame = hf.build_frame(hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "oak"]), gamma=2.0)
        >>> hf.Classifier(hf.NarrowHead(8, frame.dim), frame)(torch.randn(4, 8)).shape
        torch.Size([4, 3])
    """

    input_names: list[str] | None = None
    class_changes: ClassChanges | None = None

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

    def last_layer(self, **options: Any) -> FrameLinear:
        """A `FrameLinear` with these options that shares the parameters of a `NarrowHead`'s last Linear.

        So ``layer(model.head.hidden(inputs), target)`` trains this model, with no rows x K tensor.
        """
        output = self.head.output
        if not isinstance(output, nn.Linear):
            raise TypeError("expected a head that ends in a Linear, as a NarrowHead does")
        return FrameLinear._around(output.weight, output.bias, self.frame, **options)

    def with_frame(self, frame: Frame) -> Classifier:
        """A copy for another taxonomy, gamma or seed, matched by class name as in `FrameLinear.with_frame`.

        Its `class_changes` names what was kept, added and dropped. A `PaperHead` becomes a `NarrowHead`.
        """
        old = self.head
        if isinstance(old, NarrowHead):
            layer = self.last_layer()
        elif old.in_features != old.width:
            ones = torch.ones_like(old.norm.weight)
            layer = FrameLinear._around(torch.diag(ones), torch.zeros_like(ones), self.frame)
        else:
            raise ValueError(
                "a PaperHead with as many inputs as features fits no other frame: use a NarrowHead"
            )
        layer = layer.with_frame(frame)
        head = _make_head("narrow", in_features=old.in_features, out_features=frame.dim, width=old.width)
        head.projection, head.norm, head.blocks = copy.deepcopy((old.projection, old.norm, old.blocks))
        head.output = plain_linear(layer.feature_weight, layer.feature_bias)
        model = Classifier(head, layer.frame)
        model.input_names, model.class_changes = self.input_names, layer.class_changes
        return model.train(self.training)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the head, the frame and its taxonomy as safetensors, atomically."""
        settings = _describe(self.head)
        if repr(_make_head(**settings)) != repr(self.head).replace("SyncBatchNorm", "BatchNorm1d"):
            raise ValueError(
                "the head's layers were changed, so it could not be rebuilt: save its state_dict"
            )
        tensors = {f"head.{name}": value.cpu().contiguous() for name, value in self.head.state_dict().items()}
        tensors["frame"] = self.frame.get_extra_state(ranks=True)
        names = {} if self.input_names is None else {"input_names": json.dumps(list(self.input_names))}
        write_atomically(path, ENVELOPE.pack(2 if names else 1, tensors, head=json.dumps(settings), **names))


def load_classifier(path: str | os.PathLike[str], *, device: torch.device | str | None = None) -> Classifier:
    """Open a file that `Classifier.save` or ``haframe-fast fit --save`` wrote, in eval mode.

    Args:
        path: The file.
        device: Where the model goes.

    Raises:
        ValueError: The file is damaged, of another kind, or of a newer format.

    Examples:
        >>> import haframe_fast as hf
        >>> frame = hf.build_frame(hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "oak"]), gamma=2.0)
        >>> hf.Classifier(hf.NarrowHead(8, frame.dim), frame).save("model.safetensors")
        >>> hf.load_classifier("model.safetensors").frame.classes
        ['cat', 'dog', 'oak']
    """
    _, tensors, texts = ENVELOPE.unpack(Path(path).read_bytes(), os.fspath(path))
    try:
        record = storage.from_tensor(tensors.pop("frame"))
        head = _make_head(**json.loads(texts["head"]))
        input_names = json.loads(texts.get("input_names", "null"))
        head.load_state_dict(
            {name.removeprefix("head."): value.clone() for name, value in tensors.items()}, assign=True
        )
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{os.fspath(path)} holds a classifier that cannot be rebuilt ({error})") from None
    frame = (TreeFrame if record.kind == "tree" else DenseFrame)(record, device, head.norm.weight.dtype)
    model = Classifier(head.to(frame.device), frame)
    model.input_names = input_names
    return model.eval()


def _describe(head: NarrowHead | PaperHead) -> dict[str, Any]:
    sizes = {"in_features": int(head.in_features), "out_features": int(head.out_features)}
    if isinstance(head, PaperHead):
        return {"kind": "paper", **sizes}
    return {"kind": "narrow", **sizes, "width": int(head.width), "blocks": len(head.blocks)}


def _make_head(kind: str, **sizes: int) -> NarrowHead | PaperHead:
    with torch.device("meta"):
        return {"paper": PaperHead, "narrow": NarrowHead}[kind](**sizes)
