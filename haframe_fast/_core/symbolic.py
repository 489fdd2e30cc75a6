"""`torch.fx` records this package's modules as single calls, as it does those of `torch.nn`."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.fx import Proxy


class LeafModule(nn.Module):
    """A module whose `forward` branches on shapes, and so hands a `Proxy` to `_traced_call`."""

    @property
    def _itself(self) -> LeafModule:
        """A graph names a module by an attribute path, and the traced root has none of its own."""
        return self

    def _traced_call(self, first: Proxy, *args: Any, **kwargs: Any) -> Any:
        tracer: Any = first.tracer
        path = tracer.path_of_module(self) or "_itself"
        if self is not tracer.root and (self._forward_hooks or self._forward_pre_hooks):
            # The tracer records the hooks' work around this node, so a call must not run them again.
            return tracer.create_proxy("get_attr", path, (), {}).forward(first, *args, **kwargs)
        return tracer.create_proxy("call_module", path, (first, *args), kwargs)
