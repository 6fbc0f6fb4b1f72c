"""The only loop over rounds. Audits, trainings and studies differ in who observes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from pydantic import BaseModel

from attacks.servers.catalog import NamedServer
from attacks.servers.server import Broadcast
from fedasr.models.model import Model
from fedasr.models.weights import on_device
from fedasr.progress import Progress, silent, staged
from fedasr.training.global_model import GlobalModel
from server.federation.checkpoint import Checkpoint, Progressed
from server.federation.inbox import Inbox, Wanted
from server.federation.runtime import Engine
from server.federation.uploads import Conditions, Upload
from server.strategies import FedAvg, Strategy

_Notes = TypeVar("_Notes", bound=BaseModel)


@dataclass(frozen=True)
class Round:
    conditions: Conditions
    """Of a device in this round, with its number and the weights that it is sent."""
    others: GlobalModel | None = None
    """What the rest of a secure sum is sent, where the server isolates one device."""


class Observer:
    """An observer watches a federation, round by round.

    What it has `noted` is checkpointed, and set again on resuming.
    """

    noted: str = ""

    def starts(self, model: GlobalModel) -> None:
        """Called with the first W_g, unless the federation resumes."""

    def wants(self, round_: Round) -> Wanted | None:
        """Returns the updates that it wants to read in this round. One observer at most does."""
        return None

    def sees(self, number: int, model: GlobalModel | None, inbox: Inbox) -> None:
        """Called with W_g after the round. There is none if nobody needed the last round's mean."""


class Noting(Observer, Generic[_Notes]):
    """This observer keeps all that a checkpoint has to hold in one record, its `notes`."""

    notes: _Notes

    @property
    def noted(self) -> str:
        return self.notes.model_dump_json()

    @noted.setter
    def noted(self, text: str) -> None:
        self.notes = self.notes.model_validate_json(text)


@dataclass(frozen=True)
class Federation:
    """A federation sends W_g to each round's devices, and steps it along their mean update."""

    model: Model
    start: Conditions
    """Of the first round, with the true W_g."""
    rounds: int
    devices: Callable[[Round], Sequence[Upload]]
    """Who takes part in a round, and on what speech."""
    engine: Engine
    server: NamedServer = field(default_factory=NamedServer)
    strategy: Strategy = field(default_factory=FedAvg)
    least_replies: int = 1
    """With fewer, W_g stays as it is: a sum that lacks a share of the noise is never opened."""
    checkpoint: Checkpoint | None = None
    progress: Progress = silent

    def run(self, observers: Sequence[Observer] = (), needs_model: bool = True) -> GlobalModel:
        """Returns the last W_g. Without `needs_model`, that round trains only what is wanted."""
        done, model = self._resume(observers)
        for number in range(done + 1, self.rounds + 1):
            round_ = self.round(number, model)
            wanted = next(filter(None, (each.wants(round_) for each in observers)), Wanted())
            devices, due = self.devices(round_), {upload.key for upload in wanted.uploads}
            is_whole = needs_model or number < self.rounds or all(d.key in due for d in devices)
            inbox = Inbox(wanted, devices if is_whole else (), self._progress_in(number))
            if not wanted.uploads and self.rounds > 1:
                self.progress(number - 1, self.rounds, "rounds")
            if inbox.tasks:
                self.engine.run(inbox)
            if inbox.mean and inbox.replies >= self.least_replies:
                step = on_device(self.strategy.step(inbox.mean.change(), number), "cpu")
                model = model.moved_to({n: t.add_(model.weights[n]) for n, t in step.items()})
            for observer in observers:
                observer.sees(number, model if is_whole else None, inbox)
            if self.checkpoint and (needs_model or number < self.rounds):
                trained = {name: model.weights[name] for name in sorted(model.trained)}
                noted = Progressed(round=number, observers=[each.noted for each in observers])
                self.checkpoint.save(noted, trained, self.strategy.state)
        return model

    def round(self, number: int, model: GlobalModel) -> Round:
        broadcast = Broadcast(model, self.model, self.start.local_training, number)
        sent, others = self.server.sends(broadcast)
        return Round(replace(self.start, sent=sent, round=number), others)

    def _resume(self, observers: Sequence[Observer]) -> tuple[int, GlobalModel]:
        if not (saved := self.checkpoint and self.checkpoint.load()):
            for observer in observers:
                observer.starts(self.start.sent)
            return 0, self.start.sent
        progressed, trained, state = saved
        self.strategy.state.update(state)
        for observer, noted in zip(observers, progressed.observers, strict=True):
            observer.noted = noted
        return progressed.round, self.start.sent.moved_to(trained)

    def _progress_in(self, number: int) -> Progress:
        return staged(self.progress, f"round {number}") if self.rounds > 1 else self.progress
