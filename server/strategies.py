"""How the server gets from a round's mean update to the next W_g."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from fedasr.defenses.defense import Update

BETA_1, BETA_2 = 0.9, 0.99
TAU = 1e-12
"""Flower's default, 1e-3, is far above the updates of a pretrained speech model."""


class Strategy(ABC):
    """A strategy turns each round's mean update into a step of W_g."""

    def __init__(self, rate: Callable[[int], float] = lambda number: 1.0) -> None:
        """`rate` gives the server's learning rate for a round's number."""
        self.rate = rate
        self.state: dict[str, torch.Tensor] = {}
        """All that it carries from round to round. A checkpoint keeps it."""

    @abstractmethod
    def step(self, mean: Update, number: int) -> Update:
        """Returns what to add to W_g after this round, which counts from 1. It may reuse `mean`."""


class FedAvg(Strategy):
    """FedAvg (McMahan et al., 2017) moves W_g by the mean update, times the server's rate.

    The server of FedProx (Li et al., 2020) does the same, and only its devices differ.
    """

    def step(self, mean: Update, number: int) -> Update:
        return {name: tensor.mul_(self.rate(number)) for name, tensor in mean.items()}


class FedAdam(Strategy):
    """This is FedAdam (Reddi et al., 2021), with the bias correction that Flower gives it."""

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
