"""`layer.weight` and `layer.bias`: tensors by class that stand for the parameters by feature."""

from __future__ import annotations

import weakref
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from .._core import private
from .._core.tensors import sum_type
from .folding import to_classes, to_features

_NO_MEMORY = (
    "this needs the memory of a FrameLinear's weight or bias, which have none, since they are worked out "
    "through the frame: take a .clone() first"
)
_NO_WRITES = (
    "a write to a FrameLinear's weight or bias passes through the frame, which needs a graph break: write "
    "outside the compiled code, or compile it without fullgraph=True"
)
_views: weakref.WeakValueDictionary[int, ClassView] = weakref.WeakValueDictionary()  # all that are held


def class_view(layer: Any, name: str) -> Tensor | None:
    """The layer's "weight" or "bias", with one row for each class."""
    parameter = getattr(layer, f"feature_{name}")
    if parameter is None:
        return None
    if torch.compiler.is_dynamo_compiling() and private.graph_may_break():
        return _linked_view(parameter, layer, name)
    is_traced = torch.compiler.is_compiling() or private.under_jit_trace() or private.under_torch_func()
    if isinstance(parameter, Tensor) and not is_traced:
        return _linked_view(parameter, layer, name)
    copy = layer.frame(parameter.t(), class_dim=-1).t()
    if torch.compiler.is_dynamo_compiling():
        private.refuse_writes_to_last_result(_NO_WRITES)
    return copy


@private.outside_dynamo
def _linked_view(parameter: Tensor, layer: Any, name: str) -> Tensor:
    with torch.inference_mode(False), torch.enable_grad():  # as a parameter outlives the mode of its reader
        view = _Link.apply(parameter, layer, name)
    view._is_whole = view._is_param = True  # the second is how torch knows a Parameter of another class
    return view


def assign(layer: Any, name: str, values: Any, *, as_data: bool = False) -> None:
    """``layer.weight = values``, or with `as_data`, ``layer.weight.data = values``; the same for "bias".

    As with a Linear, views that were taken before keep the old values, so that they can be assigned back.
    """
    if isinstance(values, ClassView) and values._stands_for(layer, name) and values._is_all():  # as in `+=`
        return
    held = [view for view in _views.values() if view._stands_for(layer, name)]
    held = [view for view in held if not (as_data and view._is_whole)]
    former = held[0]._whole_values() if held else None
    if values is None and name == "bias":
        layer.feature_bias = None
    else:
        _write(layer, name, values)
    for view in held:
        view._former, view._is_whole = former, False


def _write(layer: Any, name: str, values: Any) -> None:
    shape = _shape(layer, name)
    if not isinstance(values, Tensor):
        raise TypeError(f"expected {name} to be a tensor, got {type(values).__name__}")
    if values.shape != shape:
        hint = "; the loss's class weights are layer.criterion.weight" if values.shape == shape[:1] else ""
        raise ValueError(f"expected {name} of shape {shape}, got {tuple(values.shape)}{hint}")
    _refuse_shards(layer, name)
    parameter, like = getattr(layer, f"feature_{name}"), layer.feature_weight
    device = values.device if like.is_meta else like.device
    with torch.no_grad():
        features = to_features(layer.frame, values.to(device, like.dtype, copy=True), keep_shift=True)
        if parameter is None or parameter.device != device:
            setattr(layer, f"feature_{name}", nn.Parameter(features, like.requires_grad))
        else:
            parameter.copy_(features)


class _Link(torch.autograd.Function):
    """Leads the gradient of a `ClassView` back to its parameter."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, layer: Any, name: str) -> Tensor:
        ctx.frame = layer.frame
        layout = torch.empty(_shape(layer, name), dtype=parameter.dtype, device="meta")
        return ClassView(layer, name, layout, parameter.device)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return ctx.frame.transpose(upstream.t().to(sum_type(upstream.dtype))).t(), None, None


class ClassView(Tensor):
    """A layer's weight or bias by class, or a view of one.

    Each operation on it makes the values from the parameter as that is then. One that writes to them puts
    them back. So it behaves as a Linear's parameter does, and its shape, type and device cost nothing.
    """

    _layer: Any
    _name: str
    _layout: Tensor  # this view of a tensor like the whole, which is on the meta device until `detach`
    _is_whole = False  # it is what the attribute gave, and not a view of that
    _former: Tensor | None = None  # the whole as it was, once the attribute has been assigned anew

    @torch.inference_mode(False)
    def __new__(cls, layer: Any, name: str, layout: Tensor, device: torch.device) -> ClassView:
        if layout.is_meta:
            where = (layout.shape, layout.stride(), layout.storage_offset())
            view = Tensor._make_wrapper_subclass(cls, *where, dtype=layout.dtype, device=device)
        else:
            view = Tensor._make_subclass(cls, layout)
        view._layer, view._name, view._layout = layer, name, layout
        _views[id(view)] = view
        return view

    @classmethod
    @private.outside_dynamo
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags or func is torch.ops.aten.view.dtype:
            raise RuntimeError(_NO_MEMORY)
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # met in inference mode
            return result
        if not func.is_view:
            return _run(func, args, kwargs)
        view, *rest = args
        layouts = func(view._layout, *rest, **kwargs)
        return map_aggregate(layouts, view._with_layout)

    def _with_layout(self, layout: Any) -> ClassView:
        view = ClassView(self._layer, self._name, layout, self.device)
        view._former = self._former
        return view

    def _stands_for(self, layer: Any, name: str) -> bool:
        return self._layer is layer and self._name == name and self._former is None

    def _is_all(self) -> bool:
        return self.shape == _shape(self._layer, self._name) and self.is_contiguous()

    def _whole_values(self) -> Tensor:
        if self._former is not None:
            return self._former
        _refuse_shards(self._layer, self._name)
        return to_classes(self._layer.frame, self._parameter()).to(self.device, self.dtype)

    def _within(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def _parameter(self) -> Tensor:
        return getattr(self._layer, f"feature_{self._name}")

    def _values(self) -> Tensor:
        return super().detach().clone()

    # What torch does without an operator.

    @private.outside_dynamo
    @torch.inference_mode(False)
    def detach(self) -> Tensor:
        """Its memory holds the present values, for ``other.data = view``, which takes memory as it is."""
        return self._with_layout(self._within(self._whole_values()))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if not self._is_whole:
            raise RuntimeError(f"a view of a FrameLinear's {self._name} cannot take new data: use copy_")
        assign(self._layer, self._name, values, as_data=True)

    @property
    def requires_grad(self) -> bool:
        return self._parameter().requires_grad if self._is_whole else super().requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if not self._is_whole:
            if requires_grad and not self.requires_grad:  # as in nn.Parameter(layer.weight.data)
                self._refuse_memory()
            return super().requires_grad_(requires_grad)
        self._parameter().requires_grad_(requires_grad)
        return getattr(self._layer, self._name)

    def _refuse_training(self, *unused: Any) -> NoReturn:
        raise RuntimeError(
            f"a FrameLinear's {self._name} is worked out from its parameter, feature_{self._name}, and has "
            f"no gradient of its own: optimise layer.parameters(), and use feature_{self._name}.grad"
        )

    register_hook = retain_grad = _refuse_training
    grad = retains_grad = property(_refuse_training, _refuse_training)  # an optimiser asks for these

    def _refuse_memory(self, *unused: Any, **options: Any) -> NoReturn:
        raise RuntimeError(_NO_MEMORY)

    data_ptr = untyped_storage = __dlpack__ = _refuse_memory

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self._values().numpy(force=force)
        array.flags.writeable = False  # since a write would not reach the layer
        return array

    def tolist(self) -> Any:
        return self._values().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._values())

    def __format__(self, spec: str) -> str:
        return format(self._values(), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._values()


def _run(func: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator on the values of the views among its arguments, and put back those that it writes."""
    wholes: dict[tuple[nn.Module, str], Tensor] = {}

    def values_of(argument: Any) -> Any:
        if not isinstance(argument, ClassView):
            return argument
        if argument._former is not None:
            return argument._within(argument._former)
        if (key := (argument._layer, argument._name)) not in wholes:
            wholes[key] = argument._whole_values()
        return argument._within(wholes[key])

    result = func(*map_aggregate(args, values_of), **map_aggregate(kwargs, values_of))
    for position, parameter in enumerate(func._schema.arguments):
        if parameter.alias_info is None or not parameter.alias_info.is_write:
            continue
        written = args[position] if position < len(args) else kwargs.get(parameter.name)
        for view in written if isinstance(written, list | tuple) else [written]:
            if isinstance(view, ClassView) and view._former is None:
                _write(view._layer, view._name, wholes[view._layer, view._name])
    return result


def _shape(layer: Any, name: str) -> tuple[int, ...]:
    return (layer.out_features, layer.in_features) if name == "weight" else (layer.out_features,)


def _refuse_shards(layer: Any, name: str) -> None:
    if hasattr(layer.feature_weight, "full_tensor"):
        raise RuntimeError(
            f"each class's {name} needs the shards of all ranks: read it from layer.to_linear(), which every "
            "rank must call, and set it before sharding"
        )
