"""What a capture holds, where the server or its clients are not the plain ones."""

import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import Code, FitIns, FitRes, Status, ndarrays_to_parameters
from flwr.server import strategy as legacy
from flwr.serverapp.strategy import FedAvg

import fedasr
from attacks.catalog import choose_attacks
from attacks.featurizer import BadUpdate
from attacks.live.folder import CaptureFolder
from attacks.live.replies import ReplyReader
from attacks.live.traffic import Outbox, pack
from fedasr.models.layout import Layout
from fedasr.storage.store import load_features
from tests.federation import as_sum, drawn, gradient, plus, reply_with, sent_in
from tests.grid import DirectGrid

NODES = range(1, 5)


class Personal(FedAvg):
    """Sends each node weights of its own, one message at a time."""

    def configure_train(self, server_round, arrays, config, grid):
        for node in NODES:
            yield Message(RecordDict({"arrays": ArrayRecord(drawn(node))}), node, "train")


class OwnLoop(Personal):
    def start(self, grid, arrays, num_rounds):
        for number in range(num_rounds):
            grid.send_and_receive(self.configure_train(number, arrays, None, grid))


class Pushing(Personal):
    def start(self, grid, arrays, num_rounds):
        for number in range(num_rounds):
            for id_ in grid.push_messages(self.configure_train(number, arrays, None, grid)):
                grid.pull_messages([id_])


def same_step(message, context):
    return reply_with(message, plus(sent_in(message), gradient(0)))


@pytest.fixture
def capture(tmp_path):
    def capture(client=same_step, strategy=None, rounds=1, **options):
        strategy = strategy or FedAvg(fraction_evaluate=0)
        adversary = fedasr.PassiveAdversary(strategy, out=tmp_path, **options)
        adversary.start(DirectGrid(client, len(NODES)), ArrayRecord(drawn(1)), num_rounds=rounds)
        return CaptureFolder.latest(tmp_path)

    return capture


def rows(capture, featurizer):
    paths = [capture.features_path(entry.key, featurizer) for entry in capture.entries()]
    return load_features(paths).values


def assert_all_made_the_same_step(capture):
    step = torch.cat([t / t.norm() for t in gradient(0).values() if t.ndim == 1])
    assert np.abs(rows(capture, "vectors.1") - step.numpy()).max() < 1e-3
    assert np.ptp(rows(capture, "centroid.1"), axis=0).max() < 1e-5
    assert len({entry.sent for entry in capture.entries()}) == len(NODES)


@pytest.mark.parametrize("kind", [Personal, OwnLoop, Pushing])
def test_a_reply_is_measured_from_what_its_node_was_sent(capture, kind):
    heard = capture(strategy=kind(fraction_evaluate=0), rounds=2)
    assert [entry.round for entry in heard.entries()] == [1] * 4 + [2] * 4
    assert heard.count() == 8
    assert_all_made_the_same_step(heard)


def test_a_legacy_reply_is_measured_from_what_its_client_was_sent(tmp_path):
    def listed(weights):
        return ndarrays_to_parameters([tensor.numpy() for tensor in weights.values()])

    clients = [SimpleNamespace(cid=node) for node in NODES]
    strategy = legacy.FedAvg()
    strategy.configure_fit = lambda *_: [(c, FitIns(listed(drawn(c.cid)), {})) for c in clients]
    adversary = fedasr.PassiveAdversary(strategy, out=tmp_path)
    adversary.configure_fit(1, listed(drawn(0)), None)
    replies = [listed(plus(drawn(node), gradient(0))) for node in NODES]
    results = [FitRes(Status(Code.OK, ""), reply, 1, {}) for reply in replies]
    adversary.aggregate_fit(1, list(zip(clients, results, strict=True)), [])
    assert_all_made_the_same_step(CaptureFolder.latest(tmp_path))


def test_the_kept_global_model_is_the_one_that_the_strategy_sent(capture):
    class Altering(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            return super().configure_train(server_round, ArrayRecord(drawn(7)), config, grid)

    kept = capture(strategy=Altering(fraction_evaluate=0)).global_weights(1)
    assert torch.equal(kept["head.weight"], drawn(7)["head.weight"])


def test_equal_arrays_are_held_once_however_many_copies_were_sent():
    outbox = Outbox()
    for node in NODES:
        outbox.add(node, pack(ArrayRecord(drawn(0) | {"head.bias": drawn(node)["head.bias"]})))
    assert len({id(blob) for arrays in outbox.by_node.values() for _, blob in arrays}) == 3 + 4


@pytest.mark.parametrize(("noisy", "is_kept"), [((), False), (NODES, True), ((1, 2, 4), False)])
def test_linear_is_on_record_only_if_every_reply_is_noisy(capture, noisy, is_kept):
    def client(message, context):
        noise = drawn(10 + context.node_id, 0.1 * (context.node_id in noisy))
        return reply_with(message, plus(sent_in(message), gradient(0), noise))

    heard = capture(client)
    assert ("linear" in heard.record.attacks) == is_kept
    kept = {e.senders[0] for e in heard.entries() if list(heard.path.glob(f"{e.key}/linear*"))}
    assert kept == set("1234") if is_kept else kept <= set(map(str, noisy))


def test_a_sum_is_one_cohort_of_the_nodes_ids_and_keeps_linear(capture):
    def client(message, context):
        return as_sum(message, plus(sent_in(message), gradient(0)), len(NODES))

    heard = capture(client, identify=lambda reply: reply.content["about"]["speaker"])
    (entry,) = heard.entries()
    assert (entry.senders, entry.failure, heard.count()) == (list("1234"), None, 4)
    assert "linear" in heard.record.attacks


def test_stray_files_and_copies_are_no_part_of_a_capture(capture):
    heard = capture()
    before = heard.entries()
    for name in ("replies-4 copy 2", "replies-old1", "round-1/1.bak", "round-1/99", "round-7"):
        (heard.path / name).touch()
    shutil.copytree(heard.path / "round-1/1", heard.path / "round-1/1 copy")
    assert (heard.entries(), heard.count()) == (before, 4)


def test_no_terminal_escape_of_a_client_reaches_a_log_or_a_file(capture, caplog):
    def client(message, context):
        about = ConfigRecord({"id": "a\x1b[2J\x9b", "\x1b]0;title\x07": 1})
        step = gradient(0) if context.node_id > 1 else drawn(0, torch.nan)
        return reply_with(message, plus(sent_in(message), step), about=about)

    heard = capture(client, identify=lambda reply: reply.content["about"]["id"])
    assert {entry.senders[0] for entry in heard.entries()} == {r"a\x1b[2J\x9b"}
    assert heard.record.extras == [r"about.\x1b]0;title\x07", "about.id"]
    ours = [record.getMessage() for record in caplog.records if record.name == "flwr.fedasr"]
    assert [line.isprintable() for line in ours] == [True, True]
    assert "is not captured" in ours[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_reply_that_is_only_rounded_is_no_update(capture, dtype):
    def rounded(weights):
        return {n: t.to(dtype).float() if t.ndim == 2 else t for n, t in weights.items()}

    heard = capture(lambda message, _: reply_with(message, rounded(sent_in(message))))
    assert ["only by rounding" in entry.failure for entry in heard.entries()] == [True] * 4
    start = drawn(0)
    differences = {name: t - start[name] for name, t in rounded(start).items()}
    with pytest.raises(BadUpdate, match="only by rounding"):
        ReplyReader(Layout(), start, "differences").read(differences)
    reader, trained = ReplyReader(Layout(), start), rounded(start)
    trained["head.weight"][0, 0] = 0.5
    assert reader.changed(reader.read(trained)[0]) == ["head.weight"]


def test_a_second_array_record_is_named_as_unread(capture):
    def client(message, context):
        weights = plus(sent_in(message), gradient(0))
        return reply_with(message, weights, control=ArrayRecord(gradient(context.node_id)))

    strategy = FedAvg(fraction_evaluate=0)
    strategy.aggregate_train = lambda number, replies: (None, None)
    assert [entry.unread for entry in capture(client, strategy).entries()] == [["control"]] * 4


def test_metrics_and_counters_are_kept_but_no_text_and_no_senders_own_id(capture):
    def client(message, context):
        about = {"id": f"n{context.node_id}", "said": f"open door {context.node_id // 3}"}
        weights = plus(sent_in(message), gradient(0)) | {"steps": torch.tensor(context.node_id)}
        metrics = MetricRecord({"num-examples": 1, "loss": 0.5})
        return reply_with(message, weights, about=ConfigRecord(about), metrics=metrics)

    heard = capture(client, identify=lambda reply: reply.content["about"]["id"])
    extras = [own for entry in heard.entries() for own in entry.extras]
    assert [set(own) for own in extras] == [{"about.said", "metrics.loss", "steps"}] * 4
    assert [(own["metrics.loss"], own["steps"]) for own in extras] == [(0.5, n) for n in NODES]
    assert len({own["about.said"] for own in extras}) == 2
    assert not any(b"open door" in path.read_bytes() for path in heard.path.rglob("*.json"))


def test_what_replies_to_evaluation_hold_is_named(capture):
    def client(message, context):
        if message.metadata.message_type == "train":
            return same_step(message, context)
        return reply_with(message, gradient(0), metrics=MetricRecord({"num-examples": 1, "wer": 1}))

    loaded = capture(client, FedAvg()).load(choose_attacks(["gram"]))
    assert (loaded.unread, loaded.circumstances.caveats[-1].facts) == (
        ["arrays"],
        {"names": "metrics.wer"},
    )


@pytest.mark.parametrize("frozen", [{}, {"conv.weight": 0}, dict.fromkeys(drawn(0), 0)], ids=len)
def test_the_order_of_replies_changes_no_feature(capture, frozen):
    """The first node leaves its first layer as it was, or all of them."""

    def client(message, context):
        step = gradient(context.node_id) | (frozen if context.node_id == 1 else {})
        return reply_with(message, plus(sent_in(message), step))

    def features(order):
        class InOrder(FedAvg):
            def configure_train(self, number, arrays, config, grid):
                return [Message(RecordDict({"arrays": arrays}), node, "train") for node in order]

        loaded = capture(client, InOrder(fraction_evaluate=0)).load(choose_attacks(["signs"]))
        return loaded.load([entry.key for entry in loaded.entries], "signs.1")

    first, last = features(NODES), features(NODES[::-1])
    assert (first.widths, first.values.tolist()) == (last.widths, last.values.tolist())
    assert dict(first.blocks())["conv.weight"].any(1).tolist() == [not frozen, True, True, True]


@pytest.mark.parametrize("version", [4, 5])
def test_the_latest_run_is_found_by_its_time_and_not_by_its_name(capture, tmp_path, version):
    old, new = capture().path.rename(tmp_path / "first-try"), capture().path
    for record in (old / "run.json", new / "run.json") if version == 4 else ():
        times = record.stat().st_atime, record.stat().st_mtime
        stored = json.loads(record.read_text()) | {"schema_version": 4, "started": None}
        record.write_text(json.dumps(stored))
        os.utime(record, times)
    if version == 5:
        (old / "run.json").touch()
    assert CaptureFolder.latest(tmp_path).path == new
