"""What an audit keeps, and what a researcher does with it afterwards."""

import logging
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import (
    FedAvg,
)
from safetensors import safe_open
from sklearn.naive_bayes import GaussianNB

import fedasr
from server.questions.groups import by_group
from tests import speech
from tests.federation import drawn, gradient, plus, reply_with, sent_in
from tests.grid import DirectGrid

pytestmark = pytest.mark.usefixtures("no_figures")


class Drift:
    def featurize(self, tensor):
        return tensor.delta.sign().flatten() if tensor.front_end else None

    def classifier(self):
        return None


class Bayes(Drift):
    def classifier(self):
        return GaussianNB()


@pytest.fixture
def options(options, shallow_models):
    return options | {"model": shallow_models["wav2vec2"], "max_per_class": 4, "folds": 2}


@pytest.fixture
def alone(monkeypatch, tmp_path):
    """Moves a capture away from its audit, and takes away the store and all training."""

    def alone(out):
        shutil.rmtree(tmp_path / "cache")
        monkeypatch.setattr("clients.client.train", None)
        monkeypatch.setattr("fedasr.models.model.Model.load", None)
        return shutil.move(out / "capture", tmp_path / "moved")

    return alone


def test_kept_features_are_those_that_the_audit_scored(options, alone):
    audited = fedasr.audit(**options, keep="features")
    capture = fedasr.Capture.load(folder := alone(options["out"]))
    assert all(path.stat().st_mode & 0o077 == 0 for path in [folder, *folder.rglob("*")])
    corpus = {row["speaker"]: row for row in speech.read_rows(Path(options["corpus"]))}
    for row in capture.rows():
        own = {key: corpus[row["speaker"]][key] for key in ("speaker", "gender", "coin", "die")}
        assert row == own | {"round": 1}
    assert len(capture.rows()) == len(capture.features("gram")) == 8
    again = fedasr.evaluate(capture, attribute="gender")
    assert (again.attacks, again.baselines) == (audited.attacks, audited.baselines)
    assert (again.ceiling, again.run.trained) == (audited.ceiling, 0)
    with pytest.raises(fedasr.InputError, match="--keep updates"):
        fedasr.evaluate(capture, attribute="gender", attack=Drift)
    with pytest.raises(fedasr.InputError, match="--keep updates"):
        next(capture.updates())


@pytest.mark.parametrize(
    "change", [{}, {"defense": "biases+local-dp:epsilon=9"}, {"cohort": 2, "rounds": 2}]
)
def test_any_attack_scores_on_kept_updates_as_in_an_audit(options, alone, tmp_path, change):
    attacks, options = ["centroid", "vectors", Drift], options | change
    expected = fedasr.audit(**options | {"attack": attacks, "out": tmp_path / "direct"})
    fedasr.audit(**options, keep="updates")
    again = fedasr.evaluate(alone(options["out"]), attribute="gender", attack=attacks)
    assert (again.attacks, again.stale_attacks) == (expected.attacks, expected.stale_attacks)
    assert (again.bound, again.reasons) == (expected.bound, expected.reasons)


def test_updates_features_and_rows_have_one_order_and_damage_is_noticed(options):
    fedasr.audit(**options | {"optimizer": "sgd"}, defense="clip:norm=0.001", keep="updates")
    capture = fedasr.Capture.load(options["out"])
    name, updates = "lm_head.bias", list(capture.updates())

    class Bias(Drift):
        def featurize(self, tensor):
            return tensor.delta if tensor.name == name else None

    assert np.array_equal(capture.features(Bias), [update[name] for update in updates])
    norms = [float(torch.cat([t.flatten() for t in u.values()]).norm()) for u in updates]
    assert norms == pytest.approx([0.001] * 8, rel=0.01)
    for file in (options["out"] / "capture" / "weights").iterdir():
        with safe_open(file, "numpy") as opened:
            bias, is_update = opened.get_tensor(name), "sent" in opened.metadata()
        if is_update:
            file.write_bytes(file.read_bytes().replace(bias.tobytes(), (bias + 1).tobytes()))
    with pytest.raises(fedasr.InputError, match="damaged"):
        next(capture.updates())
    with pytest.raises(fedasr.InputError, match="damaged"):
        fedasr.evaluate(options["out"], attribute="gender", attack=Bias)
    index = options["out"] / "capture" / "capture.json"
    index.write_text(index.read_text().replace('"key":"', '"key":"../'))
    with pytest.raises(fedasr.InputError, match="key is not a hash"):
        fedasr.Capture.load(options["out"]).features(Bias)


def test_another_attribute_is_asked_of_the_same_updates(options, tmp_path):
    options |= {"max_per_class": 12, "attack": "gram"}
    coin = fedasr.audit(**options | {"attribute": "coin"}, keep="features")
    gender = fedasr.audit(**options | {"out": tmp_path / "gender"})
    again = fedasr.evaluate(options["out"], attribute="gender", folds=2)
    assert (again.attacks, again.verdict) == (gender.attacks, "leaks") != (coin.attacks, "leaks")
    some = fedasr.evaluate(options["out"], attribute="gender", where="coin=heads")
    assert (some.n_speakers, some.verdict) == (12, "leaks")


def test_kept_updates_of_who_spoke_answer_an_attribute_with_its_own_attacks(options, pairs):
    del options["folds"]
    options |= {"corpus": pairs, "attribute": "speaker", "attack": "voice"}
    fedasr.audit(**options, keep="updates")
    assert "centroid" in fedasr.evaluate(options["out"], attribute="gender").attacks
    with pytest.raises(fedasr.InputError, match="That audit asked about: speaker"):
        fedasr.evaluate(options["out"], attribute="text")


def test_one_capture_serves_every_question(options, pairs):
    options |= {"corpus": pairs, "attribute": "", "attack": "gram,voice,label-set"}
    audited = fedasr.audit(**options, keep="features")
    capture = fedasr.Capture.load(options["out"] / "capture")
    assert len(capture.features("gram")) == len(capture.rows()) == 16
    again = fedasr.evaluate(capture)
    assert again.questions["text"].numbers == audited.questions["text"].numbers
    assert list(again.questions) == ["speaker", "text", "gender"]


def test_a_capture_is_never_overwritten_and_the_disk_is_checked_first(options, monkeypatch):
    out, options = options["out"], options | {"keep": "updates", "attack": "gram"}
    fedasr.audit(**options)
    assert fedasr.audit(**options).run.trained == 0
    assert not (out / "earlier").exists()
    fedasr.audit(**options | {"max_per_class": 2})
    folders = (out / "capture", out / "earlier" / "capture-1")
    assert [len(list(fedasr.Capture.load(each).updates())) for each in folders] == [4, 8]
    monkeypatch.setattr("clients.client.train", None)
    monkeypatch.setattr(
        "server.audit.capacity.free_bytes",
        lambda folder: 10**5 if folder.name == "capture" else 10**12,
    )
    with pytest.raises(fedasr.InputError, match="--keep updates needs"):
        fedasr.audit(**options)
    (out / "capture" / "capture.json").unlink()
    with pytest.raises(fedasr.InputError, match="is not from --keep"):
        fedasr.audit(**options)


def test_a_scikit_learn_classifier_gets_99_permutations_and_no_study_by_layer(options, capsys):
    result = fedasr.audit(**options | {"attack": ["gram", Bayes]})
    assert (result.config["permutations"], "99 permutations" in " ".join(result.warnings)) == (
        99,
        True,
    )
    assert (bool(result.attacks["gram"].by_layer), result.attacks["object:Bayes"].by_layer) == (
        True,
        {},
    )
    assert "fold 2 of 2" in capsys.readouterr().err
    assert fedasr.audit(**options | {"attack": Drift}).config["permutations"] == 999


def test_each_group_gets_the_accuracy_that_its_predictions_show(options):
    result = fedasr.audit(**options | {"attack": "centroid", "max_per_class": 12})
    rows = pd.read_csv(options["out"] / "predictions.csv")
    assert list(result.groups) == ["gender", "coin", "die"]
    for column, groups in result.groups.items():
        right = (rows.predicted == rows.label).groupby(
            rows["label" if column == "gender" else column]
        )
        assert {name: group.accuracy for name, group in groups.items()} == dict(right.mean())
    page = (options["out"] / "report.html").read_text()
    assert "Who is most at risk" in page
    assert "centroid (paper&#39;s attack) reads" in page


def test_groups_count_speakers_band_numbers_and_show_no_single_person():
    speakers = np.arange(12).repeat(5).astype(str)
    town = {"0": "Ayr", "1": "Ayr"}
    columns = [
        {"age": str(20 + int(s)), "name": f"n{s}", "town": town.get(s, f"t{s}")} for s in speakers
    ]
    groups = by_group("gender", columns, speakers, np.ones(60, bool))
    assert list(groups["age"]) == ["20 to 22", "23 to 25", "26 to 28", "29 to 31"]
    assert (list(groups), list(groups["town"])) == (["age", "town"], ["(all others)", "Ayr"])
    # Two successes in two trials, and not ten in ten.
    assert groups["town"]["Ayr"].ci95 == pytest.approx((0.025**0.5, 1))


def test_the_rows_of_several_runs_make_one_table(options, shared_store):
    runs = [fedasr.audit(**options, steps=steps) for steps in (1, 2)]
    table = pd.concat(pd.DataFrame(run.rows()) for run in runs)
    assert Counter(table[table.attack == "gram"].steps) == {1: 1, 2: 1}
    assert "optimizer" not in table


def test_an_apps_capture_gets_one_page_and_its_log_says_how(tmp_path, caplog):
    def client(message, context):
        node = context.node_id
        update = plus(gradient(node % 2, norm=1), gradient(node, 0.3), drawn(node, 1e-4))
        return reply_with(message, plus(sent_in(message), update))

    adversary = fedasr.PassiveAdversary(FedAvg(fraction_evaluate=0), out=tmp_path / "c")
    with caplog.at_level(logging.INFO, "flwr"):
        adversary.start(DirectGrid(client, 12), ArrayRecord(drawn(0)), num_rounds=2)
    capture = fedasr.Capture.load(tmp_path / "c")
    assert f"fedasr evaluate {capture.__fspath__()} --labels" in caplog.text
    assert (len(capture.features("centroid")), capture.rows()[0]) == (
        24,
        {"speaker": "1", "round": 1},
    )
    rows = [
        {"speaker": n, "gender": "fm"[n % 2], "town": "ab"[n > 6], "name": f"n{n}"}
        for n in range(1, 13)
    ]
    overview = fedasr.evaluate(tmp_path / "c", labels=speech.write_table(tmp_path / "l.csv", rows))
    assert list(overview.questions) == ["speaker", "gender", "town"]
    assert (overview.questions["gender"].verdict, list(overview.not_tested)) == (
        "leaks",
        ["text", "name"],
    )
    assert list(fedasr.Result.load(tmp_path / "c" / "gender").groups) == ["gender", "town"]


def test_a_capture_moves_aside_when_its_manifest_changes(options, tmp_path):
    manifest = speech.write_manifest(tmp_path / "corpus")
    out, rows = options["out"], pd.read_csv(manifest)
    options |= {"corpus": manifest, "keep": "updates", "attack": "gram", "max_per_class": 6}
    tables = [rows[:12], rows[12:], rows[12:].assign(coin="edge")]
    for table in tables:
        table.to_csv(manifest, index=False)
        fedasr.audit(**options)
    for table, folder in zip(
        tables, ["earlier/capture-1", "earlier/capture-2", "capture"], strict=True
    ):
        kept = {(row["speaker"], row["coin"]) for row in fedasr.Capture.load(out / folder).rows()}
        assert kept == set(zip(table.speaker, table.coin, strict=True))
        assert len(list((out / folder / "weights").iterdir())) == 12 + 1


def test_the_rows_of_a_kept_capture_have_the_options_that_applied(options):
    def applied(**asked):
        row = fedasr.evaluate(options["out"], **asked).rows()[0]
        folds = pd.read_csv(options["out"] / "capture" / "predictions.csv").fold.nunique()
        return folds, {k: row[k] for k in ("folds", "classes", "split", "where") if k in row}

    options |= {"attack": "gram", "keep": "features", "max_per_class": 12}
    fedasr.audit(**options, classes="male,female", where="die=odd|even")
    assert applied(attribute="coin") == (2, {"folds": 2, "where": "die=odd|even"})
    assert applied(attribute="gender", where="coin=heads", folds=3) == (
        3,
        {"folds": 3, "classes": "male,female", "where": "die=odd|even,coin=heads"},
    )
    del options["folds"]
    fedasr.audit(**options, split="loso")
    assert applied(attribute="coin") == (24, {"split": "loso"})
    assert applied(attribute="coin", folds=3) == (3, {"folds": 3, "split": "kfold"})


def test_a_tables_other_columns_reach_the_groups_of_a_kept_capture(options, tmp_path):
    fedasr.audit(**options | {"attack": "gram", "max_per_class": 12}, keep="features")
    table = pd.read_csv(options["corpus"]).assign(town=list("aabb") * 6, coin=list("xyz") * 8)
    table[["speaker", "gender", "town", "coin"]].to_csv(labels := tmp_path / "l.csv", index=False)
    result = fedasr.evaluate(options["out"], labels=labels, attribute="gender", out=tmp_path / "e")
    assert (list(result.groups["town"]), list(result.groups["coin"])) == (list("ab"), list("xyz"))
    columns = ["speaker", "town", "coin", "die"]
    rows = pd.read_csv(tmp_path / "e" / "predictions.csv")[columns]
    assert set(map(tuple, rows.values)) == set(map(tuple, table[columns].values))


def test_each_seed_deals_a_kept_capture_into_its_own_folds(options, tmp_path):
    def folds(out):
        return dict(pd.read_csv(out / "predictions.csv")[["speaker", "fold"]].values)

    options |= {"attack": "gram", "max_per_class": 12}
    fedasr.audit(**options, keep="features")
    fedasr.audit(**options | {"out": tmp_path / "direct"}, seed=1)
    fedasr.evaluate(options["out"], attribute="gender", seeds=[0, 1], out=tmp_path / "e")
    first, second = (folds(tmp_path / "e" / f"seed-{seed}") for seed in (0, 1))
    assert folds(options["out"]) == first != second == folds(tmp_path / "direct")
    del options["folds"]
    fedasr.audit(**options, keep="features", split="holdout")
    with pytest.raises(fedasr.InputError, match="cannot be dealt anew"):
        fedasr.evaluate(options["out"], attribute="gender", seed=1)
