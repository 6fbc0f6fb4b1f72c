"""What reached the server, as a question gets it. A simulation makes this, as does a capture."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np
from pydantic import BaseModel, Field

from fedasr.defenses.guarantee import Guarantee
from fedasr.errors import Skipped
from fedasr.planning.plan import Sample
from fedasr.statistics.permutations import Attacker, Examiner
from fedasr.statistics.splits import Fold, Split
from fedasr.version import versions

_Record = TypeVar("_Record")


class Adversary(Protocol):
    """The attacks, with what they kept of the updates. They are never told a target's truth."""

    @property
    def uploads(self) -> Mapping[int, str]:
        """For each target, a name for the upload that held its update in the first round."""

    def classify(self, examiner: Examiner) -> dict[str, dict[str, Attacker]]:
        """Fit every attack on labeled shadows. It is by the kind of shadows, then by attack."""

    def classify_plain(self, split: Split, values: np.ndarray) -> Attacker:
        """Fit a classifier that sees a row of values for each sample, and no update."""

    def link(
        self, folds: Sequence[tuple[Fold, np.ndarray]]
    ) -> dict[str, dict[str, list[np.ndarray]]]:
        """How alike each fold's targets look, by the kind of shadows, then by attack."""

    def link_plain(
        self, folds: Sequence[tuple[Fold, np.ndarray]], values: np.ndarray
    ) -> list[np.ndarray]:
        """The same from a row of values for each sample."""

    def read(self, targets: Sequence[int]) -> Iterator[dict[str, Any]]:
        """For each round, what each attack reads off each target's update by itself."""

    def remembered(
        self, name: str, shape: type[_Record], compute: Callable[[], _Record]
    ) -> _Record:
        """What `compute` gives, or gave before under this name for these very updates."""


class Run(BaseModel):
    """What may differ between two runs with the same outcome."""

    trained: int = 0
    stored: int = 0
    failed: int = 0
    aggregate_hash: str | None = None
    """Of W_g after the last round. Stored updates skip their clients, and then there is none."""


class Circumstances(BaseModel):
    """How the updates came about. A result says this whatever its question is."""

    server: str = "honest"
    bound: float | None = None
    """The highest balanced accuracy of any attack, if that is proven against this server."""
    guarantee: Guarantee | None = None
    ceiling: float | None = None
    """How often a server tells apart two known recordings through the channel, as measured."""
    doubts: list[str] = []
    """Why a failure of every attack would not show that nothing leaks."""
    warnings: list[str] = []
    incidents: dict[str, dict[str, int]] = {}
    """What was skipped, cut or lost, by class."""
    skipped: list[Skipped] = []
    """Up to 100 of each cause and class."""
    synthetic: bool = False
    config: dict[str, Any]
    command: str
    model_hash: str
    """SHA-256 of W_g."""
    device: str | None = None
    precision: str | None = None
    hardly_trained: bool = False
    """Many updates were zero, or mostly lost to rounding."""
    versions: dict[str, str] = Field(default_factory=versions)
    run: Run = Run()


@dataclass(frozen=True)
class Evidence:
    adversary: Adversary
    circumstances: Circumstances
    sources: Sequence[str]
    """Where each sample's data lies, for the table of predictions."""
    samples: Sequence[Sample] = ()
    """The speech itself, for baselines. A capture has none, and the adversary never sees it."""
    losses: Sequence[float] = field(default_factory=tuple)
    """Of each sample before training, for a baseline."""


def count_by_class(incidents: Iterable[tuple[str, str | None]]) -> dict[str, dict[str, int]]:
    """From pairs of what happened and to which class."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for kind, label in incidents:
        counts[kind][label or "no class"] += 1
    return {kind: dict(sorted(by_class.items())) for kind, by_class in counts.items()}
