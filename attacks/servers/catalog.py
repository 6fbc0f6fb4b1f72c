"""The servers by name."""

from dataclasses import dataclass, field, replace

import torch

from attacks.servers.against_sums import FakeDevices, Isolate
from attacks.servers.server import Broadcast, Server
from attacks.servers.trapping import QuietlyTrapping, Trapping, TrappingAmongFakes
from fedasr.errors import InputError, first_line, listing
from fedasr.models.weights import Weights, reply_fault
from fedasr.plugins.loading import load_plugin
from fedasr.plugins.objects import Choice
from fedasr.training.global_model import GlobalModel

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
    """This is a server as the federation runs it: it has a name, and what it sends is checked."""

    name: str = HONEST
    server: Server = field(default_factory=Server)
    source: str = ""
    """A digest of a user's own code."""

    @property
    def alters(self) -> bool:
        return self._overrides("to_target")

    @property
    def isolates(self) -> bool:
        return self._overrides("to_others") and not self.server.fakes_devices

    @property
    def opens_sums(self) -> bool:
        """Whether it reads each target by itself, in spite of secure aggregation."""
        return self.isolates or self.server.fakes_devices

    def sends(self, broadcast: Broadcast) -> tuple[GlobalModel, GlobalModel | None]:
        """To a target, and to the rest of its sum if they get something else."""
        target = self._sent("to_target", broadcast) if self.alters else None
        others = self._sent("to_others", broadcast) if self.isolates else None
        return target or broadcast.start, others

    def _overrides(self, method: str) -> bool:
        return getattr(type(self.server), method) is not getattr(Server, method)

    def _sent(self, method: str, broadcast: Broadcast) -> GlobalModel:
        start = broadcast.start
        own = replace(start, weights={name: t.clone() for name, t in start.weights.items()})
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(broadcast.round)
                given: Weights = getattr(self.server, method)(replace(broadcast, start=own))
            weights = {name: tensor.detach().float().cpu() for name, tensor in given.items()}
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise InputError(f"The server {self.name} failed in {method}: {cause}") from error
        if fault := reply_fault(weights, start.weights, start.weights):
            raise InputError(f"{method} of the server {self.name} does not give a model: {fault}.")
        return replace(start, weights={name: weights[name] for name in start.weights}, origin="")


def choose_server(choice: Choice) -> NamedServer:
    if (name := str(choice).strip().lower().replace("_", "-")) in SERVERS:
        return NamedServer(name, SERVERS[name]())
    if ":" not in name:
        raise InputError(
            f"Unknown server {choice!r}. Choose from: {listing(SERVERS)}, or MODULE:CLASS for your "
            "own."
        )
    plugin = load_plugin(choice)
    try:
        server = plugin.value() if isinstance(plugin.value, type) else plugin.value
    except Exception as error:
        raise InputError(f"Server {choice} could not be made: {first_line(error)}") from error
    if not isinstance(server, Server):
        raise InputError(f"Server {choice} must be a subclass of fedasr.Server.")
    return NamedServer(str(choice), server, plugin.source)


def fakes_devices(choice: Choice) -> bool:
    """Whether this server sees each device by itself, with only its own share of the noise."""
    return choose_server(choice or HONEST).server.fakes_devices
