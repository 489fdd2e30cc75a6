import importlib
import os

import pytest


def require(name):
    """Import a model library, or skip. With HAFRAME_FAST_REQUIRE_EXAMPLES=1, fail instead."""
    try:
        return importlib.import_module(name)
    except (ImportError, RuntimeError) as error:  # the second is a library built for another torch
        if os.environ.get("HAFRAME_FAST_REQUIRE_EXAMPLES") == "1":
            raise
        pytest.skip(f"needs {name}: {error}", allow_module_level=True)
