"""Two ways to take one device's update out of a secure sum."""

import torch

from attacks.servers.server import Broadcast, Server
from fedasr.models.weights import Weights


def silenced(weights: Weights) -> dict[str, torch.Tensor]:
    """All zeros, but for directions under weight normalization, which divides by their norm."""
    directions = ("parametrizations.weight.original1", "weight_v")
    return {n: t if n.endswith(directions) else torch.zeros_like(t) for n, t in weights.items()}


class Isolate(Server):
    """This server sends all but the target a model without a gradient (Pasquini et al., 2022).

    Their updates are then next to nothing, and the sum is the target's. Their noise stays in it.
    """

    def to_others(self, broadcast: Broadcast) -> Weights:
        return silenced(broadcast.weights)


class FakeDevices(Server):
    """This server puts the target among devices of its own (Boenisch et al., 2023).

    It knows their updates. What is left of the sum is the target's update, with the target's share
    of the noise alone.
    """

    fakes_devices = True
