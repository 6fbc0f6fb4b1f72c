import numpy as np
import pytest

from server.questions.audio import correlation, intelligibility, log_mel, voice_embedding
from tests.speech import voice


def syllables(seed):
    rng = np.random.default_rng(seed)
    return (rng.uniform(0, 0.5, 20).repeat(1600) ** 2 * rng.standard_normal(32_000)).astype("f4")


def test_a_tone_lies_in_its_own_band():
    levels = log_mel(np.sin(2 * np.pi * 1000 * np.arange(16_000) / 16_000))
    assert levels.shape == (80, 101)
    # 1 kHz is 15 of the 45.25 mels up to 8 kHz, and band k is centered at (k + 1) / 81 of them.
    assert levels[:, 50].argmax() == 26
    assert np.ptp(levels) == pytest.approx(8)


@pytest.mark.parametrize("measure", [correlation, intelligibility])
def test_only_the_same_clip_scores_high_at_any_volume_and_with_any_tail(measure):
    true = syllables(0)
    assert measure(np.concatenate([true, syllables(2)]) / 10, true) == pytest.approx(1, abs=1e-3)
    assert measure(syllables(1), true) < 0.5
    assert measure(true[:16_000], true) < 0.7


@pytest.mark.parametrize("measure", [correlation, intelligibility])
@pytest.mark.parametrize("length", [0, 1, 300, 32_000])
def test_silence_earns_nothing(measure, length):
    assert measure(np.zeros(length), syllables(0)) == 0
    assert measure(syllables(0), np.zeros(length)) == 0
    assert not voice_embedding(np.zeros(length)).any()


@pytest.mark.parametrize("length", [1, 300, 6400])
def test_short_clips_give_finite_values(length):
    clip = syllables(0)[:length]
    assert np.isfinite([correlation(clip, clip), intelligibility(clip, clip)]).all()
    assert np.isfinite(voice_embedding(clip)).all()


def test_a_voice_is_nearest_to_its_own_other_clip():
    first, second = (
        np.array([voice_embedding(gain * voice((pitch, gain), pitch)) for pitch in (120, 250, 600)])
        for gain in (1, 0.1)
    )
    assert list((first @ second.T).argmax(1)) == [0, 1, 2]
