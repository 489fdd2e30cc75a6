"""The contract's value tests on the emulator, for each way in which the back end can hold a row."""

import pytest

from tests.contract.cases import Case
from tests.contract.test_ancestors import *  # noqa: F403
from tests.contract.test_rows import *  # noqa: F403
from tests.contract.test_shards import *  # noqa: F403
from tests.contract.value_checks import *  # noqa: F403
from tests.cuda.variants import PACK_ROWS, VARIANTS, use_variant


@pytest.fixture(params=VARIANTS)
def case(request, emulator, poisoned_memory, monkeypatch):
    use_variant(request.param, monkeypatch)
    return Case("cuda", "tree")


def test_each_case_runs_its_own_kernel(case, emulator, request):
    case.criterion()(*case.batch())
    variant = request.node.callspec.params["case"]
    assert emulator.launched[0] == f"labels{PACK_ROWS[variant]}_float32"
    assert ("top" in emulator.launched) == (variant == "streamed")
