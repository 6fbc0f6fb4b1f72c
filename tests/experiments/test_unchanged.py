import shutil
from pathlib import Path

import pytest

import fedasr
from experiments.unchanged import unless_unchanged
from fedasr.storage.store import Store
from tests import speech

pytestmark = pytest.mark.usefixtures("no_figures")


class Audited(Exception):
    pass


def audited():
    raise Audited


@pytest.fixture
def finished(options, tmp_path):
    """The options of an audit that has just run, on a corpus and a model of its own."""
    options |= {"corpus": speech.write_manifest(tmp_path / "corpus", speakers=4), "attack": "gram"}
    options["model"] = shutil.copytree(options["model"], tmp_path / "model")
    (first,) = unless_unchanged(options, lambda: [fedasr.audit(**options)], print)
    assert first.run.trained == 4
    return options


def test_a_repeated_command_gives_what_an_audit_from_the_store_does(finished):
    again, once_more = (unless_unchanged(finished, audited, print)[0] for _ in range(2))
    assert again.run.stored == 4
    assert again.model_dump() == once_more.model_dump() == fedasr.audit(**finished).model_dump()


def rewrite(path):
    path.write_bytes(path.read_bytes()[::-1])


def relabel(path):
    path.write_text(path.read_text().replace("speaker0,female", "speaker0,male"))


@pytest.mark.parametrize(
    "change",
    [
        lambda o, _: o.update(seed=1),
        lambda o, _: relabel(o["corpus"]),
        lambda o, _: rewrite(next(o["corpus"].parent.glob("audio/*"))),
        lambda o, _: rewrite(Path(o["model"], "model.safetensors")),
        lambda o, _: (o["out"] / "predictions.csv").unlink(),
        lambda o, _: fedasr.audit(**o | {"attribute": "coin"}),
        lambda o, _: rewrite(next(Store().root.glob("updates/*/gram*"))),
        lambda _, patch: patch.setattr("experiments.unchanged.code_digest", lambda: "later"),
    ],
    ids=["option", "label", "audio", "weights", "output", "another audit", "store", "code"],
)
def test_after_any_change_the_audit_runs(finished, monkeypatch, change):
    change(finished, monkeypatch)
    with pytest.raises(Audited):
        unless_unchanged(finished, audited, print)


@pytest.mark.parametrize("own", [{"attack": "my_attack:RowNorms"}, {"defense": "my_defense:Drop"}])
def test_an_audit_with_a_users_code_always_runs(options, example_plugins, own):
    options |= own | {"max_per_class": 2}
    unless_unchanged(options, lambda: [fedasr.audit(**options)], print)
    with pytest.raises(Audited):
        unless_unchanged(options, audited, print)


def test_an_audit_with_a_defense_from_a_file_always_runs(finished):
    (result,) = unless_unchanged(finished, audited, print)
    finished["defense"] = "subspace:file=/bases.safetensors"
    unless_unchanged(finished, lambda: [result], print)
    with pytest.raises(Audited):
        unless_unchanged(finished, audited, print)
