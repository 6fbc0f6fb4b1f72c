"""W_g, as the server holds it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fedasr.defenses.specs import Defenses
from fedasr.models.layout import Layout
from fedasr.models.model import Model
from fedasr.models.weights import (
    Weights,
    hash_weights,
    load_weights,
    on_device,
    shapes_of,
    weights_of,
)
from fedasr.storage.digests import digest


@dataclass(frozen=True)
class GlobalModel:
    weights: Weights
    layout: Layout
    trained: frozenset[str]
    """The tensors that clients send back."""
    origin: str = ""
    """The hash of an earlier W_g, from which only the trained tensors differ."""

    @classmethod
    def build(cls, model: Model, defenses: Defenses, seed: int) -> "GlobalModel":
        """Builds W_g, after the defenses have frozen or added tensors."""
        network = model.load(seed)
        defenses.alter_model(network, seed)
        weights = weights_of(network)
        trained = frozenset(name for name, p in network.named_parameters() if p.requires_grad)
        layout = replace(model.layout, shapes=shapes_of(weights)).following(trained)
        return cls(weights, layout, trained)

    @cached_property
    def hash(self) -> str:
        if not self.origin:
            return hash_weights(self.weights)
        trained = {name: t for name, t in self.weights.items() if name in self.trained}
        return digest(self.origin, hash_weights(trained))

    def moved_to(self, trained: Weights) -> "GlobalModel":
        return replace(self, weights={**self.weights, **trained}, origin=self.origin or self.hash)

    def network(self, model: Model, defenses: Defenses, seed: int) -> Any:
        network = model.load(seed)
        defenses.alter_model(network, seed)
        load_weights(network, self.weights)
        return network


class Resident:
    """This keeps W_g on the CPU or GPU that computes, until another W_g is asked for."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._given: Weights = {}
        self._uploaded: Weights = {}

    def __call__(self, weights: Weights) -> Weights:
        if any(self._given.get(name) is not tensor for name, tensor in weights.items()):
            # The old ones make room first.
            self._given = self._uploaded = {}
            self._given, self._uploaded = dict(weights), on_device(weights, self.device)
        return self._uploaded
