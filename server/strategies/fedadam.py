"""FedAdam (Reddi et al., 2021), with the bias correction of Flower's strategy of that name."""

import math

import torch

from fedasr.defenses.defense import Update
from server.strategies.strategy import Strategy

BETA_1, BETA_2 = 0.9, 0.99
TAU = 1e-12
"""Flower's default, 1e-3, is far above the updates of a pretrained speech model."""


class FedAdam(Strategy):
    """This strategy moves W_g by a step of Adam along the mean update."""

    usual_rate = 1e-4

    def step(self, mean: Update, number: int) -> Update:
        correction = math.sqrt(1 - BETA_2 ** (number + 1)) / (1 - BETA_1 ** (number + 1))
        for name, change in mean.items():
            first, second = (self._moment(f"{which}/{name}", change) for which in "mv")
            first.lerp_(change, 1 - BETA_1)
            second.lerp_(change.square_(), 1 - BETA_2)
            mean[name] = (first / second.sqrt().add_(TAU)).mul_(self.rate(number) * correction)
        return mean

    def _moment(self, key: str, like: torch.Tensor) -> torch.Tensor:
        self.state[key] = self.state[key].to(like) if key in self.state else torch.zeros_like(like)
        return self.state[key]
