"""What a question is: what it needs of a corpus or a capture, and how it is answered."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Protocol, Self

import numpy as np

from fedasr.errors import InputError, Skipped
from fedasr.options.audit import AuditConfig
from fedasr.planning.plan import Plan, Selector
from fedasr.planning.sources import Source
from fedasr.report.tables import Table
from fedasr.results.findings import Findings
from fedasr.statistics.splits import Observations, Split
from server.questions.evidence import Evidence

Planner = Callable[[Selector], tuple[Plan, "Question"]]


@dataclass(frozen=True)
class CapturedSpeakers:
    """These are the speakers of a capture who have a label and a usable update."""

    ids: list[str]
    labels: list[str]
    starts: dict[str, str]
    """By the key of an update, a name for the weights that it started from."""
    rounds: dict[int, list[tuple[int, str]]]
    """For each round, positions among the speakers, each with the key of an update."""
    unused: list[Skipped]


class Replies(Protocol):
    """These are a capture's replies, from which a question chooses."""

    @property
    def ids(self) -> Collection[str]:
        """Of all who replied."""

    def choose(
        self, labels: Mapping[str, str | None], left_out: Collection[str]
    ) -> CapturedSpeakers:
        """Raises `InputError` if no reply can be used."""


@dataclass(frozen=True)
class Posed:
    """This is a question as it is put to a capture, with the updates that it is about."""

    question: "Question"
    observations: list[Observations]
    sources: list[str]
    skipped: list[Skipped] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    sent_alike: np.ndarray | None = None
    """Where the weights that were sent follow the class, each source's number for its own."""


@dataclass(frozen=True)
class Answer:
    """An answer holds a question's result, and what the attacks said of each target."""

    result: Findings
    predictions: Table
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Others that go into the output folder, by their path in it."""


class Question(ABC):
    """A question is something that a server may try to learn from the updates.

    It picks its speech and scores the attacks, and it alone holds the truth about the targets.
    """

    attacks: ClassVar[str]
    """The family of attacks that serve it, in `attacks.catalog.FAMILIES`."""
    unused_options: ClassVar[tuple[str, ...]] = ()
    learns_from_shadows: ClassVar[bool] = True
    needs_model: ClassVar[bool] = False
    """Whether even a capture's answer needs the model."""
    rounds_needed: ClassVar[int] = 1
    """How many rounds of a capture it takes."""
    usual_server: ClassVar[str] = "honest"

    split: Split

    @classmethod
    @abstractmethod
    def planner(cls, config: AuditConfig, source: Source) -> Planner:
        """Check the corpus without opening any audio. The planner then picks the speech."""

    @classmethod
    def of_capture(cls, config: AuditConfig, labels: Path | None, replies: Replies) -> Posed:
        """Ask it of captured updates. `labels` is the user's table of the truth."""
        raise InputError(f"The {config.attribute} cannot be asked of a capture.")

    @property
    def chance(self) -> float:
        return 0.5

    def group_of(self, sample: int) -> str | None:
        """What a sample is counted under, where it is skipped or cut."""
        return None

    @abstractmethod
    def without(self, failures: Mapping[int, str]) -> Self:
        """The same question of the samples whose clients did not fail. Raises `AuditError`."""

    @abstractmethod
    def working_bytes(self, attacks: int, featurizers: int, layers: int, copies: int) -> int:
        """The memory that scoring takes beside the features, with so many copies of each shadow."""

    @abstractmethod
    def answer(self, evidence: Evidence) -> Answer:
        """Run the attacks, and score them against the truth."""
