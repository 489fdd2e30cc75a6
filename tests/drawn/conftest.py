import pytest

from tests.drawn.cases import always_drawing


@pytest.fixture
def case(request):
    return request.param.require()


@pytest.fixture
def drawing():
    with always_drawing():
        yield
