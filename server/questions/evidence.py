"""What reached the server, as a question gets it. A simulation makes this, as does a capture."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np

from fedasr.planning.plan import Sample
from fedasr.results.circumstances import Circumstances
from fedasr.statistics.permutations import Attacker, Examiner
from fedasr.statistics.splits import Fold, Split

_Record = TypeVar("_Record")


class Adversary(Protocol):
    """An adversary runs the attacks on what they kept of the updates.

    They are never told a target's truth.
    """

    @property
    def uploads(self) -> Mapping[int, str]:
        """Names, for each target, the upload that held its update in the first round."""

    def classify(self, examiner: Examiner) -> dict[str, dict[str, Attacker]]:
        """Fits every attack on labeled shadows, and returns them by kind of shadows and name."""

    def classify_plain(self, split: Split, values: np.ndarray) -> Attacker:
        """Fits a classifier that sees a row of values for each sample, and no update."""

    def link(
        self, folds: Sequence[tuple[Fold, np.ndarray]]
    ) -> dict[str, dict[str, list[np.ndarray]]]:
        """Returns how alike each fold's targets look, by the kind of shadows, then by attack."""

    def link_plain(
        self, folds: Sequence[tuple[Fold, np.ndarray]], values: np.ndarray
    ) -> list[np.ndarray]:
        """Returns how alike each fold's targets look in a row of values for each sample."""

    def read(self, targets: Sequence[int]) -> Iterator[dict[str, Any]]:
        """Yields, for each round, what each attack reads off each target's update by itself."""

    def remembered(
        self, name: str, shape: type[_Record], compute: Callable[[], _Record]
    ) -> _Record:
        """Returns what `compute` gives, or gave before under this name for these very updates."""


@dataclass(frozen=True)
class Evidence:
    """Evidence is what a question is answered from: the attacks, and how the updates came about."""

    adversary: Adversary
    circumstances: Circumstances
    sources: Sequence[str]
    """The sources say where each sample's data lies, for the table of predictions."""
    samples: Sequence[Sample] = ()
    """The samples are the speech itself, for baselines.

    A capture has none, and the adversary never sees them.
    """
    losses: Sequence[float] = field(default_factory=tuple)
    """These are the samples' losses before training, for a baseline."""


def count_by_class(incidents: Iterable[tuple[str, str | None]]) -> dict[str, dict[str, int]]:
    """Counts incidents, each of which is a pair of what happened and to which class."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for kind, label in incidents:
        counts[kind][label or "no class"] += 1
    return {kind: dict(sorted(by_class.items())) for kind, by_class in counts.items()}
