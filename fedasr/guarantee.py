"""What differential privacy proves about every attack, tried or not."""

import math

from pydantic import BaseModel
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr, ndtri


class Guarantee(BaseModel):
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

        def excess(mu: float) -> float:
            shift = self.epsilon / mu
            return ndtr(mu / 2 - shift) - math.exp(self.epsilon + log_ndtr(-mu / 2 - shift))

        return brentq(lambda mu: excess(mu) - self.delta, 1e-6, 1e6)

    def bound(self, chance: float) -> float:
        """How often a guess can be right that is right with this chance without the updates."""
        return float(ndtr(ndtri(chance) + self.separation / 2))
