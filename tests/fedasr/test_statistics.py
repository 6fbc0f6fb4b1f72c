import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from fedasr.reasons import because
from fedasr.statistics import metrics, splits
from fedasr.statistics.membership import judge_membership
from fedasr.statistics.metrics import on_matched
from fedasr.statistics.permutations import labelings
from fedasr.statistics.verdict import Evidence, Statistics, judge, overall
from fedasr.statistics.wer import WordErrors, words_of
from tests.measurements.calibration import Scenario, simulate

QUIET = {
    "score": 0.5,
    "chance": 0.5,
    "p_value": 0.6,
    "auc": 0.5,
    "auc_p_value": 0.6,
    "effective_size": 200,
    "speakers": 200,
    "is_finite": True,
    "varies": True,
}


def test_false_alarms_are_rare_and_intervals_cover():
    """A small version of `python -m tests.measurements.calibration`.

    Over 450 trials, a true rate of 5% stays under 6.5% nine times in ten.
    """
    alarms = []
    for scenario in (Scenario(24, 1, 0.5), Scenario(24, 5, 0.25), Scenario(24, 5, 0.5, 1)):
        without, with_signal = simulate(scenario, False, trials=150), simulate(scenario, True, 40)
        alarms.append([rates.alarms for rates in without.values()])
        assert min(r.coverage for rates in (without, with_signal) for r in rates.values()) >= 0.9
        assert all(with_signal[name].alarms > without[name].alarms + 0.05 for name in without)
    assert all(0 < rate <= 0.065 for rate in np.mean(alarms, axis=0))


@pytest.mark.parametrize(
    ("change", "doubts", "verdict", "codes"),
    [
        ({}, [], "not detected", []),
        ({"p_value": 0.01}, ["stale"], "leaks", []),
        ({}, ["stale"], "inconclusive", ["stale"]),
        ({"effective_size": 20, "speakers": 20}, [], "inconclusive", ["few-speakers"]),
        ({"effective_size": 20, "bound": 0.6}, [], "inconclusive", ["proven"]),
        ({"auc": 0.71}, [], "inconclusive", ["ranks"]),
        ({"is_one_class": True}, [], "inconclusive", ["one-class"]),
        ({"varies": False}, [], "inconclusive", ["constant"]),
        ({"is_finite": False, "p_value": 0}, [], "inconclusive", ["not-finite"]),
    ],
)
def test_not_detected_has_to_be_earned(change, doubts, verdict, codes):
    evidence = Evidence(failed=0, unmoved=0, unread=(), doubts=list(map(because, doubts)))
    given, reasons, lacking = judge(Statistics(**QUIET | change), evidence)
    assert (given, [reason.code for reason in reasons]) == (verdict, codes)
    assert (lacking > 0) == ("speakers" in change)


def test_matching_takes_away_what_reads_only_the_explanation():
    rng, truth = np.random.default_rng(0), np.arange(400) % 2
    duration, speakers = (truth + rng.standard_normal(400))[:, None], np.arange(400)
    dull = on_matched(duration * [-1, 1], duration, truth, speakers)
    assert (dull.accuracy, dull.holds, dull.pairs > 50) == (0.5, False, True)
    assert on_matched(np.eye(2)[truth], duration, truth, speakers).accuracy == 1
    assert on_matched(np.eye(2)[truth], truth[:, None], truth, speakers).pairs == 0
    assert on_matched(np.eye(2)[truth], 0 * duration, truth, speakers // 40).pairs <= 10


def test_one_attack_decides_the_audit():
    assert overall(["not detected", "leaks"]) == "leaks"
    assert overall(["not detected", "inconclusive"]) == "inconclusive"


@given(st.lists(st.integers(2, 7), min_size=2, max_size=4), st.integers(1, 3), st.integers(0, 99))
def test_no_speaker_is_on_both_sides_and_permutations_respect_speakers(sizes, takes, seed):
    labels = np.repeat(np.repeat(range(len(sizes)), sizes), takes)
    speakers = np.repeat([f"s{i}" for i in range(sum(sizes))], takes)
    for split in (
        splits.k_fold(labels, speakers, 6, seed),
        splits.hold_out(labels, speakers, 0.25, seed),
        splits.leave_one_speaker_out(speakers),
    ):
        for fold in split.folds:
            assert set(labels[fold.shadows]) == set(labels)
            assert not set(speakers[fold.shadows]) & set(speakers[fold.targets])
        for row in labelings(split, labels, 5, seed):
            assert all(len(set(row[speakers == speaker])) == 1 for speaker in speakers)
            for block in (split.blocks == b for b in set(split.blocks)):
                assert sorted(row[block]) == sorted(labels[block])


def test_an_attribute_that_varies_within_a_speaker_is_permuted_there():
    split = splits.k_fold(np.tile([0, 1], 6), np.repeat(list("abcdef"), 2), 3, 0)
    rows = labelings(split, np.tile([0, 1], 6), 50, 0)
    assert (rows.reshape(51, 6, 2).sum(2) == 1).all()
    assert len(np.unique(rows, axis=0)) > 10


def test_the_metrics_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    truth, scores = rng.integers(2, size=40), rng.integers(5, size=(40, 2)).astype(float)
    assert metrics.auc(truth[None], scores[None])[0] == pytest.approx(
        roc_auc_score(truth, scores[:, 1])
    )
    ours = metrics.balanced_accuracy(truth[None], scores.argmax(1)[None])[0]
    assert ours == pytest.approx(balanced_accuracy_score(truth, scores.argmax(1)))


def test_a_wer_interval_counts_speakers_and_pairs_them():
    speakers = ["a"] * 50 + ["b"] * 50
    before = WordErrors(speakers, [2] * 50 + [8] * 50, [10] * 100)
    after = WordErrors(speakers, [1] * 50 + [7] * 50, [10] * 100)
    assert (before.rate, before.interval()) == (0.5, (0.2, 0.8))
    assert after.interval(minus=before) == pytest.approx((-0.1, -0.1))


def test_digits_that_cannot_be_read_out_are_compared_as_they_are():
    assert words_of("Saa 2!", "sw") == "saa 2"


def test_four_members_cannot_clear_a_model_however_many_others_there_are():
    is_member, speakers = np.arange(34) < 4, np.arange(34).astype(str)
    scores = np.r_[[5.5, 10.5, 13.5, 15.5], np.arange(30.0)]
    judged = judge_membership(scores, is_member, speakers, 0, None)
    assert (round(judged.auc, 2), judged.verdict) == (0.39, "inconclusive")
