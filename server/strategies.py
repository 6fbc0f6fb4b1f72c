"""How the server gets from a round's mean update to the next W_g."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch

from fedasr.defenses.after_training import add_noise
from fedasr.defenses.defense import Update
from fedasr.defenses.deployment import ServerRule
from fedasr.storage.digests import derive_seed

BETA_1, BETA_2 = 0.9, 0.99
TAU = 1e-12
"""Flower's default, 1e-3, is far above the updates of a pretrained speech model."""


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
