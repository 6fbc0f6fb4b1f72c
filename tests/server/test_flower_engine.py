"""The Flower engine and ClientApp on a grid in this process."""

import pickle
import tomllib
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from flwr.app import Array, Context, Error, Message, RecordDict

import clients.app
import fedasr
from clients.client import SimulatedClient
from fedasr.corpora.reading import read_corpus
from fedasr.defenses.specs import parse_defenses
from fedasr.errors import GuardRefusal, NotFinite, UnusableUtterance
from fedasr.flower.messages import ARRAYS, as_shared_record, as_weights
from fedasr.models.families import open_model
from fedasr.models.weights import hash_weights
from fedasr.plugins import ROOT
from fedasr.progress import silent
from fedasr.storage.store import Store
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining
from fedasr.training.task import Failure, Task
from server.audit.preparation import prepare
from server.engines.flower import FlowerEngine
from server.engines.local import LocalEngine
from server.federation import uploads
from server.federation.runtime import NODE_COUNT
from server.federation.uploads import Inbox
from tests import speech
from tests.grid import DirectGrid
from tests.running import audited

pytestmark = pytest.mark.usefixtures("no_figures")
UNCLOSED = Array(torch.ones(32)).data.replace(b"}", b"(", 1)


@pytest.fixture
def through_flower(options, monkeypatch, tmp_path):
    def audit(client=clients.app.app, **changes):
        monkeypatch.setenv("FEDASR_CACHE", str(tmp_path / "flower"))
        config = fedasr.AuditConfig(**options | changes | {"out": tmp_path / "by-flower"})
        audit.grid = DirectGrid(client, 2, config.to_run_config())
        return audited(prepare(config), FlowerEngine(config.clients, audit.grid), silent)

    return audit


@pytest.fixture
def outcomes(options, example_plugins):
    """From a spec to what each of two tasks gives: the hash of its reply, or its failure."""
    config, model = fedasr.AuditConfig(**options), open_model(options["model"])
    handles = [utterance.handle for utterance in read_corpus(config.corpus).utterances[:2]]

    def outcomes(spec, client=clients.app.app, local=False):
        found, defenses = {}, parse_defenses(spec, layout=model.layout)
        start = GlobalModel.build(model, defenses, config.seed)
        tasks = [Task((h,), config.model, LocalTraining(), 1, {h: defenses}) for h in handles]
        inbox = SimpleNamespace(
            tasks=[(task, start) for task in tasks],
            receive=lambda reply, sent: found.update({reply.key: hash_weights(reply.weights)}),
            fail=found.__setitem__,
        )
        grid = DirectGrid(client, 2, config.to_run_config())
        (LocalEngine(config.clients) if local else FlowerEngine(config.clients, grid)).run(inbox)
        return [found[handle] for handle in handles]

    return outcomes


@pytest.mark.parametrize(
    "spec",
    [
        "clip:norm=0.0001,per-layer=true+topk:fraction=0.1+quantize:bits=4",
        "local-dp:epsilon=8,norm=0.01",
        "distributed-dp:epsilon=8,cohort=1",
        "freeze:train=encoder.layers.0",
        "lora:rank=2",
        "perturb:snr=20",
        "my_defense:Drop:share=0.9",
    ],
)
def test_both_engines_deliver_the_same_replies(outcomes, spec):
    one, other = outcomes(spec)
    assert isinstance(one, str)
    assert [one, other] == outcomes(spec, local=True) != [one, one]


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (GuardRefusal("w moved"), "guard"),
        (NotFinite("the loss"), "not-finite"),
        (UnusableUtterance("the device's guard refused the weights"), "unusable"),
        (MemoryError(), "out-of-memory"),
        (KeyError("w"), "crash"),
    ],
)
def test_a_failure_keeps_its_code_through_both_engines(outcomes, monkeypatch, error, code):
    monkeypatch.setattr(SimulatedClient, "run", Mock(side_effect=error))
    assert outcomes("") == outcomes("", local=True) == [Failure.of(error)] * 2
    assert Failure.of(error).code == code


@pytest.mark.parametrize(
    "change", [{"rounds": 2}, {"defense": "freeze+local-dp:epsilon=8,norm=0.01"}], ids=str
)
def test_both_engines_predict_the_same(options, through_flower, tmp_path, change):
    change = {"max_per_class": 2} | change
    local, flower = fedasr.audit(**options | change), through_flower(**change)
    assert flower.run == local.run
    assert speech.read_rows(tmp_path / "by-flower/predictions.csv") == speech.read_rows(
        options["out"] / "predictions.csv"
    )


def test_no_label_text_audio_or_loss_reaches_the_adversary(through_flower, manifest, monkeypatch):
    seen, push, extract = [], DirectGrid.push_messages, uploads.extract_features

    def noting(messages):
        for message in messages:
            content = message.content
            arrays = {key: list(record) for key, record in content.array_records.items()}
            seen.append((arrays, dict(content.metric_records), dict(content.config_records)))
            yield message

    def reading(featurizers, layout, before, after, trained):
        seen.append(({"before": list(before), "after": list(after)}, layout, trained))
        return extract(featurizers, layout, before, after, trained)

    monkeypatch.setattr(DirectGrid, "push_messages", lambda self, sent: push(self, noting(sent)))
    monkeypatch.setattr(uploads, "extract_features", reading)
    result = through_flower(max_per_class=3)
    assert len(seen) == 2 + 2 * 6
    rows = speech.read_rows(manifest)
    secrets = {row[column] for row in rows for column in row} | {"male", "loss", ".wav"}
    assert not [secret for secret in secrets if secret in repr(seen)]
    tensors = set(prepare(fedasr.AuditConfig(**result.config)).model.layout.shapes)
    assert all(set(names) == tensors for arrays, *_ in seen for names in arrays.values())


def test_few_messages_are_in_flight_and_the_model_is_sent_once(through_flower):
    with_model = []

    def client(message, context):
        with_model.append(ARRAYS in message.content)
        return clients.app.app(message, context)

    assert through_flower(client, max_per_class=3).run.trained == 6
    assert (through_flower.grid.most_in_flight, sum(with_model)) == (2, 1)


def test_a_client_that_lost_the_model_gets_it_again(through_flower):
    def forgetful(message, context):
        clients.app._workers.clear()
        return clients.app.app(message, context)

    assert through_flower(forgetful, max_per_class=2).run.trained == 4


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda arrays: arrays.pop("lm_head.bias"), "lacks lm_head.bias"),
        (lambda arrays: arrays.update(extra=Array(torch.ones(1))), "unknown tensor extra"),
        (lambda arrays: arrays.update({"lm_head.bias": Array(torch.ones(3))}), "has shape (3,)"),
        (lambda arrays: arrays.update({"lm_head.bias": Array(torch.ones(32) / 0)}), "not finite"),
        (lambda arrays: setattr(arrays["lm_head.bias"], "data", b"text"), "other than weights"),
        (lambda arrays: setattr(arrays["lm_head.bias"], "data", UNCLOSED), "other than weights"),
    ],
)
def test_a_malformed_reply_fails_only_its_own_task(outcomes, damage, reason):
    replies = []

    def client(message, context):
        replies.append(clients.app.app(message, context))
        # The two nodes have answered a query each.
        if len(replies) == 3:
            damage(*replies[-1].content.array_records.values())
        return replies[-1]

    failed, delivered = outcomes("", client)
    assert (reason in failed.text, isinstance(delivered, str)) == (True, True)


def test_an_audit_reports_a_malformed_reply_and_uses_the_rest(through_flower):
    replies = []

    def client(message, context):
        replies.append(clients.app.app(message, context))
        if len(replies) == 5:
            next(iter(replies[-1].content.array_records.values())).pop("lm_head.bias")
        return replies[-1]

    result = through_flower(client, max_per_class=4)
    assert result.n_targets == 7
    assert "lacks lm_head.bias" in result.skipped[0].reason


def test_a_run_in_which_every_client_fails_has_no_result(through_flower, tmp_path):
    def client(message, context):
        if message.metadata.message_type == "train":
            return Message(Error(1, "no power"), reply_to=message)
        return clients.app.app(message, context)

    with pytest.raises(fedasr.AuditError, match=r"Every client failed.*no power"):
        through_flower(client, max_per_class=2)
    assert not (tmp_path / "by-flower").exists()


def test_a_shared_record_travels_out_of_band_unchanged():
    weights, buffers = {"w": torch.arange(10_000.0)}, []
    stream = pickle.dumps(as_shared_record(weights), 5, buffer_callback=buffers.append)
    assert len(stream) < 2000
    assert torch.equal(as_weights(pickle.loads(stream, buffers=buffers))["w"], weights["w"])


def test_the_next_task_is_under_way_before_a_reply_is_read(through_flower, monkeypatch):
    waiting, receive = [], Inbox.receive

    def noting(*args):
        waiting.append(len(through_flower.grid._pushed))
        receive(*args)

    monkeypatch.setattr(Inbox, "receive", noting)
    through_flower(max_per_class=2)
    assert waiting == [2, 2, 1, 0]


def test_every_node_that_the_launcher_started_is_used(options, monkeypatch):
    monkeypatch.setenv(NODE_COUNT, "12")
    config = fedasr.AuditConfig(**options | {"max_per_class": 6})
    grid = DirectGrid(clients.app.app, 12, config.to_run_config())
    audited(prepare(config), FlowerEngine(config.clients, grid), silent)
    assert grid.most_in_flight == 12


def test_each_task_goes_to_the_node_that_holds_its_audio(options, tmp_path):
    config = fedasr.AuditConfig(**options | {"corpus": "nodes", "workers": 2, "engine": "flower"})
    grid = DirectGrid(clients.app.app, 2, config.to_run_config())
    for context, name in zip(grid.contexts.values(), ("north", "south"), strict=True):
        manifest = speech.write_manifest(tmp_path / name, speakers=2, prefix=name)
        context.node_config["corpus"] = str(manifest)
    engine = FlowerEngine(config.clients, grid)
    result = audited(prepare(config, engine.source(Store())), engine)
    assert (result.run.trained, list(result.skipped)) == (4, [])


def test_the_app_of_plain_flwr_run_logs_the_verdict_or_fails(options, caplog):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]
    server, client = (resolve_name(declared["components"][n]) for n in ("serverapp", "clientapp"))

    options |= {"max_per_class": 6}

    def run(**changes):
        config = declared["config"] | fedasr.AuditConfig(**options).to_run_config() | changes
        server(DirectGrid(client, 2, config), Context(1, 0, {}, RecordDict(), config))

    run()
    assert "Verdict: leaks" in caplog.text
    assert f"Result: {options['out']}/result.json" in caplog.text.replace("\n", "")
    with pytest.raises(fedasr.InputError, match="Name the defenses to compare"):
        run(command="compare")
