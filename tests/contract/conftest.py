import pytest

from tests.contract.cases import CASES


@pytest.fixture(params=CASES)
def case(request):
    return request.param.require()
