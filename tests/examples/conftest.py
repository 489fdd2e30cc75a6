import importlib
import os
import runpy

import pytest

from tests.support import ROOT


@pytest.fixture(scope="session")
def require():
    """Import what an example needs, or skip. With HAFRAME_FAST_REQUIRE_EXAMPLES=1, fail instead."""

    def load(name):
        try:
            return importlib.import_module(name)
        except (ImportError, RuntimeError) as error:  # the second is a library built for another torch
            if os.environ.get("HAFRAME_FAST_REQUIRE_EXAMPLES") == "1":
                raise
            pytest.skip(f"the example needs {name}: {error}")

    return load


@pytest.fixture(scope="session")
def example():
    """The names that an example defines."""
    return lambda name: runpy.run_path(str(ROOT / "examples" / name))
