import pytest

from tests.support.backends import GPU, BackendUnderTest


@pytest.fixture(params=["cuda", "triton"])
def backend(request, monkeypatch):
    """Here, only the fused back ends on the GPU."""
    fused = BackendUnderTest(request.param, GPU)
    fused.install(monkeypatch)
    return fused


@pytest.fixture(params=[None, 16], ids=["dense", "sampled"])
def draws(request):
    """Each kind of table: pass it as ``draws=``."""
    return request.param
