"""What an engine is asked to do: one round, from one global model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from attacks.capture import BadUpdate, capture_update
from fedasr.attack import Attack
from fedasr.models.global_model import GlobalModel
from fedasr.models.weights import Weights
from fedasr.store import Store
from fedasr.training.hardware import Hardware
from fedasr.training.task import Task
from server.status import Progress


@dataclass
class Job:
    """The simulation's books for a round. It knows tasks by their opaque ids alone."""

    model: GlobalModel
    tasks: Sequence[Task]
    featurizers: Mapping[str, Attack]
    progress: Progress
    failures: dict[str, str] = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)
    """Noted for a baseline. No attack is handed them."""
    _done: int = 0

    def observe(self, id_: str, before: Weights, after: Weights) -> None:
        try:
            capture = capture_update(self.featurizers, self.model.layout, before, after)
        except BadUpdate as error:
            self.fail(id_, str(error))
        else:
            Store().put(id_, capture, self.losses.get(id_))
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
        """Observe or fail every task, and return the FedAvg of the replies, if there were any."""
