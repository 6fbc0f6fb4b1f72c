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
    """The unit may send at most this many updates. Epsilon covers them all."""
    cohort: int
    """Each sum has to hold the noise of this many devices."""
    assumes: list[str]

    @property
    def separation(self) -> float:
        """Returns how many deviations of the noise apart two speakers' updates can be, all told.

        This is mu in Gaussian differential privacy (Dong, Roth and Su, 2022). It is solved here
        from epsilon and delta, and so owes nothing to the code that sets the noise.
        """
        return brentq(lambda mu: _delta(self.epsilon, mu) - self.delta, 1e-6, 1e6)

    def bound(self, chance: float) -> float:
        """Returns how often any attack can be right, where guessing is right with this chance."""
        return float(ndtr(ndtri(chance) + self.separation / 2))


def epsilon_for(bound: float, delta: float) -> float:
    """Returns the highest epsilon, to three digits, that keeps a choice between two at `bound`."""
    separation = 2 * ndtri(bound)
    exact = brentq(lambda epsilon: _delta(epsilon, separation) - delta, 0, 1e3)
    digits = 2 - math.floor(math.log10(exact))
    return math.floor(exact * 10**digits) / 10**digits


def _delta(epsilon: float, mu: float) -> float:
    shift = epsilon / mu
    return ndtr(mu / 2 - shift) - math.exp(epsilon + log_ndtr(-mu / 2 - shift))
