"""What becomes of an update on its way to the server: the client's defenses, then aggregation."""

from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import torch

from fedasr.defense import Defense, Update
from fedasr.defenses.built_in import BuiltIn, Encoding
from fedasr.defenses.privacy import LocalDp
from fedasr.errors import InputError, UnusableUtterance
from fedasr.models.weights import all_finite


@dataclass(frozen=True)
class Stage:
    """One of a client's defenses."""

    spec: str
    """With every option spelled out."""
    defense: Defense = field(compare=False)
    source: str = ""
    """A digest of a user's own code, so that an edit is not answered from the store."""

    def acts_on(self, step: str) -> bool:
        return getattr(type(self.defense), f"alter_{step}") is not getattr(Defense, f"alter_{step}")


@dataclass(frozen=True)
class Channel:
    """Simulated clients and the client mod apply it the same way."""

    stages: tuple[Stage, ...] = ()
    cohort: int = 1
    """The server sees only the mean of so many speakers' updates."""

    @property
    def spec(self) -> str:
        """Of what a client does."""
        return "+".join(stage.spec for stage in self.stages)

    @property
    def identity(self) -> list[tuple[str, str]]:
        return [(stage.spec, stage.source) for stage in self.stages]

    @property
    def privacy(self) -> LocalDp | None:
        """The stage with the strongest guarantee. What follows it cannot weaken that."""
        private = [stage.defense for stage in self.stages if isinstance(stage.defense, LocalDp)]
        return min(private, key=lambda defense: defense.epsilon, default=None)

    @property
    def encoding(self) -> Encoding:
        built_in = (stage.defense for stage in self.stages if isinstance(stage.defense, BuiltIn))
        return reduce(lambda before, defense: defense.encoding(before), built_in, Encoding())

    def on(self, *steps: str) -> "Channel":
        """The stages that act on "audio", "model" or "update"."""
        return Channel(tuple(stage for stage in self.stages if any(map(stage.acts_on, steps))))

    def alter_audio(self, samples: np.ndarray, rate: int, rng: np.random.Generator) -> np.ndarray:
        for stage in self.stages:
            samples = stage.defense.alter_audio(samples, rate, rng)
        return samples

    def alter_model(self, network: Any, seed: int) -> None:
        """New tensors, such as adapters, come out the same on the server and on every client."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            for stage in self.stages:
                stage.defense.alter_model(network)
        if not any(parameter.requires_grad for parameter in network.parameters()):
            raise InputError(f"The defense {self.spec!r} leaves nothing to train.")

    @torch.no_grad()
    def alter_update(self, update: Update, rng: np.random.Generator) -> Update:
        # NaN passes through any clipping and noise, so nothing is sent at all.
        if not all_finite(update.values()):
            raise UnusableUtterance("the update is not finite")
        shapes = {name: tensor.shape for name, tensor in update.items()}
        for stage in self.stages:
            update = stage.defense.alter_update(update, rng)
            if {name: tensor.shape for name, tensor in update.items()} != shapes:
                raise UnusableUtterance(f"the defense {stage.spec} changed the names or shapes")
        return update
