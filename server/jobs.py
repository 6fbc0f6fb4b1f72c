"""What an engine is asked to do: one round, from one global model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from fedasr.attack import Attack
from fedasr.features import Capture
from fedasr.models.weights import Weights
from fedasr.store import Store
from fedasr.training.hardware import Hardware
from fedasr.training.task import Task

Progress = Callable[[int, int], None]
"""Called with the updates done and due in the current job."""


@dataclass
class Job:
    """The simulation's books for a round. The adversary is handed `keep` and nothing else."""

    weights: Weights
    tasks: Sequence[Task]
    featurizers: Mapping[str, Attack]
    store: Store
    progress: Progress
    failures: dict[str, str] = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)
    _done: int = 0

    def keep(self, id_: str, capture: Capture) -> None:
        self.store.put(id_, capture, self.losses[id_])
        self._advance()

    def fail(self, id_: str, reason: str) -> None:
        self.failures[id_] = reason
        self._advance()

    def _advance(self) -> None:
        self._done += 1
        self.progress(self._done, len(self.tasks))


class Engine(Protocol):
    def hardware(self) -> Hardware:
        """What the clients train on."""

    def run(self, job: Job) -> Weights | None:
        """Keep or fail every task, and return the FedAvg of the replies, if there were any."""
