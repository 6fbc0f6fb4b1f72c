"""What a question is: the truth that it needs, and how it is answered from a capture."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from attacks.catalog import AttackSuite
from fedasr.capture import Capture
from fedasr.errors import InputError
from fedasr.hardware.machine import Hardware
from fedasr.models.model import Model
from fedasr.options.base import Speech
from fedasr.planning.plan import Plan, Selector, Truth
from fedasr.planning.sources import Source
from fedasr.progress import Progress
from fedasr.report.tables import Table
from fedasr.results.findings import Findings
from server.questions.selection import Selection

Planner = Callable[[Selector], Plan]


@dataclass(frozen=True)
class Answer:
    result: Findings
    predictions: Table
    files: Mapping[str, bytes] = field(default_factory=dict)
    hits: Mapping[tuple[str, str], Mapping[str, float]] = field(default_factory=dict)
    """By kind of shadows and attack: for each speaker, the share of right guesses."""


@dataclass(frozen=True)
class Question(ABC):
    """A question is something that a server may try to learn from the updates, with its attacks."""

    family: ClassVar[str]
    """The key of its attacks in `attacks.catalog.FAMILIES`."""
    unused_options: ClassVar[tuple[str, ...]] = ()
    learns_from_shadows: ClassVar[bool] = True
    needs_model: ClassVar[bool] = False
    rounds_needed: ClassVar[int] = 1
    """How many rounds of a user's app it takes."""
    usual_server: ClassVar[str] = "honest"

    attacks: AttackSuite
    permutations: int = 999
    seed: int = 0
    folds: int = 6
    """Into so many the senders are split, unless a plan has split them."""
    model: Model | None = None
    hardware: Hardware | None = None

    @staticmethod
    @abstractmethod
    def planner(speech: Speech, source: Source) -> Planner:
        """Check the corpus without opening any audio. The planner then picks the speech."""

    @staticmethod
    def read_truth(table: Speech, capture: Capture) -> Truth:
        """For a user's app. The corpus of `table` is their file of labels, or is empty."""
        raise InputError(f"The {table.attribute} cannot be asked of a capture.")

    @abstractmethod
    def answer(self, seen: Selection, progress: Progress) -> Answer:
        """Run the attacks, and score them against the truth."""

    def read_off(self, seen: Selection, keys: Sequence[str]) -> dict[str, Any]:
        """What each attack that needs no shadows reads off each of these updates."""
        return {
            name: self.attacks.featurizers[id_].interpret(seen.capture.load(keys, id_).values)
            for name, (id_,) in self.attacks.members.items()
        }
