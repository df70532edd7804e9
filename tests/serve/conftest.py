import pytest


@pytest.fixture
def file(tmp_path):
    """A store, for a test that does not depend on its kind."""
    return tmp_path / "runs.db"
