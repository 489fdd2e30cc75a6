"""The contract's value tests on the emulator, for each way in which the back end can hold a row."""

import pytest

from tests.contract.cases import Case
from tests.contract.value_checks import *  # noqa: F403
from tests.cuda.variants import VARIANTS, use_variant


@pytest.fixture(params=VARIANTS)
def case(request, emulator, poisoned_memory, monkeypatch):
    use_variant(request.param, emulator, monkeypatch)
    return Case("cuda", "tree")
