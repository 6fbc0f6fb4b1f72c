"""The result of `fedasr verify`."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

from fedasr.results.base import Report


class Check(BaseModel):
    claim: str
    passed: bool
    finding: str

    @classmethod
    def of(cls, claim: str, faults: Sequence[str], otherwise: str) -> "Check":
        return cls(claim=claim, passed=not faults, finding=" ".join(faults) or otherwise)


class Verification(Report):
    """A verification says whether a capture shows the protection that a spec states."""

    kind: Literal["verification"] = "verification"
    headline: str = ""
    capture: str
    defense: str
    passed: bool
    summed: bool
    """If true, every update was a sum of at least the spec's cohort. `local-dp` needs no sum."""
    noise_expected: float | None
    """The spec gives this deviation to each value that the server saw: in a sum, to the mean."""
    noise_measured: float | None
    """This is the root mean square of those values, which also hold the clipped updates."""
    values: int
    without_update: int
    """This many replies were errors or never came."""
    checks: list[Check]

    def rows(self) -> list[dict[str, str | float]]:
        return [check.model_dump() for check in self.checks]
