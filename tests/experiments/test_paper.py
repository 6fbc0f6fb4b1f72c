import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import fedasr
from experiments.studies.paper import protocols
from experiments.studies.paper.protocols import EXPERIMENTS
from experiments.studies.paper.reproduce import PaperStudy, shortfall
from fedasr.options.studies import ReproduceConfig
from fedasr.report.reproduction import t_interval
from tests import speech

pytestmark = pytest.mark.usefixtures("quick_loading")

PAPERS_TEN = [
    "english",
    "spanish",
    "arabic",
    "dutch",
    "mandarin",
    "french",
    "korean",
    "portuguese",
    "russian",
    "turkish",
]
PAPERS_FIVE = ["japanese", "italian", "german", "polish", "macedonian"]
NATIVE = {("english", "female", 30): 101, ("english", "male", 20): 50, ("english", "male", 40): 51}


def sides(audit):
    """For each class, its shadow and target speakers in the first fold."""
    split, fold = audit.plan.split, audit.plan.split.folds[0]
    labels = np.array(list(audit.plan.labels.values()))
    for each in split.folds:
        assert not set(split.speakers[each.shadows]) & set(split.speakers[each.targets])
    return {
        name: tuple(
            len(set(split.speakers[s[labels[s] == name]])) for s in (fold.shadows, fold.targets)
        )
        for name in audit.plan.labeling.classes
    }


def forecast(run, *experiments, **options):
    done = run("reproduce", *experiments, "--dry-run", **options)
    assert done.code == 0, done.text
    lines = done.text.splitlines()
    return int(next(line for line in lines if line.split()[:1] == ["all"]).split()[1])


def test_each_protocol_has_the_papers_counts(models, tmp_path):
    others = {(name, "male", 30): 37 for name in PAPERS_TEN[1:]}
    others |= {(name, "male", 30): 21 for name in [*PAPERS_FIVE, "amharic"]}
    config = ReproduceConfig(
        saa=speech.write_saa(tmp_path / "saa", NATIVE | others),
        ravdess=speech.write_ravdess(tmp_path / "ravdess"),
        torgo=speech.write_torgo(tmp_path / "torgo", utterances=12),
        model=models["wav2vec2"],
        out=tmp_path / "out",
    )
    study = PaperStudy(config, ["table1", "accents", "unseen-accents"])
    plans = {step.protocol.task: (step, study.prepare(step)) for step in study.steps()}
    assert not any(shortfall(step.protocol, audit) for step, audit in plans.values())
    found = {
        task: (len(p.plan.split.folds), len(p.plan.samples), sides(p))
        for task, (_, p) in plans.items()
    }
    assert found["gender"] == (1, 200, {"female": (75, 25), "male": (75, 25)})
    assert found["age"] == (5, 70, {"18-24": (28, 7), "35-44": (28, 7)})
    assert found["accent"] == (1, 200, {"native": (75, 25), "non-native": (75, 25)})
    assert found["happy/sad"] == (6, 48, {"happy": (20, 4), "sad": (20, 4)})
    assert found["dysarthria"][:2] == (15, 150)
    assert found["accents"][2] == dict.fromkeys(PAPERS_TEN, (15, 20)) | {"amharic": (15, 0)}
    assert found["unseen accents"][2] == dict.fromkeys(PAPERS_FIVE, (6, 14))
    used = {u.path.stem for s in plans["dysarthria"][1].plan.samples for u in s.utterances}
    assert used == {f"{number:04}" for number in range(2, 12)}


def test_all_six_experiments_run_and_say_where_they_fall_short(
    run, shallow_models, manifest, tmp_path, no_figures, monkeypatch
):
    # These are the attacks that the page names.
    few = partial(fedasr.AuditConfig, attack="centroid,centroid-delta,channels")
    monkeypatch.setattr("experiments.studies.paper.reproduce.AuditConfig", few)
    groups = {("english", "female", 30): 5, ("english", "male", 20): 5, ("english", "male", 40): 5}
    groups |= {("dutch", "male", 30): 12, ("czech", "male", 30): 6, ("danish", "female", 30): 6}
    options = {
        "saa": speech.write_saa(tmp_path / "saa", groups),
        "ravdess": speech.write_ravdess(tmp_path / "ravdess", actors=6),
        "torgo": speech.write_torgo(tmp_path / "torgo", utterances=1),
        "wer_corpus": manifest,
        "wer_utterances": 6,
        "max_per_class": 6,
        "model": f"{shallow_models['wav2vec2']},{tmp_path / 'absent'}",
        "engine": "local",
        "out": tmp_path / "out",
    }
    expected = forecast(run, **options)
    # A dry run keeps nothing but what it measured of the recordings.
    assert [path.name for path in tmp_path.glob("cache/store/*/*")] == ["measurements"]

    done = run("reproduce", **options)
    assert done.code == 0
    for name in ("accents", "diverse-finetuning", "unseen-accents"):
        table = pd.read_csv(options["out"] / "tables" / f"{name}.csv")
        assert set(table["Chance"].dropna()) == {0.5}
    cells = fedasr.Result.load(options["out"]).cells
    assert {cell.experiment for cell in cells if cell.audit} == set(EXPERIMENTS)
    assert {cell.status for cell in cells if cell.model.endswith("absent")} == {"not run"}
    by_task = {cell.task: cell for cell in cells if cell.audit}
    assert (by_task["age"].status, by_task["age"].note) == ("reduced", "18-24 (5), 35-44 (5)")

    tuned = by_task["after fine-tuning"]
    heard = json.loads(next(options["out"].glob("models/*/fedasr-finetune.json")).read_text())[
        "speakers"
    ]
    assert len(heard) == 6 + 4
    assert tuned.audit.classes == by_task["accents"].audit.classes
    assert tuned.audit.stale_attacks
    assert tuned.wer.speakers == 6
    assert list(by_task["unseen accents"].audit.classes) == ["czech", "danish"]

    trap = by_task["another seed"].demonstration
    assert trap["a load for each class"].balanced_accuracy == 1 > trap["one load"].balanced_accuracy
    # One row of the forecast is the fine-tuning's steps, and the trap retrains nothing.
    assert len(list(tmp_path.glob("cache/store/*/updates/*"))) + len(heard) == expected
    assert {"figure-1", "figure-2-centroid", "figure-3a-centroid", "figure-3b-stale-centroid"} <= {
        path.stem for path in options["out"].glob("figures/*.svg")
    }
    assert (options["out"] / "tables" / "table2.csv").exists()


def test_the_forecast_counts_the_stale_attackers_shadows_once(run, models, tmp_path):
    groups = {("english", "female", 30): 14, ("dutch", "male", 30): 13}
    saa = speech.write_saa(tmp_path / "saa", groups)
    options = {"saa": saa, "model": models["wav2vec2"], "out": tmp_path / "out"}
    steps, updates, stale = 3, 24, 12
    assert forecast(run, "diverse-finetuning", **options) == steps + updates + stale
    assert forecast(run, "accents", "diverse-finetuning", **options) == steps + 2 * updates


def test_a_corpus_that_is_left_out_is_not_run_and_a_wrong_one_is_refused(run, models, tmp_path):
    ravdess = speech.write_ravdess(tmp_path / "ravdess", actors=2)
    done = run(
        "reproduce", "accents", ravdess=ravdess, model=models["wav2vec2"], out=tmp_path / "out"
    )
    assert (done.code, "not run: --saa was not given" in done.text) == (1, True)
    assert "Of 1 row in the tables, 0 ran as in the paper" in done.text
    assert "There are none." in (tmp_path / "out" / "report.html").read_text()
    refused = run("reproduce", "table9", saa=tmp_path / "absent", out=tmp_path / "out")
    assert (refused.code, refused.text.count("Error: ")) == (2, 2)


def test_the_t_interval_matches_a_case_worked_by_hand():
    # The standard error is 0.1 / sqrt(3), and t is 4.303 at two degrees of freedom.
    assert t_interval([0.5, 0.6, 0.7]) == pytest.approx((0.6, 0.3516, 0.8484), abs=1e-4)


def test_a_corpus_with_nine_of_the_papers_accents_gets_those_at_the_papers_counts():
    spoken = [SimpleNamespace(attributes={"native_language": n}) for n in PAPERS_TEN[:9] * 35]
    options = protocols.accents(SimpleNamespace(utterances=spoken)).options
    assert sorted(options["classes"]) == sorted(PAPERS_TEN[:9])
    assert (options["shadows_per_class"], options["max_per_class"]) == (15, 35)
