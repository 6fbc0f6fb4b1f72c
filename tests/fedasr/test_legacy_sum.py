"""`defense_mod` behind Flower's own SecAgg+, and the settings for it."""

import pickle
import sys
from copy import deepcopy

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.server.workflow import SecAggPlusWorkflow

import fedasr
from fedasr.errors import InputError
from fedasr.flower import secagg
from fedasr.flower.secagg import secagg_settings
from tests.fedasr.test_mod import legacy_app
from tests.secure_sum import fleet, legacy_round, record, stage_of

SPEC = "distributed-dp:epsilon=8,norm=0.001,cohort=4"
UPDATE = np.full(20_000, 1e-5, np.float32)
SHARE = 2 * 0.001 * 0.6002 / 2
PROTOCOL = "secaggplus_configs"
ROOMY = secagg_settings(SPEC, per_round=5, dropouts=0.2)


def devices(count=4, lost=None, arrays=(UPDATE,)):
    mods = [secaggplus_mod, fedasr.defense_mod(SPEC, sends="differences")]
    return fleet(legacy_app(mods, list(arrays)), count, lost)


def summed(grid, workflow=SecAggPlusWorkflow, **settings):
    return legacy_round(grid, [np.ones_like(UPDATE)], workflow(**settings))


def tampering(grid, stage, change):
    """`change` gets device 1's message of that stage, and its context, before the device does."""
    honest = grid.client

    def client(message, context):
        if context.node_id == 1 and stage_of(message) == stage:
            change(message := deepcopy(message), context, honest)
        return honest(message, context)

    grid.client = client
    return grid


@pytest.fixture
def unchecked_flower(monkeypatch):
    """Flower as a new process finds it."""
    flower = sys.modules[secaggplus_mod.__module__]
    secagg.RoundCheck()
    monkeypatch.delattr(flower, "fedasr_checked")
    for name in ("_setup", "_unmask"):
        monkeypatch.setattr(flower, name, getattr(flower, name).__closure__[0].cell_contents)
    return flower


def test_the_mean_has_the_clipped_update_and_the_stated_noise():
    (mean,) = summed(devices(), **secagg_settings(SPEC))
    assert mean.std() == pytest.approx(SHARE / 2, rel=0.03)
    assert mean.mean() == pytest.approx(0.001 / np.sqrt(20_000), abs=1.2e-5)


def test_every_value_in_the_sum_has_noise_of_its_own():
    start = [np.ones((50, 50), "f4"), np.ones((50, 50), "f4"), np.ones(2500, int)]
    grid = devices(arrays=[np.zeros_like(array) for array in start])
    one, twin, counters = legacy_round(grid, start, SecAggPlusWorkflow(**secagg_settings(SPEC)))
    assert (one - twin).std() == pytest.approx(SHARE / 2**0.5, rel=0.08)
    assert counters.std() == pytest.approx(SHARE / 2, rel=0.08)


def test_listed_first_it_sends_nothing(caplog):
    mods = [fedasr.defense_mod(SPEC, sends="differences"), secaggplus_mod]
    assert summed(fleet(legacy_app(mods, [UPDATE]), 4), **secagg_settings(SPEC)) is None
    assert "List it last" in caplog.text


@pytest.mark.parametrize("kind", ["train.tune", "train.default"])
@pytest.mark.parametrize("records", [{}, {PROTOCOL: ConfigRecord()}])
def test_a_named_action_is_withheld_even_in_the_middle_of_a_round(kind, records):
    app = ClientApp(mods=[secaggplus_mod, fedasr.defense_mod(SPEC, sends="differences")])
    app.train(kind.partition(".")[2])(lambda m, context: Message(m.content, reply_to=m))
    replies = []

    def interject(message, context, honest):
        content = RecordDict({"arrays": record(w=UPDATE), **records})
        replies.append(fleet(app, 1).client(Message(content, 1, kind), context))

    summed(tampering(devices(), "collect_masked_vectors", interject), **secagg_settings(SPEC))
    assert "only in a secure sum" in replies[0].error.reason


@pytest.mark.parametrize(
    ("clients", "settings", "cause"),
    [
        (3, {}, "the round has 3 clients, and the noise needs 4"),
        (4, {"reconstruction_threshold": 0.5}, "2 of 4 shares would open a sum of fewer than 4"),
        (8, {"reconstruction_threshold": 0.5}, "no majority"),
        (6, {"num_shares": 3}, "3 of 3 shares"),
        (4, {"max_weight": 1000.0}, "round or cut"),
        (4, {"clipping_range": 0.001}, "round or cut"),
        (4, {"quantization_range": 2**28}, "round or cut"),
        (4, {"modulus_range": 2**23}, "round or cut"),
    ],
)
def test_a_round_that_would_lose_the_noise_is_refused(clients, settings, cause):
    assert summed(grid := devices(clients), **secagg_settings(SPEC) | settings) is None
    assert len(grid.raised) == clients
    assert cause in grid.raised[0]


def test_one_neighbor_listed_many_times_is_refused():
    def repeat(message, context, honest):
        for key in ("srcs", "ctxts"):
            message.content[PROTOCOL][key] = message.content[PROTOCOL][key][:1] * 3

    summed(grid := tampering(devices(), "collect_masked_vectors", repeat), **secagg_settings(SPEC))
    assert "different neighbors" in grid.raised[0]


@pytest.mark.parametrize(
    "lists", [{"dead_nids": [2]}, {"active_nids": [1] * 4, "dead_nids": [2, 3, 4]}]
)
def test_a_device_gives_no_two_shares_for_one_neighbor(lists):
    grid = tampering(devices(), "unmask", lambda m, *_: m.content[PROTOCOL].update(lists))
    assert summed(grid, **secagg_settings(SPEC)) is None
    assert "named a device twice" in grid.raised[0]


@pytest.mark.parametrize("stage", ["collect_masked_vectors", "unmask"])
def test_a_supernode_answers_once_though_it_has_two_copies_of_its_keys(
    stage, tmp_path, monkeypatch
):
    monkeypatch.setattr(sys, "argv", ["/bin/flwr-clientapp"])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    grid = tampering(devices(), stage, lambda m, context, honest: honest(m, deepcopy(context)))
    for node, context in grid.contexts.items():
        context.node_config["fedasr-budget"] = str(tmp_path / str(node))
    summed(grid, **secagg_settings(SPEC))
    assert "answered before" in grid.raised[0]


def test_a_mod_that_is_made_too_late_to_check_the_shares_sends_nothing(unchecked_flower):
    def late(message, context, call_next):
        return fedasr.defense_mod(SPEC, sends="differences")(message, context, call_next)

    grid = fleet(legacy_app([secaggplus_mod, late], [UPDATE]), 4)
    assert summed(grid, **secagg_settings(SPEC)) is None
    assert "Make it with the app" in grid.raised[0]


def test_a_worker_that_is_sent_the_app_checks_the_shares_too(unchecked_flower):
    pickle.loads(pickle.dumps(object.__new__(secagg.RoundCheck)))
    assert unchecked_flower._unmask.__name__ == "checked_unmask"


@pytest.mark.parametrize("stage", ["setup", "share_keys", "collect_masked_vectors", "unmask"])
def test_the_surviving_workflow_outlasts_a_loss_at_any_stage(stage):
    (mean,) = summed(devices(5, {3: stage}), secagg.SurvivingWorkflow, **ROOMY)
    assert mean.std() == pytest.approx(SHARE / np.sqrt(4 + (stage == "unmask")), rel=0.03)


@pytest.mark.parametrize("stage", ["setup", "share_keys"])
def test_a_round_that_flowers_workflow_must_give_up_costs_no_budget(stage):
    grid = devices(5, {3: stage})
    assert summed(grid, **ROOMY) is None
    grid.lost = {3: "collect_masked_vectors"}
    assert summed(grid, **ROOMY) is not None


@pytest.mark.parametrize("clients", [2, 500, 1023, 1024, 100_000])
def test_the_sum_never_wraps_around(clients):
    settings = secagg_settings(f"distributed-dp:epsilon=3,cohort={clients}")
    assert clients * settings["quantization_range"] < settings["modulus_range"]


def test_more_dropouts_than_the_cohort_leaves_room_for_are_refused():
    with pytest.raises(InputError, match="needs 450 clients"):
        secagg_settings("distributed-dp:epsilon=3,cohort=450", per_round=500, dropouts=0.2)
