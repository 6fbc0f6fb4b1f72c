"""Word error rates, with uncertainty that counts speakers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jiwer
import numpy as np
import torch

from fedasr.audio import read_audio
from fedasr.corpora.utterances import Utterance
from fedasr.digests import digest
from fedasr.errors import UnusableUtterance
from fedasr.models.model import Model
from fedasr.models.spelling import spell
from fedasr.training.hardware import Hardware

_RESAMPLES, _BATCH = 2000, 16


@dataclass(frozen=True)
class WordErrors:
    """For each utterance."""

    speakers: list[str]
    errors: list[int]
    words: list[int]

    @property
    def rate(self) -> float:
        return sum(self.errors) / max(sum(self.words), 1)

    def of(self, rows: Collection[int]) -> "WordErrors":
        return WordErrors(
            [self.speakers[i] for i in rows],
            [self.errors[i] for i in rows],
            [self.words[i] for i in rows],
        )

    def interval(self, minus: "WordErrors | None" = None) -> tuple[float, float]:
        """95%, by resampling speakers. `minus` is of the same utterances, and paired with them."""
        speakers = np.unique(self.speakers, return_inverse=True)[1]
        errors = np.bincount(speakers, np.subtract(self.errors, minus.errors if minus else 0))
        words = np.bincount(speakers, self.words)
        drawn = np.random.default_rng(0).integers(len(words), size=(_RESAMPLES, len(words)))
        rates = errors[drawn].sum(1) / words[drawn].sum(1).clip(min=1)
        low, high = np.quantile(rates, [0.025, 0.975])
        return float(low), float(high)


def words_of(text: str, language: str = "en") -> str:
    """Lower case, without punctuation, and with digits read out: how words are compared."""
    letters = {letter for letter in text.lower() if letter.isalpha()}
    letters |= set("abcdefghijklmnopqrstuvwxyz'")
    try:
        return spell(text, letters, language)
    except UnusableUtterance:
        # The digits cannot be read out in this language, so they are compared as they are.
        return spell(text, letters | set("0123456789"), language)


def speech_digest(utterances: Sequence[Utterance]) -> str:
    return digest([(read_audio(u).recording.digest, u.text, u.speaker) for u in utterances])


@torch.no_grad()
def word_errors(
    network: Any, model: Model, utterances: Sequence[Utterance], hardware: Hardware
) -> WordErrors:
    network.eval()
    transcripts = []
    for start in range(0, len(utterances), _BATCH):
        some = utterances[start : start + _BATCH]
        batch = [read_audio(utterance).at_rate(model.sample_rate) for utterance in some]
        with hardware.autocast():
            transcripts += model.transcribe(network, batch)
    speakers, texts = [u.speaker for u in utterances], [u.text for u in utterances]
    return count_errors(speakers, texts, transcripts, model.language)


def count_errors(
    speakers: list[str], said: Sequence[str], heard: Sequence[str], language: str
) -> WordErrors:
    errors, words = [], []
    for texts in zip(said, heard, strict=True):
        reference, hypothesis = (words_of(text, language) for text in texts)
        counts = jiwer.process_words(reference, hypothesis)
        errors.append(counts.substitutions + counts.deletions + counts.insertions)
        words.append(len(reference.split()))
    return WordErrors(speakers, errors, words)
