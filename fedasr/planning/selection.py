"""Choosing the speakers, and checking each of their utterances before any training."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np

from fedasr.audio import Recording
from fedasr.corpora.records import Skipped, Utterance
from fedasr.digests import digest
from fedasr.errors import UnusableUtterance
from fedasr.models.family import Family
from fedasr.models.provenance import Provenance
from fedasr.planning.labels import Labeling
from fedasr.planning.sources import Files, Source


@dataclass(frozen=True)
class Clip:
    """An utterance that was found fit to train on."""

    utterance: Utterance
    label: str
    recording: Recording
    spectrum: np.ndarray = field(compare=False)
    cut: bool
    """The model hears only its start."""


def speaker_order(speakers: Iterable[str], seed: int) -> list[str]:
    """A shuffle that ignores labels and who else is there, so that tasks share their speakers."""
    return sorted(set(speakers), key=lambda speaker: digest(seed, speaker))


def in_turns(speakers: Sequence[Sequence[Clip]]) -> list[Utterance]:
    """Everyone's first utterance, then everyone's second: a cap then keeps every speaker."""
    return [clip.utterance for turn in zip_longest(*speakers) for clip in turn if clip]


@dataclass
class Selector:
    """Remembers what it has picked, so that no recording is used twice."""

    family: Family
    seed: int
    max_per_class: int | None = None
    max_per_speaker: int | None = None
    source: Source = field(default_factory=Files)
    caps: dict[str, int] = field(default_factory=dict)
    """For some classes, in place of `max_per_class`."""
    barred: dict[str, str] = field(default_factory=dict)
    """Why a speaker, or the speaker of a recording with this digest, must stay out."""
    skipped: list[Skipped] = field(default_factory=list)
    _picked: dict[str, Utterance] = field(default_factory=dict)

    def bar(self, provenance: Provenance) -> None:
        heard = [*provenance.speakers, *provenance.recordings]
        self.barred |= dict.fromkeys(heard, "the model was fine-tuned on this speaker")

    def by_speaker(self, utterances: Sequence[Utterance]) -> list[list[Clip]]:
        """Every usable utterance, of whatever class, with the speakers shuffled."""
        by_speaker = defaultdict(list)
        for utterance in utterances:
            by_speaker[utterance.speaker].append((utterance, ""))
        order = speaker_order(by_speaker, self.seed)
        return list(filter(None, (self._screen_speaker(s, by_speaker[s]) for s in order)))

    def select(self, utterances: Sequence[Utterance], labeling: Labeling) -> list[Clip]:
        candidates: dict[str, dict[str, list[Utterance]]] = defaultdict(lambda: defaultdict(list))
        for utterance in utterances:
            if label := labeling.label(utterance.attributes):
                candidates[utterance.speaker][label].append(utterance)
            elif not labeling.is_known(utterance.attributes):
                self._skip(utterance, f"its {labeling.attribute} is not given", None)

        clips = []
        taken: Counter[str] = Counter()
        for speaker in speaker_order(candidates, self.seed):
            wanted = [
                (utterance, label)
                for label in labeling.classes
                if taken[label] != self.caps.get(label, self.max_per_class)
                for utterance in candidates[speaker][label]
            ]
            chosen = self._longest(self._screen_speaker(speaker, wanted))
            taken.update({clip.label for clip in chosen})
            clips += chosen
        return clips

    def _screen_speaker(self, speaker: str, wanted: list[tuple[Utterance, str]]) -> list[Clip]:
        clips = []
        for utterance, label in wanted:
            try:
                clips.append(self._screen(utterance, label))
            except UnusableUtterance as error:
                self._skip(utterance, str(error), label)
        names = [speaker, *(clip.recording.digest for clip in clips)]
        if reason := next((self.barred[name] for name in names if name in self.barred), None):
            for clip in clips:
                self._skip(clip.utterance, reason, clip.label)
            return []
        return clips

    def _screen(self, utterance: Utterance, label: str) -> Clip:
        measured = self.source.measure(utterance)
        recording = measured.recording
        self.family.labels(utterance.text, recording.seconds)
        if (first := self._picked.setdefault(recording.digest, utterance)) is not utterance:
            raise UnusableUtterance(f"the same audio as {first.path}")
        cut = self.family.cuts(recording.seconds)
        return Clip(utterance, label, recording, np.array(measured.spectrum, np.float32), cut)

    def _longest(self, clips: list[Clip]) -> list[Clip]:
        by_label = defaultdict(list)
        for clip in sorted(clips, key=lambda c: (-c.recording.seconds, c.recording.digest)):
            by_label[clip.label].append(clip)
        return [clip for group in by_label.values() for clip in group[: self.max_per_speaker]]

    def _skip(self, utterance: Utterance, reason: str, label: str | None) -> None:
        self.skipped.append(Skipped(str(utterance.path), reason, label))
