"""What can go wrong in a user's own app must not pass for "nothing leaks"."""

import json
import random
import shutil
from functools import cache, partial
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.server import strategy as legacy
from flwr.serverapp.strategy import FedAvg

import fedasr
from attacks.live.folder import CaptureFolder
from clients.client import SimulatedClient
from fedasr.corpora.reading import read_corpus
from fedasr.defenses.specs import parse_defenses
from fedasr.models.families import open_model
from fedasr.models.weights import weights_of
from fedasr.storage.store import Features
from fedasr.training.local_training import LocalTraining
from fedasr.training.task import Task
from tests import speech
from tests.federation import drawn, plus, reply_with, sent_in
from tests.grid import DirectGrid

pytestmark = pytest.mark.usefixtures("no_figures", "quick_loading")


@pytest.fixture(scope="module")
def system(shallow_models, tmp_path_factory):
    """Whisper's W_g, and what each speaker makes of it."""
    labels = speech.write_manifest(tmp_path_factory.mktemp("crowd"), speakers=24)
    config = fedasr.AuditConfig(
        corpus=labels,
        attribute="gender",
        model=shallow_models["whisper"],
        out="-",
        precision="fp32",
    )
    utterances, start = (
        read_corpus(str(labels)).utterances,
        weights_of(open_model(config.model).load(0)),
    )
    client = SimulatedClient(config.clients, utterances)

    @cache
    def update(number):
        handles = (utterances[number].handle,)
        task = Task(handles, config.model, LocalTraining(lr=1e-3), 1, {"reply": parse_defenses("")})
        (reply,) = client.run(task, start)
        return start | {name: tensor.clone() for name, tensor in reply.weights.items()}

    return SimpleNamespace(labels=labels, model=config.model, start=start, update=update)


@pytest.fixture
def capture(system, tmp_path):
    """`send` turns a speaker's number and weights into the reply's arrays, or into no reply."""

    def capture(
        send=lambda number, weights: weights,
        sent=system.start,
        speakers=12,
        num_rounds=1,
        model=system.model,
        **options,
    ):
        def client(message, context):
            number = context.node_id - 1
            if (arrays := send(number, system.update(number))) is None:
                return Message(Error(1, "gone"), reply_to=message)
            content = {"arrays": ArrayRecord(arrays), "metrics": MetricRecord({"num-examples": 1})}
            content["about"] = ConfigRecord({"speaker": f"speaker{number}"})
            return Message(RecordDict(content), reply_to=message)

        # FedAvg shuffles its nodes.
        random.seed(0)
        fedasr.PassiveAdversary(
            FedAvg(fraction_evaluate=0),
            model=model,
            out=tmp_path / "capture",
            identify=lambda reply: reply.content["about"]["speaker"],
            **options,
        ).start(DirectGrid(client, nodes=speakers), ArrayRecord(sent), num_rounds=num_rounds)
        return CaptureFolder.latest(tmp_path / "capture").path

    return capture


@pytest.fixture
def evaluate(system, run):
    def evaluate(folder, attribute="gender", **options):
        options = ({"folds": 2} if attribute == "gender" else {}) | options
        done = run("evaluate", folder, labels=system.labels, attribute=attribute, **options)
        assert done.code == 0, done.text
        return fedasr.Result.load(folder)

    return evaluate


def scores(result):
    return {name: (attack.balanced_accuracy, attack.auc) for name, attack in result.attacks.items()}


def with_noise(number, weights):
    generator = torch.Generator().manual_seed(number)
    return {n: t + 0.01 * torch.randn(t.shape, generator=generator) for n, t in weights.items()}


@pytest.mark.parametrize(
    ("change", "doubt"),
    [
        ({"schema_version": 1}, "version 1 does not record"),
        ({"schema_version": 3}, "version 3 does not record"),
        ({"schema_version": 4}, "parts of the replies: about.speaker"),
        ({"unheard": [2]}, "not recorded: 2"),
        ({}, "count of its replies is missing"),
    ],
)
def test_a_capture_that_may_lack_something_raises_a_doubt(capture, evaluate, change, doubt):
    record = (folder := capture(speakers=4, attack="signs")) / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    if not change:
        assert evaluate(folder).doubts == []
        next(folder.glob("replies-*")).unlink()
    assert [doubt in each for each in evaluate(folder).doubts] == [True]


@pytest.mark.parametrize("fault", ["errors", "full disk", "cut short", "deleted", "version 1"])
def test_lost_replies_are_counted_and_raise_a_doubt(capture, evaluate, monkeypatch, fault):
    saves, save = count(), Features.save

    def until_full(features, path):
        if next(saves) >= 9:
            raise OSError(28, "No space left on device")
        save(features, path)

    if fault == "full disk":
        monkeypatch.setattr(Features, "save", until_full)
    folder = capture(
        lambda number, weights: None if fault == "errors" and number >= 9 else weights,
        attack="signs",
    )
    for path in sorted(folder.glob("round-1/[1-3]/signs*")):
        if fault == "cut short":
            path.write_bytes(path.read_bytes()[:-5])
        elif fault in ("deleted", "version 1"):
            shutil.rmtree(path.parent)
    if fault == "version 1":
        record = folder / "run.json"
        record.write_text(json.dumps(json.loads(record.read_text()) | {"schema_version": 1}))
        next(folder.glob("replies-*")).unlink()
    result = evaluate(folder)
    assert (result.doubts[0], result.run.failed) == ("25% of the clients failed", 3)
    assert sum(result.incidents["not used"].values()) == len(result.skipped) == 3


def test_differences_are_noticed_and_then_read_correctly(capture, evaluate, system, run):
    capture = partial(capture, speakers=4, attack="gram,signs")

    def differences(number, weights):
        return {name: tensor - system.start[name] for name, tensor in weights.items()}

    for folder, advice in [
        (capture(differences), "differences"),
        (capture(sends="differences"), "weights"),
    ]:
        refused = run("evaluate", folder, labels=system.labels, attribute="gender")
        assert (refused.code, f'sends="{advice}"' in refused.text) == (2, True)
    assert scores(evaluate(capture(differences, sends="differences"))) == scores(
        evaluate(capture())
    )


def test_the_encoder_scores_the_same_as_a_list_as_by_name(capture, evaluate, models):
    """With two layers, as only the second is deep."""
    capture = partial(capture, speakers=8, model=models["whisper"], attack="auto,gram,deep-signs")
    weights = weights_of(open_model(models["whisper"]).load(0))
    encoder = {name: tensor for name, tensor in weights.items() if "encoder.layers" in name}

    def listed(weights):
        return [tensor.numpy() for tensor in weights.values()]

    named = evaluate(capture(lambda number, _: with_noise(number, encoder), encoder))
    as_list = capture(lambda number, _: listed(with_noise(number, encoder)), listed(encoder))
    assert scores(evaluate(as_list)) == scores(named)
    assert not any("empty" in cause for cause in named.attacks["deep-signs"].causes)


def test_a_compiled_submodule_scores_the_same_and_unread_tensors_are_counted(capture, evaluate):
    def compiled(number, weights):
        return {n.replace(".encoder.", ".encoder._orig_mod."): t for n, t in weights.items()}

    capture = partial(capture, speakers=4, attack="gram,signs")
    plain, wrapped = evaluate(capture()), evaluate(capture(compiled))
    assert (wrapped.attacks, wrapped.incidents) == (plain.attacks, {})
    renamed = evaluate(capture(lambda _, w: {n.replace("fc1", "up"): t for n, t in w.items()}))
    assert renamed.incidents == {"with tensors that were not read": {"female": 2, "male": 2}}
    assert (plain.doubts, "layers.0.up.weight" in renamed.doubts[0]) == ([], True)


def test_linear_is_kept_when_named_or_noise_calls_for_it(capture, evaluate):
    by_gender = capture(lambda number, weights: with_noise(number % 2, weights), attack="linear")
    assert evaluate(by_gender).verdict == "leaks"
    capture = partial(capture, speakers=4)
    assert not list(capture(speakers=2).rglob("linear*"))
    assert "linear" in evaluate(capture(with_noise)).attacks
    assert "linear was not run" in evaluate(capture(with_noise, attack="auto")).doubts[0]
    assert evaluate(capture(with_noise, attack="linear")).doubts == []


def test_under_secagg_a_round_is_one_cohort(system, evaluate, tmp_path):
    adversary = fedasr.PassiveAdversary(
        legacy.FedAvg(), model=system.model, attack="signs", out=tmp_path / "c"
    )
    manager = SimpleNamespace(num_available=lambda: 4, sample=lambda **_: [])
    for number, members in enumerate(np.random.default_rng(0).permutation(24).reshape(6, 4), 1):
        adversary.configure_fit(
            number, ndarrays_to_parameters(list(system.start.values())), manager
        )
        mean = [np.mean([system.update(m)[n].numpy() for m in members], 0) for n in system.start]
        result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters(mean), 1, {})
        results = [(SimpleNamespace(cid=f"speaker{member}"), result) for member in members]
        adversary.aggregate_fit(number, results, [])
    stored = CaptureFolder.latest(tmp_path / "c")
    assert [len(entry.senders) for entry in stored.entries()] == [4] * 6
    result = evaluate(stored.path)
    assert (result.n_speakers, result.skipped) == (24, [])
    assert "secure aggregation" in result.doubts[0]


def test_filters_and_caps_choose_among_the_captured_speakers(capture, evaluate):
    folder = capture(attack="gram,signs")
    assert evaluate(folder, where="coin=heads").n_speakers == 6
    capped = evaluate(folder, max_per_class=4, attack="Gram")
    assert (capped.n_speakers, list(capped.attacks), capped.skipped) == (8, ["gram"], [])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"attack": "gram,sings"}, "Unknown attack 'sings'"),
        ({"attack": "linear"}, "no features for the attack 'linear'"),
        ({"where": "town=oslo"}, "no such column"),
        ({"lr": 0.1, "defense": "clip"}, "leave out --lr, --defense"),
        ({"model": "a/b"}, "leave out --model"),
        ({"trainer": "a:b"}, "leave out --trainer"),
        ({"shadow_corpus": "demo", "folds": 3}, "leave --folds out"),
        ({"shadow_corpus": "demo", "trainer": "a:b", "steps": 3}, "leave out --steps"),
    ],
)
def test_an_option_that_evaluate_cannot_apply_is_refused(capture, system, run, options, cause):
    refused = run(
        "evaluate",
        capture(speakers=2, attack="gram"),
        labels=system.labels,
        attribute="gender",
        **options,
    )
    assert (refused.code, cause in refused.text) == (2, True), refused.text


def test_infer_gives_the_same_scores_for_each_form_of_a_reply(system, manifest, run, tmp_path):
    attack, start, weights = tmp_path / "attack.safetensors", system.start, system.update(1)
    fitting = {"corpus": manifest, "attribute": "gender", "model": system.model, "lr": 1e-3}
    fitting["max_per_class"] = 4
    assert run("fit", attack="auto,linear", out=attack, **fitting).code == 0

    def infer(arrays, **options):
        safetensors.torch.save_file(arrays, reply := tmp_path / "reply.safetensors")
        options |= {"attack_file": attack, "global": system.model, "out": tmp_path / "said.csv"}
        return run("infer", reply, **options).text, speech.read_rows(tmp_path / "said.csv")

    said, differences = infer(weights)[1], {n: t - start[n] for n, t in weights.items()}
    assert [row["predicted"] for row in said] == ["male", "male"]
    assert "--sends differences" in infer(differences)[0]
    assert infer(differences, sends="Differences")[1] == said
    assert (
        infer({n.replace("model.", "model._orig_mod."): t for n, t in weights.items()})[1] == said
    )
    assert "1 tensor that W_g lacks" in infer(weights | {"extra": torch.ones(2)})[0]
    assert "no features for the attack 'gram'" in infer(weights, attack="gram")[0]


def test_a_capture_holds_text_only_when_asked_to(capture, evaluate, system, run):
    refused = run("evaluate", folder := capture(speakers=2), labels=system.labels, attribute="text")
    assert (refused.code, "holds no text" in refused.text) == (2, True)
    assert not [path for name in ("reading*", "label-set*") for path in folder.rglob(name)]
    result = evaluate(folder := capture(attack="gram,text"), "text")
    assert (result.kind, result.verdict, result.n_speakers) == ("text", "leaks", 12)
    assert list(evaluate(folder).attacks) == ["gram"]


def test_a_text_that_the_model_cannot_spell_is_refused(capture, system, tmp_path):
    rows = [row | {"text": "a" * 99} for row in speech.read_rows(system.labels)]
    labels = speech.write_table(tmp_path / "long.csv", rows)
    with pytest.raises(fedasr.InputError, match="A text of the table cannot be scored"):
        fedasr.evaluate(capture(speakers=2, attack="text"), labels=labels, attribute="text")


def test_a_captures_rounds_are_linked_without_any_labels(system, capture, run, tmp_path):
    assert "replied in two rounds" in run("evaluate", capture(speakers=2), attribute="speaker").text
    folder = capture(num_rounds=2, attack="signs,deep-signs,cross")
    assert run("evaluate", folder, "--fail-on-leak", attribute="speaker").code == 3
    result = fedasr.Result.load(folder)
    assert (result.kind, list(result.attacks), result.n_speakers) == (
        "speaker",
        ["voice", "cross"],
        12,
    )


def test_a_capture_of_several_rounds_gives_the_leakage_of_each(system, capture, evaluate):
    def stops_learning(number, weights):
        return with_noise(call, system.start) if (call := next(calls)) >= 12 else weights

    calls = count()
    result = evaluate(capture(stops_learning, num_rounds=2, attack="gram"), folds=6)
    first, second = (each.leakage["gender"] for each in result.rounds)
    assert [each.round for each in result.rounds] == [1, 2]
    assert first > 0.9 > 0.75 > second


def test_what_was_sent_is_no_leak_with_shadows_from_another_corpus(system, manifest, tmp_path):
    """No update holds any voice, and each class's shadows look like what the class was sent."""

    def step_from(weights):
        return {name: 0.01 * (99 * tensor).sin() for name, tensor in weights.items()}

    class ByClass(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            for node in grid.get_node_ids():
                yield Message(RecordDict({"arrays": ArrayRecord(drawn(node % 2))}), node, "train")

    def client(message, context):
        sent = sent_in(message)
        return reply_with(message, plus(sent, step_from(sent), drawn(context.node_id + 9, 0.002)))

    def trainer(weights, spoken):
        pitch = abs(np.fft.rfft(spoken[0][0], 16_000)).argmax()
        return plus(weights, step_from(drawn(int(pitch < 500))))

    adversary = fedasr.PassiveAdversary(ByClass(fraction_evaluate=0), out=tmp_path / "c")
    adversary.start(DirectGrid(client, nodes=16), ArrayRecord(drawn(0)), num_rounds=1)
    rows = [{"speaker": node, "gender": ("female", "male")[node % 2]} for node in range(1, 17)]
    labels = speech.write_table(tmp_path / "labels.csv", rows)
    shadows = {"shadow_corpus": manifest, "trainer": trainer, "max_per_class": 4}
    result = fedasr.evaluate(tmp_path / "c", labels=labels, attribute="gender", **shadows)
    assert (result.verdict, result.best.balanced_accuracy) == ("inconclusive", 1)
    assert [reason.code for reason in result.reasons] == ["other-corpus", "sent-by-class"]
