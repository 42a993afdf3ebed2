import functools

import pytest

from tests.backends.emulator import emulated_backend
from tests.gpu.steps import DEVICE, IS_REHEARSAL
from tests.support.backends import BackendUnderTest


@pytest.fixture(params=["cuda", "triton"])
def backend(request, monkeypatch):
    """Here, only the fused back ends on the GPU, or in a rehearsal their stand-ins."""
    is_emulated = IS_REHEARSAL and request.param == "cuda"
    substitute = functools.partial(emulated_backend, "shuffled") if is_emulated else None
    fused = BackendUnderTest(request.param, DEVICE, substitute)
    fused.install(monkeypatch)
    return fused


@pytest.fixture(params=[None, 16], ids=["dense", "sampled"])
def draws(request):
    """Each kind of table: pass it as ``draws=``."""
    return request.param
