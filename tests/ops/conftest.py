import pytest

from tests.ops.cases import CASES


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture
def launches(monkeypatch):
    """Every launch that is made."""
    launch = pytest.importorskip("gpuopt.runtime.launch")
    seen, call = [], launch.Launch.__call__
    monkeypatch.setattr(launch.Launch, "__call__", lambda self, *tensors: seen.append(self) or call(self, *tensors))
    return seen
