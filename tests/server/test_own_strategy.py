"""Flower's strategies, and a user's own, on the simulated devices."""

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.strategy_utils import sample_nodes

import clients.app
import fedasr
from fedasr.models.provenance import trained_speakers
from fedasr.models.weights import open_weights
from fedasr.options.studies import TrainConfig
from server.engines.flower import FlowerEngine
from server.federation.loop import TAU
from server.federation.runtime import runtime_for
from server.training.training import training_job
from tests import tones
from tests.grid import DirectGrid

pytestmark = pytest.mark.usefixtures("no_figures")
STOCK = "flwr.serverapp.strategy:"


def flat(arrays):
    return np.concatenate([arrays[name].numpy().ravel() for name in sorted(arrays)])


START = flat(tones.Recognizer().build().state_dict())


class Watching(flower.FedAvg):
    """It notes each reply's metrics, and its difference from what that device was sent."""

    def __init__(self, **options):
        super().__init__(**options)
        self.updates, self.metrics, self.evaluated = [], [], []

    def sends(self, node, arrays):
        return arrays

    def configure_train(self, server_round, arrays, config, grid):
        nodes = [
            m.metadata.dst_node_id
            for m in super().configure_train(server_round, arrays, config, grid)
        ]
        self.sent = {node: self.sends(node, arrays) for node in nodes}
        return [
            Message(RecordDict({"arrays": own, "config": config}), node, "train")
            for node, own in self.sent.items()
        ]

    def aggregate_train(self, server_round, replies):
        for reply in (reply for reply in replies if reply.has_content()):
            sent = self.sent[reply.metadata.src_node_id]
            self.updates.append(flat(reply.content["arrays"]) - flat(sent))
            self.metrics.append(dict(reply.content["metrics"]))
        return super().aggregate_train(server_round, replies)

    def aggregate_evaluate(self, server_round, replies):
        self.evaluated += [dict(reply.content["metrics"]) for reply in replies]


class Personal(Watching):
    def sends(self, node, arrays):
        rng = np.random.default_rng(node)
        moved = {n: a.numpy() + rng.normal(0, 0.003, a.shape) for n, a in arrays.items()}
        return ArrayRecord({name: Array(array.astype("f4")) for name, array in moved.items()})


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Five of these speakers train."""
    return tones.write_corpus(tmp_path_factory.mktemp("tones"), speakers=10, utterances=2)


@pytest.fixture
def training(corpus, tmp_path):
    return {
        "corpus": corpus,
        "model": "tests.tones:Recognizer",
        "attribute": "none",
        "engine": "local",
        "precision": "fp32",
        "optimizer": "sgd",
        "lr": 0.01,
        "rounds": 1,
        "test_utterances": 1,
        "out": tmp_path / "out",
    }


@pytest.fixture
def step(training):
    """Trains, and returns how far the saved weights have moved."""

    def step(strategy, **changes):
        fedasr.train(**training | changes, strategy=strategy)
        return flat(open_weights(training["out"] / "model")) - START

    return step


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("fedavg", f"{STOCK}FedAvg"),
        ("fedadam", lambda: flower.FedAdam(eta=1e-4, tau=TAU)),
        ("fedprox", flower.FedProx(proximal_mu=0.01)),
    ],
)
def test_at_equal_settings_flowers_strategy_trains_the_weights_that_ours_does(step, ours, theirs):
    settings = {"rounds": 3, "per_round": 2, "steps": 2, "lr": 1}
    expected = step(ours, **settings)
    assert np.abs(step(theirs, **settings) - expected).max() < np.abs(expected).max() / 200


def test_each_stock_strategy_aggregates_the_replies_as_its_name_says(step):
    mean = step(watching := Watching())
    updates = np.array(watching.updates)
    losses = np.array([metrics["train_loss"] for metrics in watching.metrics])
    norms = np.linalg.norm(updates, axis=1)
    # In Li et al. (2020) with q = 1, at the devices' learning rate.
    fair = (losses @ updates / 0.01) / np.sum((norms / 0.01) ** 2 + losses / 0.01)
    expected = [
        (flower.FedMedian, np.median(updates, axis=0)),
        (flower.FedTrimmedAvg, np.sort(updates, axis=0)[1:-1].mean(0)),
        (flower.Bulyan, mean),
        (flower.MultiKrum(num_nodes_to_select=5), mean),
        (flower.FedAvgM(server_learning_rate=2), 2 * mean),
        (flower.FedAdagrad(eta=1, tau=1), mean / (abs(mean) + 1)),
        (flower.FedYogi(eta=1, tau=1), 0.1 * mean / (0.1 * abs(mean) + 1)),
        (flower.QFedAvg(client_learning_rate=0.01, q=1), fair),
    ]
    for strategy, change in expected:
        assert step(strategy) == pytest.approx(change, abs=2e-6), strategy
    for picks_one in (flower.Krum, flower.FedXgbCyclic):
        assert np.abs(updates - step(picks_one)).max(1).min() < 1e-6

    limit = float(norms.min() / 2)
    clipped = (updates * (limit / norms)[:, None]).mean(0)
    for side in ("Client", "Server"):
        fixed = getattr(flower, f"DifferentialPrivacy{side}SideFixedClipping")
        assert step(fixed(flower.FedAvg(), 0, limit, 5)) == pytest.approx(clipped, abs=2e-6)
        adaptive = getattr(flower, f"DifferentialPrivacy{side}SideAdaptiveClipping")
        strategy = adaptive(flower.FedAvg(), 0, 5, initial_clipping_norm=limit)
        assert step(strategy) == pytest.approx(clipped, abs=2e-6)
        # Flower moves the norm by the share of the updates that were clipped, here all.
        assert strategy.clipping_norm == pytest.approx(limit * np.exp(-0.2 * 0.5))


class Waiting(flower.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        sample_nodes(grid, 6, 6)


@pytest.mark.parametrize(
    ("strategy", "changes", "lack"),
    [
        (f"{STOCK}QFedAvg", {}, "client_learning_rate"),
        (f"{STOCK}FedXgbBagging", {}, "exactly one Array"),
        (f"{STOCK}Bulyan", {"per_round": 2}, "more replies a round"),
        (f"{STOCK}Result", {}, "is not a flwr.serverapp.strategy.Strategy"),
        (flower.FedAvg(min_evaluate_nodes=6), {}, "min_evaluate_nodes=6, and only 5"),
        (Waiting, {}, "keeps waiting"),
        (flower.FedAvg, {"server_rate": 2}, "no use for --server-rate"),
        (flower.QFedAvg(0.1), {"defense": "local-dp:epsilon=1"}, "send no metric"),
        ("fedavg", {}, "--per-round is required"),
    ],
)
def test_a_strategy_that_cannot_run_is_refused_with_what_it_lacks(
    step, monkeypatch, strategy, changes, lack
):
    monkeypatch.setattr("flwr.serverapp.strategy.strategy_utils.sleep", lambda seconds: None)
    monkeypatch.setattr("server.federation.grid._PATIENCE_SECONDS", 0)
    with pytest.raises(fedasr.InputError, match=lack):
        step(strategy, **changes)


def test_a_round_that_would_not_fit_in_memory_is_refused_before_any_work(step, monkeypatch):
    monkeypatch.setattr("server.federation.grid.memory_limit", lambda: 10**9 + 10**4)
    monkeypatch.setattr("clients.client.train", None)
    monkeypatch.setattr("server.training.curve.Curve.starts", None)
    with pytest.raises(fedasr.InputError, match="5 of them need"):
        step(flower.FedAvg)


def test_the_seed_fixes_whom_a_strategy_picks_and_only_those_are_members(step, training):
    one, other = (step(flower.FedAvg(fraction_train=0.4)) for _ in range(2))
    assert (one == other).all()
    assert len(trained_speakers(str(training["out"] / "model"))) == 2


def test_devices_evaluate_the_weights_that_they_are_sent(training):
    training |= {"rounds": 2, "lr": 0.1, "utterances": 1}
    result = fedasr.train(**training, strategy=(watching := Watching()))
    assert any("eval_loss, which no attack read" in line for line in result.warnings)
    # Each speaker trains on one utterance, so round 2 starts with the loss that was evaluated.
    evaluated = sorted(metrics["eval_loss"] for metrics in watching.evaluated[:5])
    assert evaluated == pytest.approx(sorted(m["train_loss"] for m in watching.metrics[5:]))


def test_a_device_stops_at_its_budget_and_sends_no_loss(training):
    training |= {"rounds": 3, "utterances": 2, "defense": "local-dp:epsilon=1e6,updates=2"}
    result = fedasr.train(**training, strategy=(watching := Watching()))
    assert watching.metrics == [{"num-examples": 1}] * 10
    assert result.guarantee.updates == 2
    assert any("5 requests" in line and "budget" in line for line in result.warnings)
    assert (result.rounds[-1].round, result.rounds[-1].wer) == (3, result.wer)


def test_under_a_secure_sum_a_strategy_gets_only_the_mean(step):
    mean = step(Watching())
    step(watching := Watching(), defense="secure-agg:cohort=5")
    assert np.array(watching.updates) == pytest.approx(np.tile(mean, (5, 1)), abs=1e-6)
    with pytest.raises(fedasr.InputError, match="too few devices replied"):
        step(Watching(fraction_train=0.4), defense="secure-agg:cohort=5")


def test_a_device_clips_its_update_from_the_weights_that_it_was_sent(step):
    step(personal := Personal(), defense="clip:norm=0.001")
    assert np.linalg.norm(personal.updates, axis=1) == pytest.approx([0.001] * 5, rel=0.01)


def test_the_audits_on_the_way_doubt_a_learning_rate_that_the_strategy_has_changed(options):
    class Faster(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            config["lr"] = 1e-3
            return super().configure_train(server_round, arrays, config, grid)

    small = {"rounds": 1, "per_round": 2, "test_utterances": 1, "max_per_class": 2}
    result = fedasr.train(**options | small, strategy=Faster(fraction_evaluate=0))
    assert [each.code for each in result.rounds[-1].notes["gender"].reasons] == ["other-training"]


def test_a_loop_of_the_strategys_own_is_followed(step):
    class OwnLoop(flower.FedAvg):
        def start(self, grid, initial_arrays, num_rounds, **others):
            arrays = initial_arrays
            for number in range(num_rounds):
                ids = grid.push_messages(
                    self.configure_train(number, arrays, flower.strategy.ConfigRecord(), grid)
                )
                arrays, _ = self.aggregate_train(number, grid.pull_messages(ids))
            return flower.Result(arrays=arrays)

    expected = step("fedavg", rounds=2, per_round=2)
    assert step(OwnLoop, rounds=2, per_round=2) == pytest.approx(expected, abs=1e-6)


def test_both_engines_train_the_same_under_a_strategy(training, tmp_path):
    training |= {"strategy": f"{STOCK}FedMedian", "rounds": 2}
    config = TrainConfig(**training | {"out": tmp_path / "flower"})
    engine = FlowerEngine(config.clients, DirectGrid(clients.app.app, 2, config.to_run_config()))
    with runtime_for(config, engine) as runtime:
        (result,) = training_job(config, runtime).run()
    assert result.model_hash == fedasr.train(**training).model_hash


@pytest.fixture
def auditing(options, shallow_models):
    return options | {"model": shallow_models["wav2vec2"], "max_per_class": 6, "folds": 3}


def test_an_audit_measures_each_update_from_what_its_device_was_sent(auditing):
    lengths = []

    class Longest:
        def featurize(self, tensor):
            lengths.append(float(tensor.delta.abs().max()))
            return torch.zeros(1)

        def classifier(self):
            return None

    auditing |= {"attack": ["gram", "centroid", Longest]}
    result = fedasr.audit(**auditing, strategy=Personal(fraction_evaluate=0))
    # One step of AdamW moves no weight further than the learning rate.
    assert max(lengths) == pytest.approx(1e-5, rel=0.05)
    assert (result.attacks["gram"].verdict, result.run.trained) == ("leaks", 12)
    assert "other-weights" in [reason.code for reason in result.reasons]


def test_an_audit_scores_only_the_devices_that_the_strategy_picks(auditing, pairs):
    some = {"fraction_train": 0.4, "fraction_evaluate": 0}
    auditing |= {"corpus": pairs, "attribute": "", "attack": "gram,voice,label-set", "rounds": 2}
    overview = fedasr.audit(
        **auditing, strategy=lambda: flower.FedAvg(**some | {"fraction_train": 0.7})
    )
    assert list(overview.questions) == ["speaker", "text", "gender"]
    watching = Watching(**some)
    result = fedasr.audit(
        **auditing | {"attribute": "gender", "attack": "gram", "rounds": 1}, strategy=watching
    )
    assert (result.n_targets, len(watching.updates)) == (9, 9)
    assert "never picked 15 devices" in " ".join(result.warnings)
    one = flower.FedAvg(fraction_train=0.01, fraction_evaluate=0, min_train_nodes=1)
    with pytest.raises(fedasr.AuditError, match="picked so few devices"):
        fedasr.audit(
            **auditing | {"attribute": "gender", "attack": "gram", "rounds": 1}, strategy=one
        )
    with pytest.raises(fedasr.InputError, match="every device the same message"):
        fedasr.audit(
            **auditing | {"attribute": "gender", "attack": "gram"}, cohort=2, strategy=watching
        )
