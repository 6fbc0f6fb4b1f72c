import json
import math
import re
import shlex
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

import clients.client
import fedasr
from experiments.studies.pricing import Pricing
from experiments.studies.recommend.costs import cost_of
from experiments.studies.recommend.search import Candidate, Search, privacy_spec
from experiments.studies.recommend.study import prepare_study
from fedasr.defenses.deployment import Deployment, ServerRule
from fedasr.defenses.grammar import Step
from fedasr.defenses.in_training import Biases, fit_bases
from fedasr.defenses.specs import parse_defenses
from fedasr.errors import InputError
from fedasr.models.families import open_model
from fedasr.options.base import Speech
from fedasr.options.studies import RecommendConfig
from fedasr.planning.held_out import split_speakers
from fedasr.progress import silent
from fedasr.report.recommendation import headline
from fedasr.report.render import render
from fedasr.report.terminal import ProgressBar
from fedasr.statistics.wer import WordErrors
from fedasr.storage.sealed import sealed
from fedasr.training.local_training import LocalTraining
from server.engines.local import LocalEngine
from server.federation.runtime import runtime_for
from server.training.federated import Diverged, TrainingPlan
from tests import speech, tones
from tests.releases.stored import stored

LARGE = {"devices": 5000, "per_round": 500, "rounds": 200}


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tones")
    public = tones.write_corpus(folder / "public", speakers=4, utterances=2, seed=1)
    return {"corpus": tones.write_corpus(folder / "private"), "public_corpus": public}


@pytest.fixture
def asked(corpora, tmp_path):
    quick = {"model": "tests.tones:Recognizer", "simulated_updates": 64, "precision": "fp32"}
    return corpora | LARGE | quick | {"out": tmp_path / "a+b,c"}


@pytest.fixture
def few(asked):
    """Of the smallest search that finds a recipe."""
    del asked["public_corpus"]
    return asked | {"train": "biases", "simulated_updates": 16}


@pytest.fixture
def fewest(few, tmp_path):
    return few | {"corpus": tones.write_corpus(tmp_path / "four", 4, utterances=1, seed=2)}


@pytest.fixture
def trainings(monkeypatch):
    calls, train = [], clients.client.train
    monkeypatch.setattr(clients.client, "train", lambda *args: calls.append(1) or train(*args))
    return calls


def test_a_recipe_is_proven_priced_and_found_again_without_training(
    run, asked, trainings, monkeypatch, blank_figures
):
    # As for a published checkpoint. Nothing is stored of a user's own model.
    monkeypatch.setattr(RecommendConfig, "plugins", [])
    done = run("recommend", **asked, repeats=2)
    assert done.code == 0, done.text
    result = json.loads((asked["out"] / "result.json").read_text())
    recipe = result["recommended"]
    assert (result["kind"], recipe["updates_per_device"]) == ("recommendation", 20)
    assert 0.649 < recipe["bound"] <= 0.65
    assert recipe["bound"] == pytest.approx(norm.cdf(math.sqrt(20) / recipe["noise_multiplier"]))
    assert parse_defenses(recipe["spec"]).guarantee.epsilon == recipe["epsilon"]
    assert max(recipe["wer"], result["wer_undefended"]) < result["wer_untrained"]
    tried = {trial["trains"][:6] for trial in result["trials"]}
    assert tried == {"all we", "biases", "a subs"}
    assert {trial["utterances"] for trial in result["trials"]} == {1, 10}
    untrusted = result["recommended_untrusted"]
    defenses = parse_defenses(untrusted["spec"])
    assert defenses.cohort == 1
    assert re.fullmatch(r"secure-agg:cohort=434,enrolled=true\+.*,cohort=409", recipe["mod_spec"])
    assert 0.649 < defenses.guarantee.alone().bound(0.5) == untrusted["bound"] <= 0.65
    assert untrusted["updates_per_device"] * 5000 >= untrusted["deployment"]["rounds"] * 500
    assert max(untrusted["wer"], result["wer_public"]) < result["wer_untrained"]
    assert {trial["defense"] for trial in result["trials"]} == {
        "none",
        "distributed-dp",
        "local-dp",
    }
    assert (len(recipe["repeats"]), set(recipe["groups"])) == (
        2,
        {"gender: female", "gender: male"},
    )
    assert [trial["clients"] for trial in result["check"]] == [1, 4]
    page = (asked["out"] / "report.html").read_text()
    assert all(
        words in page
        for words in (
            "at most 25 enrolled",
            "What a round takes",
            recipe["mod_spec"],
            untrusted["mod_spec"],
        )
    )
    summed, alone = recipe["reached"], untrusted["reached"]
    assert 0.51 < summed["honest"] <= summed["cheating"] <= 0.65
    assert 0.51 < alone["honest"] <= alone["cheating"] <= 0.65

    trainings.clear()
    assert run("recommend", **asked, repeats=2).code == 0
    assert not trainings
    assert json.loads((asked["out"] / "result.json").read_text()) == result

    sections = render(fedasr.Result.load(asked["out"])).sections
    (trial,) = (each for each in sections if each.title == "Try the recipes")
    for command, printed in zip(trial.code.split("\n\n"), (recipe, untrusted), strict=True):
        words = shlex.split(command)
        assert run(*words[1:], engine="local").code == 0
        trained = fedasr.Result.load(words[-1])
        assert (trained.bound, trained.guarantee.epsilon) == (printed["bound"], printed["epsilon"])
        assert any("cohorts of 434" in each for each in trained.warnings) == (printed is recipe)


def test_a_small_deployment_is_told_how_large_it_would_have_to_be(few, no_figures):
    result = fedasr.recommend(**few | {"devices": 4, "per_round": 2, "limit": 0.01})
    assert result.recommended is None
    assert f"and has one is {result.smallest_deployment}" in result.headline
    larger = [trial for trial in result.curve if trial.deployment.per_round > 2]
    assert [trial.cost.is_clear for trial in larger] == [False] * (len(larger) - 1) + [True]


def test_too_little_speech_is_inconclusive_and_is_said_before_the_training(
    asked, shallow_models, tmp_path, trainings, monkeypatch, no_figures, quick_loading
):
    said = []
    monkeypatch.setattr(ProgressBar, "say", lambda _, text: trainings or said.append(text))
    del asked["public_corpus"]
    corpus = speech.write_manifest(tmp_path, speakers=8)
    asked |= {"model": shallow_models["wav2vec2"], "corpus": corpus, "simulated_updates": 4}
    result = fedasr.recommend(**asked, train="biases")
    assert any("the result is inconclusive: give a larger --corpus" in text for text in said)
    assert (result.recommended, result.smallest_deployment) == (None, None)
    assert "this run is inconclusive" in result.headline
    assert "even undefended training gains nothing" in result.headline


@pytest.mark.parametrize(
    ("words", "speakers", "least_gain", "is_conclusive"),
    [(2000, 20, 0.1, True), (47, 20, 0.1, False), (2000, 2, 0.1, False), (2000, 20, -0.1, False)],
)
def test_no_recipe_is_ruled_out_without_enough_speech_and_a_gain_to_keep(
    words, speakers, least_gain, is_conclusive
):
    result = stored("recommendation", recommended=None, recommended_untrusted=None)
    result.test_words, result.test_speakers = words, speakers
    result.undefended.gain_ci95 = (least_gain, 0.5)
    said = headline(result)
    assert ("is worth training with" in said) == is_conclusive
    assert ("inconclusive" in said) != is_conclusive


@pytest.mark.parametrize(
    ("public", "words", "advises"),
    [(0.0, 2000, True), (0.0, 47, False), (0.9, 2000, False), (None, 2000, False)],
)
def test_public_speech_that_does_as_well_is_advised(public, words, advises):
    result = stored("recommendation", wer_public=public, test_words=words, test_speakers=20)
    assert headline(result).startswith("Collect nothing") == advises


def test_where_no_device_shares_its_noise_one_recipe_serves_against_any_server(few, no_figures):
    result = fedasr.recommend(**few, colluding=0.89)
    assert result.recommended == result.recommended_untrusted
    assert result.recommended.wer < 0.05
    assert "two ways" not in result.headline


def test_a_training_that_diverges_is_named_and_prices_nothing(fewest, monkeypatch, no_figures):
    def diverging(*_):
        raise Diverged(1, "the loss is not finite")

    monkeypatch.setattr(Pricing, "trained", diverging)
    result = fedasr.recommend(**fewest)
    assert (result.recipes, "inconclusive" in result.headline) == ({}, True)
    assert sum("A final training diverged" in warning for warning in result.warnings) == 3


def test_a_cheating_server_is_tested_on_different_recordings_however_few_train(fewest, no_figures):
    # One recording against itself would give 0.5.
    assert 0.53 < fedasr.recommend(**fewest).recommended.reached.cheating <= 0.65


@pytest.mark.slow
def test_a_helper_shares_the_work_and_changes_no_result(
    asked, models, manifest, trainings, tmp_path, monkeypatch, no_figures
):
    asked |= {"model": models["whisper"], "corpus": manifest, "simulated_updates": 8}
    alone, own = fedasr.recommend(**asked), len(trainings)
    monkeypatch.setenv("FEDASR_CACHE", str(tmp_path / "other"))
    undefended = Search.undefended

    def after_the_helper(self):
        (helper,) = (p for p in psutil.Process().children() if "recommend" in str(p.cmdline()))
        while helper.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
        return undefended(self)

    monkeypatch.setattr(Search, "undefended", after_the_helper)
    trainings.clear()
    torch.set_num_threads(2)
    assert fedasr.recommend(**asked) == alone
    assert (len(trainings) < own, torch.get_num_threads()) == (True, 2)


def test_the_test_speakers_have_no_say_in_the_choice(run, few, monkeypatch, no_figures):
    heard, errors = [], Search.errors

    def noting(self, candidate, size, tested, repeat=0):
        heard.append((candidate.noise == "none", frozenset(u.speaker for u in tested)))
        return errors(self, candidate, size, tested, repeat)

    monkeypatch.setattr(Search, "errors", noting)
    assert run("recommend", **few | {"simulated_updates": 4}).code == 0
    test = {u.speaker for u in prepare_study(RecommendConfig(**few)).split.test}
    assert [is_plain for is_plain, speakers in heard if speakers & test] == [True, False, False]


def test_by_default_the_price_is_on_all_training_speech_with_larger_updates(few, monkeypatch):
    del few["simulated_updates"]
    study = prepare_study(RecommendConfig(**few))
    study = replace(study, split=replace(study.split, training=[study.split.test[:1] * 20] * 37))
    assert (study.search_size, study.size) == ((64, 1), (185, 4))
    monkeypatch.setattr(Search, "_candidate", lambda _, kind: Candidate(kind, deployment, 1.0))
    deployment = study.config.deployment
    for utterances, steps, rounds in ((None, 10, 74), (1, 1, 185)):
        search = Search(replace(study, config=RecommendConfig(**few, utterances=utterances)), None)
        (candidate,) = search.candidates()
        assert search.client(candidate)[0].steps == steps
        assert candidate.simulated(study.size).rounds == rounds


def test_a_dry_run_trains_and_writes_nothing(run, asked, trainings):
    done = run("recommend", "--dry-run", **asked)
    assert (done.code, trainings, asked["out"].exists()) == (0, [], False)
    assert "at most 20 updates" in done.text
    assert "the result is inconclusive" in done.text
    assert "app = fedasr.defense_mod(SPEC, network=model, reply_after=120).wrap(app)\n" in done.text
    assert all(words in done.text for words in ("cohort=434,enrolled=true", "receives", " MB"))


def test_a_usual_kind_that_does_not_fit_is_left_out_unless_it_was_asked_for(
    fewest, monkeypatch, no_figures
):
    def unfit(self, network):
        raise InputError("No biases.")

    monkeypatch.setattr(Biases, "alter_model", unfit)
    del fewest["train"]
    monkeypatch.setattr("experiments.studies.recommend.study.public_speech", lambda *_: [])
    warnings = fedasr.recommend(**fewest | {"simulated_updates": 4}).warnings
    assert any(re.match("Not tried: biases.*No biases", warning) for warning in warnings)
    with pytest.raises(InputError, match="No biases"):
        fedasr.recommend(**fewest, train="biases")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"per_round": 6000}, "only 5,000 --devices"),
        ({"limit": 0.65}, "limit is '0.65'"),
        ({"dropouts": 0.5, "colluding": 0.5}, "no honest device"),
        ({"dropouts": 0.6}, "100% of the rounds lack the majority"),
        ({"train": "biases,heads"}, "'heads'"),
        ({"device": "tpu"}, "device is 'tpu'"),
        ({"public_corpus": "corpus"}, "shares a speaker"),
    ],
)
def test_bad_input_is_refused_before_any_training(run, asked, trainings, changes, cause):
    done = run("recommend", **asked | {key: asked.get(v, v) for key, v in changes.items()})
    assert (done.code, trainings) == (2, [])
    assert cause in done.text


@given(
    st.integers(1, 10**5),
    st.integers(1, 50),
    st.integers(1, 1000),
    st.floats(0.001, 0.499),
    st.sampled_from([0, 0.1, 0.45]),
)
def test_the_noise_of_the_honest_devices_keeps_the_limit(per_round, times, rounds, limit, share):
    sizes = {"devices": per_round * times + 1, "per_round": per_round, "rounds": rounds}
    config = RecommendConfig(
        corpus="demo", out="out", limit=limit, dropouts=share, colluding=share, **sizes
    )
    defenses = parse_defenses(privacy_spec(config, config.deployment, 1, "shared"))
    privacy = defenses.privacy
    assert privacy.updates * sizes["devices"] >= rounds * per_round
    in_sum = privacy.deviation * math.sqrt(max(math.floor(defenses.cohort - per_round * share), 1))
    assert norm.cdf(math.sqrt(privacy.updates) / in_sum) <= 0.5 + limit + 1e-9


def test_under_collusion_the_devices_own_spec_asks_for_the_larger_sum(fewest, no_figures):
    recipe = fedasr.recommend(**fewest, colluding=0.3).recommended
    defenses = parse_defenses(recipe.mod_spec)
    assert (defenses.cohort, defenses.guarantee.cohort, recipe.cohort) == (434, 284, 284)


def test_a_fleet_that_loses_a_tenth_by_chance_finishes_its_rounds():
    deployment = RecommendConfig(corpus="demo", out="out", **LARGE).deployment
    arrivals = (np.random.default_rng(0).random((20_000, 500)) > 0.1).sum(1)
    assert np.mean(arrivals < deployment.quorum) == pytest.approx(deployment.halted, abs=0.002)
    assert (deployment.quorum, deployment.cohort, round(deployment.halted, 3)) == (434, 409, 0.009)


@pytest.mark.parametrize("rounds", [2, 8])
def test_a_small_simulation_ends_with_the_noise_of_the_deployment(options, rounds):
    config = fedasr.AuditConfig(**options)
    split = split_speakers(Speech(config.corpus), open_model(config.model), None)
    defenses = parse_defenses("distributed-dp:epsilon=1,norm=0.5,cohort=500,updates=20")
    server = ServerRule(rate=1).stretched(200, rounds)
    training = TrainingPlan(defenses, LocalTraining(steps=0), split.turns(2, 1), rounds, server)
    training = training.at_scale(Deployment(**LARGE))
    with runtime_for(config, LocalEngine(config.clients)) as runtime:
        trained = Pricing(config, runtime).trained(training, silent)
    start, final = trained.scorer.start, trained.final
    moved = torch.cat([(t - start.sent.weights[n]).flatten() for n, t in final.weights.items()])
    in_a_sum = 3.7306 * math.sqrt(20)
    assert moved.std().item() == pytest.approx(in_a_sum / 500 * math.sqrt(200), rel=0.03)


def test_a_gain_that_is_only_one_runaway_is_not_clear():
    speakers, words = list(map(str, range(40))), [10] * 40
    before = WordErrors(speakers, [50] * 10 + [3] * 30, words)
    cost = cost_of([WordErrors(speakers, [3] * 40, words)], before)
    assert (cost.gain_ci95[0] > 0, cost.gain_without_runaways, cost.is_clear) == (True, 0, False)


class TestSubspace:
    @pytest.fixture
    def spec(self, tmp_path):
        gradient = {"model.encoder.layers.0.fc1": torch.outer(torch.arange(32.0), torch.ones(16))}
        (path := tmp_path / "1+1,%20.safetensors").write_bytes(sealed(fit_bases([gradient], 1)))
        return str(Step.of("subspace", file=path))

    def test_it_keeps_the_public_contract(self, spec, models, quick_loading):
        fedasr.check_defense(spec, model=models["whisper"])

    def test_a_layer_moves_only_where_the_public_gradients_point(self, spec):
        network, layer = torch.nn.Module(), torch.nn.Linear(16, 32)
        network._modules["model.encoder.layers.0.fc1"] = layer
        before = layer(torch.eye(16)).detach()
        fedasr.defend_model(network, spec)
        assert torch.equal(layer(torch.eye(16)), before)
        (core,) = (parameter for parameter in network.parameters() if parameter.requires_grad)
        core.data.fill_(1)
        change = (layer(torch.eye(16)) - before).detach()
        torch.testing.assert_close(
            change / change[0, 1], torch.arange(32.0).expand(16, 32), atol=1e-3, rtol=1e-3
        )

    def test_another_model_or_a_damaged_file_is_refused(self, spec, tmp_path):
        with pytest.raises(fedasr.InputError, match="is for a model with"):
            fedasr.defend_model(torch.nn.Linear(2, 2), spec)
        next(tmp_path.glob("*.safetensors")).write_text("cut")
        with pytest.raises(fedasr.InputError, match="is no subspace"):
            fedasr.defend_model(torch.nn.Linear(2, 2), spec)
