"""An audit costs by the tensor, so the models here have one layer."""

import pytest

from tests import tiny


@pytest.fixture(scope="session")
def wide_whisper(tmp_path_factory):
    return tiny.save_whisper(tmp_path_factory.mktemp("wide"), width=128, layers=1)


@pytest.fixture
def options(options, shallow_models):
    return options | {"model": shallow_models["wav2vec2"], "attack": "gram"}
