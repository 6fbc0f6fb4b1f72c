"""The two lines on the Message API, with a server that follows the protocol."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAdam, FedAvg, Strategy

import fedasr
from fedasr.defenses.specs import parse_defenses
from fedasr.flower.secure_sum import PACKET, Keys, Packet
from tests.secure_sum import fleet, record, stage_of, stepping_app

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


@pytest.mark.parametrize("stage", STAGES)
def test_a_round_survives_lost_devices_at_any_stage(stage):
    strategy, grid = Listening(), devices(5, lost={4: stage, 5: stage})
    summed = [1, 2, 3, 4, 5] if stage in ("confirm", "unmask") else [1, 2, 3]
    assert trained(grid, strategy=strategy) == pytest.approx(np.mean(summed) / 1000, abs=2e-5)
    assert sorted(n for n, reply in strategy.replies.items() if not reply.has_error()) == summed
    assert len(strategy.replies) == 5
    assert strategy.replies[2].content["fedasr-sum"] == ConfigRecord({"devices": len(summed)})


def test_a_round_survives_one_loss_at_each_stage_with_neighborhoods_smaller_than_it(monkeypatch):
    monkeypatch.setattr("fedasr.flower.secure_sum.Terms.neighborhood", lambda self, n: (9, 5))
    grid = devices(12, lost=dict(zip(range(8, 13), reversed(STAGES), strict=True)))
    assert trained(grid) == pytest.approx(0.005, abs=2e-5)


@pytest.mark.parametrize("stage", STAGES[:2])
def test_a_round_that_halts_before_the_training_warns_and_costs_no_budget(stage, caplog):
    grid = devices(4, lost={3: stage, 4: stage})
    assert trained(grid, rounds=3) is None
    assert (
        caplog.text.count(f"halted, and the model stays as it was: it had 2 devices at {stage}")
        == 3
    )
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
        (metrics,) = strategy.replies[2].content.metric_records.values()
        return dict(metrics), evaluated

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


def masked(change):
    return lambda r: r.content.update(
        masked=ArrayRecord([change(r.content["masked"]["0"].numpy())])
    )


def packet(**changes):
    return lambda r: r.content.update(
        {PACKET: Packet.read(r).model_copy(update=changes).as_record()}
    )


def wrong_shares(reply):
    packet(shares=dict.fromkeys(Packet.read(reply).shares, b"7"))(reply)


def with_metrics(**values):
    return lambda r: r.content.update(metrics=MetricRecord(values))


@pytest.mark.parametrize(
    ("stage", "spoil", "summed"),
    [
        ("setup", packet(roster={}), 0.003),
        ("setup", packet(roster={1: Keys(mask=bytes(32), cipher=bytes(32))}), 0.003),
        ("setup", lambda r: r.content.update({PACKET: ConfigRecord({"json": 7})}), 0.003),
        ("setup", lambda r: r.content.update({PACKET: MetricRecord()}), 0.003),
        ("share", packet(sealed={1: b""}), 0.003),
        ("mask", masked(lambda values: values[:-1]), 0.003),
        ("mask", masked(lambda values: values.astype(float)), 0.003),
        ("mask", lambda r: setattr(r.content["masked"]["0"], "data", b"junk"), 0.003),
        ("mask", lambda r: r.content.pop("masked"), 0.003),
        ("mask", packet(names=["unknown"]), 0.003),
        ("mask", packet(sends="differences"), 0.003),
        ("mask", with_metrics(), 0.003),
        ("mask", with_metrics(**{"num-examples": -3}), 0.003),
        ("mask", with_metrics(**{"num-examples": [1]}), 0.003),
        ("mask", masked(lambda values: values[::-1].copy()), None),
        ("confirm", packet(sealed={}), 0.0025),
        ("confirm", packet(sealed=dict.fromkeys(range(1, 5), b"junk")), 0.0025),
        ("unmask", packet(shares={}), 0.0025),
        ("unmask", wrong_shares, None),
    ],
)
def test_one_malformed_reply_loses_its_device_or_drops_the_sum(
    stage, spoil, summed, caplog, monkeypatch
):
    def client(message, context):
        reply = sound.client(message, context)
        if context.node_id == 1 and stage_of(message) == stage:
            spoil(reply)
        return reply

    # The server reads shares in the order of the devices, which FedAvg would shuffle.
    monkeypatch.setattr("random.sample", lambda nodes, count: sorted(nodes)[:count])
    sound = devices(4)
    moved = trained(fleet(client, 4))
    assert moved == pytest.approx(summed, abs=2e-5)
    assert ("the masks do not cancel" in caplog.text) == (summed is None)


def test_one_device_cannot_crash_the_server_with_a_header_or_a_list():
    def client(message, context):
        reply = sound.client(message, context)
        if stage_of(message) == "mask" and context.node_id == 1:
            (array,) = next(iter(reply.content.array_records.values())).values()
            array.data = array.data.replace(b"}", b"(", 1)
        if stage_of(message) == "mask" and context.node_id == 2:
            reply.content["m"]["loss"] = [0.25]
        return reply

    sound = devices(7, allow=["loss"])
    assert trained(fleet(client, 7)) == pytest.approx(0.005, abs=2e-5)


def test_a_guards_refusal_halts_the_round_and_costs_no_budget():
    grid = devices(3, guard=fedasr.Guard({"w": torch.from_numpy(START)}, ["w"]))
    assert trained(grid, strategy=(strategy := Listening()), rounds=3, start=START + 9) is None
    assert "the device's guard refused the weights" in strategy.replies[1].error.reason
    assert trained(grid, rounds=2) == pytest.approx(0.004, abs=3e-5)
