"""The plan of an audit: who takes part, with each utterance checked before any training."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np

from fedasr.audio import FINGERPRINT_BITS, Recording
from fedasr.corpora.utterances import Utterance
from fedasr.digests import speaker_order
from fedasr.errors import Skipped, UnusableUtterance
from fedasr.models.model import Model
from fedasr.models.provenance import Provenance
from fedasr.planning.sources import AudioSummary, Files, Source
from fedasr.statistics.splits import Split

# Unrelated recordings differ in half of their bits.
_MOST_BITS_CHANGED = 0.3 * FINGERPRINT_BITS
_LENGTH_WITHIN = {"rel_tol": 0.1, "abs_tol": 0.2}


@dataclass(frozen=True, kw_only=True)
class CheckedUtterance(Utterance):
    """An utterance that was found fit to train on."""

    recording: Recording
    spectrum: np.ndarray = field(compare=False)
    cut: bool
    """The model hears only its start."""


def in_turns(speakers: Sequence[Sequence[CheckedUtterance]]) -> list[CheckedUtterance]:
    """Everyone's first utterance, then everyone's second: a cap then keeps every speaker."""
    return [utterance for turn in zip_longest(*speakers) for utterance in turn if utterance]


@dataclass
class Selector:
    """Remembers what it has picked, so that no recording is used twice."""

    model: Model
    seed: int
    source: Source = field(default_factory=Files)
    barred: dict[str, str] = field(default_factory=dict)
    """Why a speaker, or the speaker of a recording with this digest, must stay out."""
    skipped: list[tuple[Utterance, str]] = field(default_factory=list)
    """Each with its reason."""
    _picked: dict[str, tuple[Utterance, AudioSummary]] = field(default_factory=dict)

    def bar(self, provenance: Provenance) -> None:
        heard = [*provenance.speakers, *provenance.recordings]
        self.barred |= dict.fromkeys(heard, "the model was fine-tuned on this speaker")

    def by_speaker(self, utterances: Sequence[Utterance]) -> list[list[CheckedUtterance]]:
        """Every usable utterance, with the speakers shuffled."""
        by_speaker = defaultdict(list)
        for utterance in utterances:
            by_speaker[utterance.speaker].append(utterance)
        order = speaker_order(by_speaker, self.seed)
        return list(filter(None, (self.check_speaker(s, by_speaker[s]) for s in order)))

    def check_speaker(
        self, speaker: str, utterances: Iterable[Utterance]
    ) -> list[CheckedUtterance]:
        usable = []
        for utterance in utterances:
            try:
                usable.append(self._check(utterance))
            except UnusableUtterance as error:
                self.skipped.append((utterance, str(error)))
        names = [speaker, *(utterance.recording.digest for utterance in usable)]
        if reason := next((self.barred[name] for name in names if name in self.barred), None):
            self.skipped += [(utterance, reason) for utterance in usable]
            return []
        return usable

    def _check(self, utterance: Utterance) -> CheckedUtterance:
        summary = self.source.measure(utterance)
        recording = summary.recording
        self.model.labels(utterance.text, recording.seconds)
        self._refuse_copy(utterance, summary)
        self._picked[recording.digest] = utterance, summary
        spectrum, cut = np.array(summary.spectrum, np.float32), self.model.cuts(recording.seconds)
        return CheckedUtterance(**vars(utterance), recording=recording, spectrum=spectrum, cut=cut)

    def _refuse_copy(self, utterance: Utterance, summary: AudioSummary) -> None:
        """A copy among the shadows would tell an attack its target's label."""
        if picked := self._picked.get(summary.recording.digest):
            if picked[0] is not utterance:
                raise UnusableUtterance(f"the same audio as {picked[0].path}")
            return
        for first, theirs in self._picked.values():
            if (
                (summary.fingerprint ^ theirs.fingerprint).bit_count() <= _MOST_BITS_CHANGED
                and math.isclose(
                    summary.recording.seconds, theirs.recording.seconds, **_LENGTH_WITHIN
                )
                and self.source.confirms_copy(utterance, first)
            ):
                raise UnusableUtterance(f"the same audio as {first.path}, in another encoding")


@dataclass(frozen=True)
class Sample:
    """What one speaker trains on for one update."""

    utterances: tuple[CheckedUtterance, ...]

    @property
    def speaker(self) -> str:
        return self.utterances[0].speaker

    @property
    def content(self) -> list[tuple[str, str]]:
        return [(utterance.recording.digest, utterance.text) for utterance in self.utterances]


@dataclass(frozen=True)
class Plan:
    samples: list[Sample]
    split: Split
    skipped: list[Skipped]
    notes: list[str]
    synthetic: bool
