"""Heavy libraries are imported inside the fixtures, as xdist's controller runs no test."""

import gc
import os
import random
import sys
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

from fedasr.plugins import USER_DIRECTORY

EXAMPLES = Path(__file__).parent.parent / "docs" / "examples"

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries' million objects would otherwise be searched again and again for garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    import torch
    from flwr.supercore.task_identity import TaskIdentity

    monkeypatch.setenv("FEDASR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    torch.set_num_threads(1)
    # Flower's strategies sample their devices from it.
    random.seed(0)
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1


@pytest.fixture(autouse=True, scope="session")
def _one_thread():
    # Only a library that is loaded can be limited.
    import sklearn  # noqa: F401
    import torch  # noqa: F401

    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from tests import tiny

    return {
        "wav2vec2": tiny.save_ctc(tmp_path_factory.mktemp("wav2vec2"), "wav2vec2"),
        "hubert": tiny.save_ctc(tmp_path_factory.mktemp("hubert"), "hubert"),
        "whisper": tiny.save_whisper(tmp_path_factory.mktemp("whisper")),
    }


@pytest.fixture(scope="session")
def wide_whisper(tmp_path_factory):
    """A token can be told from its embedding's gradient only in enough dimensions."""
    from tests import tiny

    return tiny.save_whisper(tmp_path_factory.mktemp("wide"), width=128)


@pytest.fixture(scope="session")
def shallow_models(models, tmp_path_factory):
    """With one layer each, as most of an update's cost is for each tensor."""
    from tests import tiny

    ctc, whisper = tmp_path_factory.mktemp("shallow"), tmp_path_factory.mktemp("shallow")
    return {
        "wav2vec2": tiny.save_ctc(ctc, "wav2vec2", config={"num_hidden_layers": 1}),
        "whisper": tiny.save_whisper(whisper, layers=1),
    }


@pytest.fixture(scope="session")
def _networks():
    return {}


@pytest.fixture
def quick_loading(models, wide_whisper, shallow_models, _networks, monkeypatch):
    """Reading a tiny checkpoint takes longer than training it, so each of these is read once."""
    import torch

    from fedasr.models.huggingface import HuggingFaceModel

    folders = {*models.values(), wide_whisper, *shallow_models.values()}
    build, skeleton = HuggingFaceModel.build, HuggingFaceModel.skeleton.func

    def copied(model):
        if model.name not in folders:
            return build(model)
        if (key := (model.name, model.language, torch.initial_seed())) not in _networks:
            _networks[key] = build(model)
        return deepcopy(_networks[key])

    def shared(model):
        if model.name not in folders:
            return skeleton(model)
        if model.name not in _networks:
            _networks[model.name] = skeleton(model)
        return _networks[model.name]

    monkeypatch.setattr(HuggingFaceModel, "build", copied)
    monkeypatch.setattr(HuggingFaceModel.skeleton, "func", shared)


@pytest.fixture(scope="session")
def _session_store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture
def shared_store(_isolated, _session_store, monkeypatch):
    """For tests that alter no code and count no trainings: each update is then trained once."""
    monkeypatch.setenv("FEDASR_CACHE", str(_session_store))


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    from tests import speech

    return speech.write_manifest(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    from tests import speech

    return speech.write_pairs(tmp_path_factory.mktemp("pairs"))


@pytest.fixture
def options(models, manifest, tmp_path, quick_loading):
    """Of a quick audit that finds a leak."""
    return {
        "corpus": str(manifest),
        "attribute": "gender",
        "model": models["wav2vec2"],
        "attack": "centroid,gram",
        "engine": "local",
        "threads": 1,
        "out": tmp_path / "out",
    }


@pytest.fixture
def no_figures(monkeypatch, blank_figures):
    """Drawing takes longer than a tiny audit, so only a study gets its figures."""
    from fedasr.report import figures
    from fedasr.report.page import Picture

    def blank(name, *_):
        return Picture(name if isinstance(name, str) else "blank", "", lambda kind: b"")

    for name in ("intervals", "confusion", "roc", "lines", "spectrograms"):
        monkeypatch.setattr(figures, name, blank)


@pytest.fixture
def blank_figures(monkeypatch):
    """Pages and tables are written as ever."""
    monkeypatch.setattr("fedasr.report.figures._render", lambda figure, kind: b"")


@pytest.fixture
def run(monkeypatch, capsys):
    """The command line, in this process."""
    from experiments import cli
    from tests.processes import flags

    def run(*words, **options):
        monkeypatch.setattr(sys, "argv", ["fedasr", *map(str, words), *flags(options)])
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        printed = capsys.readouterr()
        return SimpleNamespace(code=exit_.value.code, text=printed.out + printed.err)

    return run


@pytest.fixture
def quick_processes(tmp_path_factory, monkeypatch):
    """Flower's processes would spend seconds on searching their imports for garbage."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text("import gc; gc.set_threshold(200_000)")
    monkeypatch.syspath_prepend(folder)


@pytest.fixture
def example_plugins(monkeypatch):
    monkeypatch.setenv(USER_DIRECTORY, str(EXAMPLES))


@pytest.fixture
def real_data():
    if not (folder := os.environ.get("FEDASR_TEST_DATA")):
        pytest.skip("FEDASR_TEST_DATA does not name a folder with saa, ravdess and speechocean762")
    return Path(folder)
