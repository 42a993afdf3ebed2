"""These tests use no network, and build many trainers."""

import gc

import pytest


@pytest.fixture(autouse=True)
def no_network():
    from .tiny import offline  # which skips, where Transformers is absent

    with offline():
        yield


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Each train() collects garbage, which takes longer than a tiny model's whole run."""
    gc.freeze()
    yield
    gc.unfreeze()
