import pytest

from tests.ops.cases import CASES


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]
