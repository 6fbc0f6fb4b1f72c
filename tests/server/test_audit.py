import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fedasr
from attacks.catalog import choose_attacks
from attacks.featurizer import extract_features
from clients.client import SimulatedClient
from fedasr.defenses.specs import Defenses
from fedasr.storage.store import Store
from fedasr.training.task import Task
from server.audit.preparation import prepare
from tests import speech

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def few(options):
    return options | {"max_per_class": 2}


@pytest.fixture(scope="module")
def twice(tmp_path_factory):
    return speech.write_manifest(tmp_path_factory.mktemp("twice"), 16, utterances=2)


def outcome(result):
    return result.model_dump(include={"verdict", "attacks", "baselines", "model_hash"})


@pytest.mark.parametrize("model", ["wav2vec2", "hubert", "whisper"])
def test_a_leak_is_found_and_written_down(options, models, shallow_models, model, shared_store):
    options |= {"model": (models | shallow_models)[model], "attack": "", "max_per_class": 6}
    result = fedasr.audit(**options)
    stored = json.loads((options["out"] / "result.json").read_text())
    assert (stored["schema_version"], stored["verdict"], stored["n_targets"]) == (1, "leaks", 12)
    assert {"config", "skipped", "chance", "versions", "device", "model_hash"} <= set(stored)
    assert {"accuracy", "balanced_accuracy", "auc", "ci95", "p_value", "verdict"} <= set(
        stored["attacks"]["gram"]
    )
    assert result.attacks["auto"].balanced_accuracy > 0.8
    assert len(speech.read_rows(options["out"] / "predictions.csv")) == 12 * len(result.attacks)


def test_an_attribute_that_is_not_in_the_voice_does_not_leak(options, shared_store):
    assert fedasr.audit(**options | {"attribute": "coin", "attack": ""}).verdict == "inconclusive"


def test_zero_updates_are_counted_and_clear_nothing(few):
    result = fedasr.audit(**few, steps=0)
    assert (result.verdict, result.reasons[0].code) == ("inconclusive", "unmoved")
    assert result.attacks["gram"].reasons[0].code == "constant"
    assert result.incidents["update zero, or mostly lost to rounding"] == {"female": 2, "male": 2}


def test_labels_decide_nothing_about_an_update(options):
    options["where"] = "speaker=" + "|".join(f"speaker{number}" for number in range(4))
    first = fedasr.audit(**options)
    second = fedasr.audit(**options | {"attribute": "coin", "split": "loso"})
    assert (first.run.trained, second.run.trained, second.run.stored) == (4, 0, 4)


def test_a_change_to_the_training_is_not_answered_from_the_store(few):
    changes = {"lr": 1e-4, "seed": 1, "mode": "eval", "optimizer": "sgd", "defense": "topk"}
    fedasr.audit(**few)
    trained = {key: fedasr.audit(**few | {key: changes[key]}).run.trained for key in changes}
    assert trained == dict.fromkeys(changes, 4)


@pytest.mark.parametrize(
    ("change", "targets"),
    [
        ({"split": "holdout", "holdout": 0.5}, 16),
        ({"utterances": 2, "steps": 2}, 16),
        ({"rounds": 2, "max_per_speaker": 1}, 16),
        ({"shadow_optimizer": "sgd", "attack": "signs", "max_per_speaker": 1}, 16),
        ({"cohort": 2, "folds": 3}, 32),
    ],
)
def test_real_conditions_still_show_a_strong_leak(options, twice, shared_store, change, targets):
    result = fedasr.audit(**options | {"corpus": twice} | change)
    assert (result.verdict, result.n_targets) == ("leaks", targets)
    assert ("cohort" in change) == (result.makeup_correlation is not None)


def test_shadows_of_another_corpus_are_aligned_and_never_clear_a_model(
    options, tmp_path, shared_store
):
    shadows = speech.write_manifest(tmp_path / "other", speakers=12, prefix="other")
    shadows.write_text(shadows.read_text().replace(",female,", ",F,").replace(",male,", ",Man,"))
    result = fedasr.audit(**options | {"shadow_corpus": shadows})
    assert (result.verdict, result.classes["male"].shadow_speakers) == ("leaks", 6)
    assert "another corpus" in result.doubts[0]


def test_bad_recordings_are_reported_by_class_and_the_rest_are_used(
    options, manifest, tmp_path, shared_store
):
    folder = shutil.copytree(manifest.parent, tmp_path / "copy")
    (folder / "audio/female-speaker0-0.wav").write_text("not audio")
    (folder / "audio/male-speaker1-0.wav").unlink()
    shutil.copy(folder / "audio/male-speaker3-0.wav", folder / "audio/male-speaker5-0.wav")
    result = fedasr.audit(**options | {"corpus": folder / "manifest.csv"})
    assert (result.verdict, result.n_targets) == ("leaks", 21)
    assert result.incidents == {"skipped before training": {"female": 1, "male": 2}}
    assert {skip.reason.split()[1] for skip in result.skipped} == {"readable", "file", "same"}


def test_many_failed_clients_are_counted_and_raise_a_doubt(options, monkeypatch):
    calls, run = iter(range(99)), SimulatedClient.run
    monkeypatch.setattr(
        SimulatedClient, "run", lambda *args: run(*args) if next(calls) % 4 else 1 / 0
    )
    result = fedasr.audit(**options, max_per_class=6)
    assert (result.run.failed, result.n_targets) == (3, 9)
    assert sum(result.incidents["the client failed"].values()) == 3
    assert result.doubts == ["25% of the clients failed"]


@pytest.mark.parametrize(
    ("fault", "rounds", "stored"),
    [
        (KeyboardInterrupt(), 1, 3),
        (OSError(28, "No space left on device"), 2, 3),
        (KeyboardInterrupt(), 2, 5),
    ],
)
def test_a_stopped_run_resumes_to_the_same_result(
    options, run, monkeypatch, tmp_path, fault, rounds, stored
):
    options |= {"rounds": rounds, "max_per_class": 2}
    expected = fedasr.audit(**options)
    monkeypatch.setenv("FEDASR_CACHE", str(tmp_path / "second"))
    calls, put = iter(range(99)), Store.put

    def put_until_fault(*args):
        if next(calls) == stored:
            raise fault
        put(*args)

    monkeypatch.setattr(Store, "put", put_until_fault)
    stopped = run("audit", **options)
    assert (stopped.code, "Finished updates" in stopped.text) == (
        1 if isinstance(fault, OSError) else 130,
        True,
    )
    resumed = fedasr.audit(**options)
    assert outcome(resumed) == outcome(expected)
    assert resumed.run.stored == stored % 4


@pytest.mark.parametrize(("setting", "stored"), [({"dtype": None}, 4), ({"layerdrop": 0.3}, 0)])
def test_stale_shadows_come_from_an_earlier_audit_if_it_trained_alike(
    few, tmp_path, setting, stored
):
    earlier = shutil.copytree(few["model"], tmp_path / "earlier")
    config = earlier / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | setting))
    fedasr.audit(**few | {"model": earlier})
    assert fedasr.audit(**few, stale_model=earlier, defense="clip").run.stored == stored


def test_a_repeated_audit_fits_no_attack_again(options, monkeypatch):
    options["max_per_class"] = 4
    expected, guesses = fedasr.audit(**options), (options["out"] / "predictions.csv").read_text()
    monkeypatch.setattr("server.questions.attribute.fit_attacks", lambda *_: 1 / 0)
    assert outcome(fedasr.audit(**options)) == outcome(expected)
    assert (options["out"] / "predictions.csv").read_text() == guesses
    changes = {"attribute": "coin", "folds": 3, "permutations": 1999, "attack": "signs"}
    for key, value in changes.items():
        with pytest.raises(ZeroDivisionError):
            fedasr.audit(**options | {key: value})
    monkeypatch.setattr("fedasr.storage.digests.code_digest", lambda: "a later release")
    with pytest.raises(ZeroDivisionError):
        fedasr.audit(**options)


def test_a_store_entry_that_was_cut_short_is_made_again(few):
    expected = fedasr.audit(**few)
    first, second, *_ = sorted((Store().root / "updates").iterdir())
    for path in (first / "gram.1.safetensors", second / "receipt.json"):
        path.write_bytes(path.read_bytes()[:-5])
    shutil.rmtree(Store().root / "measurements")
    again = fedasr.audit(**few)
    assert (again.run.trained, outcome(again)) == (2, outcome(expected))


def test_two_audits_can_share_a_store(few, tmp_path, monkeypatch):
    """One writes an entry over and over while the other reads it."""
    entries, put = [], Store.put
    monkeypatch.setattr(Store, "put", lambda *args: entries.append(args) or put(*args))
    expected = fedasr.audit(**few)
    (store, key, update, _), stop = entries[0], threading.Event()

    def rewrite():
        while not stop.is_set():
            put(*entries[0])

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(rewrite)
        try:
            rows = [store.features([key], "gram.1").values for _ in range(100)]
            again = fedasr.audit(**few)
        finally:
            stop.set()
    writer.result()
    assert all(np.array_equal(row, update.features["gram.1"].values) for row in rows)
    assert (again.run.trained, outcome(again)) == (0, outcome(expected))


def test_an_earlier_result_in_the_folder_is_kept(few, shared_store):
    fedasr.audit(**few)
    fedasr.audit(**few)
    assert not (few["out"] / "earlier").exists()
    fedasr.audit(**few | {"attack": "signs"})
    assert list(fedasr.Result.load(few["out"] / "earlier" / "1").attacks) == ["gram"]


def test_the_store_and_the_results_are_private(few, tmp_path):
    fedasr.audit(**few)
    paths = [*(tmp_path / "cache").rglob("*"), *few["out"].rglob("*")]
    assert len(paths) > 20
    assert not any(path.stat().st_mode & 0o077 for path in paths)


def test_a_users_attack_is_never_answered_from_the_store(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "class A:\n def featurize(s, t): return t.delta.sum()\n def classifier(s): pass\n"
    options |= {"attack": "attacks:A", "max_per_class": 2}
    trained = []
    for text in (source, source, source + "# edited"):
        (tmp_path / "attacks.py").write_text(text)
        trained.append(fedasr.audit(**options).run.trained)
    assert trained == [4, 4, 4]


def test_a_real_checkpoint_trains_and_is_read(few):
    config = fedasr.AuditConfig(**few | {"model": "facebook/wav2vec2-base-960h"})
    audit = prepare(config)
    start, (utterance,) = audit.global_model(), audit.plan.samples[0].utterances
    task = Task((utterance.handle,), config.model, config.local_training, 1, {"": Defenses()})
    (reply,) = SimulatedClient(config.clients, [utterance]).run(task, start.weights)
    featurizers = choose_attacks(["centroid"]).featurizers
    update = extract_features(featurizers, start.layout, start.weights, reply.weights)
    assert (audit.plan.skipped, update.moved > 0.5) == ([], True)
    assert update.features["centroid.1"].values.shape == (1, 852)
