"""A body that ends in a `FrameLinear`, and its stored form. docs/classifier.md describes the format."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ._core.blocks import row_chunks
from ._core.envelope import Envelope
from ._core.files import write_atomically
from ._core.scores import integer_target
from .frame import Frame, load_frame
from .heads import Head, NarrowHead, PaperHead
from .loss import FrameLinear
from .loss.relatives import ClassChanges
from .prediction.calibration import Calibration, conformal_scores

ENVELOPE = Envelope("classifier", 3, safetensors.torch, text_names=("head", "input_names"))
MAX_NODES = (1, 2, 3, None)  # the sizes of answer that a model is calibrated for


class Classifier(nn.Module):
    """``layer(body(inputs))``: logits in class order, from a model that fits in one file.

    Args:
        head: Gives ``frame.dim`` features from inputs (..., head.in_features). The model shares its layers.
        frame: Turns them into logits (..., K).
        **options: Those of `FrameLinear`'s loss, such as `alpha`.

    Attributes:
        body: The head without its last Linear.
        layer: The `FrameLinear`, which holds that Linear's parameters and the frame.
        input_names: The columns of the table that it was trained on, in order, or None. `save` keeps them.
        class_changes: For a result of `with_frame`, the names that were `kept`, `added` and `dropped`.

    Examples:
        >>> import torch, haframe_fast as hf
        >>> frame = hf.build_frame(hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "oak"]), gamma=2.0)
        >>> model, inputs = hf.Classifier(hf.NarrowHead(8, frame.dim), frame), torch.randn(4, 8)
        >>> model(inputs, torch.tensor([0, 1, 2, 0])).backward()
        >>> model(inputs).shape
        torch.Size([4, 3])
    """

    input_names: list[str] | None = None
    class_changes: ClassChanges | None = None
    _calibrated: tuple[str, dict[int | None, Tensor]] | None = None  # a checksum of the weights, and scores

    def __init__(self, head: NarrowHead | PaperHead, frame: Frame, **options: Any) -> None:
        super().__init__()
        if type(head) not in (NarrowHead, PaperHead):
            raise TypeError(f"expected a NarrowHead or a PaperHead, got {type(head).__name__}")
        if head.out_features != frame.dim:
            raise ValueError(
                f"expected a head with the frame's {frame.dim} features, got {head.out_features}"
            )
        self.body, self.layer = _split(head, frame, **options)

    def forward(self, inputs: Tensor, target: Tensor | None = None) -> Tensor:
        """Logits (..., K), or with a `target`, the layer's loss."""
        hidden = self.body(inputs)
        return self.layer(hidden) if target is None else self.layer(hidden, target)

    @property
    def frame(self) -> Frame:
        return self.layer.frame

    @property
    def head(self) -> Head:
        """A head that gives the frame's features, and shares this model's parameters."""
        if isinstance(self.body, PaperHead):
            return self.body
        output = nn.Linear(self.body.width, self.body.out_features, device="meta")
        output.weight, output.bias = self.layer.feature_weight, self.layer.feature_bias  # type: ignore[assignment]
        return self.body.ending_in(output)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("head", "frame"):  # `nn.Module` would keep it, to no effect
            raise AttributeError(f"the {name} cannot be assigned: make a new Classifier, or use with_frame")
        super().__setattr__(name, value)

    def last_layer(self, **options: Any) -> FrameLinear:
        """Another `FrameLinear` on the parameters of `layer`, with these options."""
        layer = _split(self.head, self.frame, **options)[1]
        layer.criterion.frame = self.frame  # so that it follows what the model loads
        return layer

    def with_frame(self, frame: Frame) -> Classifier:
        """A copy for another taxonomy, gamma or seed, matched by class name as in `FrameLinear.with_frame`.

        Its `class_changes` names what was kept, added and dropped. A `PaperHead` becomes a `NarrowHead`.
        """
        old = self.body
        if isinstance(old, PaperHead) and old.in_features == old.width:
            raise ValueError(
                "a PaperHead with as many inputs as features fits no other frame: use a NarrowHead"
            )
        head = _make_head("narrow", in_features=old.in_features, out_features=frame.dim, width=old.width)
        head.projection, head.norm, head.blocks = copy.deepcopy((old.projection, old.norm, old.blocks))
        model = Classifier(head, frame)
        model.layer = self.layer.with_frame(frame)
        model.input_names, model.class_changes = self.input_names, model.layer.class_changes
        return model.train(self.training)

    def calibrate(self, inputs: Tensor, labels: Tensor) -> None:
        """Keep what `calibration` needs, from rows that the model was not trained on. `save` stores it."""
        if self.training:
            raise ValueError("a model is calibrated as it will predict: call model.eval() first")
        if (taxonomy := self.frame.taxonomy) is None:
            raise ValueError("a frame of bare vectors has no taxonomy to answer from")
        if len(inputs) != len(labels):
            raise ValueError(f"expected a label for each of {len(inputs)} rows, got {len(labels)}")
        scores: dict[int | None, list[Tensor]] = {
            size: [] for size in MAX_NODES if taxonomy.is_tree or size is None
        }
        labels = integer_target(labels, self.frame.device)
        labels = labels.where(labels != self.layer.ignore_index, -100)  # the layer's may be a group's label
        for rows, logits in logits_in_chunks(self, inputs, taxonomy.num_classes):
            for size, found in scores.items():
                found.append(conformal_scores(logits, labels[rows], taxonomy, size).cpu())
        self._calibrated = self._checksum(), {size: torch.cat(found) for size, found in scores.items()}

    def calibration(self, accuracy: float = 0.95, max_nodes: int | None = 1) -> Calibration:
        """What turns the logits into answers of up to 1, 2 or 3 nodes, or with None, into sets of classes.

        Example:
            >>> import torch, haframe_fast as hf
            >>> frame = hf.build_frame(hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "oak"]), gamma=2.0)
            >>> model = hf.Classifier(hf.NarrowHead(8, frame.dim), frame).eval()
            >>> model.calibrate(torch.randn(50, 8), torch.arange(50) % 3)
            >>> model.calibration(0.9).predict(model(torch.randn(4, 8))).nodes.shape
            torch.Size([4])
        """
        if not (scores := self._scores()) or self.frame.taxonomy is None:
            raise ValueError(
                "the model is not calibrated, or has changed since: fit it with --calibration "
                "(in Python, calibration=), or call its calibrate()"
            )
        if max_nodes not in scores:
            raise ValueError(f"the model is calibrated for max_nodes in {list(scores)}, got {max_nodes!r}")
        return Calibration(self.frame.taxonomy, scores[max_nodes], accuracy, max_nodes)

    def _scores(self) -> dict[int | None, Tensor]:
        """None are left once the weights have changed, since they would promise what no longer holds."""
        if self._calibrated is None or self._calibrated[0] != self._checksum():
            return {}
        return self._calibrated[1]

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {f"head.{name}": value.cpu().contiguous() for name, value in self.head.state_dict().items()}
        return tensors | {"frame": self.frame.get_extra_state(ranks=True)}

    def _checksum(self) -> str:
        if self._can_be_rebuilt():
            return ENVELOPE.checksum(self._tensors(), {})
        return ENVELOPE.checksum(
            {name: each.cpu().contiguous() for name, each in self.state_dict().items()}, {}
        )

    def _can_be_rebuilt(self) -> bool:
        """Whether the sizes and weights of `head`, which are all that a file holds, give this model."""
        body, weight, bias = self.body, self.layer.feature_weight, self.layer.feature_bias
        if type(body) not in (NarrowHead, PaperHead) or type(body.output) is not nn.Identity:
            return False
        if weight.shape != (body.out_features, body.width):
            return False
        if isinstance(body, PaperHead):  # whose layer must pass the features on
            identity = torch.eye(body.width, dtype=weight.dtype, device=weight.device)
            if not torch.allclose(weight, identity) or (bias is not None and bias.any()):
                return False
        return repr(_make_head(**_describe(body))) == repr(self.head).replace("SyncBatchNorm", "BatchNorm1d")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the head, the frame, its taxonomy and any calibration as safetensors, atomically."""
        if not self._can_be_rebuilt():
            raise ValueError(
                "the model's layers were changed, so it could not be rebuilt: save its state_dict"
            )
        version, texts = 1, {"head": json.dumps(_describe(self.body))}
        if self.input_names is not None:
            version, texts["input_names"] = 2, json.dumps(list(self.input_names))
        if scores := {_scores_name(size): values for size, values in self._scores().items()}:
            version = 3
        write_atomically(path, ENVELOPE.pack(version, self._tensors() | scores, **texts))

    # Older pickles and state_dicts hold a `head` and a `frame` in place of `body` and `layer`.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "head" in self._modules:
            self.body, self.layer = _split(self._modules.pop("head"), self._modules.pop("frame"))
            self.layer.train(self.training)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **named: Any
    ) -> None:
        if isinstance(self.body, PaperHead) and f"{prefix}head.norm.weight" in state_dict:
            state_dict.update(self.layer.named_buffers(f"{prefix}layer", recurse=False))
        renamed = {"head.output.": "layer.feature_", "head.": "body.", "frame.": "layer.criterion.frame."}
        for old, new in renamed.items():
            for key in [key for key in state_dict if key.startswith(prefix + old)]:
                state_dict[prefix + new + key.removeprefix(prefix + old)] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)


def _split(head: Any, frame: Any, **options: Any) -> tuple[Head, FrameLinear]:
    options = {"class_dim": -1} | options
    if isinstance(head, NarrowHead):
        output: Any = head.output
        layer = FrameLinear._around(output.weight, output.bias, frame, **options)
        return head.ending_in(nn.Identity()), layer
    # The paper's head gives the features itself, so its layer has constants that pass them on.
    ones = torch.ones_like(head.norm.weight)
    layer = FrameLinear._around(torch.diag(ones), torch.zeros_like(ones), frame, **options)
    for name, parameter in list(layer.named_parameters()):
        delattr(layer, name)
        layer.register_buffer(name, parameter.detach())
    return head, layer


@torch.no_grad()
def logits_in_chunks(model: nn.Module, features: Tensor, num_classes: int) -> Iterator[tuple[slice, Tensor]]:
    """Runs of rows, each with its logits, which take at most about 32 MB."""
    weight = next(model.parameters())
    for chunk in row_chunks(len(features), max(num_classes, 2048), 2**23):
        logits = model(features[chunk].to(weight))
        if not (finite := logits.isfinite().all(1)).all():
            raise ValueError(
                f"row {chunk.start + int(finite.int().argmin())} gives logits that are not finite: scale the "
                "features, or train with a lower learning rate"
            )
        yield chunk, logits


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
    _, tensors, texts = ENVELOPE.unpack(Path(path).expanduser().read_bytes(), os.fspath(path))
    try:
        frame_state = tensors.pop("frame")
        scores = {
            size: tensors.pop(_scores_name(size)) for size in MAX_NODES if _scores_name(size) in tensors
        }
        head = _make_head(**json.loads(texts["head"]))
        input_names = json.loads(texts.get("input_names", "null"))
        head.load_state_dict(
            {name.removeprefix("head."): value.clone() for name, value in tensors.items()}, assign=True
        )
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{os.fspath(path)} holds a classifier that cannot be rebuilt ({error})") from None
    frame = load_frame(frame_state, device=device).to(head.norm.weight.dtype)
    model = Classifier(head.to(frame.device), frame)
    model.input_names = input_names
    if scores:
        model._calibrated = model._checksum(), scores
    return model.eval()


def _scores_name(max_nodes: int | None) -> str:
    return f"calibration.{max_nodes or 'classes'}"


def _describe(head: Head) -> dict[str, Any]:
    sizes = {"in_features": int(head.in_features), "out_features": int(head.out_features)}
    if isinstance(head, PaperHead):
        return {"kind": "paper", **sizes}
    return {"kind": "narrow", **sizes, "width": int(head.width), "blocks": len(head.blocks)}


def _make_head(kind: str, **sizes: int) -> NarrowHead | PaperHead:
    with torch.device("meta"):
        return {"paper": PaperHead, "narrow": NarrowHead}[kind](**sizes)
