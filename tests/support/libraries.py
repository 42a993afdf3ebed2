"""The optional libraries, which may be absent."""

import importlib
import os

import pytest


def needs(library):
    """Skip a test, or a whole file, without ``library``. In CI its absence is an error."""
    (importlib.import_module if os.environ.get("CI") else pytest.importorskip)(library)
