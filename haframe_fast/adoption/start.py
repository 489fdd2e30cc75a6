"""The layer that takes a head's place, with the head's logits where they are for the same classes."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import nn

from ..frame import Frame
from ..loss import FrameLinear
from ..loss.folding import CONVOLUTIONS, has_plain_logits, plain_linear


def new_layer(
    kind: type[FrameLinear],
    head: Any,
    old_names: list[str] | None,
    frame: Frame,
    keep_logits: bool | None,
    options: dict[str, Any],
) -> FrameLinear:
    class_dim = 1 if isinstance(head, CONVOLUTIONS) else getattr(head, "class_dim", None) or -1
    start = None if keep_logits is False else _old_logits(head, old_names, frame, bool(keep_logits))
    if start is None:
        weight = head.weight
        like = {"bias": head.bias is not None, "device": weight.device, "dtype": weight.dtype}
        return kind(weight.shape[1], frame, class_dim=class_dim, **like, **options)
    try:
        return kind.from_linear(start, frame, class_dim=class_dim, **options)
    except ValueError as error:
        raise ValueError(f"{error}. With keep_logits=False, the head starts anew") from error


@torch.no_grad()
def _old_logits(head: Any, old_names: list[str] | None, frame: Frame, is_asked: bool) -> nn.Linear | None:
    """A Linear that gives the old head's logits for the frame's classes, if it has them."""
    if isinstance(head, FrameLinear):
        if not set(head.frame.classes).isdisjoint(frame.classes):
            return head.with_frame(frame).to_linear()
        head = head.to_linear()
    count = len(head.weight)
    known = [str(name) for name in old_names] if old_names and len(old_names) == count else []
    uses = Counter(known)
    labels = {name: label for label, name in enumerate(known) if uses[name] == 1}
    names = [str(name) for name in frame.classes]
    if names == known:
        rows = list(range(count))
    elif labels.keys() >= set(names):
        rows = [labels[name] for name in names]
    elif not is_asked:
        return None
    elif count != len(names):
        raise ValueError(f"keep_logits=True, but the head has {count:,} outputs for {len(names):,} classes")
    else:
        rows = list(range(count))
        for label, name in enumerate(names):
            if labels.get(name, label) != label:
                raise ValueError(
                    f"keep_logits=True, but {name!r} is the model's label {labels[name]} and the frame's "
                    f"{label}: put the taxonomy in the model's order, with classes="
                )
    if not has_plain_logits(head):
        raise ValueError(f"the logits of this {type(head).__name__} are not linear: pass keep_logits=False")
    return plain_linear(head.weight.flatten(1)[rows], None if head.bias is None else head.bias[rows])
