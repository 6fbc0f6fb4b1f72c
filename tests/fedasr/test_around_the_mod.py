"""The ways in which an honest app's speech could pass a mod: errors, memory, types and time."""

import threading
import time

import numpy as np
import pytest
import torch
from flwr.app import Array, Message, RecordDict
from flwr.clientapp import ClientApp

import fedasr
from fedasr.flower import deadline
from fedasr.flower.messages import weights_in
from tests.fedasr.test_secure_aggregation import FAINT, START
from tests.grid import simulated_node
from tests.secure_sum import fleet, record, stepping_app

SPEC = "local-dp:epsilon=3.24,norm=0.013,updates=2"


def asked(dtype="f4", kind="train"):
    return Message(RecordDict({"arrays": record(w=np.zeros(1000, dtype))}), 1, kind)


def echo(message, context):
    return Message(message.content, reply_to=message)


@pytest.mark.parametrize("kind", ["train", "train.unknown", "evaluate", "query.anything"])
@pytest.mark.parametrize("is_late", [False, True])
def test_an_error_in_the_lifespan_of_a_wrapped_app_stays_on_the_device(kind, is_late):
    app = fedasr.defense_mod(SPEC, allow=["evaluate"]).wrap(ClientApp())
    app.train()(echo)
    app.evaluate()(echo)

    @app.lifespan()
    def load_speech(context):
        if is_late:
            yield
        raise KeyError("chemotherapy")

    reply = app(asked(kind=kind), simulated_node())
    assert isinstance(app, ClientApp)
    assert reply.has_error() != kind.startswith("train")
    assert "chemotherapy" not in repr(reply.error if reply.has_error() else reply.content)


@pytest.mark.parametrize("spec", [SPEC, "clip:norm=0.013"])
def test_a_client_that_writes_into_the_servers_arrays_is_still_clipped(spec):
    def in_place(message, context):
        array = message.content["arrays"]["w"]
        array.data = Array(array.numpy() + np.float32(5)).data
        return echo(message, context)

    reply = fedasr.defense_mod(spec)(asked(), simulated_node(), in_place)
    assert abs(float(weights_in(reply)["w"].mean())) < 0.02


@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fails", [False, True])
def test_the_replys_precision_follows_neither_torchs_default_nor_a_failure(default, fails):
    def client(message, context):
        torch.set_default_dtype(default)
        return 1 / 0 if fails else echo(message, context)

    try:
        values = weights_in(fedasr.defense_mod(SPEC)(asked("f8"), simulated_node(), client))["w"]
    finally:
        torch.set_default_dtype(torch.float32)
    fits = [torch.equal(values.to(t).double(), values) for t in (torch.float16, torch.float32)]
    assert fits == [False, True]


@pytest.fixture
def clock(monkeypatch):
    """Only sleeping moves it, so that no test depends on the speed of the machine."""

    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    monkeypatch.setattr(deadline, "time", fake := Clock())
    return fake


@pytest.mark.parametrize("seconds", [2, 4, None])
def test_a_reply_leaves_at_the_fixed_time_however_long_the_training_took(clock, seconds):
    def client(message, context):
        clock.sleep(seconds)
        return echo(message, context)

    assert fedasr.defense_mod(SPEC, reply_after=60)(asked(), simulated_node(), client).has_content()
    assert clock.now == pytest.approx(60)


def test_under_secure_aggregation_only_the_training_waits(clock):
    grid = fleet(stepping_app(fedasr.secure_mod(FAINT, reply_after=60)), 3)
    strategy = fedasr.SecureAggregation(fedasr.RoundRobinFedAvg(3, 1), FAINT)
    moved = strategy.start(grid, record(w=START), 1).arrays["w"].numpy() - START
    assert (clock.now, moved) == (pytest.approx(3 * 60), pytest.approx(0.002, abs=2e-5))


def test_a_training_that_overruns_is_stopped_and_sends_noise_alone(caplog):
    stopped = threading.Event()

    def endless(message, context):
        try:
            while True:
                time.sleep(0.001)
        finally:
            stopped.set()

    reply = fedasr.defense_mod(SPEC, reply_after=0.3)(asked(), simulated_node(), endless)
    assert float(weights_in(reply)["w"].std()) == pytest.approx(0.0478, rel=0.15)
    assert "it overran reply_after" in caplog.text
    assert stopped.wait(60)


@pytest.mark.parametrize(
    ("spec", "seconds"), [(SPEC, 0), (SPEC, "60"), (SPEC, np.nan), (SPEC, np.inf), ("clip", 60)]
)
def test_a_time_that_cannot_be_kept_is_refused(spec, seconds):
    with pytest.raises(fedasr.InputError):
        fedasr.defense_mod(spec, reply_after=seconds)
