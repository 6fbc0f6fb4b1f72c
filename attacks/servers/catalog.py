"""The servers by name, among them those that send a trap."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from attacks.servers.server import Broadcast, FakeDevices, Isolate, Server
from attacks.traps.quiet_whisper import QuietWhisperTrap
from attacks.traps.trap import DoesNotFit, Trap
from attacks.traps.wav2vec2 import Wav2Vec2Trap
from attacks.traps.whisper import BiasTrap, WhisperTrap
from fedasr.errors import InputError, failing_as, listing
from fedasr.models.ctc import WaveformCtc
from fedasr.models.model import Model
from fedasr.models.weights import Weights, reply_fault
from fedasr.models.whisper import Whisper
from fedasr.plugins import Choice, load_plugin
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining


def build_trap(
    model: Model, start: GlobalModel, training: LocalTraining, quiet: bool = False
) -> Trap | None:
    """Return the trap for this model and training, or None, which does not mean that none exists.

    A `quiet` trap leaves a model that still recognizes speech.
    """
    if training.steps == 0 or training.lr == 0:
        return None
    kinds: list[Callable[..., Trap]] = []
    # Dropout would blur the position embedding, by which Whisper's units fire.
    if isinstance(model, Whisper) and not (training.mode == "train" and model.config.dropout):
        kinds = [QuietWhisperTrap] if quiet else [WhisperTrap, BiasTrap]
    if isinstance(model, WaveformCtc) and not quiet:
        kinds = [Wav2Vec2Trap]
    for kind in kinds:
        with suppress(DoesNotFit):
            return kind(model, start, training)
    return None


class Trapping(Server):
    """This server sends a trap, and rebuilds the sound from each update.

    Its model no longer recognizes speech, so a device could notice.
    """

    is_quiet = False

    def __init__(self) -> None:
        self._trap: Trap | None = None
        self._built_from: object = None

    def to_target(self, broadcast: Broadcast) -> Weights:
        if self._built_from != (facts := (broadcast.start.hash, broadcast.training)):
            self._trap = build_trap(
                broadcast.model, broadcast.start, broadcast.training, self.is_quiet
            )
            self._built_from, self.note = facts, self._trap.built_for if self._trap else ""
        return self._trap.weights if self._trap else broadcast.weights

    def rebuild(self, update: Weights) -> np.ndarray | None:
        return self._trap.rebuild(update) if self._trap else None


class QuietlyTrapping(Trapping):
    is_quiet = True


class TrappingAmongFakes(Trapping):
    fakes_devices = True


_BARRED = (
    "The devices are enrolled, so this server cannot fake any. It sends the rest of each sum a "
    "model without a gradient instead."
)
HONEST = "honest"
SERVERS: dict[str, type[Server]] = {
    HONEST: Server,
    "trap": Trapping,
    "quiet-trap": QuietlyTrapping,
    "isolate": Isolate,
    "fake-devices": FakeDevices,
    "trap+fake-devices": TrappingAmongFakes,
}


@dataclass(frozen=True)
class NamedServer:
    name: str = HONEST
    server: Server = field(default_factory=Server)
    meets_enrolled: bool = False
    """Whether the devices join a sum only with devices that have a certificate."""

    @property
    def alters(self) -> bool:
        return self._overrides("to_target")

    @property
    def fakes_devices(self) -> bool:
        return self.server.fakes_devices and not self.meets_enrolled

    @property
    def isolates(self) -> bool:
        """Where it cannot fake devices, silencing the real ones is the best that is left to it."""
        return self.meets_enrolled if self.server.fakes_devices else self._overrides("to_others")

    @property
    def opens_sums(self) -> bool:
        """Whether it reads each target by itself, in spite of secure aggregation."""
        return self.isolates or self.fakes_devices

    @property
    def notes(self) -> list[str]:
        is_barred = self.server.fakes_devices and self.meets_enrolled
        return list(filter(None, [self.server.note, _BARRED if is_barred else ""]))

    def sends(self, broadcast: Broadcast) -> tuple[GlobalModel, GlobalModel | None]:
        target = self._sent("to_target", broadcast) if self.alters else None
        silencer = NamedServer(self.name, Isolate()) if self.server.fakes_devices else self
        others = silencer._sent("to_others", broadcast) if self.isolates else None
        return target or broadcast.start, others

    def _overrides(self, method: str) -> bool:
        return getattr(type(self.server), method) is not getattr(Server, method)

    def _sent(self, method: str, broadcast: Broadcast) -> GlobalModel:
        start = broadcast.start
        own = replace(start, weights={name: t.clone() for name, t in start.weights.items()})
        with failing_as(f"The server {self.name} failed in {method}"), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(broadcast.round)
            given: Weights = getattr(self.server, method)(replace(broadcast, start=own))
            weights = {name: tensor.detach().float().cpu() for name, tensor in given.items()}
        if fault := reply_fault(weights, start.weights, start.weights):
            raise InputError(f"{method} of the server {self.name} does not give a model: {fault}.")
        return replace(start, weights={name: weights[name] for name in start.weights}, origin="")


def choose_server(choice: Choice, meets_enrolled: bool = False) -> NamedServer:
    if (name := str(choice or HONEST).strip().lower().replace("_", "-")) in SERVERS:
        return NamedServer(name, SERVERS[name](), meets_enrolled)
    if ":" not in name:
        raise InputError(
            f"Unknown server {choice!r}. Choose from: {listing(SERVERS)}, or MODULE:CLASS for your "
            "own."
        )
    value = load_plugin(choice).value
    with failing_as(f"Server {choice} could not be made", Exception):
        server = value() if isinstance(value, type) else value
    if not isinstance(server, Server):
        raise InputError(f"Server {choice} must be a subclass of fedasr.Server.")
    return NamedServer(str(choice), server, meets_enrolled)
