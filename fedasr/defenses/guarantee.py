"""What differential privacy proves about every attack, tried or not."""

import math

from pydantic import BaseModel
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr, ndtri


class Guarantee(BaseModel):
    """A guarantee states the terms of differential privacy, and what its proof assumes."""

    epsilon: float
    delta: float
    unit: str = "one speaker"
    updates: int
    """The most that the unit may send. Epsilon covers them all."""
    cohort: int
    """So many clients' noise has to be in each sum."""
    assumes: list[str]

    @property
    def separation(self) -> float:
        """How many deviations of the noise apart two speakers' updates can be, all told.

        This is mu in Gaussian differential privacy (Dong, Roth and Su, 2022). It is solved here
        from epsilon and delta, and so owes nothing to the code that sets the noise.
        """
        return brentq(lambda mu: _delta(self.epsilon, mu) - self.delta, 1e-6, 1e6)

    def bound(self, chance: float) -> float:
        """How often a guess can be right that is right with this chance without the updates."""
        return float(ndtr(ndtri(chance) + self.separation / 2))


def epsilon_for(bound: float, delta: float) -> float:
    """The highest, to three digits, under which no choice between two is right more often."""
    separation = 2 * ndtri(bound)
    exact = brentq(lambda epsilon: _delta(epsilon, separation) - delta, 0, 1e3)
    digits = 2 - math.floor(math.log10(exact))
    return math.floor(exact * 10**digits) / 10**digits


def _delta(epsilon: float, mu: float) -> float:
    shift = epsilon / mu
    return ndtr(mu / 2 - shift) - math.exp(epsilon + log_ndtr(-mu / 2 - shift))
