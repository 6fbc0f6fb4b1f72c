"""What a strategy is: a rule from a round's mean update to a step of W_g."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from fedasr.defenses.defense import Update
from fedasr.training.local_training import LocalTraining


class Strategy(ABC):
    """A strategy turns each round's mean update into a step of W_g."""

    usual_rate: float = 1.0

    def __init__(self, rate: Callable[[int], float] | None = None) -> None:
        """`rate` gives the server's learning rate for a round's number."""
        self.rate = rate or (lambda number: self.usual_rate)
        self.state: dict[str, torch.Tensor] = {}
        """All that it carries from round to round. A checkpoint keeps it."""

    def instruct(self, training: LocalTraining) -> LocalTraining:
        """How the devices are told to train."""
        return training

    @abstractmethod
    def step(self, mean: Update, number: int) -> Update:
        """What to add to W_g after this round, which counts from 1. It may reuse `mean`."""
