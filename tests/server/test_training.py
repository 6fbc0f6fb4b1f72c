"""`fedasr train`, from its options to its model and its page."""

import itertools
import shutil

import numpy as np
import pytest
import torch
import transformers

import clients.app
import clients.client
import fedasr
from fedasr.defenses.specs import Defenses, parse_defenses
from fedasr.errors import NotFinite, UnusableUtterance
from fedasr.models.families import open_model
from fedasr.models.provenance import trained_speakers
from fedasr.models.saving import save_model
from fedasr.models.weights import hash_weights, weights_of
from fedasr.options.base import Speech
from fedasr.options.studies import TrainConfig
from fedasr.planning.held_out import split_speakers
from fedasr.storage.store import Store
from fedasr.training.global_model import GlobalModel
from fedasr.training.loop import train
from server.engines.flower import FlowerEngine
from server.federation.runtime import runtime_for
from server.training.training import STRATEGIES, Curve, training_job
from tests import speech, tones
from tests.grid import DirectGrid

pytestmark = pytest.mark.usefixtures("no_figures")
TONES = "tests.tones:Recognizer"


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    """Four of these speakers train."""
    return speech.write_manifest(tmp_path_factory.mktemp("few"), speakers=7, utterances=2)


@pytest.fixture(scope="module")
def dozen(tmp_path_factory):
    return speech.write_manifest(tmp_path_factory.mktemp("dozen"), speakers=12)


@pytest.fixture
def training(options, few):
    quick = {"rounds": 4, "per_round": 2, "test_utterances": 1, "precision": "fp32", "lr": 1e-3}
    return options | quick | {"corpus": few, "attribute": "none", "attack": ""}


@pytest.fixture
def audited(training, dozen):
    return training | {"corpus": dozen, "attribute": "gender", "attack": "gram", "folds": 2}


@pytest.fixture(scope="module")
def tone_corpus(tmp_path_factory):
    return tones.write_corpus(tmp_path_factory.mktemp("tones"), speakers=10, utterances=2)


@pytest.fixture
def toned(training, tone_corpus):
    """The options of a training with a model that takes no time to load."""
    return training | {"corpus": tone_corpus, "model": TONES}


def saved(folder):
    return weights_of(transformers.AutoModelForCTC.from_pretrained(folder / "model"))


def with_rows(training, path, change):
    """The options for a copy of the corpus, with `change(row)` laid over each row."""
    rows = speech.read_rows(training["corpus"])
    rows = [row | {"path": training["corpus"].parent / row["path"]} for row in rows]
    return training | {"corpus": speech.write_table(path, [row | change(row) for row in rows])}


def fail_updates(monkeypatch, fails, error=None):
    """The devices' updates are numbered from 1, and those for which `fails(number)` holds fail."""
    numbers = itertools.count(1)

    def train_or_fail(*args):
        if fails(next(numbers)):
            raise error or UnusableUtterance("it is off")
        return train(*args)

    monkeypatch.setattr(clients.client, "train", train_or_fail)


def stop_at(monkeypatch, number):
    """Ctrl-C comes once, as that round ends. Returns the rounds that have ended."""
    rounds, sees = [], Curve.sees

    def see_or_stop(curve, ended, *rest):
        rounds.append(ended)
        if len(rounds) == number:
            raise KeyboardInterrupt
        sees(curve, ended, *rest)

    monkeypatch.setattr(Curve, "sees", see_or_stop)
    return rounds


def test_a_training_gives_a_curve_and_a_model_that_audits_take(training, audited, options, run):
    done = run("train", **audited, audit_every=3)
    assert done.code == 0, done.text
    result, model = fedasr.Result.load(training["out"]), training["out"] / "model"
    assert [each.round for each in result.rounds] == [0, 3, 4]
    assert (result.rounds[0].wer, result.rounds[-1].wer) == (result.wer_untrained, result.wer)
    assert min(each.leakage["gender"] for each in result.rounds) > 0.8
    assert list(result.leaks) == ["gender"]
    start = GlobalModel.build(open_model(training["model"]), Defenses(), 0)
    assert start.moved_to(saved(training["out"])).hash == result.model_hash != start.hash
    other = options | {"out": training["out"] / "audit", "max_per_class": 2, "attack": "gram"}
    assert fedasr.audit(**other | {"model": model}, stale_model=options["model"]).stale_attacks
    assert not list(Store().root.glob("scratch-*"))


@pytest.mark.parametrize(("server", "bound"), [("honest", 0.5533), ("fake-devices", 0.9986)])
def test_the_bound_is_the_one_against_the_audits_server(audited, server, bound):
    audited |= {"max_per_class": 4, "rounds": 0}
    spec = "distributed-dp:epsilon=1,cohort=500"
    result = fedasr.train(**audited, defense=spec, server=server)
    assert result.bound == pytest.approx(bound, abs=1e-4)
    assert ("rely on the proof" in result.headline) == (server == "honest")


@pytest.mark.parametrize("strategy", ["fedadam", "fedprox"])
def test_a_stopped_training_resumes_to_the_same_weights(training, tmp_path, monkeypatch, strategy):
    """FedProx steps as FedAvg does, and FedAdam has moments to keep."""
    training |= {"strategy": strategy, "steps": 2, "defense": "local-dp:epsilon=1e6,norm=0.1"}
    training |= {"rounds": 3, "per_round": 1, "audit_every": 3}
    whole, rounds = fedasr.train(**training), stop_at(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        fedasr.train(**training | {"out": tmp_path / "again"})
    assert len(list((tmp_path / "again").glob("checkpoint-*"))) == 1
    resumed = fedasr.train(**training | {"out": tmp_path / "again"})
    assert rounds == [1, 2, 3, 3]
    assert hash_weights(saved(tmp_path / "again")) == hash_weights(saved(training["out"]))
    assert (resumed.rounds, resumed.membership) == (whole.rounds, whole.membership)
    assert not list((tmp_path / "again").glob("checkpoint-*"))


def test_a_stopped_training_with_your_own_code_starts_again(toned, tmp_path, monkeypatch):
    class Scale(fedasr.Defense):
        def alter_update(self, update, rng):
            return {name: factor * tensor for name, tensor in update.items()}

    factor, rounds = -100, stop_at(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        fedasr.train(**toned, defense=Scale())
    factor = 1
    again = fedasr.train(**toned, defense=Scale())
    assert rounds == [1, 2, 3, 1, 2, 3, 4]
    fresh = fedasr.train(**toned | {"out": tmp_path / "fresh"}, defense=Scale())
    assert again.model_hash == fresh.model_hash


def test_only_updates_that_entered_the_model_make_members(training, tmp_path, monkeypatch):
    """Round 2 lacks a share of the noise, and in the others nobody replies."""
    training |= {"defense": "distributed-dp:epsilon=1e6,norm=0.1,updates=9", "audit_every": 9}
    short = fedasr.train(**training | {"rounds": 1, "out": tmp_path / "short"})
    fail_updates(monkeypatch, lambda number: number > 3)
    stop_at(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        fedasr.train(**training)
    long = fedasr.train(**training)
    assert (long.model_hash, long.membership) == (short.model_hash, short.membership)
    assert long.membership.speaker.members == 2
    named = [trained_speakers(str(out / "model")) for out in (training["out"], tmp_path / "short")]
    assert (len(named[0]), named[0]) == (2, named[1])
    assert "5 updates failed: it is off." in long.warnings
    assert any(line.startswith("1 round left the model as it was") for line in long.warnings)


@pytest.mark.parametrize(
    ("change", "sign"),
    [
        ({"server_rate": 1e30, "rounds": 1}, "round 1: the loss is not finite"),
        ({"server_rate": 1e30, "rounds": 3}, "round 2: the loss is not finite"),
        ({"server_rate": 3e38, "lr": 10}, "round 1: the weights are not finite"),
        ({"lr": 1e30, "steps": 2}, "round 1: the loss is not finite"),
    ],
)
def test_a_training_that_diverges_says_so_and_saves_no_model(training, run, change, sign):
    ended = run("train", **training | change)
    assert (ended.code, f"Training diverged by {sign}" in ended.text) == (1, True), ended.text
    assert not list(training["out"].glob("[!.]*"))


def test_a_few_updates_that_overflow_are_only_failures(toned, monkeypatch):
    fail_updates(monkeypatch, lambda number: number == 4, NotFinite("the loss"))
    warnings = fedasr.train(**toned | {"per_round": 3}).warnings
    assert "1 update failed: the loss is not finite." in warnings


def test_a_leak_is_not_lost_where_the_training_then_diverges(audited):
    with pytest.raises(fedasr.AuditError, match=r"diverged.* round 0 gave away gender"):
        fedasr.train(**audited, server_rate=1e30)


def test_the_audits_warnings_and_an_earlier_leak_reach_the_page(audited, tmp_path, monkeypatch):
    def narrowband(row):
        if row["gender"] == "female":
            return {}
        return {"path": speech.write_voice(tmp_path / row["path"].name, 120, rate=8000)}

    training = with_rows(audited, tmp_path / "m.csv", narrowband) | {"rounds": 1}
    # The first audit has 12 updates, and the training 2.
    fail_updates(monkeypatch, lambda number: number > 14)
    result = fedasr.train(**training)
    assert [each.verdicts for each in result.rounds] == [{"gender": "leaks"}, {}]
    assert list(result.leaks) == ["gender"]
    assert "gender" in result.headline
    page = (training["out"] / "report.html").read_text()
    for words in ("follows the class", "Every client failed"):
        assert words in page
        assert any(words in line for line in result.warnings)


def test_the_audits_are_large_enough_for_the_sums(tmp_path):
    corpus = tones.write_corpus(tmp_path, speakers=48, utterances=1)
    options = {"corpus": corpus, "model": TONES, "attribute": "gender", "attack": "linear"}
    options |= {"rounds": 0, "per_round": 4, "engine": "local", "out": tmp_path / "out"}
    result = fedasr.train(**options, defense="distributed-dp:epsilon=1")
    assert list(result.rounds[0].verdicts) == ["gender"]


def test_a_large_round_takes_more_speakers_than_the_cap(manifest, models, monkeypatch):
    monkeypatch.setattr("fedasr.planning.held_out._MOST_SPEAKERS", 8)
    given = Speech(str(manifest)), open_model(models["wav2vec2"]), 2
    sizes = [len(split_speakers(*given, per_round=n).training) for n in (1, 7, 100)]
    assert sizes == [5, 9, 13]


def test_both_engines_train_the_same_model(training, tmp_path):
    training |= {"rounds": 2}
    config = TrainConfig(**training | {"out": tmp_path / "flower"}, defense="biases", batch_size=2)
    engine = FlowerEngine(config.clients, DirectGrid(clients.app.app, 2, config.to_run_config()))
    with runtime_for(config, engine) as runtime:
        (result,) = training_job(config, runtime).run()
    assert result.model_hash == fedasr.train(**training, defense="biases", batch_size=2).model_hash


def test_another_training_keeps_the_earlier_model_and_the_same_one_is_not_run_again(
    training, monkeypatch
):
    fedasr.train(**training)
    first = hash_weights(saved(training["out"]))
    second = fedasr.train(**training | {"rounds": 1})
    assert hash_weights(saved(training["out"] / "earlier" / "1")) == first
    fail_updates(monkeypatch, lambda number: True)
    assert fedasr.train(**training | {"rounds": 1}) == second


def test_a_finished_training_promises_only_what_is_there(training, run, tmp_path, monkeypatch):
    training |= {"rounds": 1}
    fedasr.train(**training)
    moved = shutil.move(training["out"], tmp_path / "moved")
    (moved / "report.html").unlink()
    with monkeypatch.context() as patch:
        fail_updates(patch, lambda number: True)
        replayed = run("train", **training | {"out": moved})
    assert (replayed.code, str(training["out"]) in replayed.text) == (0, False)
    assert ((moved / "report.html").exists(), (moved / "earlier").exists()) == (True, False)
    weights = (moved / "model/model.safetensors").read_bytes()
    (moved / "model/model.safetensors").write_bytes(weights[:100])
    fedasr.train(**training | {"out": moved})
    assert (moved / "model/model.safetensors").read_bytes() == weights


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"per_round": 5}, "4 at most"),
        ({"strategy": "fedyogi"}, "Choose from: fedavg"),
        ({"proximal_mu": 1}, "no use for --proximal-mu"),
        ({"defense": "secure-agg:cohort=3"}, "--per-round 3 or more"),
        ({"defense": "local-dp:epsilon=1,updates=1", "rounds": 3}, "up to 2 updates"),
        ({"steps": 3, "epochs": 2}, "not both"),
        ({"attack": "nonsense", "where": "nope=1"}, "no use for --attack, --where"),
        ({"server": "nonsense"}, "Unknown server"),
    ],
)
def test_a_training_that_cannot_run_as_asked_is_refused(training, change, cause):
    with pytest.raises(fedasr.InputError, match=cause):
        fedasr.train(**training | change)


def test_each_strategy_trains_a_model_of_its_own(toned):
    toned |= {"rounds": 1, "steps": 2}
    hashes = {fedasr.train(**toned, strategy=name).model_hash for name in STRATEGIES}
    assert len(hashes) == 3


def test_adapters_are_merged_into_the_saved_model(models, tmp_path):
    model = open_model(models["wav2vec2"])
    parse_defenses("lora").alter_model(network := model.load(0), 0)
    for parameter in (p for p in network.parameters() if p.requires_grad):
        torch.nn.init.normal_(parameter, std=0.3)
    samples = torch.randn(1, 8000)
    expected = network.eval()(samples).logits
    assert not torch.allclose(model.load(0).eval()(samples).logits, expected, atol=1e-3)
    save_model(tmp_path / "model", model, network, {})
    loaded = transformers.AutoModelForCTC.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(loaded(samples).logits, expected, rtol=0, atol=1e-4)


def test_a_training_is_measured_again_once_its_labels_are_mended(audited, tmp_path):
    def by_the_coin(row):
        return {"gender": "female" if row["coin"] == "heads" else "male"}

    verdicts = []
    for change in (by_the_coin, lambda row: {}):
        options = with_rows(audited, tmp_path / "m.csv", change) | {"rounds": 0}
        verdicts.append(fedasr.train(**options).rounds[0].verdicts["gender"])
    assert verdicts == ["inconclusive", "leaks"]


def test_no_model_of_a_chain_is_tested_on_those_who_trained_it(training, run, tmp_path):
    first, tuned = training["out"] / "model", tmp_path / "tuned"
    fedasr.train(**training | {"rounds": 1})
    others = speech.write_manifest(tmp_path / "others", speakers=2, prefix="other")
    assert run("finetune", corpus=others, attribute="gender", model=first, out=tuned).code == 0
    trained, corpus = trained_speakers(str(first)), Speech(str(training["corpus"]), seed=5)
    assert len(trained) == 2
    for model, compared in [(first, []), (training["model"], [str(tuned)])]:
        split = split_speakers(corpus, open_model(str(model)), None, compared)
        assert {own[0].speaker for own in split.training[-2:]} == trained
    fedasr.train(**training | {"rounds": 0, "model": tuned, "out": tmp_path / "last"})
    assert trained_speakers(str(tmp_path / "last/model")) == trained | {"other0", "other1"}


def test_membership_is_open_untrained_and_is_found_once_overfitted(training, models, tmp_path):
    rng, letters = np.random.default_rng(0), list("abcdefghijklmnop")
    corpus = speech.write_manifest(tmp_path, speakers=20, utterances=2)
    training |= {"corpus": corpus, "model": models["wav2vec2"]}
    training = with_rows(
        training, tmp_path / "m.csv", lambda row: {"text": "".join(rng.choice(letters, 4))}
    )
    untrained = fedasr.train(**training | {"rounds": 0}).membership
    assert (untrained.auc, untrained.speaker.auc, untrained.verdict) == (0.5, 0.5, "inconclusive")
    heavy = {"rounds": 8, "per_round": 11, "steps": 2, "lr": 1e-2, "server_rate": 4}
    overfitted = fedasr.train(**training | heavy, mode="eval", audit_every=8).membership
    assert (overfitted.verdict, overfitted.auc > 0.8) == ("leaks", True)
