"""`fedasr train`, its strategies, and the test of membership."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

import clients.app
import fedasr
from fedasr.defenses.channel import Channel
from fedasr.defenses.specs import parse_channel
from fedasr.hardware.machine import Hardware
from fedasr.models.export import save_model
from fedasr.models.families import open_model
from fedasr.models.provenance import trained_speakers
from fedasr.models.weights import RunningMean, hash_weights, weights_of
from fedasr.options.studies import TrainConfig
from fedasr.planning.held_out import Turns, split_for_utility
from fedasr.statistics.membership import judge_membership
from fedasr.storage.store import Store
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining
from fedasr.training.loop import train
from server.engines.flower import FlowerEngine
from server.federation.checkpoint import Checkpoint
from server.federation.runtime import runtime_for
from server.strategies import fedadam
from server.strategies.catalog import STRATEGIES
from server.training.membership import Dealt, find_members
from server.training.training import training_job
from tests import speech
from tests.grid import DirectGrid

pytestmark = pytest.mark.usefixtures("no_figures")
CPU = Hardware("cpu", "fp32")


@pytest.fixture(scope="module")
def talkative(tmp_path_factory):
    return speech.write_manifest(tmp_path_factory.mktemp("talkative"), speakers=16, utterances=4)


@pytest.fixture
def training(options, talkative):
    quick = {"rounds": 4, "per_round": 2, "test_utterances": 4, "precision": "fp32", "lr": 1e-3}
    return options | quick | {"corpus": talkative, "attribute": "none", "attack": ""}


def saved(folder):
    return weights_of(transformers.AutoModelForCTC.from_pretrained(folder / "model"))


def test_a_training_gives_a_curve_and_a_model_that_audits_take(training, options, run):
    done = run("train", **training | {"attribute": "gender", "attack": "gram", "audit_every": 3})
    assert done.code == 0, done.text
    result, model = fedasr.Result.load(training["out"]), training["out"] / "model"
    assert [each.round for each in result.rounds] == [0, 3, 4]
    assert (result.rounds[0].wer, result.rounds[-1].wer) == (result.wer_untrained, result.wer)
    assert min(each.leakage["gender"] for each in result.rounds) > 0.8
    found, advice = result.page().lead.split(". ")
    assert ("; the updates give away gender;" in found, advice[:12]) == (True, "To stop that")
    start = GlobalModel.build(open_model(training["model"]), Channel(), 0)
    assert start.moved_to(saved(training["out"])).hash == result.model_hash != start.hash
    other = options | {"out": training["out"] / "audit", "max_per_class": 3}
    assert fedasr.audit(**other | {"model": model}, stale_model=options["model"]).stale_attacks
    assert not list(Store().root.glob("scratch-*"))


@pytest.mark.parametrize(("server", "bound"), [("honest", 0.5533), ("fake-devices", 0.9986)])
def test_the_bound_is_the_one_against_the_audits_server(training, server, bound):
    training |= {"attribute": "gender", "attack": "gram", "max_per_class": 6, "folds": 2}
    spec = "distributed-dp:epsilon=1,cohort=500"
    result = fedasr.train(**training | {"rounds": 1}, defense=spec, server=server)
    assert result.bound == pytest.approx(bound, abs=1e-4)
    assert ("rely on the proof" in result.headline) == (server == "honest")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_stopped_training_resumes_to_the_same_weights(training, tmp_path, monkeypatch, strategy):
    training |= {"strategy": strategy, "steps": 2, "defense": "local-dp:epsilon=1e6,norm=0.1"}
    whole, rounds, save = fedasr.train(**training), [], Checkpoint.save

    def save_until_stopped(self, progressed, *tensors):
        rounds.append(progressed.round)
        if len(rounds) == 3:
            raise KeyboardInterrupt
        save(self, progressed, *tensors)
        assert len(list(self.path.parent.glob("checkpoint-*"))) == 1

    monkeypatch.setattr(Checkpoint, "save", save_until_stopped)
    with pytest.raises(KeyboardInterrupt):
        fedasr.train(**training | {"out": tmp_path / "again"})
    resumed = fedasr.train(**training | {"out": tmp_path / "again"})
    assert rounds == [1, 2, 3, 3, 4]
    assert hash_weights(saved(tmp_path / "again")) == hash_weights(saved(training["out"]))
    assert (resumed.rounds, resumed.membership) == (whole.rounds, whole.membership)
    assert not list((tmp_path / "again").glob("checkpoint-*"))


def test_both_engines_train_the_same_model(training, tmp_path):
    config = TrainConfig(**training | {"out": tmp_path / "flower"}, defense="biases", batch_size=2)
    engine = FlowerEngine(config, DirectGrid(clients.app.app, 2, config.to_run_config()))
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
    monkeypatch.setattr("clients.client.train", lambda *_: 1 / 0)
    assert fedasr.train(**training | {"rounds": 1}) == second


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"per_round": 10}, "9 at most"),
        ({"strategy": "fedyogi"}, "Choose from: fedavg"),
        ({"proximal_mu": 1}, "no use for --proximal-mu"),
        ({"defense": "secure-agg:cohort=3"}, "--per-round 3 or more"),
        ({"defense": "local-dp:epsilon=1,updates=1", "rounds": 9}, "up to 2 updates"),
        ({"steps": 3, "epochs": 2}, "not both"),
    ],
)
def test_a_training_that_cannot_run_as_asked_is_refused(training, change, cause):
    with pytest.raises(fedasr.InputError, match=cause):
        fedasr.train(**training | change)


def test_speakers_whom_a_model_was_trained_on_never_test_it(training, tmp_path):
    fedasr.train(**training | {"rounds": 5})
    further = training | {
        "model": training["out"] / "model",
        "out": tmp_path / "further",
        "seed": 1,
    }
    first, second = (split_for_utility(TrainConfig(**each), None) for each in (training, further))
    assert {u.speaker for u in second.test}.isdisjoint(own[0].speaker for own in first.training)


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_strategy_steps_as_flowers_does(name):
    theirs = {
        "fedavg": flower.FedAvg(),
        "fedprox": flower.FedProx(proximal_mu=0.01),
        "fedadam": flower.FedAdam(eta=1e-4, tau=fedadam.TAU),
    }[name]
    ours, grid, generator = (
        STRATEGIES[name](),
        DirectGrid(None, 3),
        torch.Generator().manual_seed(0),
    )
    weights = {"w": torch.randn(50, generator=generator, dtype=torch.float64)}
    arrays = ArrayRecord(weights)
    for number in (1, 2, 3):
        mean, replies = RunningMean(weights), []
        for examples, message in enumerate(
            theirs.configure_train(number, arrays, ConfigRecord(), grid), 1
        ):
            trained = {"w": weights["w"] + 1e-3 * torch.randn(50, generator=generator)}
            mean.add(trained, examples)
            content = {"a": ArrayRecord(trained), "m": MetricRecord({"num-examples": examples})}
            replies.append(Message(RecordDict(content), reply_to=message))
        arrays = theirs.aggregate_train(number, replies)[0]
        weights = {"w": weights["w"] + ours.step(mean.change(), number)["w"]}
        np.testing.assert_allclose(weights["w"], arrays["w"].numpy(), rtol=0, atol=1e-9)
    assert ours.instruct(LocalTraining()).proximal == message.content["config"].get(
        "proximal-mu", 0
    )


def test_batches_and_the_proximal_term_follow_their_formulas(models):
    model, rng = open_model(models["wav2vec2"]), np.random.default_rng(0)
    examples = [
        model.example(rng.normal(size=8000).astype("f") / 9, t) for t in ("a", "be", "sea", "d")
    ]
    ours, plain = model.load(0), model.load(0).eval()
    train(model, ours, examples, LocalTraining("sgd", 0.01, 2, "eval", 2, proximal=5), CPU, 0)
    start, optimizer = (
        [p.detach().clone() for p in plain.parameters()],
        torch.optim.SGD(plain.parameters(), 0.01),
    )
    for batch in (examples[:2], examples[2:]):
        distance = sum(
            (p - s).square().sum() for p, s in zip(plain.parameters(), start, strict=True)
        )
        (sum(model.loss(plain, each) for each in batch) / 2 + 5 / 2 * distance).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights_of(ours), weights_of(plain), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("given", "expected"),
    [({"batch_size": 4}, (4, 1)), ({"utterances": 6, "batch_size": 4, "epochs": 2}, (6, 3))],
)
def test_the_steps_follow_from_the_batch_size_and_the_epochs(options, given, expected):
    config = fedasr.AuditConfig(**options | given)
    assert (config.utterances, config.steps) == expected


def test_adapters_are_merged_into_the_saved_model(models, tmp_path):
    model = open_model(models["wav2vec2"])
    parse_channel("lora").alter_model(network := model.load(0), 0)
    for parameter in (p for p in network.parameters() if p.requires_grad):
        torch.nn.init.normal_(parameter, std=0.3)
    samples = torch.randn(1, 8000)
    expected = network.eval()(samples).logits
    assert not torch.allclose(model.load(0).eval()(samples).logits, expected, atol=1e-3)
    save_model(tmp_path / "model", model, network, {})
    loaded = transformers.AutoModelForCTC.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(loaded(samples).logits, expected, rtol=0, atol=1e-4)


def test_a_training_is_measured_again_once_its_labels_are_mended(training, tmp_path):
    rows = speech.read_rows(training["corpus"])
    rows = [row | {"path": training["corpus"].parent / row["path"]} for row in rows]
    training |= {"corpus": tmp_path / "m.csv", "attribute": "gender", "attack": "gram", "rounds": 0}
    verdicts = []
    for column in ("coin", "gender"):
        female = {"heads", "female"}
        sexes = [{"gender": "female" if row[column] in female else "male"} for row in rows]
        speech.write_table(training["corpus"], [r | s for r, s in zip(rows, sexes, strict=True)])
        verdicts.append(fedasr.train(**training).rounds[0].verdicts["gender"])
    assert verdicts == ["inconclusive", "leaks"]


def test_no_model_of_a_chain_is_tested_on_those_who_trained_it(training, run, tmp_path):
    first, tuned = training["out"] / "model", tmp_path / "tuned"
    fedasr.train(**training | {"rounds": 2})
    config = TrainConfig(**training | {"seed": 5})
    others = speech.write_manifest(tmp_path / "others", speakers=2, prefix="other")
    assert run("finetune", corpus=others, attribute="gender", model=first, out=tuned).code == 0
    tested = {own[0].speaker for own in split_for_utility(config, None, [str(tuned)]).held_out}
    assert (len(trained := trained_speakers(str(first))), tested & trained) == (4, set())
    fedasr.train(**training | {"rounds": 0, "model": tuned, "out": tmp_path / "last"})
    assert trained_speakers(str(tmp_path / "last/model")) == trained | {"other0", "other1"}


def test_the_members_are_the_speech_that_was_trained_on_last():
    def said(speaker, take):
        return SimpleNamespace(speaker=speaker, take=take, recording=SimpleNamespace(digest=take))

    def losses(speech_):
        scored.extend(speech_)
        return [np.ones(len(speech_))] * 2

    scored, speakers = [], [[said(f"{s:03}", take) for take in range(9)] for s in range(120)]
    dealt = Dealt([own[:7] for own in speakers[:100]], [own[7:] for own in speakers[:100]])
    find_members(dealt, Turns(dealt.trainable, 10, 1), 40, speakers[100:], losses, 0, None)
    members = {(int(u.speaker), u.take) for u in scored[:100]}
    assert members == {(speaker, take) for speaker in range(50, 100) for take in (2, 3)}


def test_membership_is_at_chance_untrained_and_is_found_once_overfitted(training, tmp_path):
    rows, rng = speech.read_rows(training["corpus"]), np.random.default_rng(0)
    for row in rows:
        row["path"] = training["corpus"].parent / row["path"]
        row["text"] = "".join(rng.choice(list("abcdefghijklmnop"), 4))
    training |= {"corpus": speech.write_table(tmp_path / "varied.csv", rows), "mode": "eval"}
    untrained = fedasr.train(**training | {"rounds": 0}).membership
    assert (untrained.auc, untrained.speaker.auc, untrained.p_value) == (0.5, 0.5, 1)
    heavy = {"rounds": 30, "per_round": 3, "utterances": 3, "epochs": 2, "lr": 5e-3}
    overfitted = fedasr.train(**training | heavy).membership
    assert (overfitted.verdict, overfitted.auc > 0.8) == ("leaks", True)


@pytest.mark.parametrize("members", [np.tile([True, False], 60), np.arange(120) < 60])
def test_scores_that_follow_only_the_speaker_rarely_look_like_membership(members):
    speakers, alarms = np.arange(120) // 6, 0
    for seed in range(200):
        rng = np.random.default_rng(seed)
        scores = 3 * rng.normal(size=20)[speakers] + rng.normal(size=120)
        alarms += judge_membership(scores, members, speakers, seed, None).verdict == "leaks"
    # Each of the two tests has half of the 5%.
    assert alarms <= 10
