"""What differential privacy proves about every attack, tried or not."""

import math
from typing import Literal, NamedTuple

from pydantic import BaseModel
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr, ndtri

ENROLLED = "enrolled=true"
ASSUMED = [
    "the server learns nothing from example counts, metrics or who takes part",
    "the noise is secret and exactly Gaussian",
]


BrokenSum = Literal["lost-share", "speaker-twice"]
BROKEN_SUMS = {
    "lost-share": "clients failed, so an aggregate lacked their share of the noise",
    "speaker-twice": "a speaker is in one cohort twice. Lower --max-per-speaker",
}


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
    enrolled: bool = False
    """If true, a sum holds only certified devices, and the proof holds for a server that cheats."""

    @property
    def separation(self) -> float:
        """Returns how many deviations of the noise apart two speakers' updates can be, all told.

        This is mu in Gaussian differential privacy (Dong, Roth and Su, 2022). It is solved here
        from epsilon and delta, and so owes nothing to the code that sets the noise.
        """
        highest = max(1e6, self.epsilon)
        return brentq(lambda mu: _delta(self.epsilon, mu) - self.delta, 1e-6, highest)

    def bound(self, chance: float) -> float:
        """Returns how often any attack can be right, where guessing is right with this chance."""
        return float(ndtr(ndtri(chance) + self.separation / 2))

    def voided(self, why: str) -> str:
        return f"Epsilon {self.epsilon:g} does not hold: {why}."

    def among_enrolled(self, colluders: int) -> "Guarantee":
        assumes = [
            "each device runs code that its owner has checked",
            "the authority that certifies the devices is not the server's operator",
            f"at most {colluders:,} enrolled devices in all collude with the server",
        ]
        return self.model_copy(update={"enrolled": True, "assumes": [*self.assumes, *assumes]})

    def alone(self) -> "Guarantee":
        """Returns what is left where a server fills a device's sums with fake ones, if it can."""
        if self.cohort == 1 or self.enrolled:
            return self
        epsilon = epsilon_at(self.separation * math.sqrt(self.cohort), self.delta)
        return self.model_copy(update={"epsilon": epsilon, "cohort": 1, "assumes": ASSUMED})


class Proof(NamedTuple):
    guarantee: Guarantee | None
    void: list[str]
    """For each epsilon that a defense claims and that is not proven, the reason."""


def epsilon_for(bound: float, delta: float) -> float:
    """Returns the highest epsilon, to three digits, that keeps a choice between two at `bound`."""
    exact = epsilon_at(2 * ndtri(bound), delta)
    digits = 2 - math.floor(math.log10(exact))
    return math.floor(exact * 10**digits) / 10**digits


def epsilon_at(mu: float, delta: float) -> float:
    # The privacy loss has a mean of mu^2 / 2 and a deviation of mu, and delta is 1e-15 or more.
    return brentq(lambda epsilon: _delta(epsilon, mu) - delta, 0, mu**2 / 2 + 10 * mu)


def _delta(epsilon: float, mu: float) -> float:
    shift = epsilon / mu
    return ndtr(mu / 2 - shift) - math.exp(epsilon + log_ndtr(-mu / 2 - shift))
