"""Who takes part, with each utterance checked before any training, and the truth about them."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import Any, Self

import numpy as np

from fedasr.corpora.audio import FINGERPRINT_BITS, Recording
from fedasr.corpora.utterances import Corpus, Utterance, Utterances
from fedasr.errors import AuditError, Skipped, UnusableUtterance, counted
from fedasr.models.model import Model
from fedasr.models.provenance import read_provenance
from fedasr.planning.labels import Labeling
from fedasr.planning.sources import Source
from fedasr.skips import Skips
from fedasr.statistics.splits import Split
from fedasr.storage.digests import digest, speaker_order

# Unrelated recordings differ in half of their bits.
_MOST_BITS_CHANGED = 0.3 * FINGERPRINT_BITS / 2
"""In either half of a fingerprint."""
_HALVES = np.dtype((np.uint64, (2, FINGERPRINT_BITS // 128)))
_LENGTH_WITHIN = {"rel_tol": 0.1, "abs_tol": 0.2}


@dataclass(frozen=True, kw_only=True)
class CheckedUtterance(Utterance):
    recording: Recording
    spectrum: np.ndarray = field(compare=False)
    cut: bool
    """The model hears only its start."""


def in_turns(speakers: Sequence[Sequence[CheckedUtterance]]) -> list[CheckedUtterance]:
    """Everyone's first utterance, then everyone's second: a cap then keeps every speaker."""
    return [utterance for turn in zip_longest(*speakers) for utterance in turn if utterance]


@dataclass
class Selector:
    """A selector picks the utterances that are fit to train on.

    It remembers what it has picked, so that no recording is used twice.
    """

    model: Model
    seed: int
    source: Source = field(default_factory=Source)
    barred: dict[str, str] = field(default_factory=dict)
    """Why a speaker, or the speaker of a recording with this digest, must stay out."""
    skips: Skips = field(default_factory=Skips)
    class_of: Callable[[Utterance], str | None] = lambda utterance: None
    _picked: dict[str, tuple[Utterance, float]] = field(default_factory=dict)
    """Each utterance with its seconds, by its digest and in the order of the fingerprints."""
    _fingerprints: bytearray = field(default_factory=bytearray)

    def skip(self, utterances: Iterable[Utterance], reason: str) -> None:
        for utterance in utterances:
            self.skips.add(utterance.name, reason, self.class_of(utterance))

    def bar_tuners_of(self, models: Iterable[str]) -> None:
        for provenance in filter(None, map(read_provenance, models)):
            heard = [*provenance.speakers, *provenance.recordings]
            self.barred |= dict.fromkeys(heard, "the model was fine-tuned on this speaker")

    def by_speaker(
        self, utterances: Utterances, most: int | None = None, each: int | None = None
    ) -> list[list[CheckedUtterance]]:
        """The usable utterances of shuffled speakers. What is past the caps is never decoded."""
        spoken = utterances.by_speaker()
        order = speaker_order(spoken, self.seed)
        checked = (self.check_speaker(speaker, islice(spoken[speaker], each)) for speaker in order)
        return list(islice(filter(None, checked), most))

    def check_speaker(
        self, speaker: str, utterances: Iterable[Utterance]
    ) -> list[CheckedUtterance]:
        usable = []
        for utterance in utterances:
            with self.skips.catching(utterance.name, self.class_of(utterance)):
                usable.append(self._check(utterance))
        names = [speaker, *(utterance.recording.digest for utterance in usable)]
        if reason := next((self.barred[name] for name in names if name in self.barred), None):
            self.skip(usable, reason)
            return []
        return usable

    def _check(self, utterance: Utterance) -> CheckedUtterance:
        summary = self.source.measure(utterance)
        recording = summary.recording
        self.model.check_length(recording.seconds)
        self.model.labels(utterance.text, recording.seconds)
        fingerprint = summary.fingerprint.to_bytes(FINGERPRINT_BITS // 8)
        self._refuse_copy(utterance, recording, fingerprint)
        self._picked[recording.digest] = utterance, recording.seconds
        self._fingerprints += fingerprint
        spectrum, cut = np.array(summary.spectrum, np.float32), self.model.cuts(recording.seconds)
        return CheckedUtterance(**vars(utterance), recording=recording, spectrum=spectrum, cut=cut)

    def _refuse_copy(self, utterance: Utterance, recording: Recording, fingerprint: bytes) -> None:
        """A copy among the shadows would tell an attack its target's label."""
        if same := self._picked.get(recording.digest):
            raise UnusableUtterance(f"the same audio as {same[0].name}")
        # They are searched all at once, as an audit may have tens of thousands.
        changes = np.frombuffer(self._fingerprints, _HALVES) ^ np.frombuffer(fingerprint, _HALVES)
        same_pitch, same_shape = np.bitwise_count(changes).sum(axis=2).T <= _MOST_BITS_CHANGED
        for place in np.flatnonzero(same_pitch | same_shape):
            first, seconds = list(self._picked.values())[place]
            is_as_long = math.isclose(recording.seconds, seconds, **_LENGTH_WITHIN)
            if (same_shape[place] or is_as_long) and self.source.confirms_copy(utterance, first):
                if not same_pitch[place] and utterance.speaker != first.speaker:
                    self.barred[utterance.speaker] = f"its speaker is a copy of {first.speaker!r}"
                how = "in another encoding" if same_pitch[place] else "altered"
                raise UnusableUtterance(f"the same audio as {first.name}, {how}")


@dataclass(frozen=True)
class Sample:
    utterances: tuple[CheckedUtterance, ...]

    @property
    def speaker(self) -> str:
        return self.utterances[0].speaker

    @property
    def content(self) -> list[tuple[str, str]]:
        return [(utterance.recording.digest, utterance.text) for utterance in self.utterances]


def into_samples(
    groups: Iterable[Sequence[CheckedUtterance]], size: int, selector: Selector
) -> list[Sample]:
    """Each group in updates of `size` utterances, in an order that follows from content alone."""
    samples = []
    for group in groups:
        whole = len(group) - len(group) % size
        samples += [Sample(tuple(group[i : i + size])) for i in range(0, whole, size)]
        selector.skip(group[whole:], f"left over, as an update takes {size} utterances")
    return sorted(samples, key=lambda sample: digest(sample.content))


@dataclass(frozen=True, kw_only=True)
class Truth:
    """The truth about a capture's senders, by their ids. For a user's app it comes from a table."""

    labels: Mapping[str, str | None]
    """A class, or for the other questions a gender or "". `None` is outside of all classes."""
    labeling: Labeling | None = None
    texts: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The sentences that a sender's updates may be of."""
    speakers: Mapping[str, str] = field(default_factory=dict)
    """The speaker behind each sender whose id is not a speaker's."""
    attributes: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Every column that is known of a sender."""
    left_out: Collection[str] = ()
    most_updates: int | None = None
    skipped: Sequence[Skipped] = ()


@dataclass(frozen=True, kw_only=True)
class Plan(Truth):
    """A plan is the truth of a simulation, which also has the speech and has split the speakers.

    Each sample is a sender, whose id is its position.
    """

    samples: Sequence[Sample]
    split: Split
    notes: Sequence[str] = ()
    synthetic: bool = False
    """If true, no target is a real person, so pages may show their speech."""
    contents: Sequence[Sequence[str]] = ()
    """For who spoke: what sets each sample's utterances apart, such as their texts."""
    shares_room: bool = False
    spare: Mapping[str, CheckedUtterance] = field(default_factory=dict)
    """For each speaker who has one, a recording that is not trained on."""
    losses: Sequence[float] = ()
    failures: Mapping[int, str] = field(default_factory=dict)
    """The simulation adds these two. A sample whose client failed once is used nowhere."""

    @classmethod
    def of(
        cls, samples: list[Sample], labels: list[str], read: list[Corpus], by: Selector, **own: Any
    ) -> Self:
        return cls(
            labels={str(i): label for i, label in enumerate(labels)},
            speakers={str(i): sample.speaker for i, sample in enumerate(samples)},
            samples=samples,
            skipped=[*(skip for corpus in read for skip in corpus.skipped), *by.skips],
            notes=[*(note for corpus in read for note in corpus.notes), *by.model.notes],
            synthetic=read[0].synthetic,
            **own,
        )

    def left_too_few(self, flaw: str) -> AuditError:
        if not self.failures:
            return AuditError(f"Through these sums, {flaw}. Add speakers.")
        failed, cause = counted(len(self.failures), "client"), next(iter(self.failures.values()))
        return AuditError(f"{failed} failed, and now {flaw}. The first: {cause}.")

    def label_of(self, sample: int) -> str | None:
        return self.labels[str(sample)] or None
