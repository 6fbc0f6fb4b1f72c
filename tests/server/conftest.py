"""An audit costs by the tensor, so the models here have one layer."""

import pytest
from threadpoolctl import ThreadpoolController

from tests import tiny


@pytest.fixture(scope="session")
def wide_whisper(tmp_path_factory):
    return tiny.save_whisper(tmp_path_factory.mktemp("wide"), width=128, layers=1)


@pytest.fixture
def options(options, shallow_models):
    return options | {"model": shallow_models["wav2vec2"], "attack": "gram"}


@pytest.fixture(scope="session")
def _thread_pools():
    return ThreadpoolController()


@pytest.fixture(autouse=True)
def _find_the_thread_pools_once(_thread_pools, monkeypatch):
    """Searching the loaded libraries takes as long as evaluating a made-up capture."""
    monkeypatch.setattr(
        "fedasr.hardware.machine.threadpool_limits", lambda most: _thread_pools.limit(limits=most)
    )
