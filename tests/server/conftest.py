import pytest


@pytest.fixture(scope="session")
def _session_store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture
def shared_store(_isolated, _session_store, monkeypatch):
    """For tests that alter no code and count no trainings: each update is then trained once."""
    monkeypatch.setenv("FEDASR_CACHE", str(_session_store))
