"""An update gives away the weights that it started from, and that is no leak of the voice."""

from itertools import count

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp.strategy import FedAvg

import fedasr
from tests import speech
from tests.federation import drawn, plus, reply_with, sent_in
from tests.grid import DirectGrid

pytestmark = pytest.mark.usefixtures("no_figures")
NODES = range(1, 49)


def step_from(weights):
    return {name: 0.01 * (99 * tensor).sin() for name, tensor in weights.items()}


def voiceless(node):
    return []


def has_pitch(node):
    return [drawn(500 + node % 2, 0.02)]


def has_a_voice(node):
    return [drawn(500 + node, 0.02)]


@pytest.fixture
def evaluate(tmp_path):
    """`sends` gives a node's weights in a round, or `None` to leave the node out."""
    rows = [{"speaker": node, "gender": ("female", "male")[node % 2]} for node in NODES]
    labels, draws = speech.write_table(tmp_path / "labels.csv", rows), count(1000)

    def evaluate(sends, voice, rounds=3, **options):
        class Choosing(FedAvg):
            def configure_train(self, number, arrays, config, grid):
                return [
                    Message(RecordDict({"arrays": ArrayRecord(weights)}), node, "train")
                    for node in NODES
                    if (weights := sends(number, node))
                ]

        def client(message, context):
            sent = sent_in(message)
            noise = drawn(next(draws), 0.002)
            return reply_with(message, plus(sent, step_from(sent), noise, *voice(context.node_id)))

        adversary = fedasr.PassiveAdversary(Choosing(fraction_evaluate=0), out=tmp_path / "heard")
        adversary.start(DirectGrid(client, len(NODES)), ArrayRecord(drawn(0)), num_rounds=rounds)
        return fedasr.evaluate(tmp_path / "heard", labels=labels, progress=False, **options)

    return evaluate


def own_weights_from_the_start(number, node):
    return drawn(10 * number + node % 2)


def own_weights_later(number, node):
    return drawn(1 if number == 1 else 10 * number + node % 2)


def own_rounds_later(number, node):
    return drawn(number) if number == 1 or number % 2 == node % 2 else None


@pytest.mark.parametrize("sends", [own_weights_from_the_start, own_weights_later, own_rounds_later])
def test_classes_that_were_sent_other_weights_do_not_leak_by_that(evaluate, sends):
    result = evaluate(sends, voiceless, attribute="gender")
    assert result.verdict == "inconclusive"
    assert "that were sent may follow the class" in result.doubts[0]


@pytest.mark.parametrize(
    ("turns", "voice", "verdict"),
    [(sorted(NODES, key=lambda n: n % 2), voiceless, "inconclusive"), (NODES, has_pitch, "leaks")],
)
def test_one_device_a_round_leaks_by_its_voice_and_not_by_its_turn(evaluate, turns, voice, verdict):
    def sends(number, node):
        return plus(drawn(1), drawn(2, number / 5000)) if turns[number - 1] == node else None

    assert evaluate(sends, voice, rounds=len(NODES), attribute="gender").verdict == verdict


def test_what_was_sent_is_no_leak_with_shadows_from_another_corpus(evaluate, manifest):
    def trainer(weights, spoken):
        """Each class's shadows look like the updates from the weights that the class was sent."""
        ((samples, _),) = spoken
        pitch = abs(np.fft.rfft(samples, 16_000)).argmax()
        is_male = abs(pitch - speech.PITCHES["male"]) < abs(pitch - speech.PITCHES["female"])
        return plus(weights, step_from(own_weights_from_the_start(1, int(is_male))))

    shadows = {"shadow_corpus": manifest, "trainer": trainer}
    result = evaluate(own_weights_from_the_start, voiceless, attribute="gender", **shadows)
    assert (result.verdict, result.best.balanced_accuracy) == ("inconclusive", 1)
    assert any("that were sent may follow the class" in doubt for doubt in result.doubts)


def test_a_voice_still_leaks_from_the_round_that_all_shared(evaluate):
    assert evaluate(own_weights_later, has_pitch, attribute="gender").verdict == "leaks"


@pytest.mark.parametrize(
    ("voice", "verdict"), [(voiceless, "inconclusive"), (has_a_voice, "leaks")]
)
def test_speakers_are_not_linked_by_the_weights_of_their_cluster(evaluate, voice, verdict):
    result = evaluate(lambda number, node: drawn(node // 2 % 4), voice, attribute="speaker")
    assert result.verdict == verdict


def test_speakers_without_a_rival_add_nothing_to_the_rate_of_links(evaluate):
    result = evaluate(lambda number, node: drawn(max(node, 12)), voiceless, attribute="speaker")
    assert (result.verdict, result.eer > 0.3) == ("inconclusive", True)


def test_who_spoke_is_not_asked_where_each_has_weights_of_their_own(evaluate):
    with pytest.raises(fedasr.InputError, match="sent the same weights"):
        evaluate(lambda number, node: drawn(node), voiceless, attribute="speaker")
