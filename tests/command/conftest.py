import pytest


@pytest.fixture
def project(tmp_path, monkeypatch):
    from .project import new_project  # which skips, where TRL is absent

    with new_project(tmp_path, monkeypatch):
        yield
