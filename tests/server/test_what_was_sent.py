"""An update gives away the weights that it started from, and that is no leak of the voice."""

import numpy as np
import pytest

import fedasr
from fedasr.capture import Entry
from fedasr.planning.plan import Truth
from tests import made_up

NODES = range(1, 49)
TRUTH = Truth(
    labels={f"{node:02}": made_up.GENDER.classes[node % 2] for node in NODES},
    labeling=made_up.GENDER,
)


def drawn(seed):
    return np.random.default_rng(seed).standard_normal(made_up.WIDTH)


def voiceless(node):
    return 0


def has_pitch(node):
    return 2 * drawn(500 + node % 2)


def has_a_voice(node):
    return 2 * drawn(500 + node)


def evaluate(sends, voice, question="gender", rounds=3):
    """`sends` gives a node's weights in a round, or `None` to leave the node out."""
    entries, rows = [], {}
    for number in range(1, rounds + 1):
        for node in NODES:
            if (sent := sends(number, node)) is not None:
                key = f"{number}/{node}"
                entries.append(
                    Entry(key=key, round=number, senders=[f"{node:02}"], sent=f"{sent[0]}")
                )
                rows[key] = sent + 0.2 * drawn(1000 + len(rows)) + voice(node)
    return made_up.result(made_up.capture_of(entries, rows), TRUTH, question, permutations=199)


def own_weights_from_the_start(number, node):
    return drawn(10 * number + node % 2)


def own_weights_later(number, node):
    return drawn(1 if number == 1 else 10 * number + node % 2)


def own_rounds_later(number, node):
    return drawn(number) if number == 1 or number % 2 == node % 2 else None


@pytest.mark.parametrize("sends", [own_weights_from_the_start, own_weights_later, own_rounds_later])
def test_classes_that_were_sent_other_weights_do_not_leak_by_that(sends):
    result = evaluate(sends, voiceless)
    assert result.verdict == "inconclusive"
    assert "may follow the class" in result.doubts[0]


@pytest.mark.parametrize(
    ("order", "voice", "verdict"),
    [(sorted(NODES, key=lambda n: n % 2), voiceless, "inconclusive"), (NODES, has_pitch, "leaks")],
)
def test_one_device_a_round_leaks_by_its_voice_and_not_by_its_round(order, voice, verdict):
    def sends(number, node):
        return drawn(1) + drawn(2) * number / 20 if order[number - 1] == node else None

    assert evaluate(sends, voice, rounds=len(NODES)).verdict == verdict


def test_a_voice_still_leaks_from_the_round_that_all_shared():
    assert evaluate(own_weights_later, has_pitch).verdict == "leaks"


@pytest.mark.parametrize(
    ("voice", "verdict"), [(voiceless, "inconclusive"), (has_a_voice, "leaks")]
)
def test_speakers_are_not_linked_by_the_weights_of_their_cluster(voice, verdict):
    assert evaluate(lambda number, node: drawn(node // 2 % 4), voice, "speaker").verdict == verdict


def test_speakers_without_a_rival_add_nothing_to_the_rate_of_links():
    result = evaluate(lambda number, node: drawn(max(node, 12)), voiceless, "speaker")
    assert (result.verdict, result.eer > 0.3) == ("inconclusive", True)


def test_who_spoke_is_not_asked_where_each_has_weights_of_their_own():
    with pytest.raises(fedasr.InputError, match="sent the same weights"):
        evaluate(lambda number, node: drawn(node), voiceless, "speaker")
