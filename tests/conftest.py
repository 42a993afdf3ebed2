"""The ``backend`` and ``world`` fixtures, the markers, and one seed for every test."""

import os
import tempfile

import pytest
import torch

# Triton reads this as each kernel is defined, so it comes before the package is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Ranks are killed, and would leave their files in the user's own cache.
DATASETS_CACHE = tempfile.TemporaryDirectory()
os.environ["HF_DATASETS_CACHE"] = DATASETS_CACHE.name

from softtarget_ext import _backends  # noqa: E402
from tests.support.backends import backend_parameters  # noqa: E402
from tests.support.world import World  # noqa: E402


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "gpu(rehearsed=False): skipped with no GPU, unless rehearsed"
    )
    config.addinivalue_line("markers", "sweep: exhaustive and slow, so left to `make sweep`")


def pytest_make_parametrize_id(val):
    # Without "torch.", so that -k torch selects the back end of that name.
    return str(val).removeprefix("torch.") if isinstance(val, torch.dtype) else None


def pytest_runtest_setup(item):
    marker = item.get_closest_marker("gpu")
    if marker and not marker.kwargs.get("rehearsed") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def fresh_choice(monkeypatch):
    """``auto`` chooses, checks and warns as in a new process."""
    monkeypatch.setattr(_backends, "_PASSED", set())
    monkeypatch.setattr(_backends, "_FAILED", {})
    _backends._warn_once.cache_clear()
    _backends.resolve_on_device.cache_clear()
    yield
    _backends.resolve_on_device.cache_clear()


@pytest.fixture(params=backend_parameters())
def backend(request, monkeypatch, fresh_choice):
    """Each back end in turn: pass ``.name`` as ``backend=``, and put tensors on ``.device``."""
    request.param.install(monkeypatch)
    return request.param


@pytest.fixture(scope="session")
def worlds(tmp_path_factory):
    """A job of each size, which starts when first used."""
    worlds = {size: World(size, tmp_path_factory) for size in (1, 2, 3, 4)}
    yield worlds
    for world in worlds.values():
        world.stop()


@pytest.fixture(params=[2, pytest.param(3, marks=pytest.mark.sweep)], ids="{}-ranks".format)
def world(request, worlds):
    """Where ``on_every_rank`` runs a test. Parametrise it indirectly for other sizes."""
    return worlds[request.param]
