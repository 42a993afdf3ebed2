import warnings

import pytest

from softtarget_ext import SoftTargetWarning


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", SoftTargetWarning)
        yield
