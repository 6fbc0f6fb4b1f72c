"""Equal participation, the decaying rate, and a fleet whose budget ends."""

from collections import Counter

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

import fedasr
from tests.secure_sum import fleet, record, stage_of, stepping_app

LOCAL = "local-dp:epsilon=1e9,norm=0.1,updates=2"
SUMMED = "distributed-dp:epsilon=1e9,norm=0.1,updates=2,cohort=3"
START = np.ones(4, "f4")


def counting(grid):
    asked, client = [], grid.client
    grid.client = lambda m, c: asked.append((c.node_id, stage_of(m))) or client(m, c)
    return asked


@pytest.mark.parametrize("sends", ["weights", "differences"])
def test_every_round_is_full_until_each_device_has_sent_all_that_it_may(sends):
    asked = counting(grid := fleet(stepping_app(fedasr.secure_mod(SUMMED, sends=sends), sends), 9))
    strategy = fedasr.SecureAggregation(fedasr.RoundRobinFedAvg(per_round=3, rounds=6), SUMMED)
    result = strategy.start(grid, record(w=START), 6)
    assert len(result.train_metrics_clientapp) == 6
    assert Counter(node for node, stage in asked if stage == "mask") == dict.fromkeys(
        range(1, 10), 2
    )
    assert (result.arrays["w"].numpy() > 1.005).all()


def test_the_rate_falls_linearly():
    grid = fleet(stepping_app(lambda message, context, call: call(message, context)), 3)
    result = fedasr.RoundRobinFedAvg(3, rounds=4, rate=8).start(grid, record(w=START), 5)
    assert result.arrays["w"].numpy() == pytest.approx(1 + 0.002 * (8 + 6 + 4 + 2), abs=1e-5)
    assert dict(result.train_metrics_clientapp[4]) == {"loss": 0.25}


@pytest.mark.parametrize("summed", [False, True])
def test_the_server_says_when_the_fleet_is_spent_and_asks_no_more(summed, caplog):
    mod = fedasr.secure_mod(SUMMED) if summed else fedasr.defense_mod(LOCAL)
    asked = counting(grid := fleet(stepping_app(mod), 4))
    strategy = fedasr.RoundRobinFedAvg(4, 30)
    if summed:
        strategy = fedasr.SecureAggregation(FedAvg(fraction_evaluate=0), SUMMED)
    assert list(strategy.start(grid, record(w=START), 30).train_metrics_clientapp) == [1, 2]
    assert len(asked) == 4 * (2 * (5 if summed else 1) + 1)
    assert caplog.text.count("Training stops: 4 devices have spent their privacy budget") == 1


@pytest.mark.parametrize("arrays", [{"w": np.ones(3)}, {"v": START}, {"w": START * np.nan}])
def test_a_reply_that_does_not_fit_is_lost(arrays, caplog):
    def spoiling(message, context, call_next):
        reply = call_next(message, context)
        if context.node_id == 3:
            reply.content["arrays"] = record(**arrays)
        return reply

    result = fedasr.RoundRobinFedAvg(3, 1).start(
        fleet(stepping_app(spoiling), 3), record(w=START), 1
    )
    assert result.arrays["w"].numpy() == pytest.approx(1.0015)
    assert "Round 1 lost 1 of its devices: its arrays do not fit" in caplog.text
