"""The bytes that `recommend` states are those that a round really moves."""

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

import fedasr
from experiments.studies.recommend.overhead import overhead
from tests.secure_sum import fleet, record, stepping_app

SPEC, DEVICES, WEIGHTS = "distributed-dp:epsilon=3,cohort=25", 30, 1000


def test_they_agree_with_a_real_round():
    def counting(message, context):
        reply = sound.client(message, context)
        if context.node_id == 2**63:
            moved.append(
                [sum(r.count_bytes() for r in m.content.values()) for m in (reply, message)]
            )
        return reply

    moved, sound = [], fleet(stepping_app(fedasr.secure_mod(SPEC)), DEVICES)
    grid = fleet(counting, 0)
    for node, context in sound.contexts.items():
        context.node_id = 2**63 + node - 1
        grid.contexts[context.node_id] = context
    secure = fedasr.SecureAggregation(FedAvg(fraction_evaluate=0), SPEC)
    assert secure.start(grid, record(w=np.ones(WEIGHTS, "f4")), 1).arrays
    stated = overhead(SPEC, DEVICES, WEIGHTS)
    assert np.sum(moved, axis=0) == pytest.approx([stated.sent, stated.received], rel=0.06)


def test_a_round_too_large_to_run_is_scaled_up():
    spec = "secure-agg:cohort=9000+distributed-dp:epsilon=3,cohort=8500"
    large, small = overhead(spec, 10_000, 10**6), overhead(SPEC, DEVICES, WEIGHTS)
    assert large.sent > 8 * 10**6 + 200 * (small.sent - 8 * WEIGHTS) / 2


def test_local_dp_moves_only_the_weights():
    stated = overhead("local-dp:epsilon=3", DEVICES, WEIGHTS)
    assert (stated.sent, stated.received, stated.server_seconds) == (4000, 4000, 0)
