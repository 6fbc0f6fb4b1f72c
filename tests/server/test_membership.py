"""The test of membership, on made-up losses."""

from types import SimpleNamespace

import numpy as np
import pytest

from fedasr.planning.held_out import Turns
from fedasr.statistics.membership import judge_membership
from server.training.federated import Dealt, membership_in


def membership_of(losses, members=100, strangers=20, seed=0):
    """Of made-up speakers with 9 utterances each, after 40 rounds of 10."""

    def said(speaker, take):
        return SimpleNamespace(speaker=speaker, take=take, recording=SimpleNamespace(digest=take))

    speakers = [[said(s, take) for take in range(9)] for s in range(members + strangers)]
    dealt = Dealt([own[:7] for own in speakers[:members]], [own[7:] for own in speakers[:members]])
    known = []

    def losses_under(model, speech_, _progress):
        known[:] = known or losses(speech_)
        return known[model]

    trained = SimpleNamespace(
        plan=SimpleNamespace(turns=Turns(dealt.trainable, 10, 1), rounds=40),
        scorer=SimpleNamespace(start=SimpleNamespace(sent=0, seed=seed), losses=losses_under),
        final=1,
        notes=SimpleNamespace(lost=()),
    )
    return membership_in(trained, dealt, speakers[members:], None, None)


def test_the_members_are_the_speech_that_was_trained_on_last():
    def losses(speech_):
        scored.extend(speech_)
        return [np.ones(len(speech_))] * 2

    scored = []
    membership_of(losses)
    members = {(u.speaker, u.take) for u in scored[:100]}
    assert members == {(speaker, take) for speaker in range(50, 100) for take in (2, 3)}


@pytest.mark.parametrize(
    ("scores", "verdict", "codes"),
    [
        (np.arange(400) // 2, "not detected", []),
        (np.zeros(400), "inconclusive", ["constant"]),
        (np.r_[np.nan, np.arange(1, 400) // 2], "inconclusive", ["not-finite"]),
        (np.arange(12) // 2, "inconclusive", ["few-speakers"]),
    ],
)
def test_membership_has_to_earn_not_detected(scores, verdict, codes):
    rows = np.arange(len(scores))
    judged = judge_membership(scores, rows % 2 == 0, rows // 2, 0, None)
    assert (judged.verdict, [reason.code for reason in judged.reasons]) == (verdict, codes)


def test_losses_without_a_leak_give_leaks_one_time_in_twenty():
    def losses(speech_):
        # A speaker's utterances are alike, which a test that shuffled them all would mistake.
        falls = 3 * rng.normal(size=24)[[u.speaker for u in speech_]] + rng.normal(
            size=len(speech_)
        )
        return [np.full(len(speech_), 50.0), 50 - falls]

    rng = np.random.default_rng(0)
    verdicts = [membership_of(losses, 12, 12, seed).verdict for seed in range(200)]
    # The 99% range of 200 trials at 5%.
    assert 3 <= verdicts.count("leaks") <= 19
