"""Loading a native extension, or saying why that fails."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType

from ..errors import BackendError

COMPILERS = {"_cpu": "a C++17 compiler (GCC or Clang)", "_cuda": "nvcc"}


@functools.cache
def load_extension(name: str, interface_version: int) -> ModuleType:
    """The extension `name`. It takes raw pointers, so one built from other source is refused."""
    try:
        module = importlib.import_module(f"haframe_fast.{name}")
    except ModuleNotFoundError:
        raise BackendError(
            f"the extension {name} was not built; install {COMPILERS[name]}, then reinstall haframe_fast"
        ) from None
    except ImportError as error:
        raise BackendError(f"the extension {name} does not load ({error}); reinstall haframe_fast") from None
    if getattr(module, "INTERFACE_VERSION", None) != interface_version:
        raise BackendError(f"{module.__file__} was built from another version; reinstall haframe_fast")
    return module
