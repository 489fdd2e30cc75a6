import runpy

import pytest

from tests.support import ROOT


@pytest.fixture(scope="session")
def example():
    """The names that an example defines."""
    return lambda name: runpy.run_path(str(ROOT / "examples" / name))
