"""Audits whose reassuring answers have to be earned."""

import shutil
from itertools import combinations

import numpy as np
import pytest
import soundfile
import torch
from torchaudio.functional import resample

import clients.client
import fedasr
from fedasr.defenses.after_training import LocalDp
from server.audit.preparation import prepare
from tests import speech
from tests.measurements.random_labels import draw_labels

pytestmark = pytest.mark.usefixtures("no_figures")

OWN_DEFENSES = """
import torch
from fedasr import Defense

class Noise(Defense):
    def alter_update(self, update, rng):
        scale = 0.01 / torch.stack([t.norm() for t in update.values()]).norm()
        return {
            name: scale * t + t.new_tensor(rng.normal(0, 7e-4, t.shape))
            for name, t in update.items()
        }

class FrozenAndNoisy(Noise):
    def alter_model(self, network):
        network.lm_head.requires_grad_(False)

class Silence(Defense):
    def alter_update(self, update, rng):
        return {name: 0 * t for name, t in update.items()}
"""
LIGHT_NOISE = "local-dp:epsilon=500,norm=0.001"


@pytest.fixture
def own_defenses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_defenses.py").write_text(OWN_DEFENSES)


@pytest.fixture
def rough_ceiling(monkeypatch):
    monkeypatch.setattr("server.audit.ceiling._MOST_DRAWS", 16)


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    return speech.write_manifest(tmp_path_factory.mktemp("crowd"), speakers=32)


@pytest.fixture
def copied(manifest, tmp_path):
    """The rows of a corpus that may be altered, and a function that writes its manifest."""
    folder = shutil.copytree(manifest.parent, tmp_path / "copy")
    return speech.read_rows(manifest), lambda rows: speech.write_table(folder / "rows.csv", rows)


@pytest.mark.parametrize("defense", [LIGHT_NOISE, "own_defenses:FrozenAndNoisy"])
def test_clean_shadows_read_through_noise_that_fools_noisy_ones(
    options, own_defenses, crowd, rough_ceiling, defense
):
    options |= {"corpus": crowd, "folds": 2}
    result = fedasr.audit(**options | {"defense": defense, "attack": "linear,gram"})
    assert (result.verdict, result.best_attack) == ("leaks", "linear")
    assert result.best.shadows in ("noise-free", "stale")
    noisy = max(attack.balanced_accuracy for attack in result.adaptive_attacks.values())
    assert noisy < 0.8 < result.best.balanced_accuracy
    assert "shadows) has" in result.headline
    said = [
        r for r in speech.read_rows(options["out"] / "predictions.csv") if r["attack"] == "linear"
    ]
    assert np.mean([row["predicted"] == row["label"] for row in said]) == result.best.accuracy


def test_noise_free_shadows_keep_the_fixed_part_of_a_defense(options, own_defenses):
    def noise_free(defense):
        return prepare(fedasr.AuditConfig(**options, defense=defense)).noise_free.spec

    assert noise_free("own_defenses:Noise+topk") == "topk:fraction=0.01"
    assert noise_free("own_defenses:Silence+local-dp:epsilon=1") == "own_defenses:Silence"
    assert noise_free("own_defenses:FrozenAndNoisy") == "~own_defenses:FrozenAndNoisy"


def test_each_utterance_is_trained_once_for_all_kinds_of_shadows(options, monkeypatch):
    calls, train = [], clients.client.train
    monkeypatch.setattr(clients.client, "train", lambda *args: calls.append(1) or train(*args))
    result = fedasr.audit(**options, max_per_class=2, defense=f"topk:fraction=0.5+{LIGHT_NOISE}")
    for_the_ceiling = 2
    assert (len(calls), result.run.trained) == (4 + for_the_ceiling, 3 * 4)


def test_without_a_defense_two_known_recordings_are_always_told_apart(options, shared_store):
    result = fedasr.audit(**options, max_per_class=2)
    assert (result.bound, result.ceiling, result.reasons) == (None, 1, [])
    assert "still gives the speech away" in result.headline


def test_under_epsilon_one_the_attacks_fall_to_chance_below_the_bound(options, shared_store):
    result = fedasr.audit(**options | {"attack": "linear", "defense": "local-dp:epsilon=1"})
    assert (result.verdict, round(result.bound, 3), result.reasons) == ("inconclusive", 0.553, [])
    assert result.best.ci95[0] < 0.5 <= result.ceiling < result.bound
    assert set(result.stale_attacks) == set(result.attacks)
    assert "No attack can exceed 55%" in result.headline
    assert "still gives the speech away" not in result.headline


@pytest.mark.parametrize("obscured", [{"cohort": 2}, {"defense": "local-dp:epsilon=1"}], ids=str)
def test_noise_or_sums_without_linear_raise_a_doubt(options, shared_store, obscured):
    result = fedasr.audit(**options | obscured, max_per_class=4, folds=2)
    assert "linear was not run" in result.doubts[0]


@pytest.mark.parametrize(
    "protection",
    [
        {"defense": "local-dp:epsilon=1,norm=1e-4"},
        {"defense": "local-dp:epsilon=1,norm=1e-4", "rounds": 2},
        {
            "defense": "distributed-dp:epsilon=1,norm=1e-4",
            "cohort": 2,
            "folds": 2,
            "max_per_class": 4,
        },
    ],
    ids=str,
)
def test_the_ceiling_bears_out_a_true_guarantee_and_catches_a_tenth_of_the_noise(
    options, run, monkeypatch, tmp_path, protection
):
    options |= {"max_per_class": 2, "attack": "linear"}
    result = fedasr.audit(**options | protection)
    assert 0.52 < result.ceiling < result.bound
    deviation = LocalDp.deviation.fget
    monkeypatch.setattr(LocalDp, "deviation", property(lambda self: deviation(self) / 10))
    monkeypatch.setenv("FEDASR_CACHE", str(tmp_path / "faulty"))
    failed = run("audit", **options | protection | {"out": tmp_path / "none"})
    assert (failed.code, "The guarantee is false" in failed.text) == (1, True)
    assert not (tmp_path / "none").exists()


def test_noise_for_many_updates_is_not_judged_by_one(options):
    options |= {"attack": "linear", "max_per_class": 2}
    result = fedasr.audit(**options, defense="local-dp:epsilon=1000,norm=1e-4,updates=10000")
    assert result.doubts == ["it saw 1 of the 10,000 updates that the defense lets a device send"]
    assert result.ceiling > 0.99


def test_a_defense_that_lets_nothing_through_has_a_ceiling_at_chance(
    options, own_defenses, rough_ceiling
):
    assert fedasr.audit(**options, max_per_class=2, defense="own_defenses:Silence").ceiling == 0.5


def test_a_guarantee_that_is_not_proven_is_not_stated(options, rough_ceiling):
    options |= {"cohort": 2, "folds": 2, "max_per_class": 4}
    result = fedasr.audit(**options, defense="distributed-dp:epsilon=1+topk")
    assert (result.bound, result.guarantee) == (None, None)
    assert "Epsilon 1 does not hold: topk" in result.warnings[0]


def test_a_speaker_who_is_in_one_sum_twice_has_no_guarantee(options, tmp_path):
    rows = speech.read_rows(corpus := speech.write_manifest(tmp_path / "c", 8, utterances=4))
    speech.write_table(corpus, rows[:4] + rows[4::4])
    result = fedasr.audit(
        **options | {"corpus": corpus}, cohort=2, folds=2, defense="distributed-dp:epsilon=1"
    )
    assert (result.bound, "in one cohort twice" in result.warnings[0]) == (None, True)


def test_the_noise_is_independent_across_speakers_and_rounds(options, monkeypatch):
    noises, alter = [], LocalDp.alter_update

    def noting(self, update, rng):
        sent = alter(self, update, rng)
        noises.append(torch.cat([tensor.flatten() for tensor in sent.values()]))
        return sent

    monkeypatch.setattr(LocalDp, "alter_update", noting)
    fedasr.audit(**options, defense="local-dp:epsilon=1,norm=1e-4", rounds=2, max_per_class=6)
    correlations = [np.corrcoef(*pair)[0, 1] for pair in combinations(noises[:24], 2)]
    assert np.std(correlations) == pytest.approx(len(noises[0]) ** -0.5, rel=0.15)
    assert np.abs(correlations).max() < 5 * len(noises[0]) ** -0.5


def test_random_labels_on_real_updates_rarely_leak(options, shared_store):
    config = fedasr.AuditConfig(
        **options | {"attack": "linear,cross"}, defense=LIGHT_NOISE, folds=3
    )
    draws = draw_labels(config, 34, permutations=99)
    assert np.mean([draw.is_alarm for draw in draws]) <= 0.06
    assert np.mean([draw.coverage for draw in draws]) >= 0.93


@pytest.mark.parametrize(("suffix", "rate"), [("mp3", 16_000), ("ogg", 44_100), ("flac", 8000)])
def test_a_recording_in_another_encoding_is_found_and_reported(
    options, copied, tmp_path, suffix, rate
):
    rows, write = copied
    del rows[12:]
    for row in list(rows):
        samples = torch.from_numpy(soundfile.read(tmp_path / "copy" / row["path"])[0])
        rows.append(row | {"path": f"{row['path']}.{suffix}", "speaker": f"{row['speaker']}b"})
        soundfile.write(
            tmp_path / "copy" / rows[-1]["path"], resample(samples, 16_000, rate) / 2, rate
        )
    plan = prepare(fedasr.AuditConfig(**options | {"corpus": write(rows)})).plan
    assert (len(plan.samples), len(plan.skipped)) == (12, 12)
    assert all("in another encoding" in skip.reason for skip in plan.skipped)


def test_voices_that_share_only_their_background_are_no_copies(options, copied, tmp_path):
    (rows, write), time = copied, np.arange(9600) / 16_000
    hiss = 0.02 * np.random.default_rng(0).standard_normal(len(time))
    for number, row in enumerate(rows):
        tone = 0.3 * np.sin(2 * np.pi * (110 + 4 * number) * time)
        soundfile.write(tmp_path / "copy" / row["path"], tone + hiss, 16_000)
    assert prepare(fedasr.AuditConfig(**options | {"corpus": write(rows)})).plan.skipped == []


@pytest.mark.parametrize("defense", ["", LIGHT_NOISE])
def test_a_rate_that_is_lost_to_rounding_is_named(options, defense):
    result = fedasr.audit(**options, lr=1e-12, defense=defense, max_per_class=2)
    assert result.headline.count("lost to rounding") == 1
    assert any("rounding" in doubt for doubt in result.doubts)
