"""The two lines on the Message API, with a server that follows the protocol."""

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAdam, FedAvg, Strategy

import fedasr
from fedasr.defenses.specs import parse_defenses
from tests.secure_sum import fleet, record, stepping_app

# So little noise that the mean shows through.
FAINT = "distributed-dp:epsilon=1e9,norm=0.1,cohort=3,updates=2"
START = np.linspace(1, 2, 6, dtype="f4")
STAGES = ["setup", "share", "mask", "confirm", "unmask"]


class Listening(FedAvg):
    def aggregate_train(self, server_round, replies):
        self.replies = {reply.metadata.src_node_id: reply for reply in replies}
        return super().aggregate_train(server_round, replies)


def trained(grid, spec=FAINT, strategy=None, rounds=1, start=START):
    """How far the weights moved, or `None` if no round was opened."""
    secure = fedasr.SecureAggregation(strategy or FedAvg(), spec)
    arrays = secure.start(grid, record(w=start), num_rounds=rounds).arrays
    return arrays["w"].numpy() - start if arrays else None


def devices(count, spec=FAINT, lost=None, sends="weights", **options):
    return fleet(stepping_app(fedasr.secure_mod(spec, sends=sends, **options), sends), count, lost)


@pytest.mark.parametrize("sends", ["weights", "differences"])
@pytest.mark.parametrize("spec", [FAINT, "topk:fraction=1+local-dp:epsilon=1e9,norm=0.1,updates=2"])
def test_stock_fedavg_steps_along_the_unweighted_mean(spec, sends):
    assert trained(devices(4, spec, sends=sends), spec, rounds=2) == pytest.approx(0.005, abs=3e-5)


def test_stock_fedadam_takes_the_step_that_it_takes_from_the_true_mean():
    expected = FedAdam(eta=0.1)
    grid = fleet(stepping_app(lambda message, context, call: call(message, context)), 4)
    for context in grid.contexts.values():
        context.node_id = 2.5
    moved = expected.start(grid, record(w=START), num_rounds=1).arrays["w"].numpy() - START
    assert trained(devices(4), strategy=FedAdam(eta=0.1)) == pytest.approx(moved, rel=0.02)


def test_a_strategy_of_ones_own_gets_differences_if_the_clients_return_those():
    trained(devices(4, sends="differences"), strategy=(strategy := Listening()))
    assert strategy.replies[1].content["arrays"]["w"].numpy() == pytest.approx(0.0025, abs=2e-5)


def test_a_named_action_and_weights_picked_for_each_device_are_summed():
    class Personal(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            contents = {n: RecordDict({"arrays": record(w=START + n)}) for n in grid.get_node_ids()}
            return [Message(content, node, "train.tune") for node, content in contents.items()]

    grid = fleet(stepping_app(fedasr.secure_mod(FAINT), action="tune"), 3)
    assert trained(grid, strategy=Personal()) == pytest.approx(2.002, abs=2e-5)


def test_it_also_works_when_an_outer_loop_calls_its_methods():
    secure = fedasr.SecureAggregation(FedAvg(), FAINT)
    arrays = Strategy.start(secure, devices(3), record(w=START), num_rounds=1).arrays
    assert arrays["w"].numpy() - START == pytest.approx(0.002, abs=2e-5)


def test_the_mean_has_the_stated_noise_even_on_half_precision_weights():
    spec = "distributed-dp:epsilon=8,norm=0.0001,cohort=4"
    moved = trained(devices(4, spec), spec, start=np.ones(20_000, "f2"))
    assert moved.std() == pytest.approx(parse_defenses(spec).privacy.deviation / 2, rel=0.03)
    assert (moved == 0).mean() < 0.01


def test_twins_stay_tied_and_counters_come_back_as_they_were_sent():
    matrix, grid = np.ones((2, 2), "f4"), devices(3)
    secure = fedasr.SecureAggregation(strategy := Listening(), FAINT)
    secure.start(grid, record(a=matrix, steps=np.array(3), b=matrix), num_rounds=1)
    a, steps, b = strategy.replies[1].content["arrays"].to_numpy_ndarrays()
    assert (a == b).all()
    assert (a, steps) == (pytest.approx(1.002, abs=2e-5), 3)


@pytest.mark.parametrize("stage", STAGES)
def test_a_round_survives_lost_devices_at_any_stage(stage):
    strategy, grid = Listening(), devices(5, lost={4: stage, 5: stage})
    summed = [1, 2, 3, 4, 5] if stage == "unmask" else [1, 2, 3]
    assert trained(grid, strategy=strategy) == pytest.approx(np.mean(summed) / 1000, abs=2e-5)
    assert sorted(n for n, reply in strategy.replies.items() if not reply.has_error()) == summed
    assert len(strategy.replies) == 5
    assert strategy.replies[2].content["fedasr-sum"] == ConfigRecord({"devices": len(summed)})


def test_a_round_survives_one_loss_at_each_stage_with_neighborhoods_smaller_than_it(monkeypatch):
    monkeypatch.setattr("fedasr.flower.secure_sum.Terms.neighborhood", lambda self, n: (9, 5))
    grid = devices(12, lost=dict(zip(range(8, 13), reversed(STAGES), strict=True)))
    assert trained(grid) == pytest.approx(0.0045, abs=2e-5)


@pytest.mark.parametrize("stage", STAGES[:3])
def test_a_round_that_halts_before_the_confirmation_costs_no_budget(stage):
    grid = devices(4, lost={3: stage, 4: stage})
    assert trained(grid, rounds=3) is None
    grid.lost = {}
    assert trained(grid, rounds=3) == pytest.approx(0.005, abs=3e-5)


def test_secure_agg_in_the_spec_raises_the_fewest_devices_in_a_sum():
    spec = f"secure-agg:cohort=4+{FAINT}"
    assert trained(devices(4, spec, lost={4: "mask"}), spec) is None


def test_only_what_the_owner_allows_reaches_the_strategy():
    def result(**options):
        secure = fedasr.SecureAggregation(strategy := Listening(), FAINT)
        done = secure.start(devices(3, **options), record(w=START), num_rounds=1)
        evaluated = [dict(metrics) for metrics in done.evaluate_metrics_clientapp.values()]
        return dict(strategy.replies[2].content["metrics"]), evaluated

    assert result() == ({"num-examples": 1}, [])
    assert result(allow=["loss", "evaluate"]) == ({"num-examples": 1, "loss": 0.25}, [{"wer": 0.5}])


def test_a_device_without_the_mod_is_left_out():
    protected, bare = devices(4), stepping_app(lambda m, c, call: Message(m.content, reply_to=m))
    grid = fleet(lambda m, c: (bare if c.node_id == 4 else protected.client)(m, c), 4)
    assert trained(grid, strategy=FedAvg(fraction_evaluate=0)) == pytest.approx(0.002, abs=2e-5)


@pytest.mark.parametrize("spec", ["", "clip", "distributed-dp:epsilon=1,cohort=4+topk"])
def test_both_lines_refuse_a_spec_without_a_guarantee(spec):
    with pytest.raises(fedasr.InputError):
        fedasr.secure_mod(spec)
    with pytest.raises(fedasr.InputError):
        fedasr.SecureAggregation(FedAvg(), spec)


@pytest.mark.parametrize("is_summed", [True, False])
def test_integer_buffers_take_no_part_after_fedavg_has_made_floats_of_them(is_summed):
    spec = FAINT if is_summed else "local-dp:epsilon=1e9,norm=0.1,updates=2"
    app = ClientApp(mods=[(fedasr.secure_mod if is_summed else fedasr.defense_mod)(spec)])

    @app.train()
    def train(message, context):
        sent = {name: array.numpy() for name, array in message.content["arrays"].items()}
        moved = {name: sent[name] + 0.01 for name in ("w", "bias")}
        arrays = record(**moved, steps=sent["steps"].astype(int) + 50, ids=np.arange(9))
        return Message(RecordDict({"arrays": arrays}), reply_to=message)

    strategy = fedasr.SecureAggregation(FedAvg(), spec) if is_summed else FedAvg()
    start = record(w=START, bias=np.zeros(2), steps=np.array(7), ids=np.arange(9))
    w, bias, steps, ids = strategy.start(fleet(app, 3), start, 2).arrays.to_numpy_ndarrays()
    assert [*(w - START), *bias] == pytest.approx([0.02] * 8, abs=1e-4)
    assert [steps, *ids] == pytest.approx([7, *range(9)], abs=1e-12)


def test_a_guards_refusal_halts_the_round_and_costs_no_budget():
    grid = devices(3, guard=fedasr.Guard({"w": torch.from_numpy(START)}, ["w"]))
    assert trained(grid, strategy=(strategy := Listening()), rounds=3, start=START + 9) is None
    assert "the device's guard refused the weights" in strategy.replies[1].error.reason
    assert trained(grid, rounds=2) == pytest.approx(0.004, abs=3e-5)
