"""The contract's value tests on the emulator, for each way in which the back end can hold a row."""

import pytest

from tests.contract.cases import Case
from tests.contract.value_checks import *  # noqa: F403
from tests.cuda.variants import VARIANTS, use_variant


@pytest.fixture(params=VARIANTS)
def case(request, emulator, poisoned_memory, monkeypatch):
    use_variant(request.param, emulator, monkeypatch)
    return Case("cuda", "tree")


def test_each_case_runs_its_own_kernel(case, emulator, request):
    case.criterion()(*case.batch())
    rows = {
        "one_row": "labels1",
        "two_rows": "labels2",
        "four_rows": "labels4",
        "streamed": "streamed_labels2",
    }
    assert emulator.launched[0] == f"{rows[request.node.callspec.params['case']]}_float32"
