"""Servers that alter W_g so that an update carries the sound that it was trained on."""

import numpy as np

from attacks.servers.server import Broadcast, Server
from attacks.traps.catalog import build_trap
from attacks.traps.trap import Trap
from fedasr.models.weights import Weights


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
    """This server sends a trap in a model that still recognizes speech."""

    is_quiet = True


class TrappingAmongFakes(Trapping):
    """This server sends a trap, and fakes devices to take the update out of a secure sum."""

    fakes_devices = True
