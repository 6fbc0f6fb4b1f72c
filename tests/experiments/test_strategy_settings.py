"""A strategy's settings: those that it sends to devices, and those in its name."""

import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp.strategy import (
    DifferentialPrivacyServerSideFixedClipping,
    FedAdam,
    FedAvg,
    FedMedian,
)

import fedasr
from server.audit.kept import KeptCapture
from tests import speech
from tests.experiments.test_kept import Drift
from tests.federation import drawn, gradient, plus, reply_with, sent_in
from tests.grid import DirectGrid

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def options(options, shallow_models):
    return options | {"model": shallow_models["wav2vec2"], "max_per_class": 4, "folds": 2}


class Setting(FedAvg):
    """It sends each node the settings that a function of the round and the node gives."""

    def __init__(self, settings):
        super().__init__(fraction_evaluate=0)
        self.settings = settings

    def configure_train(self, number, arrays, config, grid):
        own = {node: ConfigRecord(self.settings(number, node)) for node in grid.get_node_ids()}
        return [
            Message(RecordDict({"arrays": arrays, "config": c}), n, "train") for n, c in own.items()
        ]


def test_settings_that_follow_the_class_are_no_leak(options, tmp_path):
    options |= {"max_per_class": 12, "attack": "gram", "keep": "features"}
    assert fedasr.audit(**options).verdict == "leaks"
    labels = KeptCapture(options["out"] / "capture").index.parts["gender"].plan.labels
    step = {int(node): 1 + (label == "male") for node, label in labels.items()}
    for settings, follows in [
        (lambda _, n: {"clipping_norm": 1e-4 * step[n], "lr": 1e-5 + 1e-9 * n}, True),
        (lambda _, n: {"lr": 1e-5 * step[n] + 1e-9 * n}, True),
        (lambda _, n: {"proximal-mu": 0.1, "lr": 1e-5 + 1e-9 * n, "unread": step[n]}, False),
    ]:
        audited = fedasr.audit(**options, strategy=Setting(settings))
        for result in (audited, fedasr.evaluate(options["out"], attribute="gender")):
            codes = [reason.code for reason in result.reasons]
            assert ("sent-by-class" in codes, "other-weights" in codes) == (follows, True)
            assert result.verdict == ("inconclusive" if follows else "leaks")


@pytest.mark.parametrize(
    ("settings", "verdict"),
    [
        (lambda number, node: {"task": int(node > 8), "id": node}, "inconclusive"),
        (lambda number, node: {"task": int(node > 8 and number > 1)}, "inconclusive"),
        (lambda number, node: {"lr": 1 / number, "id": node}, "leaks"),
    ],
)
def test_an_apps_settings_that_follow_the_class_are_no_leak(tmp_path, settings, verdict):
    def client(message, context):
        node = context.node_id
        task = message.content["config"].get("task", int(node > 8))
        update = plus(gradient(task, norm=1), gradient(100 + node, 0.3), drawn(100 + node, 1e-4))
        return reply_with(message, plus(sent_in(message), update))

    adversary = fedasr.PassiveAdversary(Setting(settings), out=tmp_path / "c")
    adversary.start(DirectGrid(client, 16), ArrayRecord(drawn(0)), num_rounds=2)
    rows = [{"speaker": n, "gender": "fm"[n > 8]} for n in range(1, 17)]
    labels = speech.write_table(tmp_path / "l.csv", rows)
    result = fedasr.evaluate(tmp_path / "c", labels=labels, attribute="gender")
    is_doubted = "sent-by-class" in [reason.code for reason in result.reasons]
    assert (result.verdict, is_doubted) == (verdict, verdict != "leaks")


def test_objects_that_differ_in_their_settings_differ_in_name(options):
    def name(strategy):
        return str(fedasr.AuditConfig(**options, strategy=strategy).strategy)

    assert name(FedAdam()) == "object:FedAdam"
    assert name(FedAdam(eta=1e-4)) == "object:FedAdam(eta=0.0001)"
    wrapper = DifferentialPrivacyServerSideFixedClipping
    for inner, shown in [(FedAvg(0.5), "FedAvg(fraction_train=0.5)"), (FedMedian(), "FedMedian")]:
        assert name(wrapper(inner, 1.0, 2.0, 3)) == (
            f"object:{wrapper.__name__}(strategy={shown} noise_multiplier=1.0 clipping_norm=2.0 "
            "num_sampled_clients=3)"
        )
    assert name(Setting([1, 2])).endswith(" settings=[1 2])")
    many = {"fraction_train": 0.5, "fraction_evaluate": 0, "min_train_nodes": 3, "eta": 1}
    assert len({name(FedAdam(**many, tau=tau)) for tau in (1, 2, 2)}) == 2
    assert len({name(Setting({"lr": lr, "of": Drift()})) for lr in (1, 2, 2)}) == 2
