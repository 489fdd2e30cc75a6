"""What every frame has."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from .._core import private
from .._core.blocks import row_chunks
from .._core.checks import check_rows, classes_back, classes_last
from .._core.symbolic import LeafModule
from .._core.tensors import as_labels
from ..errors import FrameError
from ..tables.mapping import Mapping
from ..taxonomy import Name, Taxonomy
from . import storage
from .arguments import as_placement
from .checkpoints import faults_so_far, load_is_failing, record_to_load
from .marks import mark_logits, refuse_logits
from .replicas import compare_with_other_ranks
from .storage import Record


class Frame(LeafModule):
    """K fixed class vectors of length D: a `TreeFrame` or a `DenseFrame`.

    A frame has no parameters and no buffers, so optimisers, `DistributedDataParallel` and mixed
    precision leave it alone. It still follows ``.to(device)`` and travels in a `state_dict`.

    Attributes:
        num_classes: K.
        dim: D, the number of features.
        method: "tree", "eigen", "etf" or "vectors".

    Examples:
        >>> import torch, haframe_fast as hf
        >>> frame = hf.build_frame(hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "oak"]), gamma=2.0)
        >>> frame.classes, frame(torch.randn(8, frame.dim)).shape
        (['cat', 'dog', 'oak'], torch.Size([8, 3]))
    """

    method: str
    num_classes: int
    dim: int
    tables: Any  # what the back ends read
    _record: Record
    _is_captured = False  # by a CUDA graph

    def __init__(self, record: Record, device: torch.device | str | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.device, self.dtype = as_placement(device, dtype), dtype
        self._restore(_checked(record))

    def _restore(self, record: Record) -> None:
        """Become the frame that `record` describes."""
        raise NotImplementedError

    def _place(self) -> None:
        """Follow a change of `device` or `dtype`."""

    @property
    def taxonomy(self) -> Taxonomy | None:
        """None for a simplex, and for vectors that were given none."""
        return self._record.taxonomy

    @property
    def classes(self) -> list[Name]:
        """The class names in label order, or 0 to K - 1 where there are none."""
        return self._record.names or list(range(self.num_classes))

    @property
    def s_min(self) -> float | None:
        """The floor of the similarities; None for given vectors."""
        return self._record.s_min

    @property
    def gamma(self) -> float | None:
        """How fast similarity falls with distance; None unless the mapping is exponential."""
        return self._record.gamma

    @property
    def seed(self) -> int | None:
        """What chose the rotation; None for given vectors."""
        return self._record.seed

    def vectors(self, labels: Any = None) -> Tensor:
        """The class vectors of `labels` (...), as (..., D). By default those of all classes: K x D."""
        raise NotImplementedError

    def similarity(self, labels: Any = None) -> Tensor:
        """The cosines from `labels` (...) to every class, as (..., K). By default all of S: K x K."""
        rows = self._labels(labels)
        return self._taxonomy_similarity(rows.reshape(-1), self.dtype).reshape(*rows.shape, self.num_classes)

    def bounds(self) -> tuple[float, float]:
        """A and B of the frame condition ``A |x|^2 <= |W x|^2 <= B |x|^2``."""
        raise NotImplementedError

    def forward(self, features: Tensor, *, class_dim: int | None = None, backend: str = "auto") -> Tensor:
        """The logits (..., K) of `features` (..., D), in class order and in the features' type.

        Args:
            features: Of any float type, on the frame's device.
            class_dim: The dimension of the features and of the logits, such as 1 for (N, D, H, W).
                By default the last.
            backend: As in the loss. A dense frame's product is always torch's.
        """
        if isinstance(features, Proxy):
            return self._traced_call(features, class_dim=class_dim, backend=backend)
        refuse_logits("features", features)
        rows = self._rows("features", features, self.dim, class_dim)
        compare_with_other_ranks(self, features)
        logits = classes_back(self._product(rows, False, backend), class_dim)
        mark_logits(logits, features)
        return logits

    def transpose(self, values: Tensor, *, class_dim: int | None = None, backend: str = "auto") -> Tensor:
        """``values @ frame.vectors()``, from (..., K) to (..., D). The options are as in `forward`."""
        rows = self._rows("values", values, self.num_classes, class_dim)
        return classes_back(self._product(rows, True, backend), class_dim)

    def inverse(self, logits: Tensor, *, class_dim: int | None = None) -> Tensor:
        """The features (..., D) that give `logits` (..., K). `class_dim` is as in `forward`.

        A dense frame gives the shortest of those that come nearest, from a pseudo-inverse that it then keeps.
        """
        rows = self._rows("logits", logits, self.num_classes, class_dim)
        return classes_back(self._solve(rows), class_dim)

    def _rows(self, name: str, values: Tensor, width: int, class_dim: int | None) -> Tensor:
        """Checked `values`, with `class_dim` last, as the next two take them."""
        rows = classes_last(name, values, width, class_dim)
        check_rows(name, rows, width, self.device_for(rows))
        return rows

    def _product(self, rows: Tensor, transpose: bool, backend: str) -> Tensor:
        raise NotImplementedError

    def _solve(self, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def device_for(self, rows: Any) -> torch.device:
        """Where `rows` must be. Every call on rows asks it."""
        is_eager_gpu = isinstance(rows, Tensor) and rows.is_cuda and not torch.compiler.is_compiling()
        if is_eager_gpu and not private.dispatch_modes() and torch.cuda.is_current_stream_capturing():
            self._is_captured = True
        return self.device

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the frame, its taxonomy and its class names as safetensors, atomically."""
        storage.write(path, self._record, self.dtype)

    def get_extra_state(self, *, ranks: bool = False) -> Tensor:
        # One byte tensor passes through `weights_only` loading, safetensors and casts to half. It leaves
        # out rank names, since `torch.distributed.checkpoint` loads only into tensors of the stored size.
        return self._record.as_tensor(ranks)

    def set_extra_state(self, state: Tensor) -> None:
        record = self._record_to_load(state)
        if self.device.type == "meta":  # as with load_state_dict(assign=True)
            self.device = state.device
            self._place()
        if record is not self._record:
            self._restore(record)

    def _is_replaced_by(self, state: Tensor | None) -> bool:
        """Whether loading `state` would give another frame. One that cannot be loaded is an error."""
        return state is not None and self._record_to_load(state) is not self._record

    def _record_to_load(self, state: Tensor) -> Record:
        record = record_to_load(self._record, state)
        if self._is_captured and record is not self._record:
            raise FrameError(
                "a CUDA graph was captured with this frame, and would go on using it in place of the "
                "state_dict's: load before the capture, or into a new model"
            )
        return record

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **named: Any
    ) -> None:
        wrong_keys, error_msgs = faults_so_far(*rest, **named)
        is_failing = load_is_failing(wrong_keys, error_msgs)
        if is_failing and self._is_replaced_by(state_dict.get(f"{prefix}_extra_state")):
            error_msgs.append(f"The frame in {prefix}_extra_state was not loaded, since the load failed.")
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest, **named)

    def __copy__(self) -> Frame:
        """An equal frame that is loaded and moved apart from this one. Tables never change, so are shared."""
        twin = object.__new__(type(self))
        LeafModule.__init__(twin)
        own = {name: value for name, value in vars(self).items() if name in _OWN}
        vars(twin).update(own, training=self.training)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in super().__getstate__().items() if name not in _DERIVED}
        state.pop("_is_captured", None)
        # A tensor heeds map_location. It is empty, or a new process would get memory that is freed by then.
        return state | {"device": torch.empty(0, device=self.device)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # `weights_only` does not trust the state, which so must not replace what rebuilds the tables.
        kept = {
            name: value
            for name, value in state.items()
            if name == "forward" or not (name in _DERIVED or callable(getattr(type(self), name, None)))
        }
        super().__setstate__(kept | {"device": state["device"].device})
        self._restore(_checked(self._record))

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
        settings = {name: getattr(self, name) for name in ("num_classes", "dim", "gamma", "s_min")}
        return ", ".join(f"{name}={value:.7g}" for name, value in settings.items() if value is not None)


_DERIVED = ("tables", "_derived")
_OWN = ("_record", "method", "num_classes", "dim", "device", "dtype", *_DERIVED)


def check_is_frame(frame: Any) -> None:
    if not isinstance(frame, Frame):
        raise TypeError(f"expected a frame, got {type(frame).__name__}: make one with build_frame")


def _checked(record: Any) -> Record:
    if not isinstance(record, Record):
        raise TypeError(f"expected a stored frame, got {type(record).__name__}: make one with build_frame")
    return record
