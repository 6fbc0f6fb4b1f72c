"""Defenses in a row, applied the same way by simulated clients and by the client mod."""

from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import torch

from fedasr.defense import Defense, Update
from fedasr.defenses.options import BuiltIn, Encoding
from fedasr.defenses.privacy import LocalDp
from fedasr.errors import InputError, UnusableUtterance
from fedasr.models.weights import all_finite


@dataclass(frozen=True)
class Part:
    spec: str
    """With every option spelled out."""
    defense: Defense = field(compare=False)
    source: str = ""
    """A digest of a user's own code, so that an edit is not answered from the store."""

    def acts_on(self, step: str) -> bool:
        return getattr(type(self.defense), f"alter_{step}") is not getattr(Defense, f"alter_{step}")


@dataclass(frozen=True)
class Stack:
    parts: tuple[Part, ...] = ()

    @property
    def spec(self) -> str:
        return "+".join(part.spec for part in self.parts)

    @property
    def identity(self) -> list[tuple[str, str]]:
        return [(part.spec, part.source) for part in self.parts]

    @property
    def privacy(self) -> LocalDp | None:
        """The part with the strongest guarantee. What follows it cannot weaken that."""
        private = [part.defense for part in self.parts if isinstance(part.defense, LocalDp)]
        return min(private, key=lambda defense: defense.epsilon, default=None)

    @property
    def encoding(self) -> Encoding:
        built_in = (part.defense for part in self.parts if isinstance(part.defense, BuiltIn))
        return reduce(lambda before, defense: defense.encoding(before), built_in, Encoding())

    def on(self, *steps: str) -> "Stack":
        """The parts that act on "audio", "model" or "update"."""
        return Stack(tuple(part for part in self.parts if any(map(part.acts_on, steps))))

    def alter_audio(self, samples: np.ndarray, rate: int, rng: np.random.Generator) -> np.ndarray:
        for part in self.parts:
            samples = part.defense.alter_audio(samples, rate, rng)
        return samples

    def alter_model(self, network: Any, seed: int) -> None:
        """New tensors, such as adapters, come out the same on the server and on every client."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            for part in self.parts:
                part.defense.alter_model(network)
        if not any(parameter.requires_grad for parameter in network.parameters()):
            raise InputError(f"The defense {self.spec!r} leaves nothing to train.")

    @torch.no_grad()
    def alter_update(self, update: Update, rng: np.random.Generator) -> Update:
        # NaN passes through any clipping and noise, so nothing is sent at all.
        if not all_finite(update.values()):
            raise UnusableUtterance("the update is not finite")
        shapes = {name: tensor.shape for name, tensor in update.items()}
        for part in self.parts:
            update = part.defense.alter_update(update, rng)
            if {name: tensor.shape for name, tensor in update.items()} != shapes:
                raise UnusableUtterance(f"the defense {part.spec} changed the names or shapes")
        return update
