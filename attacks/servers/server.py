"""What a server is, and two that take one device's update out of a secure sum."""

from dataclasses import dataclass

import numpy as np
import torch

from fedasr.models.model import Model
from fedasr.models.weights import Weights
from fedasr.training.global_model import GlobalModel
from fedasr.training.local_training import LocalTraining


@dataclass(frozen=True)
class Broadcast:
    start: GlobalModel
    model: Model
    training: LocalTraining
    """This says how the devices train: `optimizer`, `lr`, `steps`, `batch_size` and `mode`."""
    round: int

    @property
    def weights(self) -> Weights:
        """Returns W_g by name. Leave its tensors as they are, and return new ones."""
        return self.start.weights

    @property
    def trained(self) -> frozenset[str]:
        return self.start.trained


class Server:
    """This server follows the protocol. Subclass it, and override what yours does otherwise.

    A server controls what it sends, and nothing on the device. This one doubles every weight:

        class Doubling(fedasr.Server):
            def to_target(self, broadcast):
                return {name: 2 * tensor for name, tensor in broadcast.weights.items()}
    """

    fakes_devices: bool = False
    """If true, it fills each secure sum with devices of its own, and takes their updates out."""
    note: str = ""
    """The report shows this sentence. It may name the training that the weights were built for."""

    def to_target(self, broadcast: Broadcast) -> Weights:
        """Returns what a target is sent. It has W_g's names and shapes, and never varies."""
        return broadcast.weights

    def to_others(self, broadcast: Broadcast) -> Weights:
        """Returns what the rest of a target's secure sum is sent.

        If you override it, each target gets a sum of its own.
        """
        return self.to_target(broadcast)

    def rebuild(self, update: Weights) -> np.ndarray | None:
        """Returns the voice in a target's W_s - W_g as 16 kHz samples, or `None` if it cannot."""
        return None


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
