"""The speakers who train, validate and test, when a defense is priced in word errors."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle, islice

import numpy as np

from fedasr.corpora.reading import read_corpus
from fedasr.corpora.utterances import Utterances
from fedasr.errors import InputError, counted
from fedasr.models.families import open_model
from fedasr.models.provenance import read_provenance
from fedasr.options.audit import AuditConfig
from fedasr.planning.plan import CheckedUtterance, Sample, Selector, in_turns
from fedasr.skips import total
from fedasr.statistics.wer import words_of

TEST_WORDS = 2000
_TEST_SHARE, _VALIDATION_SHARE = 0.3, 0.15
_LEAST_SPEAKERS, _MOST_SPEAKERS, _MOST_EACH = 4, 500, 200

Rounds = list[list[Sample]]
"""For each round, what each of its clients trains on."""


@dataclass(frozen=True)
class UtilitySplit:
    """No speaker is in two of its parts."""

    training: Sequence[Sequence[CheckedUtterance]]
    """By speaker."""
    validation: Sequence[CheckedUtterance]
    test: Sequence[CheckedUtterance]
    names: frozenset[str]
    """Of all speakers of the corpus, also those who are left out."""
    warnings: list[str]
    synthetic: bool

    def rounds(self, count: int, clients: int, utterances: int, repeat: int = 0) -> Rounds:
        """The speakers take turns. Each `repeat` but the first deals them and their speech anew."""
        speakers = list(self.training)
        if repeat:
            shuffle = np.random.default_rng(repeat).permutation
            speakers = [speakers[i] for i in shuffle(len(speakers))]
            speakers = [[spoken[i] for i in shuffle(len(spoken))] for spoken in speakers]
        turns = cycle([cycle(spoken) for spoken in speakers])
        return [
            [Sample(tuple(islice(next(turns), utterances))) for _ in range(clients)]
            for _ in range(count)
        ]


def most_updates(rounds: Rounds) -> int:
    """That one speaker sends."""
    return max(Counter(sample.speaker for samples in rounds for sample in samples).values())


def split_for_utility(
    config: AuditConfig, test_utterances: int | None, models: Sequence[str] = ()
) -> UtilitySplit:
    """Of `config.corpus`, without the speakers whom any of these models was fine-tuned on."""
    corpus = read_corpus(config.corpus, config.columns)
    selector = Selector(open_model(config.model, config.language), config.seed)
    for provenance in filter(None, map(read_provenance, [config.model, *models])):
        selector.bar(provenance)
    speakers = selector.by_speaker(corpus.utterances, _MOST_SPEAKERS, _MOST_EACH)
    if len(speakers) < _LEAST_SPEAKERS:
        raise InputError(f"Measuring WER takes {_LEAST_SPEAKERS} speakers, not {len(speakers)}.")
    tested = max(round(_TEST_SHARE * len(speakers)), 2)
    held_out = tested + max(round(_VALIDATION_SHARE * len(speakers)), 1)

    def words(utterance: CheckedUtterance) -> str:
        return words_of(utterance.text, config.language)

    heard = {words(utterance) for spoken in speakers[held_out:] for utterance in spoken}
    sides = [in_turns(speakers[tested:held_out]), in_turns(speakers[:tested])]
    unheard = [[u for u in side if words(u) not in heard] for side in sides]
    skipped = total([*selector.skips, *corpus.skipped])
    warnings = [f"{counted(skipped, 'utterance')} left out of the WER."] if skipped else []
    if len(corpus.utterances) > sum(map(len, speakers)) + total(selector.skips):
        warnings.append(
            f"The WER takes at most {_MOST_SPEAKERS} speakers, and {_MOST_EACH} utterances of each."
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
    names = frozenset(Utterances.of(corpus.utterances).by_speaker())
    return UtilitySplit(speakers[held_out:], validation, test, names, warnings, corpus.synthetic)
