"""From a result's codes and figures to its words."""

import pytest

from fedasr.defenses.deployment import Deployment
from fedasr.reasons import because
from fedasr.report.findings import row_of
from fedasr.report.render import described, render
from fedasr.results.defenses import Scale
from fedasr.results.findings import Circumstances, round_result
from fedasr.results.questions import Result
from tests.releases.stored import stored

pytestmark = pytest.mark.usefixtures("no_figures")

HALF_FAILED = "50% of the clients failed"


def text_of(result):
    page = render(result)
    parts = [page.lead, page.grounds]
    for section in page.sections:
        parts += [section.text, *section.points, *(t.to_csv() for t in section.tables.values())]
    return "\n".join(parts)


def audit(verdict="leaks", **changes):
    return stored("audit", "0.1.0", verdict=verdict, **changes)


def test_codes_get_their_words_once_and_the_result_itself_is_left_alone():
    result = audit(reasons=[because("failed", share=0.5)], caveats=[because("same-speech")])
    once = described(result)
    assert (once.doubts, result.doubts) == ([HALF_FAILED], [])
    assert once.warnings[:-1] == result.warnings
    assert "one microphone" in once.warnings[-1]
    assert described(once) == once


@pytest.mark.parametrize("kind", ["speaker", "text"])
def test_a_page_says_that_a_low_error_rate_is_a_large_leak(kind):
    result = stored(kind, verdict="leaks", wer=0.0, examples=[("red", "red")])
    assert "lower means more leakage" in row_of(result).figure
    assert "lower means more leakage" in render(result).grounds


def test_a_command_is_set_as_code_and_users_backticks_stay():
    html = audit(warnings=["`<b>`"])._repr_html_()
    assert "<code>fedasr " in html
    assert (html.count("`"), "`&lt;b&gt;`" in html) == (2, True)


def test_a_doubt_is_on_the_page_of_a_leak_too():
    assert HALF_FAILED in text_of(audit(reasons=[because("failed", share=0.5)]))


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_the_sentences_of_an_earlier_release_are_still_shown(release):
    result = stored("audit", release)
    sentences = [*result.best.causes, *result.doubts, *result.warnings]
    assert sentences
    assert [sentence for sentence in sentences if sentence not in text_of(result)] == []


def test_an_attack_is_cleared_only_with_every_kind_of_shadows():
    old = audit()
    cleared = old.best.model_copy(update={"verdict": "not detected", "balanced_accuracy": 0.55})
    doubted = old.best.model_copy(update={"verdict": "inconclusive", "balanced_accuracy": 0.5})
    doubted.reasons = [because("one-class")]
    by_kind = {"adaptive": {"a": cleared}, "noise-free": {"a": doubted}, "stale": {"a": cleared}}
    own = {key: getattr(old, key) for key in ("attribute", "chance", "n_targets", "n_speakers")}
    result = Result.of(Circumstances(**dict(old)), by_kind, classes=old.classes, **own)
    result = described(result)
    assert result.verdict == result.stale_attacks["a"].verdict == "inconclusive"
    assert result.best.causes == ["with noise-free shadows, it put every target in one class"]
    assert result.stale_attacks["a"].causes == ["its shadows come from an earlier model"]


@pytest.mark.parametrize(
    ("last", "failures", "is_named"),
    [
        ([], {"gender": "Every client failed."}, True),
        ([audit("inconclusive", reasons=[because("failed", share=0.5)])], {}, True),
        ([audit("not detected")], {}, False),
    ],
)
def test_a_leak_in_a_training_stands_until_a_sound_audit_replaces_it(last, failures, is_named):
    rounds = [round_result(0, [audit()], 0.9), round_result(4, last, 0.5, failures)]
    lead = render(stored("training", rounds=rounds)).lead
    assert ("the updates give away gender in round 0" in lead) == is_named


def test_a_training_keeps_the_notes_of_each_rounds_audit():
    noted = audit(warnings=["Mind this."], reasons=[because("failed", share=0.5)])
    rounds = [round_result(number, [noted], 0.9) for number in (0, 2)]
    rounds.append(round_result(4, [], 0.5, {"gender": "No luck."}))
    result = described(stored("training", rounds=rounds))
    assert "Gender, rounds 0, 2: Mind this." in result.warnings
    assert "Gender, round 4: The audit failed. No luck." in result.warnings
    assert [text_of(result).count(words) for words in (HALF_FAILED, "Mind this.")] == [1, 1]


def test_a_comparison_shows_a_guard_that_stopped_the_server_and_a_training_that_diverged():
    result = stored("comparison", headline="", cheapest=[], scale=Scale(rounds=1, clients=2))
    changes = {"audits": {}, "stopped": {"gender": stored("stopped")}, "diverged": True}
    result.defenses = [result.defenses[0].model_copy(update=changes)]
    assert result.defenses[0].verdict == result.rows()[-1]["verdict"] == "inconclusive"
    expected = ["No defense was", "Priced at 1 round of 2", "stopped by the guard", "diverged"]
    assert [words for words in expected if words not in text_of(result)] == []


def test_a_comparison_names_the_deployment_that_it_priced():
    deployment = Deployment(devices=50, per_round=10, rounds=4)
    scale = Scale(rounds=1, clients=2, deployment=deployment, audits_sum_fewer=True)
    headline = described(stored("comparison", headline="", scale=scale)).headline
    assert f"Priced for {deployment}, by extrapolation" in headline
    assert "The audits sum only 2 updates" in headline
