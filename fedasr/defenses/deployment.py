"""A federation at its real size, and what that size means for the noise."""

import math
from typing import Any, Literal

from pydantic import BaseModel

from fedasr.errors import counted

_MOST_HALTED = 0.01
FUTILE = 0.25
"""Secure aggregation is not priced where more than this share of its rounds would halt."""


def _binomial() -> Any:
    # Imported late, as `--help` needs this module.
    from scipy.stats import binom

    return binom


class Deployment(BaseModel, frozen=True):
    """A deployment is a fleet of devices that take equal turns, at its real size."""

    devices: int
    per_round: int
    rounds: int
    dropouts: float = 0.0
    """This is the chance that a device is lost in a round."""
    colluding: float = 0.0
    """This is the share of a round's devices that side with the server."""

    @property
    def updates(self) -> int:
        """Returns the lowest cap on one device's updates that lets the devices fill the rounds."""
        return -(-self.rounds * self.per_round // self.devices)

    @property
    def quorum(self) -> int:
        """Returns the fewest devices that a secure sum may hold.

        That is as many as arrive in 99% of rounds, and so many that any two such groups have an
        honest device in common.
        """
        majority = (self.per_round + self.colluders) // 2 + 1
        arrive = _binomial().ppf(_MOST_HALTED, self.per_round, 1 - self.dropouts)
        return max(int(arrive), majority)

    @property
    def colluders(self) -> int:
        return math.ceil(self.per_round * self.colluding - 1e-9)

    @property
    def halted(self) -> float:
        """Returns the share of rounds below the quorum. They may spend budget for nothing."""
        return float(_binomial().cdf(self.quorum - 1, self.per_round, 1 - self.dropouts))

    @property
    def cohort(self) -> int:
        """Returns how many devices' noise is surely in a sum, and secret: at least one's own."""
        return 1 if self.halted > FUTILE else max(self.quorum - self.colluders, 1)

    def noise_in_mean(self, deviation: float, rounds: int) -> float:
        """Returns the deviation of the noise to add to each mean of so many simulated rounds.

        In the deployment, each device adds `deviation`. The mean over all of those rounds then has
        the noise of the mean over the deployment's.
        """
        in_a_round = deviation / math.sqrt(self.per_round * (1 - self.dropouts))
        return in_a_round * math.sqrt(rounds / self.rounds)

    def scaled(self, factor: float) -> "Deployment":
        """Returns a larger or smaller deployment, whose devices take part as often as before."""
        per_round = max(round(factor * self.per_round), 1)
        devices = math.ceil(self.devices * per_round / self.per_round)
        return self.model_copy(update={"devices": devices, "per_round": per_round})

    def __str__(self) -> str:
        rounds = counted(self.rounds, "round")
        return f"{self.devices:,} devices, {self.per_round:,} a round, {rounds}"


class ServerRule(BaseModel, frozen=True):
    """A server rule says how the server moves W_g along each round's mean update."""

    rate: float
    optimizer: Literal["sgd", "adam"] = "sgd"
    decays: bool = False
    """If true, the rate falls in a straight line, from `rate` in the first round toward zero."""

    def rate_in(self, number: int, rounds: int) -> float:
        """Returns the rate in round `number` of so many `rounds`, which count from 1."""
        return self.rate * (1 - (number - 1) / rounds if self.decays else 1)

    def stretched(self, rounds: int, to: int) -> "ServerRule":
        """Returns the rule for another number of rounds, with rates that add up to the same."""
        totals = [(count + 1) / 2 if self.decays else count for count in (rounds, to)]
        return self.model_copy(update={"rate": self.rate * totals[0] / totals[1]})
