"""What only the evaluator knows. No attack imports this package."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from fedasr.corpora.utterances import Corpus
from fedasr.errors import Skipped
from fedasr.planning.labels import Labeling
from fedasr.planning.plan import CheckedUtterance, Sample, Selector
from fedasr.statistics.splits import Split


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
    left_out: Collection[str] = ()
    """The filters and caps leave these senders out."""
    most_updates: int | None = None
    """Only so many of a sender's updates are read."""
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
        return cls(
            labels={str(i): label for i, label in enumerate(labels)},
            speakers={str(i): sample.speaker for i, sample in enumerate(samples)},
            samples=samples,
            skipped=[*(skip for corpus in corpora for skip in corpus.skipped), *selector.skips],
            notes=[*(note for corpus in corpora for note in corpus.notes), *notes],
            synthetic=corpora[0].synthetic,
            **own,
        )

    def label_of(self, sample: int) -> str | None:
        return self.labels[str(sample)] or None
