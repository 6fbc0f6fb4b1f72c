"""Which arrays are trained, tied or left alone, with real networks under real strategies."""

import logging
from copy import deepcopy

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAdam, FedAvg

import fedasr
from tests.secure_sum import fleet, record

FAINT = "local-dp:epsilon=1e9,norm=9,updates=9"
NOISY = "local-dp:epsilon=3.24,norm=0.013,updates=9"


def federate(
    network, loss, spec, /, strategy=None, rounds=3, summed=False, as_list=False, **options
):
    """The network as the server has it in the end. Clients return their whole `state_dict()`."""
    app = (fedasr.secure_mod if summed else fedasr.defense_mod)(spec, **options).wrap(ClientApp())
    own = deepcopy(network)

    def packed(network):
        state = network.state_dict()
        return ArrayRecord([t.numpy() for t in state.values()] if as_list else state)

    def load(network, arrays):
        tensors = arrays.to_torch_state_dict()
        names = network.state_dict() if as_list else tensors
        network.load_state_dict(dict(zip(names, tensors.values(), strict=True)), strict=False)
        return network

    @app.train()
    def train(message, context):
        optimizer = torch.optim.SGD(load(own, message.content["arrays"]).parameters(), 0.05)
        optimizer.zero_grad()
        loss(own).backward()
        optimizer.step()
        return Message(RecordDict({"arrays": packed(own)}), reply_to=message)

    strategy = strategy or FedAvg(fraction_evaluate=0)
    strategy = fedasr.SecureAggregation(strategy, spec) if summed else strategy
    result = strategy.start(fleet(app, 2), packed(network), rounds)
    return load(deepcopy(network), result.arrays), result


def alone(network, loss, steps=3):
    optimizer = torch.optim.SGD((network := deepcopy(network)).parameters(), 0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(network).backward()
        optimizer.step()
    return network


def apart(one, other):
    pairs = zip(one.parameters(), other.parameters(), strict=True)
    return max(float((a - b).detach().abs().max()) for a, b in pairs)


@pytest.mark.parametrize("summed", [False, True])
def test_layers_that_start_equal_train_apart(summed):
    torch.manual_seed(0)
    layer, (x, y) = torch.nn.TransformerEncoderLayer(4, 2, 8, 0.0), torch.randn(2, 8, 4, 4)
    network = torch.nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    loss = lambda net: (net(x) - y).square().mean()  # noqa: E731
    trained, _ = federate(network, loss, FAINT, summed=summed)
    assert apart(trained, alone(network, loss)) < 0.01 < apart(trained, network)


def tied():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
    network[1].weight = network[0].weight
    tokens = torch.arange(5)
    return network, lambda net: torch.nn.functional.cross_entropy(net(tokens), tokens.flip(0))


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("is_told", [False, True])
def test_a_real_tie_trains(summed, is_told):
    network, loss = tied()
    options = {"network": network} if is_told else {}
    trained, result = federate(network, loss, FAINT, summed=summed, **options)
    assert apart(trained, alone(network, loss)) < 0.01 < apart(trained, network) / 5
    assert np.array_equal(*result.arrays.to_numpy_ndarrays()) == is_told


def test_copies_of_a_tie_that_noise_has_parted_do_not_use_up_the_clipping_norm():
    start = record(a=np.full((2, 2), 9, "f4"), b=np.ones((2, 2), "f4"))
    after = record(a=np.full((2, 2), 1.01, "f4"), b=np.full((2, 2), 1.01, "f4"))
    app = fedasr.defense_mod("local-dp:epsilon=1e9,norm=0.1").wrap(ClientApp())
    app.train()(lambda message, _: Message(RecordDict({"arrays": after}), reply_to=message))
    a, b = FedAvg().start(fleet(app, 2), start, 1).arrays.to_numpy_ndarrays()
    assert (a, b) == (pytest.approx(9.01, abs=1e-4), pytest.approx(1.01, abs=1e-4))


def with_buffers():
    torch.manual_seed(0)
    network, x = (
        torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.BatchNorm1d(6)),
        torch.rand(9, 6),
    )
    network.register_buffer("ones", torch.ones(99, dtype=torch.long))
    network.register_buffer("off", torch.zeros(99, dtype=torch.bool))
    network.register_buffer("ids", torch.arange(9))
    return network, lambda net: net(x).pow(3).mean()


def buffers_are_whole(trained, network):
    return all(map(torch.equal, trained.buffers(), network.buffers()))


@pytest.mark.parametrize(("summed", "as_list"), [(False, False), (False, True), (True, False)])
def test_a_mod_that_knows_the_network_leaves_its_buffers_and_frozen_weights(summed, as_list):
    network, loss = with_buffers()
    network[0].weight.requires_grad_(False)
    options = {"summed": summed, "as_list": as_list, "network": network}
    trained, result = federate(network, loss, NOISY, **options)
    assert (len(result.train_metrics_clientapp), buffers_are_whole(trained, network)) == (3, True)
    assert torch.equal(trained[0].weight, network[0].weight)
    assert not torch.equal(trained[0].bias, network[0].bias)


def test_our_strategy_keeps_the_types_so_the_mod_needs_no_network():
    network, loss = with_buffers()
    trained, result = federate(network, loss, NOISY, fedasr.RoundRobinFedAvg(2, 3, rate=5))
    assert (len(result.train_metrics_clientapp), buffers_are_whole(trained, network)) == (3, True)


@pytest.mark.parametrize("strategy", [FedAvg, FedAdam])
def test_buffers_that_a_strategy_has_made_floats_of_are_refused_and_not_guessed(strategy, caplog):
    network, loss = with_buffers()
    trained, result = federate(network, loss, NOISY, strategy(fraction_evaluate=0))
    assert (len(result.train_metrics_clientapp), buffers_are_whole(trained, network)) == (1, True)
    assert "Give the mod network=" in caplog.text


def replying(content, spec=FAINT, summed=False, **options):
    app = (fedasr.secure_mod if summed else fedasr.defense_mod)(spec, **options).wrap(ClientApp())
    app.train()(lambda message, _: Message(RecordDict(content), reply_to=message))
    return fleet(app, 2)


@pytest.mark.parametrize("spec", [FAINT, "clip:norm=9"])
def test_arrays_that_the_server_did_not_send_are_ignored(spec):
    content = {"arrays": record(w=np.full(3, 2, "f4"), frozen=np.ones(9))}
    grid = replying(content | {"metrics": MetricRecord({"num-examples": 1})}, spec)
    arrays = FedAvg(fraction_evaluate=0).start(grid, record(w=np.ones(3, "f4")), 1).arrays
    assert (list(arrays), arrays["w"].numpy()) == (["w"], pytest.approx(2, abs=0.01))


@pytest.mark.parametrize(
    ("arrays", "level", "cause"),
    [
        (ArrayRecord([np.ones(3), np.ones(3)]), logging.ERROR, "no array named as the server's"),
        (record(w=np.ones(4)), logging.ERROR, "'w' in another shape"),
        (record(w=np.ones(3)), logging.WARNING, "left out 'b'"),
    ],
)
def test_any_other_mismatch_is_loud_and_the_reply_is_as_ever(arrays, level, cause, caplog):
    start = record(w=np.ones(3, "f4"), b=np.ones(3, "f4"))
    assert list(FedAvg().start(replying({"arrays": arrays}), start, 1).arrays) == ["w", "b"]
    assert {line.levelno for line in caplog.records if cause in line.message} == {level}


@pytest.mark.parametrize("summed", [False, True])
def test_what_is_allowed_keeps_its_record_and_its_type(summed):
    class ReadsAFlag(FedAvg):
        def aggregate_train(self, server_round, replies):
            self.content = replies[0].content
            return super().aggregate_train(server_round, replies)

    content = {
        "arrays": record(w=np.ones(3, "f4")),
        "stats": MetricRecord({"num-examples": 7, "loss": 0.5, "secret": 3}),
        "config": ConfigRecord({"trained": True, "phase": "warm", "said": "hello"}),
    }
    grid = replying(content, summed=summed, allow=["trained", "phase", "loss", "num-examples"])
    strategy = ReadsAFlag(fraction_evaluate=0)
    (fedasr.SecureAggregation(strategy, FAINT) if summed else strategy).start(
        grid, content["arrays"], 1
    )
    config, stats = strategy.content["config"], strategy.content["stats"]
    assert (type(config), dict(config)) == (ConfigRecord, {"trained": True, "phase": "warm"})
    assert config["trained"] is True
    assert (stats["num-examples"], stats["loss"], "secret" in stats) == (7, 0.5, False)
