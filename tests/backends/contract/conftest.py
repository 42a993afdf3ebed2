import functools

import pytest
import torch

from tests.support.comparison import Comparison
from tests.support.tables import DRAWS


@pytest.fixture(params=[None, DRAWS], ids=["dense", "sampled"])
def compare(request, backend):
    """Makes a ``Comparison`` on each back end, with each kind of table."""
    return functools.partial(Comparison, backend, draws=request.param)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
