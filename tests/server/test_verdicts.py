"""The rules of a sound audit, on made-up captures."""

from dataclasses import replace

import numpy as np
import pytest

import fedasr
from fedasr.capture import Entry
from fedasr.defenses.specs import parse_defenses
from fedasr.planning.plan import Truth
from fedasr.report.findings import summarize
from fedasr.report.questions import causes
from fedasr.report.render import render
from fedasr.statistics.splits import k_fold
from tests import made_up
from tests.made_up import DEFENSES, WORDS, capture_of, recorded, result, simulated
from tests.measurements.false_alarms import SPEAKERS, verdicts

ENOUGH = 160


@pytest.fixture(scope="module")
def sounds(tmp_path_factory):
    return tmp_path_factory.mktemp("sounds")


def codes(found):
    return [reason.code for reason in found.reasons]


def test_data_without_a_leak_leaks_about_once_in_twenty(sounds):
    """A small `python -m tests.measurements.false_alarms`, of 20 trials for each pair."""
    seeds = dict(zip(DEFENSES, np.arange(80).reshape(4, -1).tolist(), strict=True))
    found = [[verdicts(q, defense, seeds[defense], sounds) for defense in seeds] for q in SPEAKERS]
    alarms = np.equal(found, "leaks")
    assert 0.02 < alarms.mean() < 0.07
    assert max(*alarms.mean((0, 2)), *alarms.mean((1, 2))) <= 0.1
    assert alarms.mean(2).max() <= 0.2


@pytest.mark.parametrize("defense", DEFENSES)
@pytest.mark.parametrize("question", ["gender", "speaker", "text"])
def test_enough_speakers_without_a_leak_are_mostly_not_detected(question, defense):
    found = verdicts(question, defense, range(3), None, speakers=ENOUGH)
    # The attacks on the text are not built for noise or sums, so there they clear nothing.
    expected = "inconclusive" if question == "text" and defense != "none" else "not detected"
    assert found.count(expected) >= 2


@pytest.mark.parametrize("defense", DEFENSES)
@pytest.mark.parametrize("question", SPEAKERS)
def test_a_large_leak_after_the_defense_is_never_not_detected(question, defense, sounds):
    few = verdicts(question, defense, range(3), sounds, leak=30)
    assert "not detected" not in few
    speakers = 24 if question == "audio" else ENOUGH
    assert verdicts(question, defense, [0], sounds, speakers, leak=30) == ["leaks"]


def test_a_trap_that_fails_clears_nothing(sounds):
    found = result(*simulated("audio", 8, 1, folder=sounds), "audio")
    assert (found.verdict, "one-trap" in codes(found.best)) == ("inconclusive", True)


@pytest.mark.parametrize(("speakers", "cohort"), [(24, 6), (48, 8)])
def test_who_spoke_does_not_leak_by_who_shared_a_sum(speakers, cohort):
    """A speaker's two sums are always one of the earlier and one of the later."""
    captures = (simulated("speaker", speakers, seed, cohort=cohort) for seed in range(30))
    assert sum(result(*each, "speaker").verdict == "leaks" for each in captures) <= 3


def summed(cohorts, rounds, seed):
    """The same cohorts in each round, and nothing but noise in their sums."""
    rng, entries = np.random.default_rng(seed), []
    for number in range(1, rounds + 1):
        for place, members in enumerate(cohorts):
            entries.append(Entry(key=f"{number}/{place}", round=number, senders=members, sent="W"))
    return capture_of(entries, {entry.key: rng.standard_normal(30) for entry in entries})


def test_who_spoke_does_not_leak_by_cohorts_that_stay_together():
    ids = np.arange(96).astype(str)
    captures = (summed(ids.reshape(6, -1).tolist(), 2, seed) for seed in range(20))
    truth = Truth(labels=dict.fromkeys(ids.tolist(), ""))
    assert sum(result(each, truth, "speaker").verdict == "leaks" for each in captures) <= 2


def test_a_class_does_not_leak_by_having_sums_of_its_own():
    truth = recorded(48)[2]
    ids = sorted(truth.labels, key=truth.labels.get)
    found = result(summed(np.reshape(ids, (4, -1)).tolist(), 1, 0), truth)
    assert (found.best.balanced_accuracy, found.verdict) == (1, "inconclusive")
    assert codes(found) == ["only-sums", "sent-by-class"]


def test_a_label_that_follows_the_speaker_but_for_one_clip_in_five_leaks():
    capture, plan = simulated("gender", 120, 0, leak=5)
    speakers = np.array([f"{n % 2}/{n // 10}" for n in range(120)])
    labels = np.arange(120) % 2 ^ (np.arange(120) % 10 < 2)
    plan = replace(
        plan,
        labels={str(n): made_up.GENDER.classes[label] for n, label in enumerate(labels)},
        split=k_fold(labels, speakers, 6, 0),
    )
    found = result(capture, plan, attacks=["centroid"])
    assert (found.verdict, found.best.balanced_accuracy, found.n_speakers) == ("leaks", 0.8, 24)


def changed(entries, count, **facts):
    return [each.model_copy(update=facts) for each in entries[:count]] + entries[count:]


@pytest.mark.parametrize(
    ("count", "facts", "own", "code"),
    [
        (16, {"failure": "gone"}, {}, None),
        (17, {"failure": "gone"}, {}, "failed"),
        (0, {}, {"lost": 20}, "failed"),
        (17, {"moved": 0.05}, {}, "unmoved"),
        (1, {"unread": ["control"]}, {}, "unread"),
        (0, {}, {"unread": ["control"]}, "unread"),
        (1, {"extras": [{"about.text": "3f2a"}]}, {}, "unread"),
        (ENOUGH, {"extras": [{"about.version": "3f2a", "metrics.steps": 4}]}, {}, None),
        (16, {"noisy": True}, {}, None),
        (17, {"noisy": True}, {}, "without-linear"),
    ],
)
def test_not_detected_takes_complete_evidence(count, facts, own, code):
    entries, rows, truth = recorded(ENOUGH)
    found = result(
        capture_of(changed(entries, count, **facts), rows, **own), truth, attacks=["gram"]
    )
    assert (found.verdict, found.passes) == (
        ("inconclusive", False) if code else ("not detected", True)
    )
    assert codes(found) == ([code] if code else [])


def test_a_doubt_never_hides_a_leak_and_is_on_its_page():
    entries, rows, truth = recorded(48, leak=1)
    entries = changed(changed(entries, 20, unread=["control"]), 12, failure="gone")
    found = result(capture_of(entries, rows), truth)
    assert (found.verdict, codes(found)) == ("leaks", ["failed", "unread"])
    assert found.incidents["not used"] == {"female": 6, "male": 6}
    points = " ".join(point for section in render(found).sections for point in section.points)
    assert "25% of the clients failed" in points
    assert "control" in points


@pytest.mark.parametrize("question", ["gender", "speaker"])
@pytest.mark.parametrize("tells", [False, True])
def test_the_metrics_of_a_reply_are_read_too(question, tells):
    entries, rows, truth = recorded(ENOUGH, rounds=2)
    rng = np.random.default_rng(1)
    for place, entry in enumerate(entries):
        secret = place % 2 if question == "gender" else place % ENOUGH
        entry.extras = [{"metrics.loss": rng.random(), "metrics.n": rng.random() + tells * secret}]
    found = result(capture_of(entries, rows), truth, question)
    assert found.verdict == ("inconclusive" if tells else "not detected")
    assert [reason.facts["names"] for reason in found.reasons] == (["metrics.n"] if tells else [])


@pytest.mark.parametrize("question", ["gender", "speaker", "text"])
def test_updates_that_are_all_the_same_clear_nothing(question):
    capture, truth = simulated(question, ENOUGH, 0)
    rows = {entry.key: np.ones(made_up.WIDTH) for entry in capture.entries}
    found = result(capture_of(capture.entries, rows), truth, question)
    assert (found.verdict, codes(found.best)[0]) == ("inconclusive", "constant")


def test_scores_that_are_not_finite_neither_leak_nor_clear_nor_spoil_another_attack():
    capture, truth = simulated("gender", 48, 0, leak=1)

    def load(keys, featurizer):
        features = capture.load(keys, featurizer)
        features.values[3] *= np.inf if featurizer == "centroid.1" else 1
        return features

    with np.errstate(all="ignore"):
        found = result(replace(capture, load=load), truth, attacks=["centroid", "gram"])
    assert codes(found.attacks["centroid"]) == ["not-finite"]
    assert [attack.verdict for attack in found.attacks.values()] == ["inconclusive", "leaks"]


def test_a_score_above_the_proven_bound_is_called_luck():
    capture, truth = simulated("gender", 24, 0, leak=1)
    capture.circumstances.guarantee = parse_defenses("local-dp:epsilon=1").guarantee
    found = result(capture, truth)
    assert (found.best.balanced_accuracy, found.best.p_value) == (1, 0.01)
    assert (found.verdict, round(found.bound, 3), found.passes) == ("inconclusive", 0.553, True)
    assert "A score above that is sampling error" in found.headline


def test_an_overview_relies_on_a_proof_only_if_each_question_has_one():
    capture, truth = simulated("gender", 6, 0)
    capture.circumstances.guarantee = parse_defenses("local-dp:epsilon=1").guarantee
    proven, config = result(capture, truth), fedasr.AuditConfig(corpus="demo", out="-")
    void = proven.model_copy(update={"verdict": "not detected", "bound": None, "guarantee": None})
    assert "Rely on the proof" in summarize(config, 1, [proven, proven], {}, None).headline
    mixed = summarize(config, 1, [proven, void], {}, None)
    assert not any("55%" in sentence for sentence in [mixed.headline, *mixed.next_steps])


@pytest.mark.parametrize("ceiling", [0.55, 1])
def test_not_detected_says_so_if_the_updates_can_still_be_told_apart(ceiling):
    capture, truth = simulated("gender", ENOUGH, 0)
    capture.circumstances.ceiling = ceiling
    found = result(capture, truth)
    assert found.verdict == "not detected"
    assert ("and only these attacks failed" in found.headline) == (ceiling == 1)


def test_too_few_speakers_are_named_first():
    found = result(*simulated("gender", 6, 0, leak=1))
    assert (found.verdict, found.best.balanced_accuracy) == ("inconclusive", 1)
    assert 0 < (lacking := found.best.more_speakers) <= 20
    assert found.headline.startswith(
        f"Too few speakers to tell whether gender leaks: add about {lacking}."
    )
    assert sum("more target speakers" in cause for cause in causes(found)) == 1
    overview = summarize(fedasr.AuditConfig(corpus="demo", out="-"), 1, [found], {}, None)
    assert overview.headline.startswith(
        f"Too few speakers to tell what leaks: add about {lacking}. Treat the"
    )


def reading(said, read):
    """A capture in which the update of each speaker reads as these sentences, round by round."""
    entries, rows = [], {}
    for speaker, sentences in read.items():
        for number, sentence in enumerate(sentences, start=1):
            entries.append(Entry(key=f"{speaker}/{number}", round=number, senders=[speaker]))
            ids = [[WORDS.index(word) + 1, 0, 0, 0] for word in sentence.split()]
            rows[entries[-1].key] = np.ravel(ids)
    capture = capture_of(sorted(entries, key=lambda entry: entry.round), rows)

    def load(keys, featurizer):
        features = capture.load(keys, featurizer)
        return replace(features, values=features.values.astype(int))

    truth = Truth(labels=dict.fromkeys(said, ""), texts=said)
    return result(replace(capture, load=load), truth, "text", ["reading"])


def sentences(rng, speakers, each):
    def sentence():
        return " ".join(rng.choice(WORDS, 5, replace=False))

    return {f"s{number}": [sentence() for _ in range(each)] for number in range(speakers)}


def test_each_update_is_scored_against_the_sentence_that_it_matches():
    said = sentences(np.random.default_rng(0), 12, each=3)
    spare = {s: next(word for word in WORDS if word not in " ".join(said[s])) for s in said}
    read = {s: [" ".join([spare[s], *text.split()[1:]]) for text in said[s][1:]] for s in said}
    found = reading(said, read)
    assert (found.verdict, found.wer, found.top1, found.n_targets) == ("leaks", 0.2, 1, 24)
    points = " ".join(point for section in render(found).sections for point in section.points)
    assert "against the one that it matches best" in points


def test_a_wrong_speakers_sentences_get_the_same_choice():
    """The best of twenty sentences fits any reading better than one sentence does."""
    rng = np.random.default_rng(0)
    found = reading(sentences(rng, 60, each=20), sentences(rng, 60, each=1))
    assert found.verdict != "leaks"
    assert found.best.auc == pytest.approx(0.5, abs=0.1)
    assert found.wer == pytest.approx(found.guess_wer, abs=0.1)


@pytest.mark.parametrize(
    ("said", "code"),
    [
        (lambda own: [own[0], " ".join(WORDS[:5])], "shared-sentences"),
        (lambda own: [" ".join(WORDS[:5])], "same-text"),
    ],
)
def test_texts_that_speakers_have_in_common_clear_nothing(said, code):
    rng = np.random.default_rng(0)
    table = {speaker: said(own) for speaker, own in sentences(rng, 12, each=1).items()}
    found = reading(table, sentences(rng, 12, each=1))
    assert (found.verdict, code in codes(found.best)) == ("inconclusive", True)


@pytest.mark.parametrize("is_shared", [False, True])
def test_updates_of_several_sentences_clear_nothing_if_they_have_one_in_common(is_shared):
    capture, plan = simulated("text", 12, 0)
    texts = {n: [*own, WORDS[0 if is_shared else int(n)]] for n, own in plan.texts.items()}
    found = result(capture, replace(plan, texts=texts), "text")
    assert ("shared-sentences" in codes(found.best)) == is_shared


def test_a_capture_without_a_usable_reply_is_refused_with_the_cause():
    entries, rows, truth = recorded(4)
    with pytest.raises(fedasr.InputError, match="The first, s000, round 1: gone"):
        result(capture_of(changed(entries, 4, failure="gone"), rows), truth)
    with pytest.raises(fedasr.InputError, match="none has a label, such as s000"):
        result(capture_of(entries, rows), replace(truth, labels={"ann": "female"}))
