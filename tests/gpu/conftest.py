import pytest

from tests.contract.cases import GPU, Case

FUSED = [("cuda", "tree"), ("triton", "tree"), ("triton", "narrow"), ("triton", "wide")]


@pytest.fixture(params=FUSED, ids="-".join)
def case(request):
    return Case(*request.param, GPU).require()


@pytest.fixture(params=["cuda", "triton"])
def backend(request):
    return Case(request.param, "tree", GPU).require().backend
