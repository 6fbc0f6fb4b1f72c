import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from scipy.stats import binomtest

import clients.app
import clients.client
import fedasr
from experiments.api import JOBS
from experiments.studies.compare import change_of, cheapest, parse_candidates
from fedasr.errors import InputError
from fedasr.models.families import open_model
from fedasr.models.provenance import read_provenance
from fedasr.options.base import Speech
from fedasr.options.studies import from_run_config
from fedasr.planning.held_out import split_speakers
from fedasr.results.defenses import pareto_front
from fedasr.statistics.wer import WordErrors
from server.engines.flower import FlowerEngine
from server.federation.runtime import runtime_for
from tests import speech, tiny, tones
from tests.grid import DirectGrid

TABLES = ("attackers", "cost")
QUICK = {
    "training_rounds": 1,
    "clients_per_round": 2,
    "server_rates": "1,30",
    "test_utterances": 2,
    "folds": 2,
    "attack": "gram",
    "max_per_class": 2,
}


@pytest.fixture(scope="module")
def dozen(tmp_path_factory):
    return speech.write_manifest(tmp_path_factory.mktemp("dozen"), speakers=12)


@pytest.fixture
def options(options, dozen, shallow_models):
    return options | {"corpus": dozen, "model": shallow_models["wav2vec2"]}


def split_of(corpus, model):
    return split_speakers(Speech(str(corpus)), open_model(model), None)


def defenses(*specs):
    return [word for spec in specs for word in ("--defense", spec)]


def test_each_defense_gets_its_leakage_and_its_price(run, options, manifest, no_figures):
    options |= {"corpus": manifest}
    options |= QUICK | {"attribute": "gender,coin", "max_per_class": 6, "test_utterances": 4}
    specs = [
        "local-dp:epsilon=1",
        "quantize:bits=1",
        "secure-agg:cohort=2+distributed-dp:epsilon=8",
    ]
    done = run("compare", *defenses(*specs), **options)
    assert done.code == 0, done.text
    stored = json.loads((options["out"] / "result.json").read_text())
    assert [entry["spec"] for entry in stored["defenses"]] == specs
    assert all({"wer", "verdict", "attacks"} <= set(entry) for entry in stored["defenses"])
    comparison = fedasr.Result.load(options["out"])
    private, compressed, summed = comparison.defenses
    assert comparison.undefended.verdict == compressed.verdict == "leaks" != private.verdict
    assert compressed.bytes_sent == pytest.approx(comparison.undefended.bytes_sent / 32, abs=1)
    assert (private.epsilon, summed.ideal, list(private.validation_wer)) == (1, True, [1, 30])
    assert private.audits["gender"].stale_attacks
    assert {"gender: male", "gender: female"} <= set(private.wer_by_class)
    # 12 speakers cannot put a whole interval within 0.15 of chance, but a proof needs none.
    assert [entry.meets_limit for entry in comparison.defenses] == [True, False, False]
    assert comparison.cheapest == ["local-dp:epsilon=1"]
    assert "the limit is proven" in comparison.headline
    assert (options["out"] / "figures" / "tradeoff-2.svg").exists()


@pytest.mark.slow
def test_a_defense_can_meet_the_limit_by_measurement_and_a_void_epsilon_is_not_shown(
    run, options, tmp_path, no_figures
):
    corpus = speech.write_manifest(tmp_path / "crowd", speakers=200)
    specs = ["local-dp:epsilon=8,norm=10", "secure-agg:cohort=2+distributed-dp:epsilon=1+topk"]
    options |= QUICK | {"corpus": corpus, "attack": "linear", "server_rates": "1", "limit": 0.25}
    options |= {"max_per_class": 100, "folds": 3}
    assert run("compare", *defenses(*specs), **options).code == 0
    comparison = fedasr.Result.load(options["out"])
    measured, void = comparison.defenses
    assert (measured.meets_limit, round(measured.audits["gender"].bound, 2)) == (True, 0.8)
    assert (void.epsilon, void.audits["gender"].bound) == (None, None)
    assert "measured on these attacks, and not proven" in comparison.headline


def test_attacks_that_find_nothing_to_read_meet_no_limit(options, no_figures, shared_store):
    blind = options | QUICK | {"max_per_class": 6, "server_rates": "1", "limit": 0.45}
    comparison = fedasr.compare(**blind, defense="biases")
    (audit,) = comparison.defenses[0].audits.values()
    assert (audit.best.balanced_accuracy, audit.doubts) == (0.5, [])
    assert audit.best.ci95[1] < 0.95
    assert (comparison.defenses[0].meets_limit, comparison.cheapest) == (False, [])


def test_a_guard_that_stops_the_server_is_a_row(options, wide_whisper, no_figures):
    options |= QUICK | {"model": wide_whisper}
    options |= {"server_rates": "1", "test_utterances": 1}
    comparison = fedasr.compare(**options, server="trap", defense="guard:corpus=none")
    (guarded,) = comparison.defenses
    assert (list(guarded.stopped), guarded.audits) == (["gender"], {})
    assert (guarded.verdict, guarded.meets_limit) == ("inconclusive", False)
    assert list(comparison.undefended.audits) == ["gender"]
    assert "guard" in (options["out"] / "report.html").read_text()


def test_a_training_that_diverges_is_never_the_cheapest(options, no_figures, shared_store):
    options |= QUICK | {"defense": "local-dp:epsilon=1", "training_rounds": 2}
    comparison = fedasr.compare(**options | {"server_rates": "1e30"})
    (private,) = comparison.defenses
    assert (private.diverged, private.meets_limit, private.on_front) == (True, True, False)
    assert (comparison.cheapest, private.wer) == (
        [],
        max(1, private.wer, comparison.untrained.value),
    )
    (private,) = fedasr.compare(**options | {"server_rates": "1e30,1"}).defenses
    assert (private.diverged, private.server_rate) == (False, 1)


def test_fake_devices_meet_the_small_share_of_noise_of_the_real_deployment(options, no_figures):
    options |= QUICK | {"server_rates": "1", "server": "fake-devices"}
    fleet = {"devices": 5000, "per_round": 500, "deployed_rounds": 10}
    spec = "secure-agg:cohort=500+distributed-dp:epsilon=1"
    (summed,) = fedasr.compare(**options | fleet, defense=spec).defenses
    # One device has 1 / sqrt(500) of the noise: mu is 0.268 x 22.4, and Phi(3) = 0.9986.
    assert summed.audits["gender"].bound == pytest.approx(0.9986, abs=1e-4)
    assert (summed.meets_limit, round(summed.epsilon)) == (False, 43)


def test_defenses_of_the_update_share_one_training_pass_and_a_rerun_trains_nothing(
    run, options, monkeypatch, no_figures
):
    calls, train = [], clients.client.train
    monkeypatch.setattr(clients.client, "train", lambda *args: calls.append(1) or train(*args))
    options |= QUICK | {"server_rates": "1"}
    for _ in range(2):
        assert run("compare", *defenses("topk:fraction=0.1|0.5", "clip"), **options).code == 0
        assert len(calls) == 4 + 4 * 2
    assert fedasr.Result.load(options["out"]).headline.startswith("No defense")


def test_a_fine_tuned_model_is_compared_on_the_same_targets(
    run, options, tmp_path, no_figures, shared_store
):
    folder, shared = tmp_path / "m", {key: options[key] for key in ("corpus", "model", "attribute")}
    run("finetune", **shared, max_per_class=1, out=folder)
    options |= QUICK | {"server_rates": "1", "defense": ["none", f"finetuned:model={folder}"]}
    comparison = fedasr.compare(**options | {"attack": "centroid,gram"})
    plain, tuned = (entry.audits["gender"] for entry in comparison.defenses)
    assert plain.model_hash != tuned.model_hash
    before, after = (
        {row["speaker"] for row in speech.read_rows(Path(audit.config["out"], "predictions.csv"))}
        for audit in (plain, tuned)
    )
    assert (len(before), before) == (4, after)
    assert before.isdisjoint(read_provenance(str(folder)).speakers)
    row = comparison.rows()[-1]
    assert row["change"] == tuned.best.balanced_accuracy - plain.best.balanced_accuracy
    assert row["paper_stale"] == tuned.stale_attacks["centroid"].balanced_accuracy
    assert row["paper_adaptive"] == tuned.adaptive_attacks["centroid"].balanced_accuracy
    attackers, cost = (speech.read_rows(options["out"] / "tables" / f"{n}.csv") for n in TABLES)
    assert attackers[1]["Paper's attack, stale"].startswith(f"{row['paper_stale']:.2f}")
    assert (cost[1]["Defense"], cost[1]["Best trade-off"]) == ("no defense", "")
    assert not comparison.undefended.on_front


def test_the_change_in_leakage_has_newcombes_interval_for_paired_rates():
    def answer(hits, ci95):
        best = SimpleNamespace(balanced_accuracy=sum(hits) / 50, ci95=ci95, shadows="adaptive")
        result = SimpleNamespace(best=best, best_attack="a")
        return SimpleNamespace(result=result, hits={("adaptive", "a"): dict(enumerate(hits))})

    # Of 50 speakers, 20 are guessed right both times, 2 only before and 12 only after.
    before = answer([1] * 22 + [0] * 28, binomtest(22, 50).proportion_ci(method="wilson"))
    after = [1] * 20 + [0] * 2 + [1] * 12 + [0] * 16
    after = answer(after, binomtest(32, 50).proportion_ci(method="wilson"))
    paired = change_of(before, after)
    assert (paired.value, *paired.ci95) == pytest.approx((0.2, 0.056, 0.329), abs=0.005)
    after.hits = {}
    assert change_of(before, after).ci95 == pytest.approx((0.005, 0.376), abs=0.005)


def test_under_flwr_run_the_key_defense_lists_what_to_compare(options):
    listed = "clip, local-dp:epsilon=1,norm=0.1,topk"
    config = from_run_config(options | {"command": "compare", "defense": listed, "server-rates": 3})
    assert config.server_rates == (3,)
    specs = list(map(str, parse_candidates(config.candidates)))
    assert specs == ["clip", "local-dp:epsilon=1,norm=0.1", "topk"]


def test_the_wer_is_measured_on_other_speakers_and_other_text(options, tmp_path):
    corpus = speech.write_manifest(tmp_path / "more", utterances=2)
    split = split_of(corpus, options["model"])
    rounds = map(split.turns(per_round=4, utterances=1).round, range(1, 9))
    trained = [u for samples in rounds for sample in samples for u in sample.utterances]
    speakers = [{u.speaker for u in part} for part in (trained, split.validation, split.test)]
    assert sum(map(len, speakers)) == len(set.union(*speakers))
    assert not {u.text for u in trained} & {u.text for u in split.test}
    assert [warning[:16] for warning in split.warnings] == ["The WER rests on"]


def test_one_text_for_all_is_flagged(options, tmp_path):
    corpus = f"ravdess:{speech.write_ravdess(tmp_path, actors=10, emotions=[2])}"
    assert "by heart" in split_of(corpus, options["model"]).warnings[0]


def test_numbers_sweep_and_names_do_not():
    specs = [str(c) for c in parse_candidates(["clip:norm=1|1e-2+freeze:train=a|b"])]
    assert specs == ["clip:norm=1+freeze:train=a|b", "clip:norm=1e-2+freeze:train=a|b"]


def test_a_sweep_past_the_limit_is_refused_before_it_is_spelled_out():
    sweep = "+".join(["clip:norm=" + "|".join(map(str, range(1, 11)))] * 8)
    with pytest.raises(InputError, match="100,000,000 defenses"):
        parse_candidates([sweep])


def test_no_winner_is_named_among_defenses_that_cannot_be_told_apart():
    errors = {"a": [1, 5, 1, 5, 1, 5], "b": [5, 1, 5, 1, 5, 2], "c": [4, 8, 4, 8, 4, 8]}
    by_spec = {spec: WordErrors(list("uvwxyz"), e, [10] * 6) for spec, e in errors.items()}
    assert cheapest(by_spec) == ["a", "b"]
    assert cheapest({}) == []


def test_the_front_holds_what_nothing_beats_on_both_counts():
    assert pareto_front([(1, 3), (2, 2), (2, 3), (3, 1), (1, 3)]) == [True, True, False, True, True]


def test_a_deployment_is_priced_at_its_own_size_and_the_page_says_which(run, tmp_path, no_figures):
    options = {
        "corpus": tones.write_corpus(tmp_path / "tones", utterances=2),
        "model": "tests.tones:Recognizer",
        "attribute": "gender",
        "attack": "linear",
        "max_per_speaker": 1,
        "folds": 2,
        "server_rates": 3,
        "test_utterances": 6,
        "out": tmp_path / "out",
    }

    def priced(cohort, **size):
        spec = f"distributed-dp:epsilon=1,norm=0.1,cohort={cohort}"
        done = run("compare", "--defense", spec, **options, **size, optimizer="sgd", lr=1)
        assert done.code == 0, done.text
        return fedasr.Result.load(options["out"])

    small, large = priced(4), priced(500, devices=5000, per_round=500, deployed_rounds=200)
    assert large.defenses[0].wer < large.untrained.value / 2 < small.defenses[0].wer
    assert "Priced at 10 rounds of 4 clients" in small.headline
    assert "Priced for 5,000 devices, 500 a round, 200 rounds" in large.headline
    assert large.defenses[0].audits["gender"].guarantee.updates == 20
    refused = run("compare", "--defense", "clip", **options, clients_per_round=500)
    assert (refused.code, "--per-round" in refused.text) == (2, True)


def test_a_limit_that_anything_meets_is_refused(run, options):
    refused = run("compare", "--defense", "clip", limit=0.5, **options)
    assert (refused.code, "limit" in refused.text, "0.499" in refused.text) == (2, True, True)


def test_audio_that_the_model_cannot_hear_whole_is_in_no_word_error_rate(models, tmp_path):
    rows = speech.read_rows(corpus := speech.write_manifest(tmp_path, speakers=8, utterances=2))
    for row in rows[::2]:
        speech.write_voice(tmp_path / row["path"], seconds=tiny.WHISPER_SECONDS + 1)
    split = split_of(corpus, models["whisper"])
    used = [u for spoken in (*split.training, *split.held_out) for u in spoken]
    assert sorted(Path(u.path).name for u in used) == sorted(
        Path(r["path"]).name for r in rows[1::2]
    )
    assert split.warnings[0].startswith("8 utterances left out of the training and the WER")


def test_with_every_path_wrong_the_cause_is_named(options, tmp_path):
    corpus = shutil.copy(options["corpus"], tmp_path)
    with pytest.raises(InputError, match=r"12 skipped, such as .*\.wav"):
        split_of(corpus, options["model"])


def test_both_engines_price_a_defense_alike(options, tmp_path, monkeypatch, no_figures):
    def server_app(components, run_config, federation, progress):
        config = from_run_config(run_config)
        engine = FlowerEngine(config.clients, DirectGrid(clients.app.app, 2, run_config))
        with runtime_for(config, engine, progress) as runtime:
            JOBS[config.command](config, runtime).run()

    options |= QUICK | {"defense": "quantize", "server_rates": "1", "training_rounds": 2}
    local = fedasr.compare(**options)
    monkeypatch.setenv("FEDASR_CACHE", str(tmp_path / "flower"))
    monkeypatch.setattr("experiments.launcher.launch.run_app", server_app)
    flower = fedasr.compare(**options | {"engine": "flower", "out": tmp_path / "by-flower"})
    assert (flower.config["engine"], flower.rows()) == ("flower", local.rows())
