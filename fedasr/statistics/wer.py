"""Word error rates, with uncertainty that counts speakers."""

import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import jiwer
import numpy as np
import regex
import torch
from num2words import num2words
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from fedasr.corpora.audio import read_audio
from fedasr.corpora.utterances import Utterance
from fedasr.hardware.machine import Hardware
from fedasr.models.model import Model

_RESAMPLES, _BATCH = 2000, 16
_ENGLISH = ("en", "eng", "english")
_NOT_LATIN = regex.compile(r"[^\P{L}\p{Latin}\p{Common}]")
_NO_LETTER, _INVISIBLE = regex.compile(r"[^\p{L}\p{M}\p{N}]"), regex.compile(r"\p{Cf}")
_SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
_UNSPACED = regex.compile("|".join(rf"\p{{scx={script}}}" for script in _SCRIPTS))
_APOSTROPHE = regex.compile(
    r"\u2019|(?<=\p{L})[`\xb4\u02b9\u02bb\u02bc\u2018\u201b\u2032](?=\p{L})"
)
_TAG = regex.compile(r"<[^<>]*>|\[[^\[\]]*\]")
_THOUSANDS = regex.compile(r"(?<!\d)(?!0)\d{1,3}(?:(?:,\d\d)*[.,' \u066c]\d{3})+(?!\d)")
# Most writers leave these out: the vowel points of three scripts, the tatweel, and Cyrillic stress.
_OPTIONAL = regex.compile(
    r"(?<=[\p{Arabic}\p{Hebrew}\p{Syriac}\u0640]\p{Mn}*)\p{Mn}|\u0640|(?<=\p{Cyrillic})\u0301"
)
# Letters that are typed for each other: forms of alef, Persian yeh and kaf, Russian yo, cedillas.
_VARIANTS = str.maketrans(
    "\u0622\u0623\u0625\u0671\u06cc\u06a9\u0451\u015f\u0163",
    "\u0627\u0627\u0627\u0627\u064a\u0643\u0435\u0219\u021b",
)


@dataclass(frozen=True)
class WordErrors:
    speakers: list[str]
    errors: list[int]
    words: list[int]
    metric: str = "WER"
    """Or "CER", where most of what was counted are characters."""

    @property
    def rate(self) -> float:
        return sum(self.errors) / max(sum(self.words), 1)

    def of(self, rows: Collection[int]) -> "WordErrors":
        errors, words = [self.errors[i] for i in rows], [self.words[i] for i in rows]
        return WordErrors([self.speakers[i] for i in rows], errors, words, self.metric)

    @property
    def runaways(self) -> set[int]:
        """The utterances with more errors than words, as when a decoder repeats itself."""
        return {i for i, errors in enumerate(self.errors) if errors > self.words[i]}

    def capped(self) -> "WordErrors":
        """A runaway counts as all of its words wrong, and no more."""
        return replace(self, errors=list(map(min, self.errors, self.words)))

    def resampled(self) -> np.ndarray:
        """The rate in draws of speakers, which are the same for any model on these utterances."""
        if not self.speakers:
            return np.zeros(_RESAMPLES)
        speakers = np.unique(self.speakers, return_inverse=True)[1]
        errors, words = (np.bincount(speakers, counts) for counts in (self.errors, self.words))
        drawn = np.random.default_rng(0).integers(len(words), size=(_RESAMPLES, len(words)))
        return errors[drawn].sum(1) / words[drawn].sum(1).clip(min=1)

    def interval(self, minus: "WordErrors | None" = None) -> tuple[float, float]:
        """Returns the 95% interval over speakers. `minus` is of the same utterances, and paired."""
        rates = self.resampled() - (minus.resampled() if minus else 0)
        low, high = np.quantile(rates, [0.025, 0.975])
        return float(low), float(high)


def words_of(text: str, language: str = "en", spellings: Mapping[str, str] | None = None) -> str:
    """What is compared, with spaces between: words, or characters where a script has no spaces.

    English goes through Whisper's normalizer, with its table of British `spellings`.
    """
    text = unicodedata.normalize("NFKC", _APOSTROPHE.sub("'", text))
    if language.partition("-")[0] in _ENGLISH and not _NOT_LATIN.search(text):
        return " ".join(EnglishTextNormalizer(spellings or {})(text).split())
    # Whisper's basic normalizer drops combining marks, and with them the vowels of many scripts.
    text = _THOUSANDS.sub(lambda n: regex.sub(r"\D", "", n[0]), _TAG.sub("", text))
    text = regex.sub(r"\d{1,15}", lambda n: _read_out(n[0], language), text)
    if language.startswith(("tr", "tur", "az")):
        text = text.replace("I", "\u0131").replace("\u0130", "i")
    text = _OPTIONAL.sub("", _INVISIBLE.sub("", text)).casefold().translate(_VARIANTS)
    return " ".join(_UNSPACED.sub(r" \g<0> ", _NO_LETTER.sub(" ", text)).split())


def _read_out(digits: str, language: str) -> str:
    try:
        return f" {num2words(int(digits), lang=language)} "
    except (NotImplementedError, OverflowError):
        return "".join(str(int(digit)) for digit in digits)


@torch.no_grad()
def transcripts(
    network: Any, model: Model, recordings: Iterable[np.ndarray], hardware: Hardware
) -> list[str]:
    network.eval()
    texts, remaining = [], iter(recordings)
    while batch := list(islice(remaining, _BATCH)):
        with hardware.kernels(network), hardware.autocast():
            texts += model.transcribe(network, batch)
    return texts


def word_errors(
    network: Any, model: Model, utterances: Sequence[Utterance], hardware: Hardware
) -> WordErrors:
    recordings = (read_audio(utterance).at_rate(model.sample_rate) for utterance in utterances)
    decoded = transcripts(network, model, recordings, hardware)
    speakers, texts = [u.speaker for u in utterances], [u.text for u in utterances]
    return count_errors(speakers, texts, decoded, model.language, model.spellings)


def count_errors(
    speakers: list[str],
    said: Sequence[str],
    heard: Sequence[str],
    language: str,
    spellings: Mapping[str, str] | None = None,
) -> WordErrors:
    errors, words, characters = [], [], 0
    for texts in zip(said, heard, strict=True):
        reference, hypothesis = (words_of(text, language, spellings) for text in texts)
        counts = jiwer.process_words(reference, hypothesis)
        errors.append(counts.substitutions + counts.deletions + counts.insertions)
        words.append(len(reference.split()))
        characters += len(_UNSPACED.findall(reference))
    return WordErrors(speakers, errors, words, "CER" if 2 * characters > sum(words) else "WER")
