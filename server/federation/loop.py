"""The loop over rounds, and its step. Audits, trainings and studies differ in who observes it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import torch
from pydantic import BaseModel

from attacks.servers.catalog import NamedServer
from attacks.servers.server import Broadcast
from fedasr.defenses.after_training import add_noise
from fedasr.defenses.defense import Update
from fedasr.defenses.deployment import ServerRule
from fedasr.models.model import Model
from fedasr.models.weights import Weights, on_device
from fedasr.progress import Progress, silent, staged
from fedasr.storage.digests import derive_seed
from fedasr.storage.store import load_tensors, save_tensors
from fedasr.training.global_model import GlobalModel
from server.federation.runtime import Engine
from server.federation.uploads import Conditions, Inbox, Upload, Wanted

BETA_1, BETA_2 = 0.9, 0.99
TAU = 1e-12
"""Flower's default, 1e-3, is far above the updates of a pretrained speech model."""
_OF_THE_STRATEGY = "strategy/"
_Notes = TypeVar("_Notes", bound=BaseModel)


@dataclass(frozen=True)
class Strategy:
    """A strategy is FedAvg (McMahan et al., 2017), or FedAdam (Reddi et al., 2021).

    The server of FedProx (Li et al., 2020) is FedAvg's, and only its devices differ.
    """

    rule: ServerRule = field(default_factory=lambda: ServerRule(rate=1))
    rounds: int = 1
    noise: float = 0.0
    """The deviation of what is added to each round's mean."""
    noise_seeds: tuple[int, ...] = ()
    state: dict[str, torch.Tensor] = field(default_factory=dict)
    """All that it carries from round to round. A checkpoint keeps it."""

    def step(self, mean: Update, number: int) -> Update:
        """Returns what to add to W_g after this round, which counts from 1. It reuses `mean`."""
        if self.noise:
            seed = derive_seed("noise in the mean", *self.noise_seeds, number)
            add_noise(mean, self.noise, np.random.default_rng(seed))
        rate = self.rule.rate_in(number, self.rounds)
        if self.rule.optimizer == "adam":
            # This is the bias correction that Flower gives FedAdam.
            rate *= math.sqrt(1 - BETA_2 ** (number + 1)) / (1 - BETA_1 ** (number + 1))
            for name, change in mean.items():
                first = self._moment(f"m/{name}", change).lerp_(change, 1 - BETA_1)
                second = self._moment(f"v/{name}", change).lerp_(change.square_(), 1 - BETA_2)
                mean[name] = first / second.sqrt().add_(TAU)
        return {name: tensor.mul_(rate) for name, tensor in mean.items()}

    def _moment(self, key: str, like: torch.Tensor) -> torch.Tensor:
        self.state[key] = self.state[key].to(like) if key in self.state else torch.zeros_like(like)
        return self.state[key]


class Progressed(BaseModel):
    round: int
    observers: list[str]
    """What each has noted so far."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint holds a federation after its last round, in place of the round before."""

    path: Path
    key: str
    """A digest of all that decides the run. Another run's checkpoint counts as absent."""

    def save(self, progressed: Progressed, trained: Weights, strategy: Weights) -> None:
        tensors = {**trained, **{_OF_THE_STRATEGY + name: t for name, t in strategy.items()}}
        save_tensors(self.path, self.key, tensors, progressed.model_dump_json())

    def load(self) -> tuple[Progressed, Weights, Weights] | None:
        if not (saved := load_tensors(self.path, self.key)):
            return None
        tensors, note = saved
        names = [name for name in tensors if name.startswith(_OF_THE_STRATEGY)]
        strategy = {name.removeprefix(_OF_THE_STRATEGY): tensors.pop(name) for name in names}
        return Progressed.model_validate_json(note), tensors, strategy


@dataclass(frozen=True)
class Round:
    conditions: Conditions
    """Of a device in this round, with its number and the weights that it is sent."""
    others: GlobalModel | None = None
    """What the rest of a secure sum is sent, where the server isolates one device."""
    picked: Mapping[int, Conditions] | None = None
    """Where a Flower strategy picks the devices: the conditions of each, by its position."""

    def wanted_by(self, observers: Sequence["Observer"]) -> Wanted:
        return next(filter(None, (each.wants(self) for each in observers)), Wanted())


class Observer(Generic[_Notes]):
    notes: _Notes
    """All that a checkpoint has to hold of it. They are set again on resuming."""

    def starts(self, model: GlobalModel) -> None:
        """Called with the first W_g, unless the federation resumes."""

    def wants(self, round_: Round) -> Wanted | None:
        """Returns the updates that it wants to read in this round. One observer at most does."""
        return None

    def sees(self, number: int, model: GlobalModel | None, inbox: Inbox) -> None:
        """Called with W_g after the round. There is none if nobody needed the last round's mean."""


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
    strategy: Strategy = field(default_factory=Strategy)
    least_replies: int = 1
    """With fewer, W_g stays as it is: a sum that lacks a share of the noise is never opened."""
    checkpoint: Checkpoint | None = None
    progress: Progress = silent

    def run(self, observers: Sequence[Observer] = (), needs_model: bool = True) -> GlobalModel:
        """Returns the last W_g. Without `needs_model`, that round trains only what is wanted."""
        done, model = self._resume(observers)
        for number in range(done + 1, self.rounds + 1):
            round_ = self.round(number, model)
            wanted = round_.wanted_by(observers)
            is_whole = needs_model or number < self.rounds
            devices = self.devices(round_) if is_whole else ()
            inbox = Inbox(wanted, devices, self.stage(number, wanted))
            if inbox.tasks:
                self.engine.run(inbox)
            if inbox.mean and inbox.replies >= self.least_replies:
                step = on_device(self.strategy.step(inbox.mean.change(), number), "cpu")
                model = model.moved_to({n: t.add_(model.weights[n]) for n, t in step.items()})
            for observer in observers:
                observer.sees(number, model if is_whole else None, inbox)
            if self.checkpoint and is_whole:
                trained = {name: model.weights[name] for name in sorted(model.trained)}
                notes = [each.notes.model_dump_json() for each in observers]
                progressed = Progressed(round=number, observers=notes)
                self.checkpoint.save(progressed, trained, self.strategy.state)
        return model

    def round(self, number: int, model: GlobalModel) -> Round:
        broadcast = Broadcast(model, self.model, self.start.local_training, number)
        sent, others = self.server.sends(broadcast)
        return Round(replace(self.start, sent=sent, round=number), others)

    def stage(self, number: int, wanted: Wanted) -> Progress:
        """Returns the progress of a round's wanted updates. Without any, the rounds are counted."""
        if self.rounds == 1:
            return self.progress
        if not wanted.uploads:
            self.progress(number - 1, self.rounds, "rounds")
        return staged(self.progress, f"round {number}")

    def _resume(self, observers: Sequence[Observer]) -> tuple[int, GlobalModel]:
        if not (saved := self.checkpoint and self.checkpoint.load()):
            for observer in observers:
                observer.starts(self.start.sent)
            return 0, self.start.sent
        progressed, trained, state = saved
        self.strategy.state.update(state)
        for observer, noted in zip(observers, progressed.observers, strict=True):
            observer.notes = observer.notes.model_validate_json(noted)
        return progressed.round, self.start.sent.moved_to(trained)
