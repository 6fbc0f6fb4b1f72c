"""Who takes part, with each utterance checked before any training, and the truth about them."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import Any, Self

import numpy as np

from fedasr.corpora.audio import FINGERPRINT_BITS, Recording
from fedasr.corpora.utterances import Corpus, Utterance, Utterances
from fedasr.errors import AuditError, Skipped, UnusableUtterance, counted
from fedasr.models.model import Model
from fedasr.models.provenance import Provenance
from fedasr.planning.labels import Labeling
from fedasr.planning.sources import AudioSummary, Source
from fedasr.skips import Skips
from fedasr.statistics.splits import Split
from fedasr.storage.digests import digest, speaker_order

# Unrelated recordings differ in half of their bits.
_MOST_BITS_CHANGED = 0.3 * FINGERPRINT_BITS / 2
"""In either half of a fingerprint."""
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


class _Picked:
    """This holds the recordings that have been picked so far.

    They are searched all at once, as an audit may have tens of thousands.
    """

    def __init__(self) -> None:
        self.by_digest: dict[str, Utterance] = {}
        self._in_order: list[tuple[Utterance, float]] = []
        self._fingerprints = np.empty((FINGERPRINT_BITS // 64, 64), np.uint64)

    def add(self, utterance: Utterance, summary: AudioSummary) -> None:
        if (count := len(self._in_order)) == self._fingerprints.shape[1]:
            self._fingerprints = np.tile(self._fingerprints, 2)
        self._fingerprints[:, count] = _words(summary.fingerprint)
        self._in_order.append((utterance, summary.recording.seconds))
        self.by_digest[summary.recording.digest] = utterance

    def resembling(self, summary: AudioSummary) -> Iterator[tuple[Utterance, bool]]:
        """Each comes with whether it differs in more than its encoding, as in its speed."""
        changes = (
            self._fingerprints[:, : len(self._in_order)] ^ _words(summary.fingerprint)[:, None]
        )
        halves = np.bitwise_count(changes).reshape(2, len(changes) // 2, -1)
        same_pitch, same_shape = halves.sum(axis=1, dtype=np.uint16) <= _MOST_BITS_CHANGED
        for place in np.flatnonzero(same_pitch | same_shape):
            utterance, seconds = self._in_order[place]
            is_as_long = math.isclose(summary.recording.seconds, seconds, **_LENGTH_WITHIN)
            if same_shape[place] or is_as_long:
                yield utterance, not same_pitch[place]


def _words(fingerprint: int) -> np.ndarray:
    return np.frombuffer(fingerprint.to_bytes(FINGERPRINT_BITS // 8), np.uint64)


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
    _picked: _Picked = field(default_factory=_Picked)

    def skip(self, utterances: Iterable[Utterance], reason: str) -> None:
        for utterance in utterances:
            self.skips.add(utterance.name, reason, self.class_of(utterance))

    def bar(self, provenance: Provenance) -> None:
        heard = [*provenance.speakers, *provenance.recordings]
        self.barred |= dict.fromkeys(heard, "the model was fine-tuned on this speaker")

    def by_speaker(
        self, utterances: Sequence[Utterance], most: int | None = None, each: int | None = None
    ) -> list[list[CheckedUtterance]]:
        """The usable utterances of shuffled speakers. What is past the caps is never decoded."""
        everyone = Utterances.of(utterances)
        groups = everyone.by_speaker()
        checked = (
            self.check_speaker(speaker, islice(everyone.only(groups[speaker]), each))
            for speaker in speaker_order(groups, self.seed)
        )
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
        self._refuse_copy(utterance, summary)
        self._picked.add(utterance, summary)
        spectrum, cut = np.array(summary.spectrum, np.float32), self.model.cuts(recording.seconds)
        return CheckedUtterance(**vars(utterance), recording=recording, spectrum=spectrum, cut=cut)

    def _refuse_copy(self, utterance: Utterance, summary: AudioSummary) -> None:
        """A copy among the shadows would tell an attack its target's label."""
        if first := self._picked.by_digest.get(summary.recording.digest):
            raise UnusableUtterance(f"the same audio as {first.name}")
        for first, is_altered in self._picked.resembling(summary):
            if self.source.confirms_copy(utterance, first):
                if is_altered and utterance.speaker != first.speaker:
                    self.barred[utterance.speaker] = f"its speaker is a copy of {first.speaker!r}"
                how = "altered" if is_altered else "in another encoding"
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
        cls,
        samples: Sequence[Sample],
        labels: Sequence[str],
        corpora: Sequence[Corpus],
        selector: Selector,
        notes: Sequence[str] = (),
        **own: Any,
    ) -> Self:
        of_corpora = (note for corpus in corpora for note in corpus.notes)
        return cls(
            labels={str(i): label for i, label in enumerate(labels)},
            speakers={str(i): sample.speaker for i, sample in enumerate(samples)},
            samples=samples,
            skipped=[*(skip for corpus in corpora for skip in corpus.skipped), *selector.skips],
            notes=[*of_corpora, *selector.model.notes, *notes],
            synthetic=corpora[0].synthetic,
            **own,
        )

    def left_too_few(self, flaw: str) -> AuditError:
        if not self.failures:
            return AuditError(f"Through these sums, {flaw}. Add speakers.")
        failed, cause = counted(len(self.failures), "client"), next(iter(self.failures.values()))
        return AuditError(f"{failed} failed, and now {flaw}. The first: {cause}.")

    def label_of(self, sample: int) -> str | None:
        return self.labels[str(sample)] or None
