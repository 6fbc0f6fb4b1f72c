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


class Run(BaseModel):
    """A run record holds what may differ between two runs with the same outcome.

    It counts the updates that were trained, that came from the store, and that failed.
    """

    trained: int = 0
    stored: int = 0
    failed: int = 0
    aggregate_hash: str | None = None
    """This is the hash of W_g after the last round.

    Stored updates skip their devices, and then there is none.
    """


class Circumstances(BaseModel):
    """The circumstances say how the updates came about. Every question's result has them."""

    server: str = "honest"
    bound: float | None = None
    """No attack can exceed this balanced accuracy.

    It is `None` unless that is proven against this server.
    """
    guarantee: Guarantee | None = None
    ceiling: float | None = None
    """The ceiling is how often a server told apart two known recordings through the channel."""
    doubts: list[str] = []
    """The doubts say why a failure of every attack would not show that nothing leaks."""
    warnings: list[str] = []
    incidents: dict[str, dict[str, int]] = {}
    """The incidents count what was skipped, cut or lost, by class."""
    skipped: list[Skipped] = []
    """This lists what was left out, up to 100 of each cause and class."""
    synthetic: bool = False
    config: dict[str, Any]
    command: str
    model_hash: str
    """This is the SHA-256 of W_g."""
    device: str | None = None
    precision: str | None = None
    hardly_trained: bool = False
    """If true, many updates were zero, or mostly lost to rounding."""
    versions: dict[str, str] = Field(default_factory=versions)
    run: Run = Run()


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
