"""Models and clients that are a little unusual, through a whole round under either mod."""

import math

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

import fedasr
from tests.secure_sum import fleet, record, stepping_app

SPEC = "local-dp:epsilon=1e9,norm=2"
either_mod = pytest.mark.parametrize("summed", [False, True])


def one_round(train, arrays, strategy, summed, **options):
    """`train` goes from a node's id and its state to the records of its reply."""
    app, spec = ClientApp(), f"secure-agg:cohort=3+{SPEC}" if summed else SPEC

    @app.train()
    def _(message, context):
        state = message.content["arrays"].to_torch_state_dict()
        records = train(context.node_id, state) or {}
        return Message(RecordDict({"arrays": ArrayRecord(state), **records}), reply_to=message)

    mod = (fedasr.secure_mod if summed else fedasr.defense_mod)(spec, **options)
    strategy = fedasr.SecureAggregation(strategy, spec) if summed else strategy
    return strategy.start(fleet(mod.wrap(app), 4), arrays, 1).arrays.to_torch_state_dict()


def step(node, state):
    state["w"] += 0.1


def failing_once(node, state):
    assert node != 1
    step(node, state)
    metrics = MetricRecord({"seconds": 3.0, "losses": [0.1, 0.2]})
    return {"metrics": metrics, "config": ConfigRecord({"trained": True})}


@either_mod
def test_a_failed_client_sends_the_stand_ins_in_the_form_of_the_others(summed):
    class Flagged(FedAvg):
        def aggregate_train(self, server_round, replies):
            flags.extend(reply.content["config"]["trained"] for reply in replies)
            return super().aggregate_train(server_round, replies)

    flags, strategy = [], Flagged(fraction_evaluate=0, weighted_by_key="seconds")
    allow = {"seconds": 3.0, "losses": [0.0, 0.0], "trained": False, "evaluate": None}
    after = one_round(failing_once, record(w=np.ones(3, "f4")), strategy, summed, allow=allow)
    assert after["w"].numpy() == pytest.approx(1.075, abs=1e-3)
    assert sorted(flags) == [False, True, True, True]


def test_a_weight_of_nan_stays_out_of_the_sum():
    strategy = FedAvg(fraction_evaluate=0, weighted_by_key="seconds")
    after = one_round(failing_once, record(w=np.ones(3, "f4")), strategy, True, allow=["seconds"])
    assert after["w"].numpy() == pytest.approx(1.1, abs=1e-3)


def test_a_negative_count_of_examples_stays_out_of_the_sum_under_another_weight():
    def train(node, state):
        state["w"] += 0.1 * node
        return {"metrics": MetricRecord({"seconds": 3.0, "num-examples": -1 if node == 1 else 1})}

    strategy = FedAvg(fraction_evaluate=0, weighted_by_key="seconds")
    allow = ["seconds", "num-examples"]
    after = one_round(train, record(w=np.ones(3, "f4")), strategy, True, allow=allow)
    assert after["w"].numpy() == pytest.approx(1.3, abs=1e-3)


@either_mod
def test_a_model_with_an_attention_mask_trains(summed):
    model = torch.nn.ParameterDict({"w": torch.ones(3)})
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    arrays, strategy = ArrayRecord(model.state_dict()), fedasr.RoundRobinFedAvg(4, 1)
    after = one_round(step, arrays, strategy, summed, network=model)
    assert after["w"].numpy() == pytest.approx(1.1, abs=1e-3)
    assert after["mask"].tolist() == [0, -math.inf]


@either_mod
def test_weights_that_merely_end_up_equal_are_not_tied(summed):
    model = torch.nn.ParameterDict({"a": torch.tensor([0.2]), "b": torch.tensor([0.9])})
    arrays, strategy = ArrayRecord(model.state_dict()), fedasr.RoundRobinFedAvg(4, 1)

    def saturate(node, state):
        state.update(a=torch.ones(1), b=torch.ones(1))

    after = one_round(saturate, arrays, strategy, summed, network=model)
    assert [float(after[name]) for name in "ab"] == pytest.approx([1, 1], abs=1e-3)


def test_round_robin_adds_differences_to_the_model():
    grid = fleet(stepping_app(fedasr.defense_mod(SPEC, sends="differences"), "differences"), 3)
    after = fedasr.RoundRobinFedAvg(3, 1).start(grid, record(w=np.ones(3, "f4")), 1).arrays
    assert after["w"].numpy() == pytest.approx(1.002, abs=5e-4)


def test_round_robin_loses_only_the_device_with_a_damaged_header():
    def damaging(message, context, call):
        reply = call(message, context)
        if context.node_id == 1:
            array = reply.content["arrays"]["w"]
            array.data = array.data.replace(b"}", b"(", 1)
        return reply

    grid = fleet(stepping_app(damaging), 3)
    after = fedasr.RoundRobinFedAvg(3, 1).start(grid, record(w=np.ones(3, "f4")), 1).arrays
    assert after["w"].numpy() == pytest.approx(1.0025)


@pytest.mark.parametrize("option", [{"network": {}}, {"allow": None}, {"allow": {"a": {}}}])
def test_an_argument_of_another_type_is_named(option):
    with pytest.raises(fedasr.InputError, match=f"^{next(iter(option))} "):
        fedasr.defense_mod(SPEC, **option)
