import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.server import strategy as legacy
from flwr.serverapp.strategy import (
    DifferentialPrivacyServerSideFixedClipping,
    FedAdam,
    FedAvg,
    FedMedian,
)

import fedasr
from attacks.live.folder import CaptureFolder
from fedasr.flower.messages import as_weights
from fedasr.models.families import open_model
from fedasr.models.weights import hash_weights, weights_of
from tests.grid import DirectGrid

SAMPLING = {"fraction_train": 0.5, "fraction_evaluate": 0}


class OwnLoop(FedAvg):
    def start(self, grid, initial_arrays, num_rounds):
        self.ran_its_own_loop = True
        return super().start(grid, initial_arrays, num_rounds)


STRATEGIES = {
    "FedAvg": lambda: FedAvg(**SAMPLING),
    "FedAdam": lambda: FedAdam(**SAMPLING),
    "FedMedian": lambda: FedMedian(**SAMPLING),
    "central DP": lambda: DifferentialPrivacyServerSideFixedClipping(FedAvg(**SAMPLING), 0.1, 1, 3),
    "own loop": lambda: OwnLoop(**SAMPLING),
}


@pytest.fixture
def initial(shallow_models):
    return weights_of(open_model(shallow_models["wav2vec2"]).load(0))


@pytest.fixture
def wrap(shallow_models, tmp_path):
    return lambda strategy, **more: fedasr.PassiveAdversary(
        strategy, model=shallow_models["wav2vec2"], out=tmp_path / "capture", **more
    )


def client(message, context):
    generator = torch.Generator().manual_seed(context.node_id)
    weights = as_weights(message.content["arrays"])
    moved = {n: t + 0.01 * torch.randn(t.shape, generator=generator) for n, t in weights.items()}
    content = {
        "arrays": ArrayRecord(moved),
        "metrics": MetricRecord({"num-examples": context.node_id}),
    }
    return Message(
        RecordDict(content | {"about": ConfigRecord({"id": context.node_id})}), reply_to=message
    )


def final_model(strategy, initial, client=client):
    random.seed(0)
    np.random.seed(0)
    result = strategy.start(DirectGrid(client, nodes=6), ArrayRecord(initial), num_rounds=2)
    return hash_weights(as_weights(result.arrays))


def entries(tmp_path):
    return list(CaptureFolder.latest(tmp_path / "capture").entries())


@pytest.mark.parametrize("name", STRATEGIES)
def test_the_global_model_is_bit_identical_with_and_without_it(name, wrap, initial, tmp_path):
    attacks = {} if name in ("FedAvg", "central DP") else {"attack": "gram"}
    adversary = wrap(STRATEGIES[name](), **attacks)
    assert final_model(adversary, initial) == final_model(STRATEGIES[name](), initial)
    assert [(entry.round, entry.failure) for entry in entries(tmp_path)] == [(1, None)] * 3 + [
        (2, None)
    ] * 3
    assert name != "own loop" or adversary.ran_its_own_loop


def test_its_errors_never_stop_training(wrap, initial, tmp_path, monkeypatch):
    expected = final_model(FedAvg(**SAMPLING), initial)
    assert (
        final_model(wrap(FedAvg(**SAMPLING), identify=lambda reply: 1 / 0, attack="gram"), initial)
        == expected
    )
    assert all("ZeroDivisionError" in entry.failure for entry in entries(tmp_path))

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("attacks.live.folder.write_private", full_disk)
    assert final_model(wrap(FedAvg(**SAMPLING), attack="gram"), initial) == expected


def test_failed_replies_are_noted_and_only_chosen_rounds_are_heard(wrap, initial, tmp_path):
    def flaky(message, context):
        return (
            Message(Error(1, "gone"), reply_to=message)
            if context.node_id == 2
            else client(message, context)
        )

    final_model(wrap(FedAvg(fraction_evaluate=0), rounds=[2], attack="gram"), initial, flaky)
    assert {entry.round for entry in entries(tmp_path)} == {2}
    failures = {entry.senders[0]: entry.failure for entry in entries(tmp_path) if entry.failure}
    assert failures == {"2": "the client sent no update: gone"}


def test_a_legacy_clients_reason_is_kept(wrap, initial, tmp_path):
    spent = "fedasr withheld the update: epsilon was spent"
    failures = [
        Exception(Error(2, f"Traceback:\n  raise X\nRuntimeError: {spent}\n\nThe above caused it")),
        TimeoutError("late\x1b" + "e" * 999),
        (None, FitRes(Status(Code.FIT_NOT_IMPLEMENTED, "no fit"), None, 0, {})),
    ]
    manager = SimpleNamespace(num_available=lambda: 3, sample=lambda **_: [])
    adversary = wrap(legacy.FedAvg())
    adversary.configure_fit(1, ndarrays_to_parameters(list(initial.values())), manager)
    adversary.aggregate_fit(1, [], failures)
    reasons = {entry.failure.partition(": ")[2] for entry in entries(tmp_path)}
    assert reasons == {spent, "late" + "e" * 296, "no fit"}


def test_a_capture_can_be_read_by_its_owner_only(wrap, initial, tmp_path):
    final_model(wrap(FedAvg(**SAMPLING)), initial)
    paths = [tmp_path / "capture", *(tmp_path / "capture").rglob("*")]
    assert len(paths) > 20
    assert not any(path.stat().st_mode & 0o077 for path in paths)


def test_a_legacy_strategy_stays_one_and_aggregates_the_same(wrap, initial, tmp_path):
    arrays = [tensor.numpy() for tensor in initial.values()]
    results = [
        (
            SimpleNamespace(cid=f"c{n}"),
            FitRes(Status(Code.OK, ""), ndarrays_to_parameters([a + n for a in arrays]), n, {}),
        )
        for n in (1, 2)
    ]
    manager = SimpleNamespace(num_available=lambda: 2, sample=lambda **_: [])
    adversary = wrap(legacy.FedAvg())
    assert isinstance(adversary, legacy.Strategy)
    adversary.configure_fit(1, ndarrays_to_parameters(arrays), manager)
    assert adversary.aggregate_fit(1, results, []) == legacy.FedAvg().aggregate_fit(1, results, [])
    assert [(*entry.senders, entry.moved) for entry in entries(tmp_path)] == [("c1", 1), ("c2", 1)]


def test_bad_arguments_are_refused_before_training(wrap):
    with pytest.raises(fedasr.InputError, match="Unknown attack"):
        wrap(FedAvg(), attack="gramm")
    with pytest.raises(fedasr.InputError, match="Flower strategy"):
        wrap("FedAvg")
