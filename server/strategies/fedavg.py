"""FedAvg (McMahan et al., 2017), and FedProx (Li et al., 2020), whose server does the same."""

from dataclasses import replace

from fedasr.defenses.defense import Update
from fedasr.training.local_training import LocalTraining
from server.strategies.strategy import Strategy


class FedAvg(Strategy):
    """This strategy moves W_g by the mean update, times the server's rate."""

    def step(self, mean: Update, number: int) -> Update:
        return {name: tensor.mul_(self.rate(number)) for name, tensor in mean.items()}


class FedProx(FedAvg):
    """This strategy is FedAvg, with each device pulled back toward W_g.

    That has an effect from a device's second step on.
    """

    mu = 0.01

    def instruct(self, training: LocalTraining) -> LocalTraining:
        return replace(training, proximal=self.mu)
