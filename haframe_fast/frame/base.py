"""What every frame has."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._core.blocks import row_chunks
from .._core.tensors import FLOAT_TYPES, as_labels
from ..errors import FrameError
from ..tables.mapping import Mapping
from ..taxonomy import Name, Taxonomy
from . import storage
from .storage import Record


class Frame(nn.Module):
    """K fixed class vectors. ``frame(features)`` gives logits in class order.

    A frame has no parameters and no buffers, so optimisers, `DistributedDataParallel` and mixed
    precision leave it alone. It still follows ``.to(device)`` and travels in a `state_dict`.
    """

    method: str
    num_classes: int
    dim: int

    def __init__(self, record: Record, device: torch.device | str | None, dtype: torch.dtype) -> None:
        super().__init__()
        if dtype not in FLOAT_TYPES:
            raise TypeError(f"expected dtype to be one of {FLOAT_TYPES}, got {dtype}")
        self.device = torch.empty(0, device=device).device
        self.dtype = dtype
        self._restore(record)

    def _restore(self, record: Record) -> None:
        """Become the frame that `record` describes."""
        self._record = record

    def _place(self) -> None:
        """Follow a change of `device` or `dtype`."""

    @property
    def taxonomy(self) -> Taxonomy | None:
        """None for a frame made from bare vectors."""
        return self._record.taxonomy

    @property
    def classes(self) -> list[Name]:
        """The class names in label order."""
        return list(range(self.num_classes)) if self.taxonomy is None else self.taxonomy.classes

    @property
    def s_min(self) -> float | None:
        return self._record.s_min

    @property
    def gamma(self) -> float | None:
        return self._record.gamma

    @property
    def seed(self) -> int | None:
        return self._record.seed

    def vectors(self, labels: Any = None) -> Tensor:
        """The class vectors of `labels`, by default all: K x D."""
        raise NotImplementedError

    def similarity(self, labels: Any = None) -> Tensor:
        """The cosines from `labels`, by default all classes, to every class: rows of S."""
        rows = self._labels(labels)
        return self._taxonomy_similarity(rows.reshape(-1), self.dtype).reshape(*rows.shape, self.num_classes)

    def bounds(self) -> tuple[float, float]:
        """A and B of the frame condition ``A |x|^2 <= |W x|^2 <= B |x|^2``."""
        raise NotImplementedError

    def inverse(self, logits: Tensor) -> Tensor:
        """The features that give these logits."""
        raise NotImplementedError

    def transpose(self, values: Tensor) -> Tensor:
        """``values @ frame.vectors()``, for one value a class in the last dimension."""
        raise NotImplementedError

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the frame, its taxonomy and its class names as safetensors, atomically."""
        storage.write(path, self._record, self.dtype)

    def get_extra_state(self) -> Tensor:
        # One byte tensor passes through `weights_only` loading, safetensors and casts to half.
        return self._record.as_tensor()

    def set_extra_state(self, state: Tensor) -> None:
        record = storage.from_tensor(state)
        if record.kind != self._record.kind or record.shape != self._record.shape:
            raise FrameError(
                f"expected a {self._record.kind} frame of shape {self._record.shape} in the state_dict, "
                f"got a {record.kind} frame of shape {record.shape}"
            )
        if self.device.type == "meta":  # as with load_state_dict(assign=True)
            self.device = state.device
        self._restore(record)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in super().__getstate__().items() if name != "tables"}
        return state | {"device": torch.zeros(1, device=self.device)}  # a tensor heeds map_location

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"device": state["device"].device})
        self._restore(self._record)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Frame:
        probe = fn(torch.empty(0, device=self.device, dtype=self.dtype))
        if (probe.device, probe.dtype) != (self.device, self.dtype):
            self.device, self.dtype = probe.device, probe.dtype
            self._place()
        return self

    def _labels(self, labels: Any) -> Tensor:
        if labels is None:
            return torch.arange(self.num_classes, device=self.device)
        return as_labels(labels, self.num_classes, self.device)

    def _taxonomy_similarity(self, labels: Tensor, dtype: torch.dtype) -> Tensor:
        taxonomy, s_min = self.taxonomy, self.s_min
        if taxonomy is None or s_min is None:
            raise FrameError("this frame has no taxonomy")
        result = torch.empty(len(labels), self.num_classes, dtype=dtype, device=labels.device)
        for rows in row_chunks(len(labels), self.num_classes):
            relative = taxonomy.distance_matrix(labels[rows]) / taxonomy.height
            result[rows] = Mapping(self.gamma).similarity(relative, s_min)
        return result

    def extra_repr(self) -> str:
        settings = {
            "num_classes": self.num_classes,
            "dim": self.dim,
            "gamma": self.gamma,
            "s_min": self.s_min,
        }
        return ", ".join(f"{name}={value:.7g}" for name, value in settings.items() if value is not None)
