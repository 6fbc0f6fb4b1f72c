"""The speakers who train, validate and test, when a model is trained for its word error rate."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from fedasr.errors import InputError, counted
from fedasr.models.model import Model
from fedasr.models.provenance import trained_speakers
from fedasr.options.base import Speech
from fedasr.planning.plan import CheckedUtterance, Sample, Selector, in_turns
from fedasr.planning.sources import Source
from fedasr.skips import by_cause, described, total
from fedasr.statistics.wer import words_of
from fedasr.storage.digests import digest

TEST_WORDS = 2000
_TRAINING_SHARE, _VALIDATION_SHARE, _TEST_SHARE = 0.55, 0.15, 0.3
_LEAST_SPEAKERS, _MOST_SPEAKERS, _MOST_EACH = 4, 500, 200

Speakers = Sequence[Sequence[CheckedUtterance]]


@dataclass(frozen=True)
class Turns:
    """In the rounds, speakers take equal turns as devices, and go through their speech in order."""

    speakers: Speakers
    per_round: int
    utterances: int
    """In one update."""

    def places(self, number: int) -> range:
        """Returns the places of a round's updates among all updates. Rounds count from 1."""
        return range((number - 1) * self.per_round, number * self.per_round)

    def round(self, number: int) -> list[Sample]:
        turns = map(self._at, self.places(number))
        return [Sample(tuple(self.speakers[who][i] for i in positions)) for who, positions in turns]

    def most_updates(self, rounds: int) -> int:
        """Returns the most updates that one speaker sends."""
        return max(-(-rounds * self.per_round // len(self.speakers)), 1)

    def trained_on(self, rounds: int, lost: Collection[int]) -> dict[int, set[int]]:
        """Returns the positions of the speakers, and of their utterances, that entered the model.

        The updates at the places `lost` did not. The speaker who trained last comes last.
        """
        trained: dict[int, set[int]] = {}
        for place in sorted(set(range(rounds * self.per_round)).difference(lost)):
            speaker, positions = self._at(place)
            trained[speaker] = trained.pop(speaker, set()).union(positions)
        return trained

    def _at(self, place: int) -> tuple[int, list[int]]:
        turn, speaker = divmod(place, len(self.speakers))
        first, count = turn * self.utterances, len(self.speakers[speaker])
        return speaker, [(first + i) % count for i in range(self.utterances)]

    @property
    def identity(self) -> str:
        speech = [Sample(tuple(spoken)).content for spoken in self.speakers]
        return digest(speech, self.per_round, self.utterances)


@dataclass(frozen=True)
class UtilitySplit:
    """The speakers who train, those who validate and those who test do not overlap."""

    training: Speakers
    held_out: Speakers
    """All speech of the speakers who do not train. The next two are taken from it."""
    validation: Sequence[CheckedUtterance]
    test: Sequence[CheckedUtterance]
    names: frozenset[str]
    """Of all speakers of the corpus, also those who are left out."""
    warnings: list[str]
    synthetic: bool

    def turns(self, per_round: int, utterances: int, repeat: int = 0) -> Turns:
        """Each `repeat` but the first deals the speakers and their speech anew."""
        speakers = list(self.training)
        if repeat:
            shuffle = np.random.default_rng(repeat).permutation
            speakers = [speakers[i] for i in shuffle(len(speakers))]
            speakers = [[spoken[i] for i in shuffle(len(spoken))] for spoken in speakers]
        return Turns(speakers, per_round, utterances)


def split_speakers(
    speech: Speech,
    model: Model,
    test_utterances: int | None,
    others: Sequence[str] = (),
    per_round: int = 1,
) -> UtilitySplit:
    """Splits the corpus, without the speakers whom the model or the `others` were fine-tuned on.

    Of a large corpus it takes only a part, in which `per_round` speakers or more train.
    """
    corpus, models = Source().corpus(speech.corpus, speech.columns), [model.name, *others]
    selector = Selector(model, speech.seed)
    selector.bar_tuners_of(models)
    most_speakers = _MOST_SPEAKERS
    if per_round > _TRAINING_SHARE * _MOST_SPEAKERS:
        # One more makes up for the rounding of the other shares.
        most_speakers = math.ceil((per_round + 1) / _TRAINING_SHARE)
    speakers = selector.by_speaker(corpus.utterances, most_speakers, _MOST_EACH)
    # A word error rate must not count words that the model cannot hear.
    cut = [utterance for spoken in speakers for utterance in spoken if utterance.cut]
    selector.skip(cut, "it is longer than the model hears, so cut it into sentences")
    speakers = [[u for u in spoken if not u.cut] for spoken in speakers]
    speakers = [spoken for spoken in speakers if spoken]
    # Those whom `fedasr train` has used for one of them can train again, but not test.
    trained = set[str]().union(*map(trained_speakers, models))
    speakers.sort(key=lambda spoken: spoken[0].speaker in trained)
    if len(speakers) < _LEAST_SPEAKERS:
        causes = described([*corpus.skipped, *selector.skips])
        raise InputError(
            f"Measuring WER takes {_LEAST_SPEAKERS} speakers, not {len(speakers)}.", *causes
        )
    tested = max(round(_TEST_SHARE * len(speakers)), 2)
    held_out = tested + max(round(_VALIDATION_SHARE * len(speakers)), 1)

    if speakers[held_out - 1][0].speaker in trained:
        raise InputError(
            "The model was trained on these speakers, and too few are left to test it."
        )

    def words(utterance: CheckedUtterance) -> str:
        return words_of(utterance.text, model.language)

    heard = {words(utterance) for spoken in speakers[held_out:] for utterance in spoken}
    sides = [in_turns(speakers[tested:held_out]), in_turns(speakers[:tested])]
    unheard = [[u for u in side if words(u) not in heard] for side in sides]
    warnings = list(model.notes) + [
        f"{counted(total(skips), 'utterance')} left out of the training and the WER: {cause}."
        for cause, skips in by_cause([*selector.skips, *corpus.skipped]).items()
    ]
    if len(corpus.utterances) > sum(map(len, speakers)) + total(selector.skips):
        warnings.append(
            f"The WER takes at most {most_speakers} speakers, and {_MOST_EACH} utterances of each."
        )
    if not all(unheard):
        warnings.append(
            "The WER is measured on text that training has seen, so it partly shows learning by "
            "heart. Price on a corpus with varied text."
        )
    validation, test = unheard if all(unheard) else sides
    totals = list(accumulate(len(words(utterance).split()) for utterance in test))
    most = min(test_utterances or sum(total < TEST_WORDS for total in totals) + 1, len(test))
    if totals[most - 1] < TEST_WORDS:
        warnings.append(
            f"The WER rests on {counted(totals[most - 1], 'test word')}. It takes about "
            f"{TEST_WORDS:,} to tell defenses apart."
        )
    validation, test = validation[: max(most // 3, 1)], test[:most]
    names = frozenset(corpus.utterances.by_speaker())
    training, rest = speakers[held_out:], speakers[:held_out]
    return UtilitySplit(training, rest, validation, test, names, warnings, corpus.synthetic)
