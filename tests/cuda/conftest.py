import os

import pytest
import torch

from haframe_fast import backends
from tests.cuda import host


@pytest.fixture(scope="session")
def build_folder(tmp_path_factory):
    """One folder for all the processes of a test run."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def emulator_library(build_folder):
    return host.build(build_folder)


@pytest.fixture
def emulator(emulator_library, monkeypatch):
    """Makes backend="cuda" run the kernels' source on CPU tensors."""
    yield host.EmulatedGpu(emulator_library, monkeypatch)
    backends.choose.cache_clear()


@pytest.fixture
def poisoned_memory():
    """New tensors start as NaN, so that whatever a kernel leaves unwritten shows."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
